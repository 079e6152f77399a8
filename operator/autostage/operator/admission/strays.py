"""Pods that no running attempt accounts for: those that are left of one, orphans, and trace pods with GPUs.

They count for their queue until they have gone.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from datetime import datetime

from autostage.api.resources.job import DeviceType
from autostage.operator.accounting.allocation import Amounts, Lot
from autostage.operator.accounting.cluster_state import Books
from autostage.operator.accounting.node_table import Floor, amounts_of
from autostage.operator.accounting.pod_usage import Entry
from autostage.operator.admission.ticket import Ticket
from autostage.operator.core.job import QUEUE_LABEL
from autostage.operator.core.objects import Key, Object, dig, is_deleted, owning_job
from autostage.operator.core.requests import UNIT, accelerators_in
from autostage.operator.core.settings import Sharing
from autostage.operator.nodes.slots import is_aggregator
from autostage.operator.planning.scaling_curve import SHORTEST_STEP_SECONDS
from autostage.operator.scheduler.snapshot import Gang

_OVERDUE_SECONDS = 60


def stray(books: Books, key: Key, ticket: Ticket | None, sharing: Sharing, now: float) -> Gang | None:
    """Only orphans are `settled`, and so may be evicted."""
    job = books.jobs.get(key)
    entries = {name: one for name, one in books.ledger.gangs[key].items() if one.node in books.floor.ready}
    stages = {name: entry for name, entry in entries.items() if not is_aggregator(entry.pod)}
    if not stages or not books.watches(key[0]):
        return None
    planned = {pod["name"]: pod["devices"] for pod in dig(job, "status", "plan", "pods") or []}
    kind: DeviceType = "gpu" if any(entry.amounts[0] for entry in stages.values()) else "cpu"
    seats = Counter[str]()
    for name, entry in stages.items():
        cores = max(entry.requests.get("cpu", 0) // UNIT, 1)
        seats[entry.node or ""] += (
            accelerators_in(entry.requests) if kind == "gpu" else planned.get(name, cores)
        )
    pods = [entry.pod for entry in entries.values()]
    queue = dig(job, "status", "queue") or dig(pods[0], "metadata", "labels", QUEUE_LABEL)
    orphaned = job is None and not any(owning_job(pod) or is_deleted(pod) for pod in pods)
    return Gang(
        None,
        books.queues.charged(key[0], queue).teams[kind],
        amounts_of({}),
        books.floor.nowhere,
        draws=dict(books.quotas.draws(key[0], ticket.spec).items())
        if ticket and not ticket.turn.fault
        else {},
        lot=lot_of(books.floor, +seats, 1, entries.values()),
        settled=0 if orphaned else math.inf,
        grows=False,
        leaving=all(_is_leaving(pod, ticket, sharing.stop_wait_seconds(job), now) for pod in pods),
    )


def _is_leaving(pod: Object, ticket: Ticket | None, wait_seconds: int, now: float) -> bool:
    if (due := dig(pod, "metadata", "deletionTimestamp")) is None:
        return ticket is not None and not ticket.holds
    seconds = datetime.fromisoformat(due).timestamp() - now
    return -_OVERDUE_SECONDS < seconds <= wait_seconds + _OVERDUE_SECONDS


def lot_of(floor: Floor, seats: Mapping[str, int], step_seconds: float, entries: Collection[Entry]) -> Lot:
    taken = dict[int, Amounts]()
    for entry in entries:
        if (node := floor.index.get(entry.node or "")) is not None:
            taken[node] = taken.get(node, 0) + entry.amounts
    return Lot(floor.seats(seats), max(step_seconds, SHORTEST_STEP_SECONDS), taken)
