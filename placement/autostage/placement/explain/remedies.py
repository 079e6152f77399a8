"""Finds the smallest changes with which a job that does not fit in memory would, by planning with each."""

from autostage.api.errors import UserError
from autostage.api.hardware.topology import Node
from autostage.api.resources.job import MAX_DEVICES, Devices, JobSpec, Parallelism
from autostage.placement.candidates.problem import Problem
from autostage.placement.search.budget import Deadline
from autostage.placement.search.joint import JointSearch
from autostage.placement.search.legal_configs import legal_configs
from autostage.placement.search.offload import with_offload

_MAX_DOUBLINGS = 6
_MAX_HALVINGS = 3
_SAVE_NO_MEMORY = ("placer", "pod_layout", "bucket_mib", "streams")


def _fits(problem: Problem, spec: JobSpec, deadline: Deadline) -> bool:
    try:
        configs = legal_configs(problem.chains, spec)
    except UserError:
        return False
    search = JointSearch(problem, spec, deadline)
    return any(search.best(each) for each in (configs, with_offload(configs, problem.graph, spec)) if each)


def pins_in_the_way(search: JointSearch, spec: JobSpec) -> list[str]:
    """Returns one pin without which the job fits, or else all if it fits without them, or else none."""
    unpinned = Parallelism()
    pinned = [
        name
        for name, value in spec.parallelism
        if value != getattr(unpinned, name) and name not in _SAVE_NO_MEMORY
    ]
    # The pins may be all that sets the job's size.
    devices = Devices(type=spec.devices.type, min=spec.devices.min, max=spec.max_devices)

    def fits_without(names: list[str]) -> bool:
        pins = spec.parallelism.model_copy(update={name: getattr(unpinned, name) for name in names})
        freer = spec.model_copy(update={"parallelism": pins, "devices": devices})
        return not search.deadline.has_passed() and _fits(search.problem, freer, search.deadline)

    if not pinned or not fits_without(pinned):
        return []
    fewest = next(([name] for name in pinned if pinned[1:] and fits_without([name])), pinned)
    return [Parallelism.model_fields[name].alias or name for name in fewest]


def devices_that_would_fit(search: JointSearch, spec: JobSpec, like: Node, tried: int) -> int | None:
    """Returns about the fewest devices, on more nodes like this one, for which the search finds a plan."""
    problem = search.problem

    def fits_on(count: int) -> bool:
        nodes = [like.model_copy(update={"name": str(at)}) for at in range(-(-count // like.free_devices))]
        larger = problem.on(problem.topology.model_copy(update={"nodes": nodes}))
        devices = Devices(type=spec.devices.type, min=spec.devices.min, max=count)
        wider = spec.model_copy(update={"devices": devices})
        return not search.deadline.has_passed() and _fits(larger, wider, search.deadline)

    counts = (tried << doublings for doublings in range(1, _MAX_DOUBLINGS + 1))
    if (enough := next((count for count in counts if count <= MAX_DEVICES and fits_on(count)), None)) is None:
        return None
    too_few = enough // 2
    for _ in range(_MAX_HALVINGS):
        if (between := (too_few + enough) // 2) > too_few:
            too_few, enough = (too_few, between) if fits_on(between) else (between, enough)
    return enough
