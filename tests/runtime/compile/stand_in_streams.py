"""CUDA's streams and graphs, played on the CPU. Ops run at once, and a log says which a GPU could reorder."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autostage.runtime.torch_private import tree_leaves, written_arguments


@dataclass(eq=False)
class Stream:
    after: set = field(default_factory=set)
    """The kernels that must have finished before the next one on this stream starts."""

    def wait_event(self, event):
        self.after |= event.after


class Event:
    def record(self, stream):
        self.after = set(stream.after)


@dataclass
class _Memory:
    storage: object
    """Held, so that no later tensor gets its address."""
    kept_for: set
    writes: set = field(default_factory=set)
    reads: set = field(default_factory=set)


class Cuda(TorchDispatchMode):
    """Stands in for `torch.cuda`. While it is entered, it checks each kernel against those before it."""

    Stream, Event = Stream, Event

    def __init__(self):
        super().__init__()
        self.home = self._current = Stream()
        self.faults, self.used, self.replays = set(), set(), 0
        self._memory, self._kernels = {}, 0

    def get_sync_debug_mode(self):
        return 0

    def set_sync_debug_mode(self, mode):
        """No op waits here."""

    def current_stream(self):
        return self._current

    @contextmanager
    def stream(self, stream):
        before, self._current = self._current, stream
        yield
        self._current = before

    def keep_for(self, stream, values):
        for memory in self._memories(values, self.home):
            memory.kept_for.add(stream)

    def watching(self, function):
        def watched(*arguments):
            self._memory.clear()
            with self:
                results = function(*arguments)
                self._launch(results, (), ())
            if any(not stream.after <= self.home.after for stream in self.used):
                self.faults.add("a stream is not joined")
            return results

        return watched

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if not op.is_view:
            self._launch((args, kwargs), written_arguments(op, args, kwargs), result)
        return result

    def _launch(self, read, written, made):
        stream = self._current
        self._kernels += 1
        read, written = self._memories(read, self.home), self._memories(written, self.home)
        if any(not m.writes <= stream.after for m in read) or any(
            not m.reads <= stream.after for m in written
        ):
            self.faults.add("a dependency is lost")
        if any(stream not in memory.kept_for for memory in read):
            self.faults.add("memory may be reused while it is read")
        for memory in read:
            memory.reads.add(self._kernels)
        for memory in (*written, *self._memories(made, stream)):
            memory.writes.add(self._kernels)
        stream.after.add(self._kernels)
        self.used.add(stream)

    def _memories(self, values, maker):
        storages = [
            v.untyped_storage() for v in tree_leaves(values) if isinstance(v, torch.Tensor) and v.numel()
        ]
        return [
            self._memory.setdefault(storage.data_ptr(), _Memory(storage, {maker})) for storage in storages
        ]

    def make_graphed_callables(self, function, samples, allow_unused_input):
        """As with torch's, capturing runs the function, and all replays share one set of buffers."""
        outputs = [output.detach().clone() for output in function(*samples)]
        learning = [sample for sample in samples if sample.requires_grad]
        gradients, latest, cuda = {sample: torch.zeros_like(sample) for sample in learning}, [], self

        class Graphed(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *inputs):
                cuda.replays += 1
                for sample, given in zip(samples, inputs, strict=True):
                    if sample.data_ptr() != given.data_ptr():
                        sample.copy_(given)
                with torch.enable_grad():
                    latest[:] = function(*samples)
                return tuple(kept.copy_(new).detach() for kept, new in zip(outputs, latest, strict=True))

            @staticmethod
            def backward(ctx, *given):
                for sample, new in zip(learning, torch.autograd.grad(latest, learning, given), strict=True):
                    gradients[sample].copy_(new)
                return tuple(gradients[s].detach() if s.requires_grad else None for s in samples)

        return Graphed.apply
