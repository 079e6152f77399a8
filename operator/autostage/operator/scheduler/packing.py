"""Moves gangs that are about to start onto fewer nodes, where their steps are faster."""

from autostage.operator.accounting.allocation import Lot, Option
from autostage.operator.scheduler.assignment import Draft
from autostage.operator.scheduler.node_fit import admits, within
from autostage.operator.scheduler.snapshot import Gang

_MOST_GANGS = 16


def repack(draft: Draft) -> None:
    """Devices were given out a few at a time, which scatters them. This seats the largest gangs first."""
    lots = draft.soon.lots
    starting = (gang for gang in lots if gang.lot is None and not gang.planned)
    largest = sorted(starting, key=lambda gang: -lots[gang].devices)[:_MOST_GANGS]
    before = {gang: lots[gang] for gang in largest}
    if all(len(lot.seats) == 1 for lot in before.values()):
        return
    prompt = {gang for gang in before if gang in draft.now.lots}
    for gang in before:
        draft.give(gang, None)
    for gang, old in before.items():
        lot = draft.seat(gang, _option_of(gang, old), hinted=False)
        if lot is None or (gang in prompt and not admits(gang, lot, *within(gang, [draft.now]))):
            break
        draft.give(gang, lot)
    else:
        if sum(len(lots[gang].seats) - len(old.seats) for gang, old in before.items()) < 0:
            return
    for gang in before:
        draft.give(gang, None)
    for gang in sorted(before, key=lambda gang: gang not in prompt):
        draft.give(gang, before[gang])


def _option_of(gang: Gang, lot: Lot) -> Option:
    """The one that it was seated at, which says on what type of GPU."""
    alike = (one for one in gang.options if one[:2] == (lot.devices, lot.step_seconds))
    return next(one for one in alike if one.nodes is None or one.nodes[list(lot.seats)].all())
