"""A job is what was applied: its code, its image and its output folder are its own."""

import pytest

from autostage.api.documents.assignment import METRICS_PORT
from autostage.api.resources.job import JOB_LABEL
from tests.operator.driving import await_phase, await_reason, gpu_pool, stage_pods
from tests.operator.fixtures import exited, graph, manifest, trainer_status

DIGEST = "sha256:" + "ab" * 32


def mounted_code(cluster):
    volumes = {one["name"]: one for one in stage_pods(cluster, "job")[0]["spec"]["volumes"]}
    return cluster.get("configmap", volumes["autostage-code"]["configMap"]["name"])


def test_every_attempt_has_the_code_and_the_image_that_were_traced(namespace):
    namespace.config_map("code", {"train.py": "FLIP = False"})
    trainer = {"name": "trainer", "image": "example.com:5000/team/trainer:latest"}
    with gpu_pool(namespace) as pool:
        namespace.apply(pool.job(code={"configMap": "code"}, pod={"containers": [trainer]}))
        (tracer,) = namespace.wait(
            lambda: [pod for pod in namespace.items("pods") if pod["status"]["phase"] == "Running"],
            "the trace",
        )
        pulled = trainer_status({"running": {}}) | {"imageID": f"example.com:5000/team/trainer@{DIGEST}"}
        pool.set_status(tracer["metadata"]["name"], {"containerStatuses": [pulled]})
        namespace.config_map("code", {"train.py": "FLIP = True"})
        pool.report("job", graph=graph().pack())
        first, _ = pool.running("job")

        namespace.kubectl("delete", "configmap", "code")
        namespace.kubectl("delete", "pod", first, "--wait=false")
        second, _ = pool.running("job", attempt=2)
        assert (
            namespace.get("pod", second)["spec"]["containers"][0]["image"] == f"{trainer['image']}@{DIGEST}"
        )
        copy = mounted_code(namespace)
        assert (copy["data"], copy["immutable"]) == ({"train.py": "FLIP = False"}, True)

        namespace.config_map("code", {"train.py": "FLIP = True"})
        namespace.kubectl("delete", "configmap", copy["metadata"]["name"])
        namespace.kubectl("delete", "pod", second, "--wait=false")
        await_reason(namespace, "job", "Admitted", "CodeChanged")
        namespace.config_map("code", {"train.py": "FLIP = False"})
        pool.running("job", attempt=3)


def test_a_second_job_on_a_folder_waits_and_the_first_never_notices(namespace):
    namespace.claim("runs")
    with gpu_pool(namespace, nodes=1, gpus=4) as pool:
        pods = pool.run(pool.job("first", output={"claimName": "runs", "path": "shared"}))
        namespace.apply(pool.job("second", output={"claimName": "runs", "path": "./shared/"}))
        assert "job first has folder shared" in await_reason(namespace, "second", "Admitted", "OutputInUse")
        assert not namespace.items("pods", f"{JOB_LABEL}=second")
        assert pool.running("first", attempt=1) == pods
        for name in pods:
            pool.set_status(name, exited(0))
        await_phase(namespace, "second", "Tracing")


def test_the_jobs_policy_has_rules_for_egress_only_under_default_deny(namespace):
    def policy_of(name):
        namespace.apply(manifest(name, template={"spec": {"nodeSelector": {"no": "where"}}}))
        return namespace.wait(lambda: namespace.items("networkpolicies", f"{JOB_LABEL}={name}"), "it")[0][
            "spec"
        ]

    def ports(rules):
        return {port["port"] for rule in rules for port in rule["ports"]}

    open_ = policy_of("before")
    own, *scrapers = open_["ingress"]
    assert (open_["policyTypes"], own) == (["Ingress"], {"from": [{"podSelector": open_["podSelector"]}]})
    assert all(rule["from"] for rule in scrapers) and ports(scrapers) <= {METRICS_PORT}

    with namespace.fresh_namespace() as namespace:
        deny = {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}
        kind = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
        namespace.apply({**kind, "metadata": {"name": "deny"}, "spec": deny})
        closed = policy_of("after")
    own, *others = closed["egress"]
    assert own == {"to": [{"podSelector": closed["podSelector"]}]} and all(rule["to"] for rule in others)
    api_port = int(namespace.kubectl("config", "view", "-o=jsonpath={..server}").rpartition(":")[2])
    assert {53, api_port} <= ports(others) <= {53, 5353, api_port, 443, 6443}


CODE = """
import errno, pathlib, torch
from autostage.runtime import Training

def job():
    try:
        pathlib.Path("/output/another-jobs-file").write_text("overwritten")
    except OSError as error:
        assert error.errno == errno.EROFS
    return Training(
        lambda: torch.nn.Linear(4, 4),
        list(torch.ones(8, 4)),
        lambda named: torch.optim.SGD(named, 0.1),
        loss=lambda model, batch: model(batch).square().mean(),
    )
"""


def test_a_job_without_output_keeps_its_model_in_the_default_place_and_can_write_nothing_else(namespace):
    claim = namespace.need_sandbox().volumes / namespace.namespace / "autostage"
    namespace.config_map("code", {"train.py": CODE})
    namespace.apply(
        manifest(code={"configMap": "code"}, devices={"type": "cpu"}, output=None, backoffLimit=0)
    )
    status = await_phase(namespace, "job", "Succeeded", "Failed", timeout=240)["status"]
    assert f"{namespace.namespace}/job/model on claim autostage" in status["message"]
    assert list(claim.glob(f"{namespace.namespace}/job/model/*.safetensors"))
    assert [path.name for path in claim.iterdir()] == [namespace.namespace]
    assert "fsGroup" not in stage_pods(namespace, "job")[0]["spec"]["securityContext"]

    namespace.kubectl("delete", "apj", "job", "--cascade=foreground")
    assert "deletionTimestamp" not in namespace.get("pvc", "autostage")["metadata"]


@pytest.mark.parametrize("empty", [True, False], ids=["empty", "with files"])
def test_only_an_empty_volume_is_given_to_the_jobs_group(namespace, empty):
    folder = namespace.claim("runs")
    if not empty:
        (folder / "corpus.txt").touch()
    folder.chmod(0o555)
    try:
        namespace.apply(manifest(devices={"type": "cpu"}, output={"claimName": "runs"}, backoffLimit=0))
        # The sandbox ignores fsGroup, so the folder stays closed either way.
        assert "cannot write to the output folder" in await_reason(
            namespace, "job", "Failed", "BackoffLimitExceeded"
        )
    finally:
        folder.chmod(0o755)
    (tracer,) = namespace.items("pods")
    assert tracer["spec"]["securityContext"].get("fsGroup") == (65532 if empty else None)
