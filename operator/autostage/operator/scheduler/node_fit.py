"""Finds nodes for a number of devices. The planner may choose better ones later."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

import numpy as np

from autostage.operator.accounting.allocation import Allocation, Amounts, SizeOption
from autostage.operator.accounting.queue_quota import Allowance, NodeCounts
from autostage.operator.scheduler.capacity import Capacity, without
from autostage.operator.scheduler.snapshot import Gang


def available_for(
    gang: Gang, capacities: Sequence[Capacity], entitled: bool = False
) -> tuple[NodeCounts, Allowance]:
    """Returns the devices on each node and the quota that the gang has in all the capacities.

    Its own allocation counts as free.
    """
    with without(gang, capacities):
        devices = reduce(np.minimum, (capacity.devices_for(gang) for capacity in capacities))
        if (
            gang.free_at_no_fit is not None
            and not (capacities[0].free > gang.free_at_no_fit)[gang.eligible > 0].any()
        ):
            devices = np.zeros_like(devices)
        return devices, reduce(and_, (capacity.allowance(gang, entitled) for capacity in capacities))


def fits_within(gang: Gang, allocation: Allocation, devices: NodeCounts, allowance: Allowance) -> bool:
    """Whether the allocation stays within those devices and that quota."""
    allowance = allowance & allowance
    for node, count in allocation.devices_by_node.items():
        if count > min(devices[node], allowance.most(kind := gang.queue.kind_of[node])):
            return False
        allowance.take(kind, count)
    return True


def find_allocation(
    gang: Gang,
    option: SizeOption,
    devices: NodeCounts,
    allowance: Allowance,
    contention: Amounts,
    prefer: bool = True,
) -> Allocation | None:
    """Places the gang on the fullest node that takes all of it, or else on the emptiest nodes.

    Its preferred allocation comes first if it fits. Nodes with less `contention` go before others.
    """
    devices = devices // gang.node_multiple * gang.node_multiple
    devices = devices if option.nodes is None else devices * option.nodes
    if min(devices.sum(), allowance.total) < option.devices:
        return None
    preferred = (
        gang.preferred
        if prefer and gang.preferred and gang.preferred.devices_by_node.keys().isdisjoint(gang.avoided_nodes)
        else None
    )
    if preferred and preferred.devices == option.devices and fits_within(gang, preferred, devices, allowance):
        return Allocation(preferred.devices_by_node, option.step_seconds)
    kind_of, allowance = gang.queue.kind_of, allowance & allowance
    most = np.array([allowance.most(kind) for kind in range(len(allowance.by_kind))])[kind_of]
    whole = np.flatnonzero(np.minimum(devices, most) >= option.devices)
    avoided_nodes = np.zeros(len(devices), bool)
    avoided_nodes[list(gang.avoided_nodes)] = True
    whole = whole if gang.single_node else whole[~avoided_nodes[whole]]
    if len(whole):
        node = whole[np.lexsort((devices[whole], contention[whole], avoided_nodes[whole]))[0]]
        return Allocation({int(node): option.devices}, option.step_seconds)
    if gang.single_node:
        return None
    devices_by_node, wanted, nodes = {}, option.devices, np.flatnonzero(devices)
    order = nodes[np.lexsort((-devices[nodes], contention[nodes], avoided_nodes[nodes]))].tolist()
    for place, node in enumerate(order):
        if devices[node] > wanted:  # The rest goes where it fits most tightly, which keeps whole nodes free.
            terms = (contention[node], avoided_nodes[node], kind_of[node])
            alike = (
                one for one in order[place:] if (contention[one], avoided_nodes[one], kind_of[one]) == terms
            )
            node = min((one for one in alike if devices[one] >= wanted), key=devices.__getitem__)
        count = (
            int(min(devices[node], wanted, allowance.most(kind_of[node])))
            // gang.node_multiple
            * gang.node_multiple
        )
        if count > 0 and node not in devices_by_node:
            devices_by_node[node], wanted = count, wanted - count
            allowance.take(kind_of[node], count)
        if not wanted:
            return Allocation(devices_by_node, option.step_seconds)
    return None


def candidate_nodes(
    gang: Gang, allocation: Allocation, devices: NodeCounts, allowance: Allowance
) -> NodeCounts:
    """Returns the devices that the planner may choose from: the allocation and other free ones.

    No choice of as many devices among them exceeds the allowance.
    """
    kind_of, offer = gang.queue.kind_of, devices.copy()
    offer[list(gang.avoided_nodes)] = 0
    for kind in range(len(allowance.by_kind)):
        if allowance.most(kind) < allocation.devices:
            offer[kind_of == kind] = 0
    for node, count in allocation.devices_by_node.items():
        offer[node] = max(offer[node], count)
    return offer
