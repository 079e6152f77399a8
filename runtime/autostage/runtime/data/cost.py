"""What a data set costs to read, and how long a step would wait for it. It imports no torch."""

from dataclasses import dataclass

from autostage.api.documents.plan import Plan
from autostage.api.resources.job import TrainingSettings


@dataclass(frozen=True)
class DataCost:
    """The measured time and size of one sample."""

    sample_seconds: float
    """The time to read and collate one sample on one thread."""
    sample_cpu_seconds: float
    """The part of `sample_seconds` that needs a core. The rest is waiting, as for a disk."""
    sample_bytes: int
    samples: int | None
    """The data set's length, or None for a set that is read in order, as an iterable is."""
    collated_whole: bool
    """Whether there is a collate_fn. It sees the global batch, unless training.microBatchSize is set."""

    def samples_read(self, settings: TrainingSettings, plan: Plan) -> int:
        """Returns how many samples the busiest replica reads in a step. Each reads all of an iterable."""
        if self.samples is None or (self.collated_whole and not settings.micro_batch_size):
            return settings.global_batch_size
        return plan.microbatches * max(plan.replica_sizes, default=plan.micro_batch_size)

    def wait_seconds(self, settings: TrainingSettings, plan: Plan, cores: float) -> float:
        """Returns what loading adds to a step. A rank's workers share its `cores`, and load as it trains."""
        count = self.samples_read(settings, plan)
        workers = settings.loader_workers or int(plan.device_type == "gpu")
        if not workers:
            return count * self.sample_seconds
        workers = 1 if self.samples is None else workers
        loading = count * max(self.sample_seconds / workers, self.sample_cpu_seconds / cores)
        return max(loading - plan.step_seconds, 0)
