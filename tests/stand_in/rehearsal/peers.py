"""Process groups whose other ranks do not exist. The stand-in's checks and its count of bytes still apply."""

from functools import partial

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Registers the "fake" backend.

from tests.stand_in import collectives, events
from tests.stand_in.rehearsal.kernels import is_large


class AbsentPeers:
    def __init__(self) -> None:
        self.sent_bytes = 0
        start, new_group = dist.init_process_group, dist.new_group
        dist.init_process_group = lambda backend, device_id=None, **options: start("fake", **options)
        dist.new_group = lambda ranks=None, timeout=None, *_, **__: new_group(ranks, timeout)
        dist.ProcessGroup._start_coalescing = dist.ProcessGroup._end_coalescing = lambda *_: _finished([])
        self._library = torch.library.Library("c10d", "IMPL")
        for name, ops in collectives._COLLECTIVES.items():
            for op in (getattr(torch.ops.c10d, each).default for each in ops):
                self._library.impl(op, partial(self._run, name, op), "CUDA", allow_override=True)

    def _run(self, name: str, op, *values):
        call = _Unanswered(name, op, values)
        with events.recording() as recorded:
            result = call.run()
        self.sent_bytes += sum(event.sent_bytes for event in recorded)
        return result


class _Unanswered(collectives._Call):
    def _over_another_backend(self):
        """Every peer seems to have this rank's values, and a message from another stage is zeros."""
        self._check_tensors()
        self._count()
        for output in (output for output in self._outputs if not is_large(output)):
            if self._name == "all_gather":
                own = self._inputs[0].flatten()
                output.view(-1, len(own)).copy_(own.clone())
            elif self._name in ("recv", "reduce_scatter", "scatter", "all_to_all"):
                output.zero_()
        if self._name == "all_to_all" and not any(map(is_large, self._tensors)):
            own = self._parts("input")[self._group.rank()]
            for part in self._parts("output"):
                if len(part) == len(own):
                    part.copy_(own)
        return _finished(self._outputs).boxed()


def _finished(results: list[torch.Tensor]) -> dist.Work:
    work = torch.ops.stand_in.begin_work(results)
    torch.ops.stand_in.end_work(work, None)
    return dist.Work.unbox(work)
