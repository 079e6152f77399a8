"""Pods that belong to no running attempt: those of one that has ended, orphans, and trace pods with GPUs.

They count against their queue until they have gone.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from datetime import datetime

from autostage.api.resources.job import DeviceType
from autostage.operator.accounting.allocation import Allocation, Amounts
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.accounting.node_table import NodeTable, amounts_of
from autostage.operator.accounting.pod_usage import CountedPod
from autostage.operator.admission.workloads.workload import Workload
from autostage.operator.core.job import QUEUE_LABEL
from autostage.operator.core.objects import Key, Object, dig, is_deleted, owning_job
from autostage.operator.core.requests import UNIT, accelerators_in
from autostage.operator.core.settings import SchedulingSettings
from autostage.operator.nodes.slots import is_aggregator
from autostage.operator.planning.scaling_curve import SHORTEST_STEP_SECONDS
from autostage.operator.scheduler.snapshot import Gang

_OVERDUE_SECONDS = 60


def leftover_gang(
    cluster: ClusterState, key: Key, workload: Workload | None, settings: SchedulingSettings, now: float
) -> Gang | None:
    """Returns a gang that stands for one job's leftover pods. Only orphans may be evicted."""
    job = cluster.jobs.get(key)
    entries = {
        name: one
        for name, one in cluster.pod_usage.gangs[key].items()
        if one.node in cluster.node_table.ready
    }
    stages = {name: entry for name, entry in entries.items() if not is_aggregator(entry.pod)}
    if not stages or not cluster.watches(key[0]):
        return None
    planned = {pod["name"]: pod["devices"] for pod in dig(job, "status", "plan", "pods") or []}
    kind: DeviceType = "gpu" if any(entry.amounts[0] for entry in stages.values()) else "cpu"
    devices_by_node = Counter[str]()
    for name, entry in stages.items():
        cores = max(entry.requests.get("cpu", 0) // UNIT, 1)
        devices_by_node[entry.node or ""] += (
            accelerators_in(entry.requests) if kind == "gpu" else planned.get(name, cores)
        )
    pods = [entry.pod for entry in entries.values()]
    queue = dig(job, "status", "queue") or dig(pods[0], "metadata", "labels", QUEUE_LABEL)
    orphaned = job is None and not any(owning_job(pod) or is_deleted(pod) for pod in pods)
    return Gang(
        None,
        cluster.queues.charged(key[0], queue).quotas[kind],
        amounts_of({}),
        cluster.node_table.zeros,
        quota_per_device=dict(cluster.quotas.quota_per_device(key[0], workload.spec).items())
        if workload and not workload.error
        else {},
        allocation=allocation_of(cluster.node_table, +devices_by_node, 1, entries.values()),
        interruptible_at=0 if orphaned else math.inf,
        grows=False,
        terminating=all(_is_terminating(pod, workload, settings.stop_wait_seconds(job), now) for pod in pods),
    )


def _is_terminating(pod: Object, workload: Workload | None, wait_seconds: int, now: float) -> bool:
    """Whether the pod can be expected to go soon, so that others may plan on its devices."""
    if (due := dig(pod, "metadata", "deletionTimestamp")) is None:
        return workload is not None and not workload.holds_devices
    seconds = datetime.fromisoformat(due).timestamp() - now
    return -_OVERDUE_SECONDS < seconds <= wait_seconds + _OVERDUE_SECONDS


def allocation_of(
    node_table: NodeTable,
    devices_by_node: Mapping[str, int],
    step_seconds: float,
    entries: Collection[CountedPod],
) -> Allocation:
    """Returns a gang's devices, with what its pods really request on each node."""
    taken = dict[int, Amounts]()
    for entry in entries:
        if (node := node_table.index.get(entry.node or "")) is not None:
            taken[node] = taken.get(node, 0) + entry.amounts
    return Allocation(node_table.by_index(devices_by_node), max(step_seconds, SHORTEST_STEP_SECONDS), taken)
