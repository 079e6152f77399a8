"""The API server and the CLI accept and refuse the same manifests, and no edit is ignored."""

import json
from collections.abc import Iterator

import pytest

from autostage.api.errors import UserError
from autostage.api.manifests.cel import broken_rules
from autostage.api.manifests.reading import validate_job
from autostage.api.resources.job import JobSpec
from autostage.api.resources.rules import JOB_RULES
from tests.cluster import Cluster
from tests.operator.fixtures import Object, manifest, template


def training(**fields: object) -> Object:
    return {"training": {"steps": 10, "globalBatchSize": 8, **fields}}


def pins(devices: Object | None = None, **parallelism: object) -> Object:
    return {"devices": devices or {}, "parallelism": parallelism}


ACCEPTED = {
    "least": manifest(),
    "longest name": manifest("a" * 63),
    "nulls": manifest(code=None, output=None, devices={"max": None}, parallelism=None),
    "whole float": manifest(**training(steps=1e3)),
    "integer norm": manifest(**training(maxGradNorm=1)),
    "epochs": manifest(**training(steps=None, epochs=1.5, keepBest={}, emaDecay=0.99, logTo=["mlflow"])),
    "free params": manifest(params={"lr": 3e-4, "nested": {"list": [1, None, "x"]}, "none": None}),
    "pins set the size": manifest(**pins(stages=2, replicas=2)),
    "sharded": manifest(**pins({"max": 2}, sharded=True)),
    "degrees": manifest(
        **pins(replicas=2, context=2, expert=4, shards=1, shardLevel="weights", offload=True)
    ),
    "whole share": manifest(**pins(recomputeOps="non-attention", recomputeLayers=1)),
    "dots in a path": manifest(output={"claimName": "runs", "path": "a/..b"}),
    "template": manifest(template=template({"image": "mine"})),
}

# name: (manifest, the word that both messages must have)
BAD_FIELDS = {
    "misspelt": (manifest(**training(stepz=1)), "stepz"),
    "misspelt section": (manifest(device={}), "device"),
    "snake case": (manifest(backoff_limit=1), "backoff_limit"),
    "missing": (manifest(training={"steps": 1}), "globalBatchSize"),
    "zero": (manifest(**training(steps=0)), "steps"),
    "fraction": (manifest(**training(steps=1.5)), "steps"),
    "quoted number": (manifest(**training(steps="10")), "steps"),
    "too large": (manifest(**training(seed=2**31)), "seed"),
    "zero norm": (manifest(**training(maxGradNorm=0)), "maxGradNorm"),
    "no decay": (manifest(**training(emaDecay=1)), "emaDecay"),
    "quoted flag": (manifest(suspend="true"), "suspend"),
    "choice": (manifest(devices={"type": "tpu"}), "devices.type"),
    "entrypoint": (manifest(entrypoint="train.py"), "entrypoint"),
    "params list": (manifest(params=[1]), "params"),
    "claim name": (manifest(output={"claimName": "My_Runs"}), "claimName"),
    "long name": (manifest("a" * 64), "63"),
}

BROKEN_RULES = [
    training(steps=None),
    training(epochs=2),
    training(keepBest={"metric": "eval_accuracy"}),
    pins({"min": 4, "max": 2}),
    pins(stages=4096, tensor=2),
    pins({"max": 3}, stages=4),
    pins({"min": 4, "max": 8}, stages=2, replicas=1, tensor=1),
    pins(replicas=3),
    pins(microbatches=16),
    training(microBatchSize=3),
    pins(replicas=4, microbatches=4),
    pins(replicas=1, microbatches=2) | training(microBatchSize=2),
    pins(sharded=True, replicas=1),
    pins(sharded=True),
    pins({"max": 2}, sharded=True, schedule="interleaved"),
    pins(replicas=2, sharded=False, shards=2),
    pins(recompute=False, recomputeLayers=0.5),
    pins(replicas=4, shards=3),
    pins(sequence=True, tensor=1),
    pins(context=2) | training(gradientCompression="bf16"),
    pins(recompute=True, schedule="zero-bubble"),
    {"output": {"claimName": "runs", "path": "../other"}},
    {"output": {"claimName": "runs", "discard": True}},
    pins(replicas=2, sharded=True, gradientExchange="hierarchical"),
    pins(gradientExchange="aggregator") | training(gradientCompression="powersgd"),
    pins(replicas=2, sharded=True) | training(gradientCompression="bf16"),
    pins(schedule="zero-bubble") | training(gradientCompression="bf16"),
    training(gradientCompression="bf16", compressionRank=2),
]

