"""Nodes that a job's torch cannot run on are named and left out."""

import pytest

from autostage.api.hardware.cuda_build import CudaBuild
from autostage.api.hardware.gpus import GPUS_ANNOTATION, Gpu, NodeGpus
from autostage.operator.nodes.hardware.drivers import build_problem
from tests.operator.fixtures import GPU, node
from tests.operator.miniature import MODEL

CUDA_13 = CudaBuild(version="13.0", architectures=["sm_75", "sm_80", "sm_90", "sm_100", "compute_120"])
CUDA_12 = CudaBuild(version="12.6", architectures=["sm_50", "sm_70", "sm_80", "sm_90a"])
PTX = CudaBuild(version="12.6", architectures=["sm_80", "compute_80"])


def labels(driver=None, cuda=None, capability=None, suffix="-version"):
    versions = {f"cuda.driver{suffix}": driver, f"cuda.runtime{suffix}": cuda, "gpu.compute": capability}
    return {
        f"nvidia.com/{name}.{part}": number
        for name, version in versions.items()
        if version
        for part, number in zip(("major", "minor"), version.split("."), strict=True)
    }


@pytest.mark.parametrize(
    ("build", "given", "words"),
    [
        (CUDA_13, {}, None),
        (CUDA_13, labels("580.95", "13.0", "8.9"), None),
        (CUDA_13, labels("590.48", "13.1", "13.0"), None),
        (CUDA_13, labels("570.86", "12.8", "9.0"), "570.86 is too old for CUDA 13.0, which needs 580"),
        (CUDA_13, labels("535.129", suffix=""), "535.129 is too old"),
        (CUDA_13, labels("580.95", "13.0", "7.0"), "7.0; use one that was built for an older"),
        (CUDA_13, {"cloud.google.com/gke-accelerator": "nvidia-tesla-v100"}, "capability 7.0"),
        (CUDA_12, labels("535.129", "12.2", "9.0"), None),
        (CUDA_12, labels("470.57", "11.4", "8.0"), "needs 525"),
        (CUDA_12, labels("580.95", "13.0", "10.0"), "10.0; use one that was built for a newer"),
        (PTX, labels("560.35", "12.6", "9.0"), None),
        (PTX, labels("535.129", "12.2", "9.0"), "capability 9.0"),
        (CudaBuild(version="soon", architectures=["gfx942"]), labels("1.0", "1.0", "1.0"), None),
    ],
)
def test_labels_decide_without_an_agent(build, given, words):
    problem = build_problem(build, node("n", 1, labels=given))
    assert words in problem if words else problem is None


def test_the_agents_record_goes_before_the_labels():
    subject = node("n", 1, labels=labels("535.129", "12.2", "7.0"))
    record = NodeGpus(gpus=[Gpu(compute_capability="9.0")], links=[["X"]], driver_version="580.95.05")
    subject["metadata"]["annotations"] = {GPUS_ANNOTATION: record.model_dump_json()}
    assert build_problem(CUDA_13, subject) is None


def test_a_job_avoids_an_old_driver_or_waits_for_its_upgrade(miniature):
    def set_driver(name, *versions):
        world.put(node(name, 1, labels={f"{GPU}.product": "NVIDIA-A100-SXM4-80GB"} | labels(*versions)))

    world = miniature()
    model = MODEL.model_copy(update={"cuda_version": "13.0", "cuda_architectures": CUDA_13.architectures})
    set_driver("old", "535.129", "12.2")
    world.submit("a/new", 1, model=model)
    assert "[old: the NVIDIA driver 535.129 is too old" in world.job("a/new").status.message
    assert not world.job("a/new").status.finished

    set_driver("recent", "580.95", "13.0")
    world.settle()
    plan = world.job("a/new").status.plan
    assert [pod.node for pod in plan.pods] == ["recent"] and "[old: " in plan.notes[0]

    world.submit("a/second", 1, model=model)
    world.submit("a/other-image", 1, seconds=5)
    assert world.sizes() == {"new": 1, "other-image": 1}
    set_driver("old", "580.95", "13.0")
    world.advance(60, ticks=6)
    assert world.sizes() == {"new": 1, "second": 1}
