"""The part of the cluster that a plan uses, so that it can be drawn once the cluster is out of reach."""

from autostage.api.documents.plan import Plan, PlannedNode, StageLink
from autostage.api.schedule.transfer_order import sources_of
from autostage.placement.mapping.device_mapping import DeviceMapping


def nodes_of(mapping: DeviceMapping) -> list[PlannedNode]:
    return [
        PlannedNode(
            name=machine.node.name,
            zone=machine.node.zone,
            switches=machine.node.switches,
            device=machine.device.name,
            device_memory_bytes=machine.device.memory_bytes,
            free_devices=machine.node.free_devices,
        )
        for machine in mapping.ranks_on
    ]


def links_of(plan: Plan, mapping: DeviceMapping) -> list[StageLink]:
    pairs = {
        (plan.chunks[source.chunk].stage, reader.stage)
        for reader, sources in zip(plan.chunks, sources_of(plan), strict=True)
        for source in sources
    }
    return [
        StageLink(sender=sender, receiver=receiver, **mapping.hop(sender, receiver).link._asdict())
        for sender, receiver in sorted(pairs)
        if sender != receiver
    ]
