"""Replaces a topology's assumed link speeds with measured ones.

It is here and not in `placement`, because the operator's main process needs it without loading the planner.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from autostage.api.hardware.links import MAX_PRODUCTS, Links
from autostage.api.hardware.topology import BYTES_PER_GIGABIT, Fabric, InnerLinks, Network, Speed, Topology

MEASURED = "Links are costed as `autostage probe` measured them"


def with_links(topology: Topology, links: Links) -> Topology:
    """Returns the topology with the measured speeds. Those of the other device type are ignored, since
    gloo and NCCL get different rates."""
    if links.device_type != topology.device_type:
        return topology
    profile, nodes = links.network_profile, list(topology.nodes)
    for index, node in enumerate(nodes):
        if profile and node.network and node.network.profile == profile:
            nodes[index] = node.model_copy(update={"network": _network(node.network, links.network)})
    over = f" over network profile {profile}" if profile else ""
    note = f"{MEASURED}{over} on {links.measured_at:%Y-%m-%d}."
    # Only a probe without a profile times the links between a node's pods, so its figures take precedence.
    inner = links.inner | topology.inner_links if profile else topology.inner_links | links.inner
    return topology.model_copy(
        update={
            "nodes": nodes,
            "fabric": _fabric(topology.fabric, links),
            "inner_links": inner,
            "notes": [*topology.notes, note],
        }
    )


def slowest(several: Sequence[Links]) -> Links:
    """Combines probes of one kind on different nodes, by taking the worst of each figure."""
    if len(several) == 1:
        return several[0]
    inner = {}
    for product in sorted({product for links in several for product in links.inner}):
        each = [links.inner[product] for links in several if product in links.inner]
        # A ring's rate depends on its number of ranks, so both come from the same probe.
        ring = min(each, key=lambda one: one.ring.bytes_per_second if one.ring else math.inf)
        inner[product] = InnerLinks(
            message=_worst(one.message for one in each),
            ring=ring.ring,
            ring_ranks=ring.ring_ranks,
            between_pods=_worst(one.between_pods for one in each),
        )
    return Links(
        device_type=several[0].device_type,
        network_profile=several[0].network_profile,
        measured_at=min(links.measured_at for links in several),
        network=_worst(links.network for links in several),
        oversubscription=max(filter(None, (links.oversubscription for links in several)), default=None),
        uplink_bytes_per_second=min(
            filter(None, (links.uplink_bytes_per_second for links in several)), default=None
        ),
        zones=_worst(links.zones for links in several),
        inner=dict(islice(inner.items(), MAX_PRODUCTS)),
    )


def _worst(speeds: Iterable[Speed | None]) -> Speed | None:
    if not (known := list(filter(None, speeds))):
        return None
    return Speed(
        bytes_per_second=min(speed.bytes_per_second for speed in known),
        latency_seconds=max(speed.latency_seconds for speed in known),
    )


def _network(network: Network, speed: Speed | None) -> Network:
    if speed is None:
        return network
    return network.model_copy(
        update={
            "gigabits_per_second": speed.bytes_per_second / BYTES_PER_GIGABIT,
            "latency_microseconds": speed.latency_seconds * 1e6,
        }
    )


def _fabric(fabric: Fabric, links: Links) -> Fabric:
    changes: dict[str, Any] = {}
    if links.network_profile is None:
        changes["tcp"] = _network(fabric.tcp, links.network)
    if links.oversubscription:
        changes["oversubscription"] = links.oversubscription
    elif links.network and links.zones:  # Traffic to another zone leaves the rack too.
        slower = max(links.network.bytes_per_second / links.zones.bytes_per_second, 1)
        changes["oversubscription"] = min(fabric.oversubscription, slower)
    # If the probe did not fill the uplink, the declared limit is kept, since a whole rack might reach it.
    if links.uplink_bytes_per_second:
        changes["uplink_gigabits_per_second"] = links.uplink_bytes_per_second / BYTES_PER_GIGABIT
    if links.zones:
        changes["zone_gigabits_per_second"] = links.zones.bytes_per_second / BYTES_PER_GIGABIT
        changes["zone_latency_microseconds"] = links.zones.latency_seconds * 1e6
    return fabric.model_copy(update=changes)
