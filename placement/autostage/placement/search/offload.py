"""The last way to fit: the same configs, with the optimizer's state in host memory."""

from collections.abc import Sequence
from dataclasses import replace

from autostage.api.documents.graph import Graph
from autostage.api.resources.job import JobSpec
from autostage.placement.config.parallel_config import ParallelConfig


def with_offload(configs: Sequence[ParallelConfig], graph: Graph, spec: JobSpec) -> list[ParallelConfig]:
    """Returns no config if the job pins the choice, or has no state that could leave its devices."""
    is_open = spec.parallelism.offload is None and spec.devices.type == "gpu"
    if not is_open or not graph.optimizer_state_factor or graph.offload_reason:
        return []
    return [replace(config, offload=True) for config in configs]
