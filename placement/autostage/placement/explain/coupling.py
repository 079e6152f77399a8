"""Says what a job's coupled samples cost it."""

from autostage.api.dims import divisors
from autostage.api.documents.plan import Plan
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.placement.search.joint import Search
from autostage.placement.search.shapes import Shape, is_coupled, legal_shapes

_NOTABLE_GAIN = 1.05
_SMALLEST_GROUP = 8
"""Statistics over fewer samples are too noisy to recommend, unless the batch itself is small."""


def coupling_notes(plan: Plan, search: Search, spec: JobSpec) -> list[str]:
    graph = search.problem.graph
    if not is_coupled(graph, spec):
        return []
    how = "The whole batch takes one pass"
    if plan.replicas > 1:
        how = "Each replica takes its share of the batch in one pass"
        how += ", and they exchange what is coupled" * plan.division.exchanges
    notes = [f"{how}, because {graph.coupling_reason}."]
    found = search.best(_grouped_shapes(search, spec))
    if found and (gain := plan.step_seconds / found.best.step_seconds) >= _NOTABLE_GAIN:
        shape = found.best.candidate.shape
        notes.append(
            f"With training.microBatchSize: {shape.micro_batch_size}, a step on {shape.devices} "
            f"device{'s' * (shape.devices > 1)} would be {gain:.2f}x as fast. The loss would then be the "
            "mean over groups of that size."
        )
    return notes


def _grouped_shapes(search: Search, spec: JobSpec) -> list[Shape]:
    batch, shapes = spec.training.global_batch_size, list[Shape]()
    for size in divisors(batch):
        if max(min(_SMALLEST_GROUP, batch // 4), 2) <= size < batch:
            training = spec.training.model_copy(update={"micro_batch_size": size})
            try:
                shapes += legal_shapes(search.problem.chains, spec.model_copy(update={"training": training}))
            except UserError:
                continue
    return shapes
