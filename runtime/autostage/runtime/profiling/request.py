"""What to measure for a job, and the profile that an earlier run left. It imports no torch."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

from autostage.api.dims import divisors
from autostage.api.documents.graph import Graph
from autostage.api.documents.output_files import PROFILE_FILE
from autostage.api.documents.profile import Profile
from autostage.api.errors import UserError
from autostage.api.hardware.topology import Node
from autostage.api.resources.job import JobSpec
from autostage.runtime.output.folder import store_report


@dataclass
class ProfileRequest:
    """The machine to time a job on, the time allowed, and an earlier profile that may be reused."""

    node: Node
    """This machine."""
    stored: Profile | None = None
    budget_seconds: float = 2.0
    fewest: Node | None = None
    """This machine divided between the job's fewest devices, if that gives each more cores."""


def has_choices(spec: JobSpec) -> bool:
    """Whether measured times could change the plan.

    They cannot if the pins leave one stage and one way to divide the batch.
    """
    pins = spec.parallelism
    pinned = None not in (pins.stages, pins.replicas, pins.tensor) or spec.pinned_devices == spec.max_devices
    return not (pinned and pins.stages in (None, 1) and (pins.microbatches or spec.training.micro_batch_size))


def sizes_to_measure(graph: Graph, spec: JobSpec, devices: int) -> list[int]:
    """Returns micro-batch sizes about fourfold apart, from the smallest legal to the largest likely one."""
    if fixed := graph.fixed_micro_batch_size or spec.training.micro_batch_size:
        return [fixed]
    batch, pins = spec.training.global_batch_size, spec.parallelism
    # A pipeline of one micro-batch would run one stage at a time.
    parts = (pins.replicas or 1) * pins.microbatches if pins.microbatches else 1
    largest = max(batch // max(parts, min(devices, spec.max_devices) // (pins.tensor or 1)), 1)
    smallest = min(max(graph.min_micro_batch_size, 1 + graph.division.syncs_norms), largest)
    steps = min(math.ceil(math.log(largest / smallest, 4)), 3)
    ideal = [smallest * (largest / smallest) ** (step / max(steps, 1)) for step in range(steps + 1)]
    legal = [size for size in divisors(batch) if size >= graph.min_micro_batch_size] or [batch]
    return sorted({min(legal, key=lambda size: abs(math.log(size / wanted))) for wanted in ideal})


def blank_profile(graph: Graph, spec: JobSpec, node: Node) -> Profile:
    """Returns a profile that identifies this job and this machine, and has no times yet."""
    on_cpu = spec.devices.type == "cpu"
    return Profile(
        fingerprint=graph.fingerprint,
        digest=hashlib.sha256(graph.model_dump_json(exclude={"notes"}).encode()).hexdigest()[:32],
        device="cpu" if on_cpu else node.product or "GPU",
        cores=max(node.cores_per_device, 1) if on_cpu else 0,
        precision=spec.training.precision,
        timings={},
    )


def still_holds(stored: Profile, blank: Profile) -> bool:
    """Whether a stored profile is of the same job and machine as `blank`."""
    times: dict[str, object] = {"timings": {}, "update_seconds_per_byte": None, "on_more_cores": None}
    return stored.model_copy(update=times) == blank


def read_stored(folder: Path) -> Profile | None:
    """Returns the folder's profile, or None if it is missing, damaged or of another release."""
    try:
        return Profile.from_json((folder / PROFILE_FILE).read_bytes())
    except (OSError, ValueError, RecursionError, UserError):
        return None


def store(profile: Profile, folder: Path) -> None:
    store_report(folder, PROFILE_FILE, profile.model_dump_json() + "\n")
