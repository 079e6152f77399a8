import json
import random
import subprocess
import sys

import pytest
import yaml

from autostage.api.errors import UserError
from autostage.api.manifests.cel import broken_rules, check_spec
from autostage.api.resources.job import API_VERSION, KIND, SCHEDULES, JobSpec
from autostage.api.resources.rules import JOB_RULES


def spec(batch=32, size=None, devices=(None, None), path=None, compress=None, rank=None, **pins):
    def given(**fields):
        return {key: value for key, value in fields.items() if value is not None}

    return given(
        entrypoint="train:job",
        training=given(
            steps=1,
            globalBatchSize=batch,
            microBatchSize=size,
            gradientCompression=compress,
            compressionRank=rank,
        ),
        devices=given(min=devices[0], max=devices[1]) or None,
        parallelism=given(**pins) or None,
        output=path and {"claimName": "runs", "path": path},
    )


def trained(**settings):
    return {"entrypoint": "train:job", "training": {"globalBatchSize": 8, **settings}}


REFUSED = [
    (trained(), "training.steps is missing"),
    (trained(steps=1, epochs=1), "remove one of them"),
    (trained(epochs=1, keepBest={"metric": "eval_accuracy"}), "keepBest.mode is missing"),
    (spec() | {"output": {"claimName": "runs", "discard": True}}, "keeps nothing"),
    (spec(devices=(4, 2)), "devices.min 4 is above devices.max 2"),
    (spec(stages=4096, tensor=2), "need 8192 devices"),
    (spec(devices=(1, 2), stages=3), "multiple of 3 devices.* raise devices.max to 3"),
    (spec(devices=(4, 5), stages=3), "allow 4 to 5; raise devices.max to 6"),
    (spec(devices=(4, 8), stages=2, replicas=1, tensor=1), "use 2 devices, fewer than devices.min 4"),
    (spec(30, replicas=4), "30 does not divide into 4 replicas; use 28 or 32"),
    (spec(2, microbatches=4), "2 does not divide into 4 microbatches; use 4 or 8"),
    (spec(32, 5), "micro-batches of 5 samples; use 30 or 35"),
    (spec(8, replicas=4, microbatches=4), "4 replicas x 4 microbatches x 1 samples; use 16 or 32"),
    (spec(32, 2, replicas=2, microbatches=2), "make 8 samples, but training.globalBatchSize is 32"),
    (spec(sharded=True, replicas=1), "raise replicas or remove sharded"),
    (spec(sharded=True, stages=2), "so 4 devices, and the job allows 2"),
    (spec(sharded=True, replicas=2, schedule="interleaved"), "gpipe and 1f1b schedules only"),
    (spec(recompute=True, schedule="zero-bubble"), "does not work with the zero-bubble"),
    (spec(recomputeOps="elementwise", schedule="zero-bubble"), "does not work with the zero-bubble"),
    (spec(sharded=False, shards=2, replicas=2), "sharded is false"),
    (spec(recompute=False, recomputeLayers=0.5), "recompute is false"),
    (spec(shards=3, replicas=4), "shards 3 does not divide parallelism.replicas 4"),
    (spec(sequence=True, tensor=1), "raise tensor or remove sequence"),
    (spec(context=2, compress="bf16"), "only with the plain ring"),
    (spec(sharded=True, replicas=2, gradientExchange="hierarchical"), "the library's own collectives"),
    (spec(compress="powersgd", gradientExchange="aggregator"), "the library's own collectives"),
    (spec(compress="bf16", sharded=True, replicas=2), "gradientCompression needs DDP"),
    (spec(compress="powersgd", schedule="zero-bubble"), "gradientCompression needs DDP"),
    (spec(compress="bf16", rank=2), "compressionRank is for powersgd"),
    *((spec(path=path), "inside the claim") for path in ("/runs", "..", "../a", "a/../b", "a/..")),
]
ACCEPTED = [
    trained(epochs=0.5, keepBest={}),
    trained(epochs=3, keepBest={"metric": "eval_f1", "mode": "max"}, emaDecay=0.99, logTo=["wandb"]),
    spec(),
    spec(devices=(3, None), stages=2),
    spec(devices=(1, 8), stages=2, replicas=2, tensor=1),
    spec(32, 4, replicas=2, microbatches=4),
    spec(devices=(1, 2), sharded=True),
    spec(sharded=False, recompute=False, schedule="zero-bubble"),
    spec(compress="bf16", gradientExchange="aggregator"),
    spec(compress="powersgd", rank=2, gradientExchange="ring"),
    spec(compress="none", sharded=True, replicas=2, gradientExchange="ring"),
    spec(sharded=True, replicas=1, context=2),
    spec(replicas=4, shards=2, shardLevel="gradients", expert=2, offload=True),
    spec(path="a..b/..c/d"),
]


