"""Says what a job's coupled samples cost it."""

from autostage.api.dims import divisors
from autostage.api.documents.plan import Plan
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.search.config_grid import is_coupled
from autostage.placement.search.joint import JointSearch
from autostage.placement.search.legal_configs import legal_configs

_NOTABLE_GAIN = 1.05
_SMALLEST_GROUP = 8
"""Statistics over fewer samples are too noisy to recommend, unless the batch itself is small."""


def coupling_notes(plan: Plan, search: JointSearch, spec: JobSpec) -> list[str]:
    graph = search.problem.graph
    if not is_coupled(graph, spec):
        return []
    how = "The whole batch takes one pass"
    if plan.replicas > 1:
        how = "Each replica takes its share of the batch in one pass"
        how += ", and they exchange what is coupled" * plan.division.exchanges
    notes = [f"{how}, because {graph.coupling_reason}."]
    found = search.best(_grouped_configs(search, spec))
    if found and (gain := plan.step_seconds / found.best.step_seconds) >= _NOTABLE_GAIN:
        config = found.best.candidate.config
        notes.append(
            f"With training.microBatchSize: {config.micro_batch_size}, a step on {config.dims.devices} "
            f"device{'s' * (config.dims.devices > 1)} would be {gain:.2f}x as fast. The loss would then "
            "be the mean over groups of that size."
        )
    return notes


def _grouped_configs(search: JointSearch, spec: JobSpec) -> list[ParallelConfig]:
    batch, configs = spec.training.global_batch_size, list[ParallelConfig]()
    for size in divisors(batch):
        if max(min(_SMALLEST_GROUP, batch // 4), 2) <= size < batch:
            training = spec.training.model_copy(update={"micro_batch_size": size})
            try:
                configs += legal_configs(
                    search.problem.chains, spec.model_copy(update={"training": training})
                )
            except UserError:
                continue
    return configs
