import copy
import subprocess
import sys

import pytest

from autostage.api.errors import UserError
from autostage.operator.core.job import Job
from autostage.operator.core.objects import REQUIRED
from autostage.operator.core.requests import is_accelerator, pod_requests
from autostage.operator.core.settings import Settings
from autostage.operator.core.template import check_template
from autostage.operator.core.template_fields import unknown_fields
from autostage.operator.nodes.eligibility import selects
from autostage.operator.nodes.inventory import topology_for
from autostage.operator.specs.pods import stage_pods
from autostage.operator.specs.trace_pod import trace_pod
from autostage.placement import plan
from tests.operator.fixtures import GPU, Object, graph, job_of, node, spec_of, template

SETTINGS = Settings(runtime_image="runtime")


def pods_of(job: Job) -> list[Object]:
    found = plan(graph(), topology_for(job.spec, [node("a", 2, labels={"zone": "x"})], []), job.spec)
    return stage_pods(job, "runtime", 1, found)


def test_defaults_reserve_memory_without_limiting_it() -> None:
    (pod,) = pods_of(job_of())
    (trainer,) = pod["spec"]["containers"]
    assert (trainer["image"], trainer["resources"]["limits"]) == ("runtime", {GPU: "1"})
    assert trainer["resources"]["requests"].keys() == {"cpu", "memory", GPU}
    assert pod["spec"]["terminationGracePeriodSeconds"] == 300


def test_torch_compiles_no_kernels_in_a_gpu_pod() -> None:
    pytest.importorskip("torch._native")
    (trainer,) = pods_of(job_of())[0]["spec"]["containers"]
    environment = {entry["name"]: entry["value"] for entry in trainer["env"] if "value" in entry}
    code = "from torch._native.common_utils import check_native_jit_disabled as off; assert off()"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_the_pin_narrows_every_term_of_the_templates_affinity() -> None:
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "xy"]
    job = job_of(template=template(affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}))
    before = copy.deepcopy(job.spec.template)
    required = pods_of(job)[0]["spec"]["affinity"]["nodeAffinity"][REQUIRED]
    matches = [(n, z) for n in "ab" for z in "xyz" if selects(required, node(n, labels={"zone": z}))]
    assert matches == [("a", "x"), ("a", "y")]
    assert job.spec.template == before


def test_the_trace_pod_has_no_devices_and_cannot_write_the_claim() -> None:
    resources = {"limits": {GPU: 1, "rdma/hca": 1, "memory": "8Gi"}}
    data = {"name": "data", "persistentVolumeClaim": {"claimName": "runs"}}
    job = job_of(template=template({"resources": resources}, volumes=[data]), output={"claimName": "runs"})
    spec = trace_pod(job, SETTINGS)["spec"]
    (trainer,) = spec["containers"]
    assert trainer["resources"]["limits"] == {"memory": "8Gi"}
    assert {"name": "data", "mountPath": "/output", "readOnly": True} in trainer["volumeMounts"]
    assert [volume for volume in spec["volumes"] if "persistentVolumeClaim" in volume] == [data]


def test_the_output_is_writable_when_the_template_mounts_its_claim_read_only() -> None:
    data = {"name": "data", "persistentVolumeClaim": {"claimName": "runs", "readOnly": True}}
    shape = template({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}, volumes=[data])
    spec = pods_of(job_of(template=shape, output={"claimName": "runs"}))[0]["spec"]
    claims = [v["persistentVolumeClaim"] for v in spec["volumes"] if "persistentVolumeClaim" in v]
    assert claims == [{"claimName": "runs"}]
    read_only = {one["mountPath"]: one.get("readOnly") for one in spec["containers"][0]["volumeMounts"]}
    assert (read_only["/data"], read_only["/output"], read_only["/output/job"]) == (True, True, None)


def test_the_template_wins_over_defaults() -> None:
    trainer = {
        "volumeMounts": [{"name": "scratch", "mountPath": "/tmp/"}],
        "securityContext": {"privileged": True},
    }
    shape = template(trainer, securityContext={"runAsUser": 0}, terminationGracePeriodSeconds=7)
    spec = pods_of(job_of(template=shape))[0]["spec"]
    assert (spec["securityContext"]["runAsNonRoot"], spec["terminationGracePeriodSeconds"]) == (False, 7)
    assert spec["containers"][0]["securityContext"] == {"privileged": True}
    assert "autostage-tmp" not in [volume["name"] for volume in spec["volumes"]]


