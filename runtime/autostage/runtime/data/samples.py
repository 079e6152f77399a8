"""One endless, seeded order of samples for map-style and iterable data sets alike."""

import copy
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.cuda.host_only import on_host
from autostage.runtime.data.batch import Batch
from autostage.runtime.data.owned_state import OwnedState, same_sample
from autostage.runtime.data.single_process import as_one_process
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import as_user_error, blame_user
from autostage.runtime.user_code.plain_numbers import HeldNumber
from autostage.runtime.user_code.seeding import HostRandomState, seed_host, seeded_entropy, stable_hash

HOW_TO_PAD = (
    "pad every sample to one length, in the data set or in Training.collate_fn "
    "(with a tokenizer: padding='max_length', truncation=True)"
)
INSPECTED_SAMPLES = 256
_DETERMINISTIC_TYPES = (list, tuple, range, TensorDataset)
_SEED_STRIDE = 0x9E3779B1
"""Odd, so that no two of 2**32 positions share a seed."""


class SampleStream:
    """A data set as an endless stream, where a position holds one sample in every process and plan.

    Most map-style sets are read at any position, with every generator seeded for it. The others, and
    iterables, are *sequential*: they are read from their start, as a plain loop would read them.
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: Any,
        seed: int,
        shuffle: bool = False,
        group_size: int | None = None,
        training_stream: "SampleStream | None" = None,
    ) -> None:
        """`group_size` is how many samples a plain loop collates at once.

        An evaluation set gets the training set as `training_stream`.
        """
        self.dataset, self.collate_fn, self.seed, self.shuffle = dataset, collate_fn, seed, shuffle
        # Hugging Face's streaming data sets have __getitem__ too, but no length.
        self.map_style = (
            not isinstance(dataset, IterableDataset)
            and hasattr(dataset, "__getitem__")
            and hasattr(dataset, "__len__")
        )
        if isinstance(dataset, torch.utils.data.DataLoader):
            raise UserError(
                "Training takes the data set, not a DataLoader; pass loader.dataset", "InvalidData"
            )
        if not self.map_style and (isinstance(dataset, Iterator) or not hasattr(dataset, "__iter__")):
            raise UserError(
                f"a data set needs __getitem__ and __len__, or an __iter__ that can start again; "
                f"{type(dataset).__name__} has neither",
                "InvalidData",
            )
        if self.map_style and self.length == 0:
            raise UserError("the data set is empty", "InvalidData")
        self.group_size, self._training_stream = group_size, training_stream
        self._initial_state = self._reading_state = self._state(only_generators=True)
        self._collate_state = OwnedState(collate_fn, only_generators=True)
        self._at_start: OwnedState | None = None
        self._epoch_length: int | None = None
        self._iterator: Iterator[Any] | None = None
        self._position = self._collated = 0
        self._random: HostRandomState | None = None
        self.changed_by_training: list[HeldNumber] = []
        """The data set's numbers that a hook may change, as for a curriculum.

        A loader worker's copy would not follow.
        """
        self._head: list[Any] = []
        """The first samples of a stream that cannot be rewound."""

    @cached_property
    def length(self) -> int | None:
        """The number of samples in an epoch, or None if the data set does not say."""
        with _calling("the data set's __len__"):
            try:
                return len(self.dataset)
            except (TypeError, NotImplementedError):
                if self.map_style:
                    raise
                return None

    @cached_property
    def sequential(self) -> bool:
        """Whether the data set must be read in order from its start.

        Owned generators force that only without shuffling. With it, a plain loop has no single result to
        match, so they may be seeded for each sample.
        """
        if (
            not self.map_style
            or not self._initial_state.only_files
            or (self._initial_state.generators and not self.shuffle)
        ):
            return True
        if type(self.dataset) in _DETERMINISTIC_TYPES:
            return False
        before = self._state()
        with _calling("reading the data set"):
            sequential = self._reads_depend_on_each_other()
        if sequential:
            before.restore()
        return sequential

    @property
    def collates_apart(self) -> bool:
        """Whether the collate_fn says that it may get each micro-batch alone, which spares it padding."""
        return getattr(self.collate_fn, "collates_apart", False) is True

    @property
    def is_under_way(self) -> bool:
        """Whether this process has started an iterable's iterator."""
        return not self.map_style and self._iterator is not None

    @property
    def generator_digest(self) -> str:
        """A digest of the data set's own generators, as the entrypoint left them."""
        return self._initial_state.digest

    def take(self, start: int, size: int) -> list[Any]:
        """Returns `size` samples from position `start` on."""
        if self.sequential:
            return self._stream(start, size)
        # Seeding takes several times as long as such a look-up.
        if type(self.dataset) in _DETERMINISTIC_TYPES:
            return [self.dataset[self._index(position)] for position in range(start, start + size)]
        with _calling("reading the data set"):
            return [self._read(self._index(p), p) for p in range(start, start + size)]

    def batch(self, start: int, size: int) -> Batch:
        """Returns a training batch.

        Unlike `collate`, it lets a collate_fn's generators run on between batches.
        """
        if not (self._collates_in_order and size == self.group_size):
            return self.collate(self.take(start, size), start)
        self._forget_uncollated()
        samples, self._collated = self.take(start, size), start + size
        return self._collate(samples, start)

    def skip_toward(self, position: int, seconds: float) -> bool:
        """Advances a sequential set for about `seconds`. Returns whether it has reached `position`."""
        deadline, size = time.monotonic() + seconds, self.group_size or 64
        self._forget_uncollated()
        while self.sequential and self._position < position and time.monotonic() < deadline:
            self._stream(min(self._position + size, position), 0)
        return not self.sequential or self._position >= position

    def one_pass(self, limit: int | None = None) -> Iterator[Any]:
        """Yields each sample once, in order. With a limit, a map-style set is sampled at even distances.

        It gives the same samples each time, and training reads on as if it had not happened.

        A map-style set may list its longest and shortest samples as `extreme_indices`. A limited pass then
        starts with those. So does a whole pass over the training set, which only looks for them, and ends.
        """
        if self._initial_state.has_iterator and self._training_stream is None and self.sequential:
            for position in islice(count(), min(filter(None, (limit, self.length)), default=None)):
                taken = self._stream(position, 1)
                if position == self._epoch_length:
                    return
                yield taken[0]
            return
        with self._from_initial_state():
            samples = self._pass(limit)
            seed_host(stable_hash(self.seed, "stream", *self._purpose))
            state = None
            while True:
                with _calling("reading the data set"):
                    if state:
                        state.restore()
                    taken = list(islice(samples, 1))
                    state = None if self.map_style else HostRandomState.current()
                if not taken:
                    return
                yield taken[0]

    def collate(self, samples: list[Any], position: int = 0) -> Batch:
        """Collates samples into a batch. The collate_fn's random draws depend on `position` alone."""
        restore_generators = self._collate_state.save_generators()
        self._collate_state.reseed(stable_hash(self.seed, "collate", position, *self._purpose))
        try:
            return self._collate(samples, position)
        finally:
            restore_generators()

    def _collate(self, samples: list[Any], position: int) -> Batch:
        if self.collate_fn is not None:
            seed_host(stable_hash(self.seed, "collate", position, *self._purpose))
            with _calling("Training.collate_fn"):
                # A sample may be collated several times, and a collate_fn may pop its label.
                return Batch.of(self.collate_fn([dict(s) if type(s) is dict else s for s in samples]))
        try:
            return Batch.of(default_collate(samples))
        except (RuntimeError, TypeError) as error:
            problem = as_user_error(error, "stacking samples into a batch")
            remedy = HOW_TO_PAD if "size" in str(error) else "return tensors, or set Training.collate_fn"
            raise UserError(f"{problem}; {remedy}", "InvalidData") from error

    @property
    def _purpose(self) -> tuple[str, ...]:
        return () if self._training_stream is None else ("evaluation",)

    @property
    def _collates_in_order(self) -> bool:
        return bool(self._collate_state.generators) and self.sequential

    def _forget_uncollated(self) -> None:
        """Restarts the stream if samples were taken without collating, so the collate_fn's generators lag."""
        if (
            self._collates_in_order
            and self._position != self._collated
            and not self._initial_state.has_iterator
        ):
            self._iterator, self._position = None, 0

    def _replays_batch(self, position: int) -> bool:
        size = self.group_size
        whole = size is not None and self._position % size == 0 and self._position + size <= position
        return whole and self._collates_in_order

    def _index(self, position: int) -> int:
        assert self.length
        epoch, index = divmod(position, self.length)
        if self.shuffle:
            return int(_permutation(self.length, stable_hash(self.seed, "epoch", epoch))[index])
        return index

    def _seed_sample(self, position: int) -> int:
        """Seeds the host for one sample. Evaluation counts down and training up, so they share no seed."""
        place = position if self._training_stream is None else -1 - position
        seed_host(seed := (stable_hash(self.seed, "sample") + place * _SEED_STRIDE) % 2**32)
        return seed

    def _read(self, index: int, position: int) -> Any:
        seed = self._seed_sample(position)
        if not self.sequential:
            self._reading_state.reseed(seed)
        return self.dataset[index]

    def _state(self, only_generators: bool = False) -> OwnedState:
        dataset = None if type(self.dataset) in _DETERMINISTIC_TYPES else self.dataset
        return OwnedState(dataset, self.collate_fn, only_generators=only_generators)

    def _reads_depend_on_each_other(self) -> bool:
        def read() -> Any:
            self._reading_state.reseed(self._seed_sample(0))
            return self.dataset[0]

        first = read()
        self._reading_state = self._state(only_generators=True)  # The first read may have made one.
        if self._reading_state.generators:
            if not self.shuffle:
                return True
            first = read()
        if (is_same := same_sample(first, read())) is not False:
            return is_same is None
        # A cursor or a counter can be replayed. Noise from elsewhere cannot, and needs no order.
        state, first = self._state(), read()
        state.restore()
        return self._initial_state.has_iterator or same_sample(first, read()) is not False

    @contextmanager
    def _from_initial_state(self) -> Iterator[None]:
        """Runs the body with the generators as the entrypoint left them, then restores the present state."""
        if not self.sequential:
            yield
            return
        present = self._state()
        self._initial_state.restore()
        # A generator that they share would otherwise draw training's first samples again.
        if self._training_stream:
            shared = self._training_stream._state(only_generators=True).generators
            self._initial_state.reseed(stable_hash(self.seed, "evaluation"), only=shared)
        try:
            yield
        finally:
            present.restore()

    def _pass(self, limit: int | None) -> Iterator[Any]:
        if not self.map_style:
            yield from islice(self.dataset, limit)
            return
        length = len(self.dataset)
        wanted = min(length, limit or length)
        indices: Iterable[int] = (i * length // wanted for i in range(wanted))
        if extremes := getattr(self.dataset, "extreme_indices", None):
            if limit:
                indices = list(dict.fromkeys([*extremes, *indices]))[:limit]
            elif self._training_stream is None:
                indices = extremes
        for index in indices:
            yield self._read(index, index)

    def _stream(self, start: int, size: int) -> list[Any]:
        """Reads a sequential set. It has its own random state, so skipping to `start` replays it exactly."""
        if self._iterator and start < self._position == len(self._head):
            kept = copy.deepcopy(self._head[start : start + size])
            return kept + self._stream(self._position, size - len(kept))
        if self._iterator is None or start < self._position:
            if self._at_start:
                self._at_start.restore()
            self._at_start = self._at_start or self._state()
            seed_host(stable_hash(self.seed, "stream"))
            self._iterator, self._position, self._random = self._epochs(), 0, HostRandomState.current()
            self._head, self._collated = [], 0
        while self._replays_batch(start):
            assert self.group_size
            self.batch(self._position, self.group_size)
        assert self._random
        with _calling("reading the data set"):
            self._random.restore()
            skip = start - self._position
            samples = list(islice(self._iterator, skip, skip + size))
        if (
            self._initial_state.has_iterator
            and start == len(self._head)
            and start + size <= INSPECTED_SAMPLES
        ):
            self._head += copy.deepcopy(samples)
        self._position, self._random = start + size, HostRandomState.current()
        return samples

    def _epochs(self) -> Iterator[Any]:
        if self.map_style:
            yield from (self._read(self._index(position), position) for position in count())
        for epoch in count():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            served = 0
            for sample in self.dataset:
                served += 1
                yield sample
            self._epoch_length = self._epoch_length or served
            if not served:
                raise UserError(f"the data set gave no samples in epoch {epoch + 1}", "InvalidData")


@contextmanager
def _calling(doing: str) -> Iterator[None]:
    with blame_user(doing), on_host(), as_one_process(), seeded_entropy():
        yield


@lru_cache(maxsize=2)
def _permutation(length: int, seed: int) -> torch.Tensor:
    dtype = torch.int32 if length < 2**31 else torch.int64  # The order is the same in either.
    return torch.randperm(length, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def _samples_of(training: Training, settings: TrainingSettings) -> tuple[SampleStream, SampleStream | None]:
    """Returns the training and evaluation streams.

    They are made once, and both before either is read, since they record the generators' first states.
    """
    collate_fn, seed = training.collate_fn, settings.seed
    size = settings.micro_batch_size or settings.global_batch_size
    key = (id(training.dataset), id(training.eval_dataset), id(collate_fn), seed, settings.shuffle, size)
    made = vars(training).setdefault("_samples", {})
    if key not in made:
        trained, evaluated = SampleStream(training.dataset, collate_fn, seed, settings.shuffle, size), None
        if training.eval_dataset is not None:
            evaluated = SampleStream(
                training.eval_dataset, collate_fn, seed, False, size, training_stream=trained
            )
        made[key] = trained, evaluated
    return made[key]


def all_samples(training: Training, settings: TrainingSettings) -> list[SampleStream]:
    return list(filter(None, _samples_of(training, settings)))


def training_samples(training: Training, settings: TrainingSettings) -> SampleStream:
    return _samples_of(training, settings)[0]


def evaluation_samples(training: Training, settings: TrainingSettings) -> SampleStream:
    samples = _samples_of(training, settings)[1]
    assert samples
    return samples