EDITS = {
    "entrypoint": {"entrypoint": "other:job"},
    "training": {"training": {"steps": 11}},
    "devices": {"devices": {"max": 4}},
    "parallelism": {"parallelism": {"stages": 1}},
    "code added": {"code": {"configMap": "code"}},
    "output removed": {"output": None},
    "params changed": {"params": {"lr": 0.2}},
    "params changed deep": {"params": {"model": {"widths": [1, 3]}}},
    "params renamed": {"params": {"lr": None, "rate": 0.1}},
    "params removed": {"params": None},
    "template changed": {"template": template({"image": "other"})},
    "template swapped": {"template": {"spec": None, "metadata": {}}},
    "template extended": {"template": {"metadata": {"labels": {"a": "b"}}}},
}


@pytest.fixture(scope="module")
def inside(cluster: Cluster) -> Iterator[Cluster]:
    with cluster.fresh_namespace() as found:
        found.apply(
            manifest(
                "edited",
                suspend=True,
                params={"lr": 0.1, "model": {"widths": [1, 2]}, "none": None},
                output={"claimName": "runs"},
                template=template({"image": "mine"}),
            )
        )
        yield found


def refusals(cluster: Cluster, document: Object) -> tuple[str, str]:
    """What the cluster and the CLI say."""
    result = cluster.run(
        "kubectl", "create", "--dry-run=server", "-f-", stdin=json.dumps(document), check=False
    )
    assert result.returncode, "the cluster accepted it"
    with pytest.raises(UserError) as refused:
        validate_job(document)
    return result.stderr, refused.value.message


@pytest.mark.parametrize("name", ACCEPTED)
def test_both_accept_and_read_the_same(inside: Cluster, name: str) -> None:
    stored = inside.kubectl("create", "--dry-run=server", "-ojson", "-f-", stdin=json.dumps(ACCEPTED[name]))
    spec = json.loads(stored)["spec"]
    assert validate_job(ACCEPTED[name]).spec == JobSpec.model_validate(spec)
    assert (spec["backoffLimit"], spec["devices"]["type"], spec["training"]["shuffle"]) == (6, "gpu", True)


@pytest.mark.parametrize("name", BAD_FIELDS)
def test_both_refuse_a_bad_field_by_name(inside: Cluster, name: str) -> None:
    document, word = BAD_FIELDS[name]
    for message in refusals(inside, document):
        assert word in message


@pytest.mark.parametrize("spec", BROKEN_RULES, ids=json.dumps)
def test_both_refuse_a_broken_rule_in_the_same_words(inside: Cluster, spec: Object) -> None:
    from_cluster, from_cli = refusals(inside, manifest(**spec))
    assert from_cli in from_cluster


def test_the_table_breaks_every_rule() -> None:
    specs = [JobSpec.model_validate(manifest(**spec)["spec"]) for spec in BROKEN_RULES]
    assert {rule for spec in specs for rule in broken_rules(spec)} == set(JOB_RULES)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_that_would_be_ignored_is_refused(inside: Cluster, name: str) -> None:
    patch = json.dumps({"spec": EDITS[name]})
    result = inside.run("kubectl", "patch", "apj", "edited", "--type=merge", "-p", patch, check=False)
    assert f"spec.{name.split()[0]} cannot be changed" in result.stderr


def test_the_fields_of_a_batch_job_can_be_edited(inside: Cluster) -> None:
    edit = {"suspend": False, "backoffLimit": 1, "activeDeadlineSeconds": 999, "ttlSecondsAfterFinished": 999}
    inside.patch("apj", "edited", {"spec": edit})
    assert inside.get("apj", "edited")["spec"].items() >= edit.items()
