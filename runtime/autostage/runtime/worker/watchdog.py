"""Ends a rank whose peer has failed, died or got stuck, and says which peer it was.

Each rank writes a heartbeat to the rendezvous store, and reads those of the next rank and of some
aggregators. The first to find a failure publishes its cause there, the verdict, which all then report.
"""

import json
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from autostage.api.documents.reports import AGGREGATOR_LOST, NCCL_ERROR, PEER_LOST, STOPPED
from autostage.api.errors import UserError
from autostage.runtime.launcher.launcher import AGGREGATOR, RankTask, describe_member
from autostage.runtime.user_code.frames import user_line
from autostage.runtime.worker.rendezvous import connect
from autostage.runtime.worker.stack import main_thread_stack

SILENCE_SECONDS = 60
"""A rank with no heartbeat for this long, or for `peerTimeoutSeconds` if that is less, is dead."""

BEAT_SECONDS = 0.5
# All ranks raise these at the same step, so they are no peer's fault.
_AGREED = (STOPPED, "NonFiniteLoss")
_DATA_FOLDERS = ("/runtime/data/", "/runtime/loader/")


class Watchdog:
    """One rank's heartbeat and its watch over its peers, on background threads."""

    def __init__(self, task: RankTask, end: Callable[[UserError], object]) -> None:
        assert task.assignment.plan
        self._task, self._end, self._ranks = task, end, task.assignment.plan.devices
        self._members = self._ranks + len(task.assignment.plan.exchange.aggregators)
        self._store = connect(task)
        self._stuck_seconds = task.assignment.spec.training.peer_timeout_seconds
        self._silence_seconds = min(SILENCE_SECONDS, self._stuck_seconds)
        self._ticks, self._heard_from_store = 0, time.monotonic()
        self._done = threading.Event()

    def start(self) -> None:
        if self._ranks > 1:
            threading.Thread(target=self._watch, daemon=True).start()
            threading.Thread(target=self._watch_store, daemon=True).start()

    def tick(self) -> None:
        self._ticks += 1

    def finished(self) -> None:
        """Waits until all ranks have finished. Rank 0 serves the store, so it leaves last."""
        self._store.set(f"finished/{self._task.rank}", "")
        self._store.wait([f"finished/{rank}" for rank in range(self._ranks)])
        self._done.set()
        if self._task.rank:
            with suppress(dist.DistError):
                self._store.set(f"left/{self._task.rank}", "")
        else:
            self._store.wait([f"left/{rank}" for rank in range(1, self._ranks)])

    def failed(self, error: UserError) -> UserError:
        """Tells the gang of this rank's own failure, or finds the peer whose failure it follows from."""
        if error.reason in _AGREED:
            self._done.set()
            self._wait_for_the_others()
            return error
        # NCCL has many ways to say that a peer has gone.
        if error.reason in (PEER_LOST, NCCL_ERROR) and (verdict := self._lost_peer()):
            return _lost_member_error(self._publish(verdict), error.details)
        self._done.set()
        self._publish(f"{self._name(self._task.rank)} failed: {error}")
        return error

    def _wait_for_the_others(self) -> None:
        """Waits for all ranks to end, or a peer that is still saving would think this one died."""
        with suppress(dist.DistError):
            self._store.set(f"ending/{self._task.rank}", "")
            deadline = time.monotonic() + self._silence_seconds
            keys = [f"ending/{rank}" for rank in range(self._ranks)]
            while (
                not (self._store.check(keys) or self._store.check(["verdict"]))
                and time.monotonic() < deadline
            ):
                time.sleep(0.05)

    def _lost_peer(self) -> str | None:
        if self._ranks == 1:
            return None
        try:
            before = self._beats()
            time.sleep(3 * BEAT_SECONDS)
            if self._store.check(["verdict"]):
                return self._store.get("verdict").decode()
            silent = [r for r, beat in enumerate(self._beats()) if beat == before[r] and r != self._task.rank]
        except dist.DistError:
            silent = [0]
        return f"{self._name(silent[0])} has died" if silent else None

    def _watch(self) -> None:
        rank = self._task.rank
        # A ring, whatever the plan: each member is watched by exactly one rank.
        watched = [(rank + 1) % self._ranks, *range(self._ranks + rank, self._members, self._ranks)]
        position, moved = None, time.monotonic()
        beats: dict[int, bytes | None] = dict.fromkeys(watched)
        heard = dict.fromkeys(watched, moved)
        try:
            while not self._done.wait(BEAT_SECONDS):
                now, frames = time.monotonic(), main_thread_stack()
                if position != (current := (self._ticks, [(f.filename, f.lineno) for f in frames])):
                    position, moved = current, now
                # A rank that moves is no suspect.
                suspicion = _suspicion(frames) if frames and now - moved > 1 else (0, "")
                self._store.set(f"beat/{rank}", json.dumps([*suspicion, now]))
                for member in watched:
                    if beats[member] != (latest := self._beat(member)):
                        beats[member], heard[member] = latest, now
                quietest = min(watched, key=heard.__getitem__)
                self._heard_from_store = time.monotonic()
                if self._store.check(["verdict"]):
                    self._give_up(self._store.get("verdict").decode())
                elif now - heard[quietest] > self._silence_seconds:
                    self._give_up(self._silent(quietest))
                elif now - moved > self._stuck_seconds + 4 * BEAT_SECONDS:
                    self._give_up(self._stuck())
        except dist.DistError:
            self._give_up(f"{self._name(0)} has died")

    def _watch_store(self) -> None:
        """Ends the rank if the store stops answering. `_watch` cannot, since its call then never returns."""
        while not self._done.wait(BEAT_SECONDS):
            if time.monotonic() - self._heard_from_store > self._silence_seconds + BEAT_SECONDS:
                self._end(UserError(self._silent(0), PEER_LOST))

    def _silent(self, rank: int) -> str:
        return f"{self._name(rank)} has not answered for {self._silence_seconds} s"

    def _stuck(self) -> str:
        reports = [json.loads(beat or '[0, ""]') for beat in self._beats()]
        rank = max(range(self._ranks), key=lambda rank: reports[rank][0])
        return (
            f"{self._name(rank)} is stuck{reports[rank][1]}: the gang made no progress for "
            f"{self._stuck_seconds} s; raise training.peerTimeoutSeconds if it is only slow"
        )

    def _give_up(self, verdict: str) -> None:
        if not self._done.is_set():
            self._end(_lost_member_error(self._publish(verdict)))

    def _publish(self, verdict: str) -> str:
        """Publishes the verdict unless there is one already, and returns the one that stands."""
        with suppress(dist.DistError):
            verdict = self._store.compare_set("verdict", "", verdict).decode()
            if self._task.rank == 0 and self._ranks > 1:
                time.sleep(2 * BEAT_SECONDS)  # The store goes with this process.
        return verdict

    def _beat(self, rank: int) -> bytes | None:
        return self._store.get(f"beat/{rank}") if self._store.check([f"beat/{rank}"]) else None

    def _beats(self) -> list[bytes | None]:
        return [self._beat(rank) for rank in range(self._members)]

    def _name(self, rank: int) -> str:
        return describe_member(self._task.assignment, rank)


def _lost_member_error(verdict: str, details: str = "") -> UserError:
    return UserError(verdict, AGGREGATOR_LOST if verdict.startswith(AGGREGATOR) else PEER_LOST, details)


def _suspicion(frames: list[traceback.FrameSummary]) -> tuple[int, str]:
    """How likely a rank is to be the one that the others wait for, and where it is."""
    innermost = frames[-1].filename
    if "/torch/distributed/" in innermost or innermost.endswith("/watchdog.py"):
        return 0, ""
    where = user_line(frames)
    if any(folder in frame.filename for frame in frames for folder in _DATA_FOLDERS):
        return 3, f" reading data{where}"
    return (2, where) if where else (1, "")