@pytest.mark.parametrize(("document", "message"), REFUSED)
def test_refused(document, message):
    with pytest.raises(UserError, match=message):
        check_spec(JobSpec.model_validate(document))


@pytest.mark.parametrize("document", ACCEPTED)
def test_accepted(document):
    check_spec(JobSpec.model_validate(document))


@pytest.mark.parametrize(
    ("pins", "devices"),
    [
        ({"expert": 4}, 4),
        ({"shards": 4, "stages": 2}, 8),
        ({"expert": 4, "context": 2, "tensor": 2}, 8),
        ({"expert": 2, "shards": 2, "context": 2}, 4),
        ({"expert": 2, "replicas": 4}, 4),
    ],
    ids=str,
)
def test_the_default_devices_are_enough_for_experts_and_shards(pins, devices):
    job = JobSpec.model_validate(spec(**pins))
    check_spec(job)
    assert job.max_devices == devices
    with pytest.raises(UserError, match=f"raise devices.max to {devices} "):
        check_spec(JobSpec.model_validate(spec(devices=(1, devices - 1), **pins)))


def test_every_rule_has_an_example():
    examples = [JobSpec.model_validate(document) for document, _ in REFUSED]
    assert {rule for example in examples for rule in broken_rules(example)} == set(JOB_RULES)


def test_reading_a_job_from_the_cluster_does_not_load_cel():
    job = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "job"}, "spec": spec()}
    script = (
        "import sys; from autostage.api.manifests.reading import parse_job, validate_job\n"
        f"for read in (parse_job, validate_job): read({job}); print('celpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]


def random_spec(rng):
    def maybe(*values):
        return rng.choice(values) if rng.random() < 0.4 else None

    names = "stages", "replicas", "context", "tensor", "expert", "shards", "microbatches"
    degrees = {name: maybe(1, 2, 3, 4) for name in names}
    return spec(
        rng.choice([1, 12, 16, 48, 2**31 - 1]),
        maybe(1, 2, 4, 2**31 - 1),
        (maybe(1, 2, 5), maybe(2, 8, 4096)),
        schedule=maybe(*SCHEDULES),
        sharded=maybe(True, False),
        recompute=maybe(True, False),
        **degrees,
    )


def test_the_api_server_refuses_the_same_jobs_in_the_same_words(cluster):
    rng = random.Random(0)
    documents = [document for document, _ in REFUSED] + ACCEPTED + [random_spec(rng) for _ in range(150)]
    jobs = [
        {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": f"job-{index}"}, "spec": document}
        for index, document in enumerate(documents)
    ]
    result = cluster.run(
        "kubectl", "create", "--dry-run=server", "-f", "-", stdin=yaml.safe_dump_all(jobs), check=False
    )
    for index, document in enumerate(documents):
        broken = broken_rules(JobSpec.model_validate(document)).values()
        refusal = "".join(line for line in result.stderr.splitlines() if f'"job-{index}"' in line)
        assert (f"/job-{index} created" in result.stdout) == (not broken), json.dumps(document) + refusal
        assert refusal.count("Invalid value") == len(broken), refusal
        assert all(message in refusal for message in broken), refusal
