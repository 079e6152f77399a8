"""Whether a job's torch runs on a node's driver and GPUs, by the agent's record or else by its labels."""

from collections.abc import Mapping, Sequence

from autostage.api.hardware.cuda_build import CudaBuild
from autostage.api.hardware.gpus import product_words
from autostage.operator.core.objects import Object, dig
from autostage.operator.core.requests import GPU
from autostage.operator.nodes.hardware.gpus import gpus_of
from autostage.operator.nodes.hardware.records import record_of

UNFIT = "unfit for the image's torch"
"""The start of the reason given for nodes that are left out for their driver or GPUs."""

_NAMED_NODES = 3
_CUDA = "nvidia.com/cuda"
_CAPABILITIES = {
    **{"K80": "3.7", "M60": "5.2", "P100": "6.0", "P4": "6.1", "P40": "6.1", "V100": "7.0", "V100S": "7.0"},
    **{"B200": "10.0", "GB200": "10.0", "B300": "10.3", "GB300": "10.3"},
}
"""The compute capabilities of the GPUs that some builds of torch have no kernels for.

It serves nodes that have only a cloud's product label. A GPU that is not listed is taken to run any build.
"""


def build_problem(build: CudaBuild, node: Object) -> str | None:
    """Returns why this build of torch cannot run on the node, or None."""
    labels, record = dig(node, "metadata", "labels") or {}, record_of(node)
    if record and (record.driver_version or record.cuda_version):
        driver, cuda = record.driver_version, record.cuda_version
    else:
        # GPU Feature Discovery calls the driver's CUDA the runtime. Its older releases use the second names.
        driver = _version(labels, f"{_CUDA}.driver-version", f"{_CUDA}.driver")
        cuda = _version(labels, f"{_CUDA}.runtime-version", f"{_CUDA}.runtime")
    recorded = {gpu.compute_capability for gpu in record.gpus} - {None} if record else set()
    capabilities = sorted(recorded, key=str) or [_version(labels, f"{GPU}.compute") or _by_product(node)]
    problems = [build.kernel_problem(capability, cuda) for capability in capabilities]
    # No driver helps a GPU that has no kernels.
    return next(filter(None, problems), None) or build.driver_problem(driver, cuda)


def unfit_cause(names: Sequence[str], problem: str) -> str:
    more = ", ..." if len(names) > _NAMED_NODES else ""
    return f"{UNFIT} [{', '.join(names[:_NAMED_NODES])}{more}: {problem}]"


def _version(labels: Mapping[str, str], *prefixes: str) -> str | None:
    for prefix in prefixes:
        if major := labels.get(f"{prefix}.major"):
            return f"{major}.{labels.get(f'{prefix}.minor', 0)}"
        if full := labels.get(f"{prefix}.full"):
            return full
    return None


def _by_product(node: Object) -> str | None:
    words = product_words(gpus_of(node).product or "")
    return next((capability for name, capability in _CAPABILITIES.items() if name in words), None)
