"""The resources that a pod takes from its node, added up as kube-scheduler does it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

from autostage.api.encoding.quantity import parse_quantity
from autostage.api.hardware.cluster_settings import AGGREGATOR_LABEL
from autostage.api.resources.job import MAX_DEVICES, STAGE_LABEL, JobSpec
from autostage.operator.core.objects import Object, dig, has_ended

GPU = "nvidia.com/gpu"

Resources = dict[str, int]
"""Amounts by resource name, in thousandths of a core, a byte or a device, so that sums are exact."""

UNIT = 1000

_MOST = 2**60
_ACCELERATOR = re.compile(
    r"gpu|/mig-|[/_-][tnxiv]pu|neuron|gaudi|ascend|mlu|dcu|gcu|fpga|accelerator"
    r"|^nvidia\.com/(g?[abhltv]\d|rtx|tesla|geforce|grid)",  # as where GPUs are offered by their model
    re.IGNORECASE,
)
_NOT_A_DEVICE = re.compile(
    r"rdma|roce|sriov|infiniband|[/_-](ib|nic|net)|/.*(mem|cores$|percent|ratio$|priority)", re.IGNORECASE
)
"""Network cards that are named after their GPUs, and parts of a device as GPU sharers count them."""


@lru_cache(maxsize=1024)
def is_accelerator(resource: str) -> bool:
    return "/" in resource and bool(_ACCELERATOR.search(resource)) and not _NOT_A_DEVICE.search(resource)


def accelerators_in(resources: Resources) -> int:
    """Counts the accelerators of every kind. A queue counts each as one GPU."""
    return sum(amount for name, amount in resources.items() if is_accelerator(name)) // UNIT


def gpu_resource(spec: JobSpec) -> str:
    """Returns the resource name of one device of a GPU job, such as nvidia.com/gpu or a MIG slice."""
    requests = container_requests(spec.trainer)
    return next((name for name, amount in requests.items() if amount and is_accelerator(name)), GPU)


def parse_resources(quantities: Mapping[str, object] | None) -> Resources:
    return {name: round(_amount(value) * UNIT) for name, value in (quantities or {}).items()}


def _amount(quantity: object) -> float:
    """Parses a quantity and caps it, since the API server accepts numbers that no float holds."""
    try:
        return min(parse_quantity(quantity), _MOST)
    except ValueError:
        return _MOST


def total(*parts: Resources) -> Resources:
    result: Resources = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = result.get(name, 0) + amount
    return result


def _larger(first: Resources, second: Resources) -> Resources:
    return {name: max(first.get(name, 0), second.get(name, 0)) for name in first | second}


def container_requests(container: Object) -> Resources:
    """A limit with no request is also the request."""
    limits, requests = (dig(container, "resources", part) for part in ("limits", "requests"))
    return parse_resources(limits) | parse_resources(requests)


def pod_requests(spec: Object) -> Resources:
    sidecars: Resources = {}
    starting: Resources = {}
    for container in spec.get("initContainers") or []:
        with_sidecars = total(sidecars, container_requests(container))
        starting = _larger(starting, with_sidecars)
        if container.get("restartPolicy") == "Always":
            sidecars = with_sidecars
    running = total(sidecars, *map(container_requests, spec.get("containers") or []))
    whole = _larger(starting, running) | parse_resources(dig(spec, "resources", "requests"))
    return total(whole, parse_resources(spec.get("overhead")), {"pods": UNIT})


def device_requests(spec: JobSpec) -> Resources:
    """What one device adds to a stage pod."""
    requests = container_requests(spec.trainer)
    requests["cpu"] = requests.get("cpu") or UNIT
    return requests | ({gpu_resource(spec): UNIT} if spec.devices.type == "gpu" else {})


def node_of(pod: Object) -> str | None:
    """Returns the pod's node, or for an attempt's pod that is not scheduled yet, the node it is pinned to."""
    if bound := dig(pod, "spec", "nodeName"):
        return bound
    if {STAGE_LABEL, AGGREGATOR_LABEL}.isdisjoint(dig(pod, "metadata", "labels") or {}):
        return None
    required = dig(pod, "spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    terms = dig(required, "nodeSelectorTerms") or [{}]
    pins = [field["values"][0] for field in terms[0].get("matchFields") or [] if field["operator"] == "In"]
    return pins[-1] if pins else None


def usage_by_node(pods: Iterable[Object]) -> dict[str, Resources]:
    parts = defaultdict(list)
    for pod in pods:
        if not has_ended(pod) and (node := node_of(pod)):
            parts[node].append(pod_requests(pod["spec"]))
    return {node: total(*requests) for node, requests in parts.items()}


def free_on(node: Object, usage: Mapping[str, Resources]) -> Resources:
    """Returns what is left of the node's allocatable. That can fall below the usage, as when a GPU fails."""
    used = usage.get(node["metadata"]["name"], {})
    allocatable = parse_resources(dig(node, "status", "allocatable"))
    # A node list that was written by hand may leave the pod limit out.
    allocatable.setdefault("pods", 110 * UNIT)
    for name in filter(is_accelerator, allocatable):
        allocatable[name] = min(allocatable[name], MAX_DEVICES * UNIT)
    return {name: max(0, amount - used.get(name, 0)) for name, amount in allocatable.items()}


def lacking(needed: Resources, free: Resources) -> list[str]:
    """Returns the names of the resources of which too little is free."""
    return [name for name, amount in needed.items() if amount > free.get(name, 0)]
