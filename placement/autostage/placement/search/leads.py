"""Seats each shape that could win, and ranks the results before any cuts are tried."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from autostage.placement.search.budget import Budget
from autostage.placement.search.candidate import Candidate
from autostage.placement.search.forecast import Forecast, Forecaster, usual_slack
from autostage.placement.search.preference import Preference
from autostage.placement.search.problem import Problem
from autostage.placement.search.shapes import Shape
from autostage.placement.seating.layouts import Layout
from autostage.placement.seating.pools import Pool

_HOPELESS = 1.1
"""Whatever is this much worse at best than a plan in hand is skipped. A split by hand may be that far off."""
_PROMISING = 0.97
_LAST_TRIES = 12
_FORECAST_EFFORT = 80
_SEAT_EFFORT = 40


@dataclass(frozen=True, slots=True)
class Lead:
    shape: Shape
    pool: Pool
    layout: Layout
    slack: tuple[int, ...]
    forecast: Forecast
    score: float
    pressure: float

    def candidates(self, problem: Problem) -> Iterator[Candidate]:
        """The tightest packing first; then more nodes, where host memory is what stands in the way."""
        layouts = []
        for margin in (1, 1.5, 3):
            if self.pool.is_roomy(needed := margin * self.forecast.rank_host_bytes):
                layouts.append(self.layout)
            else:
                spread = self.pool.layouts(self.shape, needed)
                layouts += [self.layout] if self.layout in spread else spread[:2]
        for layout in dict.fromkeys(layouts or [self.layout]):
            chain = problem.chains[self.shape.tensor]
            same = layout is self.layout or not self.slack
            slack = self.slack if same else usual_slack(chain, self.shape, layout)
            yield Candidate(chain, self.shape, layout, slack)


class Scout:
    def __init__(self, problem: Problem, pools: Sequence[Pool], preference: Preference) -> None:
        self._problem, self._pools, self._preference = problem, pools, preference

    def leads(
        self, bounds: Mapping[Shape, float], budget: Budget, try_out: Callable[[Lead], float] | None
    ) -> list[Lead]:
        """Best first. `try_out` gives the score that a lead really reaches, against which others are pruned.

        The budget is overrun only for a few tries at a first plan.
        """
        grids: dict[tuple[int, int, int], list[tuple[float, Shape]]] = {}
        for shape, bound in bounds.items():
            grids.setdefault(shape[:3], []).append((bound * self._preference.of_shape(shape), shape))
        waiting = sorted(grids.values(), key=lambda grid: min(bound for bound, _ in grid), reverse=True)
        leads, in_hand, last_tries = list[Lead](), math.inf, _LAST_TRIES
        while waiting and last_tries:
            if leads and budget.is_spent:
                if in_hand < math.inf:
                    break
                # Nothing has fitted so far, and what divides the model most needs the least memory.
                waiting.sort(key=lambda grid: (grid[0][1].devices, -grid[0][1].replicas))
            hopeful = [shape for bound, shape in waiting.pop() if bound <= _HOPELESS * in_hand]
            if not hopeful:
                break
            new = list(self._of_grid(hopeful, _HOPELESS * in_hand, budget))
            last_tries -= bool(new) and budget.is_spent
            leads += new
            best = min(
                (lead for lead in new if lead.pressure <= 1), key=lambda lead: lead.score, default=None
            )
            if try_out and best and best.score < _PROMISING * in_hand:
                in_hand = min(in_hand, try_out(best))
        return sorted(leads, key=lambda lead: (lead.score, lead.shape.actions))

    def _of_grid(self, shapes: list[Shape], limit: float, budget: Budget) -> Iterator[Lead]:
        """For shapes that have the same degrees, and so the same layouts."""
        first, seen = shapes[0], set[object]()
        factors = [self._preference.of_shape(shape) for shape in shapes]
        exchanges = dict.fromkeys(shape.exchange for shape in shapes)
        for pool in self._pools:
            if pool.devices < first.devices:
                continue
            ideals = self._ideal_seconds(shapes, pool)
            hopeful = [
                (s, factor) for s, factor in zip(shapes, factors, strict=True) if ideals[s] * factor <= limit
            ]
            if not hopeful or pool.is_needless(first):
                continue
            for layout in pool.layouts(first):
                budget.spend(_SEAT_EFFORT * (10 + sum(map(len, layout.seating))))
                forecaster = Forecaster(self._problem.chains[first.tensor], layout, exchanges)
                of_layout, host_bytes = self._preference.of_layout(layout), pool.rank_host_bytes(first)
                if (likeness := (forecaster.likeness, of_layout, host_bytes)) in seen:
                    continue
                seen.add(likeness)
                # The first stage holds the most activations and the last the head, so try both ways.
                backwards = layout.in_order(range(first.stages)[::-1]) if len(layout.devices) > 1 else None
                for shape, factor in hopeful:
                    for slack in forecaster.slacks(shape):
                        budget.spend(_FORECAST_EFFORT)
                        forecast = forecaster.forecast(shape, slack)
                        pressure = max(forecast.pressure, forecast.rank_host_bytes / host_bytes)
                        score = forecast.step_seconds * factor * of_layout
                        yield Lead(shape, pool, layout, slack, forecast, score, pressure)
                        if backwards:
                            yield Lead(shape, pool, backwards, slack[::-1], forecast, score, pressure)

    def _ideal_seconds(self, shapes: list[Shape], pool: Pool) -> dict[Shape, float]:
        """With no traffic and no waiting."""
        first = shapes[0]
        chain, devices = self._problem.chains[first.tensor], pool.first_devices(first.devices)
        seconds = {}
        for size in {shape.micro_batch_size for shape in shapes}:
            wholes = (
                (chain.share_of_one(0, chain.atoms, device, size), count) for device, count in devices.items()
            )
            speed = sum(
                count / max(one.forward_seconds + one.backward_seconds, 1e-12) for one, count in wholes
            )
            seconds[size] = first.replicas * first.tensor / speed
        return {shape: shape.microbatches * seconds[shape.micro_batch_size] for shape in shapes}
