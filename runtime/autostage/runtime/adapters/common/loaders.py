"""Takes a `DataLoader` apart into what `Training` takes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from autostage.runtime.adapters.common.refusal import refused


@dataclass
class LoaderParts:
    """What a DataLoader reads, in which order, and how it makes batches."""

    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None
    batch_size: int
    shuffle: bool | None
    """None for a data set that keeps its own order."""
    drop_last: bool

    @classmethod
    def of(cls, loader: Any, name: str) -> "LoaderParts":
        if not isinstance(loader, data.DataLoader):
            raise refused(f"{name} of type {type(loader).__name__}", "give one torch DataLoader")
        if type(loader).__iter__ is not data.DataLoader.__iter__:
            raise refused(f"{type(loader).__name__}.__iter__", "do its work in the data set or in collate_fn")
        batches = loader.batch_sampler
        if batches is None:
            raise refused(f"batch_size=None in {name}", "let the data set give single samples")
        if type(batches) is not data.BatchSampler:
            raise refused(
                f"batch_sampler={type(batches).__name__} in {name}",
                "every step has training.globalBatchSize samples, so give batch_size and a sampler",
            )
        initialiser = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
        if initialiser and loader.num_workers and not _only_seeds(initialiser):
            raise refused(
                f"worker_init_fn in {name}",
                "remove it: each sample is seeded, and a data set should open its files when first read",
            )
        dataset, shuffle = _ordered(loader.dataset, batches.sampler, name)
        collate_fn = None if loader.collate_fn is data.default_collate else loader.collate_fn
        return cls(dataset, collate_fn, batches.batch_size, shuffle, batches.drop_last)

    @property
    def length(self) -> int | None:
        try:
            return len(self.dataset)
        except (TypeError, NotImplementedError):
            return None

    def steps_per_epoch(self, accumulation: int, global_batch_size: int) -> int | None:
        """Returns the steps that the script takes in an epoch, which its schedules and intervals count on."""
        if not (length := self.length):
            return None
        in_one_pass = max(global_batch_size // accumulation, 1)
        passes = length // in_one_pass if self.drop_last else math.ceil(length / in_one_pass)
        if not passes:
            raise refused(f"drop_last with {length} samples, which fill no batch,", "remove it, or add data")
        return math.ceil(passes / accumulation)

    def drop_short_batch(self) -> None:
        """Honours `drop_last` for a fixed order. A shuffled set has no samples that are always left out."""
        batches, rest = divmod(self.length or 0, self.batch_size)
        if self.drop_last and self.shuffle is False and batches and rest:
            self.dataset = data.Subset(self.dataset, range(batches * self.batch_size))


def _only_seeds(function: Any) -> bool:
    names = getattr(function, "__name__", ""), *getattr(getattr(function, "__code__", None), "co_names", ())
    return any("seed" in name for name in names) and "dataset" not in names


def _ordered(dataset: Any, sampler: Any, name: str) -> tuple[Any, bool | None]:
    kind = type(sampler)
    if isinstance(dataset, data.IterableDataset):
        return dataset, None
    if kind is data.SubsetRandomSampler:
        return data.Subset(dataset, [int(index) for index in sampler.indices]), True
    if kind is data.DistributedSampler:
        if sampler.num_replicas != 1:
            raise refused(f"a DistributedSampler in {name}", "remove it, since Autostage divides the batch")
        return dataset, sampler.shuffle
    if kind is data.SequentialSampler and len(sampler) == len(dataset):
        return dataset, False
    is_permutation = kind is data.RandomSampler and not sampler.replacement
    if is_permutation and len(sampler) == len(sampler.data_source) == len(dataset):
        return dataset, True
    return _Sampled(dataset, sampler), None


class _Sampled(data.IterableDataset):
    """A map-style data set in the order of the user's sampler."""

    def __init__(self, dataset: Any, sampler: Any) -> None:
        self.dataset, self.sampler = dataset, sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return (self.dataset[index] for index in self.sampler)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)


def with_one_collator(training: LoaderParts, evaluation: LoaderParts | None) -> tuple[Any, Any]:
    """Returns `Training.eval_dataset` and a `Training.collate_fn` that serves both loaders."""
    if evaluation is None or evaluation.collate_fn == training.collate_fn:
        return evaluation and evaluation.dataset, training.collate_fn
    marking = _MarkedStream if evaluation.shuffle is None else _MarkedSet
    return marking(evaluation.dataset), _EitherCollator(training.collate_fn, evaluation.collate_fn)


@dataclass
class _EvaluationSample:
    sample: Any


class _MarkedSet:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> _EvaluationSample:
        return _EvaluationSample(self.dataset[index])


class _MarkedStream:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[_EvaluationSample]:
        return map(_EvaluationSample, self.dataset)


@dataclass
class _EitherCollator:
    for_training: Any
    for_evaluation: Any

    def __call__(self, samples: list[Any]) -> Any:
        if isinstance(samples[0], _EvaluationSample):
            return (self.for_evaluation or data.default_collate)([marked.sample for marked in samples])
        return (self.for_training or data.default_collate)(samples)
