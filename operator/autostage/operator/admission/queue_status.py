"""Works out each AutoParallelQueue's status from a cycle's snapshot."""

from collections import Counter

from autostage.api.resources.queue import DeviceUsage, GpuTypeUsage, QueueStatus
from autostage.operator.accounting.node_table import NodeTable
from autostage.operator.accounting.queue_quota import QueueQuota
from autostage.operator.accounting.queues import Queue, Queues
from autostage.operator.scheduler.capacity import Capacity
from autostage.operator.scheduler.snapshot import Snapshot


def queue_statuses(
    queues: Queues, node_table: NodeTable, snapshot: Snapshot, waiting: Counter[str | None]
) -> dict[str, QueueStatus]:
    if not queues.named:
        return {}
    capacity = Capacity(snapshot)
    running = Counter(gang.queue.name for gang in capacity.allocations if not gang.terminating)
    promised = sum(queue.guaranteed_gpus for queue in queues.named.values())

    def use(quota: QueueQuota) -> DeviceUsage:
        return DeviceUsage(
            used=sum(capacity.usage(quota)), borrowed=int(quota.borrowed(capacity.usage(quota)))
        )

    return {
        name: QueueStatus(
            gpus=use(queue.quotas["gpu"]),
            gpu_types=[
                GpuTypeUsage(product=quota.product, used=used)
                for quota, used in zip(
                    queue.spec.gpu_types, capacity.usage(queue.quotas["gpu"]), strict=False
                )
            ],
            cpu_devices=use(queue.quotas["cpu"]),
            running_jobs=running[name],
            waiting_jobs=waiting[name],
            warnings=_warnings(queue, node_table, promised),
        )
        for name, queue in queues.named.items()
    }


def _warnings(queue: Queue, node_table: NodeTable, promised: int) -> list[str]:
    warnings = [
        f"no GPU of the cluster counts as {quota.product}; check the words against nvidia.com/gpu.product"
        for kind, quota in enumerate(queue.spec.gpu_types)
        if kind not in queue.quotas["gpu"].kind_of
    ]
    if queue.guaranteed_gpus and promised > node_table.gpus:
        warnings.append(
            f"the queues' guarantees add up to {promised} GPUs, and the cluster has {node_table.gpus}"
        )
    return warnings
