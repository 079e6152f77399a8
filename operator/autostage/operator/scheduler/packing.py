"""Moves gangs that are about to start onto fewer nodes, where their steps are faster."""

from autostage.operator.accounting.allocation import Allocation, SizeOption
from autostage.operator.scheduler.node_fit import available_for, fits_within
from autostage.operator.scheduler.snapshot import Gang
from autostage.operator.scheduler.tentative_schedule import TentativeSchedule

_MOST_GANGS = 16


def repack(tentative: TentativeSchedule) -> None:
    """Places the starting gangs again, the largest first, and keeps the result if it spans fewer nodes.

    Sizing gives out devices a few at a time, which scatters them.
    """
    allocations = tentative.eventual.allocations
    starting = (
        gang for gang in allocations if gang.allocation is None and gang not in tentative.keeping_plan
    )
    largest = sorted(starting, key=lambda gang: -allocations[gang].devices)[:_MOST_GANGS]
    before = {gang: allocations[gang] for gang in largest}
    if all(len(allocation.devices_by_node) == 1 for allocation in before.values()):
        return
    prompt = {gang for gang in before if gang in tentative.immediate.allocations}
    for gang in before:
        tentative.assign(gang, None)
    for gang, old in before.items():
        allocation = tentative.find_allocation(gang, _option_of(gang, old), prefer=False)
        if allocation is None or (
            gang in prompt and not fits_within(gang, allocation, *available_for(gang, [tentative.immediate]))
        ):
            break
        tentative.assign(gang, allocation)
    else:
        if (
            sum(
                len(allocations[gang].devices_by_node) - len(old.devices_by_node)
                for gang, old in before.items()
            )
            < 0
        ):
            return
    for gang in before:
        tentative.assign(gang, None)
    for gang in sorted(before, key=lambda gang: gang not in prompt):
        tentative.assign(gang, before[gang])


def _option_of(gang: Gang, allocation: Allocation) -> SizeOption:
    """Returns the option from which the allocation was made, which says what type of GPU it needs."""
    alike = (one for one in gang.options if one[:2] == (allocation.devices, allocation.step_seconds))
    return next(
        one for one in alike if one.nodes is None or one.nodes[list(allocation.devices_by_node)].all()
    )
