"""What each queue's status should say."""

from collections import Counter

from autostage.api.resources.queue import DeviceUsage, GpuTypeUsage, QueueStatus
from autostage.operator.accounting.node_table import Floor
from autostage.operator.accounting.queue_quota import Team
from autostage.operator.accounting.queues import Queue, Queues
from autostage.operator.scheduler.snapshot import Picture
from autostage.operator.scheduler.usage import Room


def queue_statuses(
    queues: Queues, floor: Floor, picture: Picture, waiting: Counter[str | None]
) -> dict[str, QueueStatus]:
    if not queues.named:
        return {}
    room = Room(picture)
    running = Counter(gang.team.name for gang in room.lots if not gang.leaving)
    promised = sum(queue.guaranteed_gpus for queue in queues.named.values())

    def use(team: Team) -> DeviceUsage:
        return DeviceUsage(used=sum(room.usage(team)), borrowed=int(team.borrowed(room.usage(team))))

    return {
        name: QueueStatus(
            gpus=use(queue.teams["gpu"]),
            gpu_types=[
                GpuTypeUsage(product=quota.product, used=used)
                for quota, used in zip(queue.spec.gpu_types, room.usage(queue.teams["gpu"]), strict=False)
            ],
            cpu_devices=use(queue.teams["cpu"]),
            running_jobs=running[name],
            waiting_jobs=waiting[name],
            warnings=_warnings(queue, floor, promised),
        )
        for name, queue in queues.named.items()
    }


def _warnings(queue: Queue, floor: Floor, promised: int) -> list[str]:
    warnings = [
        f"no GPU of the cluster counts as {quota.product}; check the words against nvidia.com/gpu.product"
        for kind, quota in enumerate(queue.spec.gpu_types)
        if kind not in queue.teams["gpu"].kind_of
    ]
    if queue.guaranteed_gpus and promised > floor.gpus:
        warnings.append(f"the queues' guarantees add up to {promised} GPUs, and the cluster has {floor.gpus}")
    return warnings