@pytest.mark.parametrize(
    ("shape", "field"),
    [
        (template(nodeName="a"), "nodeName"),
        (template(restartPolicy="OnFailure"), "restartPolicy"),
        (template(automountServiceAccountToken=False), "automountServiceAccountToken"),
        (template({"args": ["--lr"]}), "args"),
        (template({"resources": {"limits": {GPU: 8}}}), "resources"),
        (template({"volumeMounts": [{"name": "v", "mountPath": "/output"}]}), "volumeMounts"),
    ],
)
def test_what_would_be_ignored_is_refused(shape: Object, field: str) -> None:
    with pytest.raises(UserError, match=rf"spec\.template\.spec\..*{field}: "):
        trace_pod(job_of(template=shape, output={"claimName": "runs"}), SETTINGS)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (template(nodeSelectr={"a": "b"}), "spec.nodeSelectr: unknown field; did you mean nodeSelector?"),
        (template({"resource": {}}), "spec.containers[0].resource: unknown field; did you mean resources?"),
        (
            template(volumes=[{"name": "v", "secret": {"secretname": "s"}}]),
            "spec.volumes[0].secret.secretname: unknown field; did you mean secretName?",
        ),
        (template(image="mine"), "spec.image: unknown field; the fields here are activeDeadlineSeconds, "),
    ],
)
def test_a_misspelt_field_is_refused_without_a_cluster(shape: Object, message: str) -> None:
    with pytest.raises(UserError) as refusal:
        check_template(spec_of(template=shape))
    assert refusal.value.message.startswith(f"spec.template.{message}")


def test_every_field_of_a_whole_pod_is_known() -> None:
    pod = pods_of(job_of(code={"configMap": "code"}, output={"claimName": "runs"}))[0]
    assert not list(unknown_fields(pod, "V1Pod", "pod"))


def claim(name: str, **source: Object) -> Object:
    return {"name": name, "persistentVolumeClaim": {"claimName": name, **source}}


@pytest.mark.parametrize(
    ("volume", "output", "fs_group"),
    [
        ({"name": "data", "emptyDir": {}}, {"discard": True}, 65532),
        (claim("data", readOnly=True), {"discard": True}, 65532),
        (claim("data"), {"discard": True}, None),
        ({"name": "data", "csi": {"driver": "share"}}, {"discard": True}, None),
        ({"name": "data", "emptyDir": {}}, {"claimName": "runs"}, None),
    ],
)
def test_no_pod_has_an_fs_group_that_could_take_over_files(volume, output, fs_group) -> None:
    shape = template({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}, volumes=[volume])
    job = job_of(template=shape, output=output)
    for pod in (trace_pod(job, SETTINGS), *pods_of(job)):
        assert pod["spec"]["securityContext"].get("fsGroup") == fs_group


def test_a_claim_that_is_only_read_is_out_of_the_fs_groups_reach() -> None:
    mount = {"name": "data", "mountPath": "/data", "readOnly": True}
    (pod,) = pods_of(job_of(template=template({"volumeMounts": [mount]}, volumes=[claim("data")])))
    assert claim("data", readOnly=True) in pod["spec"]["volumes"]
    assert pod["spec"]["securityContext"]["fsGroup"] == 65532


def test_a_trace_pod_reserves_little_whatever_the_template_asks() -> None:
    large = {"limits": {"cpu": 90, "memory": "1Ti"}}
    (trainer,) = trace_pod(job_of(template=template({"resources": large})), SETTINGS)["spec"]["containers"]
    assert trainer["resources"] == large | {"requests": {"cpu": "2", "memory": "16Gi"}}


def test_no_container_of_a_trace_pod_has_an_accelerator() -> None:
    helper = {"name": "embed", "resources": {"limits": {"amd.com/gpu": 8}, "claims": [{"name": "gpu"}]}}
    shape = template(
        {}, helper, initContainers=[helper | {"name": "first"}], resourceClaims=[{"name": "gpu"}]
    )
    spec = trace_pod(job_of(template=shape), SETTINGS)["spec"]
    assert pod_requests(spec).keys() == {"cpu", "memory", "pods"} and "resourceClaims" not in spec


@pytest.mark.parametrize(
    "resource",
    [
        *(
            GPU,
            f"{GPU}.shared",
            "nvidia.com/mig-1g.10gb",
            "nvidia.com/a100",
            "amd.com/gpu",
            "gpu.intel.com/i915",
        ),
        *("google.com/tpu", "habana.ai/gaudi", "aws.amazon.com/neuroncore", "huawei.com/Ascend910"),
    ],
)
def test_an_accelerator_is_known_by_its_name(resource: str) -> None:
    assert is_accelerator(resource)


def test_network_cards_and_parts_of_gpus_are_no_accelerators() -> None:
    assert not any(map(is_accelerator, ("nvidia.com/rail0", "nvidia.com/resibp24s0", "rdma/gpu_ib")))
    cards = (
        "rdma/hca",
        "nvidia.com/hostdev",
        "nvidia.com/mlnxnics",
        "vpc.amazonaws.com/efa",
        "nvidia.com/ib0",
    )
    assert not any(
        map(is_accelerator, (*cards, "nvidia.com/gpumem", "cpu", "hugepages-2Mi", "example.com/cpu"))
    )
