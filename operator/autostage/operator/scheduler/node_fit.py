"""Finds nodes for a number of devices. The planner may choose better ones later."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

import numpy as np

from autostage.operator.accounting.allocation import Amounts, Lot, Option
from autostage.operator.accounting.queue_quota import Allowance, Counts
from autostage.operator.scheduler.snapshot import Gang
from autostage.operator.scheduler.usage import Room, without


def within(gang: Gang, rooms: Sequence[Room], entitled: bool = False) -> tuple[Counts, Allowance]:
    """What all the rooms have for the gang, its own lot included."""
    with without(gang, rooms):
        devices = reduce(np.minimum, (room.devices_for(gang) for room in rooms))
        if gang.refused is not None and not (rooms[0].free > gang.refused)[gang.reach > 0].any():
            devices = np.zeros_like(devices)
        return devices, reduce(and_, (room.allowance(gang, entitled) for room in rooms))


def admits(gang: Gang, lot: Lot, devices: Counts, allowance: Allowance) -> bool:
    allowance = allowance & allowance
    for node, count in lot.seats.items():
        if count > min(devices[node], allowance.most(kind := gang.team.kind_of[node])):
            return False
        allowance.take(kind, count)
    return True


def seat(
    gang: Gang, option: Option, devices: Counts, allowance: Allowance, aversion: Amounts, hinted: bool = True
) -> Lot | None:
    """On the tightest node that takes all, or else on the roomiest. Less `aversion` goes before both."""
    devices = devices // gang.grain * gang.grain
    devices = devices if option.nodes is None else devices * option.nodes
    if min(devices.sum(), allowance.total) < option.devices:
        return None
    hint = gang.hint if hinted and gang.hint and gang.hint.seats.keys().isdisjoint(gang.shunned) else None
    if hint and hint.devices == option.devices and admits(gang, hint, devices, allowance):
        return Lot(hint.seats, option.step_seconds)
    kind_of, allowance = gang.team.kind_of, allowance & allowance
    most = np.array([allowance.most(kind) for kind in range(len(allowance.by_kind))])[kind_of]
    whole = np.flatnonzero(np.minimum(devices, most) >= option.devices)
    shunned = np.zeros(len(devices), bool)
    shunned[list(gang.shunned)] = True
    whole = whole if gang.single_node else whole[~shunned[whole]]
    if len(whole):
        node = whole[np.lexsort((devices[whole], aversion[whole], shunned[whole]))[0]]
        return Lot({int(node): option.devices}, option.step_seconds)
    if gang.single_node:
        return None
    seats, wanted, nodes = {}, option.devices, np.flatnonzero(devices)
    order = nodes[np.lexsort((-devices[nodes], aversion[nodes], shunned[nodes]))].tolist()
    for place, node in enumerate(order):
        if devices[node] > wanted:  # The rest goes where it fits most tightly, which keeps whole nodes free.
            terms = (aversion[node], shunned[node], kind_of[node])
            alike = (one for one in order[place:] if (aversion[one], shunned[one], kind_of[one]) == terms)
            node = min((one for one in alike if devices[one] >= wanted), key=devices.__getitem__)
        count = int(min(devices[node], wanted, allowance.most(kind_of[node]))) // gang.grain * gang.grain
        if count > 0 and node not in seats:
            seats[node], wanted = count, wanted - count
            allowance.take(kind_of[node], count)
        if not wanted:
            return Lot(seats, option.step_seconds)
    return None


def offer_for(gang: Gang, lot: Lot, devices: Counts, allowance: Allowance) -> Counts:
    """Around the lot, and so that no choice of as many devices goes beyond the allowance."""
    kind_of, offer = gang.team.kind_of, devices.copy()
    offer[list(gang.shunned)] = 0
    for kind in range(len(allowance.by_kind)):
        if allowance.most(kind) < lot.devices:
            offer[kind_of == kind] = 0
    for node, count in lot.seats.items():
        offer[node] = max(offer[node], count)
    return offer
