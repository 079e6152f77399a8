"""One endless, seeded order of samples for map-style and iterable data sets alike."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import count, islice
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from autostage.api.errors import UserError
from autostage.api.job import TrainingSettings
from autostage.runtime.cuda.host_view import on_host
from autostage.runtime.data.batch import Batch
from autostage.runtime.seeding import HostRandomState, derive, seed_host
from autostage.runtime.training import Training
from autostage.runtime.user_code import as_user_error, blame_user, is_user_file

HOW_TO_PAD = (
    "pad every sample to one length, in the data set or in Training.collate_fn "
    "(with a tokenizer: padding='max_length', truncation=True)"
)
_DRAW_NOTHING = (list, tuple, TensorDataset)


class Samples:
    """Position p of the stream is the same sample in every process and under every plan."""

    def __init__(self, dataset: Any, collate_fn: Any, seed: int, shuffle: bool = False) -> None:
        self.dataset, self.collate_fn, self.seed, self.shuffle = dataset, collate_fn, seed, shuffle
        # Hugging Face's streaming data sets have __getitem__ too, but no length.
        self.indexed = (
            not isinstance(dataset, IterableDataset)
            and hasattr(dataset, "__getitem__")
            and hasattr(dataset, "__len__")
        )
        if isinstance(dataset, torch.utils.data.DataLoader):
            raise UserError(
                "Training takes the data set, not a DataLoader; pass loader.dataset", "InvalidData"
            )
        if not self.indexed and (isinstance(dataset, Iterator) or not hasattr(dataset, "__iter__")):
            raise UserError(
                f"a data set needs __getitem__ and __len__, or an __iter__ that can start again; "
                f"{type(dataset).__name__} has neither",
                "InvalidData",
            )
        if self.indexed and len(dataset) == 0:
            raise UserError("the data set is empty", "InvalidData")
        self._iterator: Iterator[Any] | None = None
        self._position = 0
        self._random: HostRandomState | None = None

    def take(self, start: int, size: int) -> list[Any]:
        with blame_user("reading the data set"), on_host():
            if self.indexed:
                return [self._at(position) for position in range(start, start + size)]
            with _as_one_process():
                return self._stream(start, size)

    def skip_toward(self, position: int, seconds: float) -> bool:
        """Reads an iterable on for about that long. Returns whether it has got to `position`."""
        deadline = time.monotonic() + seconds
        while not self.indexed and self._position < position and time.monotonic() < deadline:
            self.take(self._position, min(64, position - self._position))
        return self.indexed or self._position >= position

    def one_pass(self, limit: int | None = None) -> Iterator[Any]:
        """Each sample once, in order; with a limit, a map-style set is sampled at even distances."""
        with blame_user("reading the data set"):
            if not self.indexed:
                seed_host(derive(self.seed, "stream"))
                with _as_one_process(), on_host():
                    samples = islice(self.dataset, limit)
                while True:
                    with _as_one_process(), on_host():
                        taken = list(islice(samples, 1))
                    if not taken:
                        return
                    yield taken[0]
            length = len(self.dataset)
            wanted = min(length, limit or length)
            for index in (i * length // wanted for i in range(wanted)):
                seed_host(derive(self.seed, "sample", index))
                with on_host():
                    sample = self.dataset[index]
                yield sample

    def collate(self, samples: list[Any], position: int = 0) -> Batch:
        if self.collate_fn is not None:
            seed_host(derive(self.seed, "collate", position))
            with blame_user("Training.collate_fn"), on_host():
                return Batch.of(self.collate_fn(samples))
        try:
            return Batch.of(default_collate(samples))
        except (RuntimeError, TypeError) as error:
            problem = as_user_error(error, "stacking samples into a batch")
            remedy = HOW_TO_PAD if "size" in str(error) else "return tensors, or set Training.collate_fn"
            raise UserError(f"{problem}; {remedy}", "InvalidData") from error

    def _at(self, position: int) -> Any:
        epoch, index = divmod(position, len(self.dataset))
        if self.shuffle:
            index = int(_permutation(len(self.dataset), derive(self.seed, "epoch", epoch))[index])
        if type(self.dataset) not in _DRAW_NOTHING:  # Seeding takes several times as long as such a look-up.
            seed_host(derive(self.seed, "sample", position))
        return self.dataset[index]

    def _stream(self, start: int, size: int) -> list[Any]:
        """An iterable keeps a random state of its own, so skipping to `start` replays it exactly."""
        if self._iterator is None or self._random is None or start < self._position:
            self._iterator, self._position = self._epochs(), 0
            seed_host(derive(self.seed, "stream"))
        else:
            self._random.restore()
        skip = start - self._position
        samples = list(islice(self._iterator, skip, skip + size))
        self._position, self._random = start + size, HostRandomState.current()
        return samples

    def _epochs(self) -> Iterator[Any]:
        for epoch in count():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            empty = True
            for sample in self.dataset:
                empty = False
                yield sample
            if empty:
                raise UserError(f"the data set gave no samples in epoch {epoch + 1}", "InvalidData")


@contextmanager
def _as_one_process() -> Iterator[None]:
    """An iterable that shards itself by rank would be sharded a second time here, and lose samples."""

    def for_user_code(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
        # torch itself may be saving a checkpoint in another thread, and needs the truth.
        return lambda *a, **k: answer if is_user_file(sys._getframe(1).f_code.co_filename) else real(*a, **k)

    answers = {"is_initialized": False, "get_rank": 0, "get_world_size": 1}
    with patch.multiple(dist, **{n: for_user_code(getattr(dist, n), a) for n, a in answers.items()}):  # type: ignore[call-overload]
        yield


@lru_cache(maxsize=2)
def _permutation(length: int, seed: int) -> torch.Tensor:
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed))


def training_samples(training: Training, settings: TrainingSettings) -> Samples:
    return Samples(training.dataset, training.collate_fn, settings.seed, settings.shuffle)


def evaluation_samples(training: Training, settings: TrainingSettings) -> Samples:
    return Samples(training.eval_dataset, training.collate_fn, settings.seed)
