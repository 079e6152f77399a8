"""Lets replicas of a model without a graph exchange values in a pass, though their branches may differ."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from autostage.api.errors import UserError
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.division.exchange.mean_sites import mismatch
from autostage.runtime.model.masked_means import UNGUARDED, MeanCall, user_lines
from autostage.runtime.timing.clock import Activity
from autostage.runtime.user_code.seeding import stable_hash

_MEAN, _NORM, _END = range(3)
_DEPTH = 24


def cannot_divide(cause: str) -> UserError:
    return UserError(
        f"the batch cannot be divided after all: {cause}. Training stopped before this step changed any "
        "weight; set training.microBatchSize to the number of samples that one pass should see, or pin "
        "parallelism.replicas and microbatches to 1",
        "CoupledLoss",
    )


class Lockstep:
    """Matches the masked means and BatchNorm calls of replicas that may take different branches.

    At each such call the replicas exchange their call sites. Those at the earliest site go on, and the others
    wait for them.
    """

    def __init__(self, parallel: ParallelContext, plain_means: Collection[int], weight: float) -> None:
        """`weight` is what this replica's loss will be multiplied by, beside the average over replicas."""
        self._parallel, self._plain, self._weight = parallel, plain_means, weight
        self._calls: list[list[MeanCall]] | None = None

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        self._calls = calls = [list[MeanCall]() for _ in range(self._parallel.plan.replicas)]
        try:
            yield
            self._wait_at(_END, MeanCall(0, torch.zeros(())))
        finally:
            self._calls = None
        if cause := mismatch(calls, self._plain):
            raise cannot_divide(cause)

    def weigh(self, call: MeanCall) -> float | None:
        if call.site in self._plain:
            return None
        total = self._wait_at(_MEAN, call)
        return self._parallel.plan.replicas / self._weight * float(call.guard.reciprocal(total))

    def before_norm(self) -> None:
        if self._calls is not None:  # Else the pass is being recomputed, and the replicas have agreed.
            lines, where = user_lines()
            self._wait_at(_NORM, MeanCall(0, torch.zeros(()), lines=lines, where=where))

    def _wait_at(self, kind: int, call: MeanCall) -> float:
        """Waits until this call is the earliest.

        Returns the sum of the counts of all replicas that are at it.
        """
        assert self._calls is not None
        lines = (
            call.lines if len(call.lines) < _DEPTH else (*call.lines[: _DEPTH - 2], stable_hash(call.lines))
        )
        place = [kind, call.repeat, *lines, *[0] * (_DEPTH - len(lines))]
        own = torch.tensor([*place, call.branches, float(call.count)], dtype=torch.float64)
        while True:
            rows = [torch.empty_like(own) for _ in self._calls]
            with self._parallel.clock.doing(Activity.IDLE):
                dist.all_gather(rows, own, group=self._parallel.host_group)
            everyone = {replica: row.tolist() for replica, row in enumerate(rows)}
            first = min(row[:-2] for row in everyone.values())
            meeting = {replica: row for replica, row in everyone.items() if row[:-2] == first}
            if first[0] == _NORM and len(meeting) < len(everyone):
                raise cannot_divide(f"the samples decide which BatchNorm layers run{call.where}")
            if first[0] == _MEAN:
                self._record(meeting, call.where if first == place else "")
            if first == place:
                return sum(row[-1] for row in meeting.values())

    def _record(self, meeting: dict[int, list[float]], where: str) -> None:
        assert self._calls is not None
        earlier = {call.key for calls in self._calls for call in calls}
        for replica, (_, repeat, *lines, branches, count) in meeting.items():
            call = MeanCall(
                0, torch.tensor(count), UNGUARDED, tuple(map(int, lines)), int(repeat), int(branches), where
            )
            if call.key in earlier:
                raise cannot_divide(f"the samples decide in which order the loss takes its means{where}")
            self._calls[replica].append(call)
