"""A quick and hopeful guess at a candidate, as if the model could be cut anywhere. It orders the search."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from autostage.placement.costs.chain import Chain, Cut, Share
from autostage.placement.costs.memory import demand_of, process_bytes, usable_bytes
from autostage.placement.costs.pace import outside_passes, waiting
from autostage.placement.costs.timing import Site, seconds_of
from autostage.placement.gradients.rules import Rules
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.link import Link
from autostage.placement.search.shapes import Shape
from autostage.placement.seating.layouts import Layout
from autostage.placement.simulation.schedules import TRAITS

_NO_CUT = Cut(0.0, 0.0, 0.0)
_NOTICEABLE = 0.05
"""A cut's round trip, relative to a stage's passes."""
_MAX_SLACK = 2


class Forecast(NamedTuple):
    step_seconds: float
    pressure: float
    """Memory needed over memory free, at its best. Above 1, no cuts are likely to fit."""
    rank_host_bytes: float


class Forecaster:
    """For the shapes that share one chain, one layout and one number of stages."""

    def __init__(self, chain: Chain, layout: Layout, exchanges: Iterable[Rules] = ()) -> None:
        """`exchanges` are those of the shapes that it will forecast."""
        self._chain, self._layout = chain, layout
        self._device = max(layout.devices, key=lambda device: device.flops_per_second)
        sizes = [max(usable_bytes(device), 1) for device in layout.stage_devices]
        self._mean_bytes, self._most_bytes = sum(sizes) / len(sizes), max(sizes)
        self._shares: dict[int, Share] = {}
        self._speeds: dict[int, float] = {}
        self._sites = {rules: self._site(rules) for rules in exchanges}

    @property
    def likeness(self) -> Hashable:
        """Equal for layouts whose forecasts are."""
        return frozenset(self._layout.devices.items()), *self._sites.values(), self._slowest_hop

    def slacks(self, shape: Shape) -> list[tuple[int, ...]]:
        """None; and where links are slow, as many spare micro-batches as hide them, which cost memory."""
        if TRAITS[shape.schedule].slack or not 1 < shape.stages < shape.microbatches:
            return [()]
        share = self._even_share(shape)
        crossing = (share.exit.output_bytes + share.exit.gradient_bytes) / max(_compute(share), 1e-12)
        if crossing < _NOTICEABLE * self._slowest_hop:
            return [()]
        delays = (crossing / route.link.bytes_per_second for route in self._layout.hops[:-1])
        return [(), tuple(min(math.ceil(delay), _MAX_SLACK) * (delay >= _NOTICEABLE) for delay in delays)]

    def forecast(self, shape: Shape, slack: tuple[int, ...] = ()) -> Forecast:
        share, traits = self._even_share(shape), TRAITS[shape.schedule]
        held = self._held(shape, slack)
        recompute = bool(shape.recompute)
        need = demand_of(self._chain, share, shape, self._device, recompute).footprint(held)
        if shape.recompute is None and (need.device_bytes > self._mean_bytes or self._device.is_cpu):
            recompute = need.device_bytes > self._mean_bytes
            need = demand_of(self._chain, share, shape, self._device, True).footprint(held)
        indivisible = self._chain.weights.largest_atom / shape.replicas**shape.sharded
        pressure = max(need.device_bytes / self._mean_bytes, indivisible / self._most_bytes)

        # Only some of a pipeline's stages may have to recompute.
        site = self._sites[shape.exchange]
        chunk, stage = seconds_of(self._chain, share, shape, site, recompute)
        spared = share.forward_seconds / 2 if recompute and not shape.recompute and shape.stages > 1 else 0
        one_pass = chunk.forward + chunk.backward - spared
        round_trip = chunk.output_transfer + chunk.gradient_transfer
        slowest = chunk.output_transfer * site.exit_link.bytes_per_second / self._slowest_hop
        waits = waiting(one_pass, round_trip, traits.slack + max(slack, default=0))
        pace = max(one_pass + waits, slowest * traits.chunks_per_stage)
        filling = (shape.stages - 1) * (one_pass * traits.bubble + round_trip)
        # However a step is arranged, one micro-batch passes through every stage in turn.
        alone = shape.stages * (one_pass - chunk.weight_gradients)
        seconds = max((shape.microbatches - 1) * pace + one_pass + filling, alone)
        host_bytes = float(need.host_bytes) + process_bytes(self._device)
        return Forecast(float(seconds + outside_passes(chunk, stage)), float(pressure), host_bytes)

    def _site(self, rules: Rules) -> Site:
        groups, hops = self._layout.groups, [route.link for route in self._layout.hops]
        hop = _mean(hops[:-1] or hops)
        tensor_link = _mean([group.tensor_link for group in groups])
        offers = self._layout.exchange(rules, self._chain.trainable_bytes / len(groups)).offers
        return Site(self._device, tensor_link, min(offer.route.link for offer in offers), hop, hop, hops[-1])

    @cached_property
    def _slowest_hop(self) -> float:
        return min(route.link.bytes_per_second for route in self._layout.hops[:-1] or self._layout.hops)

    @staticmethod
    def _held(shape: Shape, slack: tuple[int, ...]) -> float:
        """Micro-batches in flight on a typical stage. Good cuts give less to the stages that hold most."""
        if shape.schedule == "gpipe":
            return shape.microbatches
        first = shape.stages + sum(slack)
        return max(min(shape.microbatches, first * (0.4 if shape.schedule == "1f1b" else 1)), 1)

    def _whole(self, shape: Shape, device: Device) -> Share:
        return self._chain.share_of_one(0, self._chain.atoms, device, shape.micro_batch_size)

    def _speed(self, shape: Shape) -> float:
        """Of all stages together, in units of the fastest."""
        if shape.micro_batch_size not in self._speeds:
            fastest = _compute(self._whole(shape, self._device))
            self._speeds[shape.micro_batch_size] = sum(
                count * (fastest / (_compute(self._whole(shape, device)) or fastest) if fastest else 1)
                for device, count in self._layout.devices.items()
            )
        return self._speeds[shape.micro_batch_size]

    def _even_share(self, shape: Shape) -> Share:
        size, stages = shape.micro_batch_size, shape.stages
        if size not in self._shares:
            whole, speed = self._whole(shape, self._device), self._speed(shape)
            cut = self._chain.cut(self._chain.cheap_position, size) if stages > 1 else _NO_CUT
            self._shares[size] = replace(
                whole,
                forward_seconds=whole.forward_seconds / speed,
                backward_seconds=whole.backward_seconds / speed,
                update_seconds=whole.update_seconds / speed,
                ops=whole.ops / stages,
                weight_bytes=whole.weight_bytes / stages,
                trainable_bytes=whole.trainable_bytes / stages,
                copy_bytes=whole.copy_bytes / stages,
                only_in_bf16_bytes=whole.only_in_bf16_bytes / stages,
                part=1 / stages,
                exchanges=whole.exchanges / stages,
                exchanged_bytes=whole.exchanged_bytes / stages,
                reductions=whole.reductions / stages,
                reduced_bytes=whole.reduced_bytes / stages,
                returned_bytes=whole.returned_bytes / stages,
                # The stages at the ends have one cut each.
                entry=cut if stages > 2 else _NO_CUT,
                exit=cut,
            )
        return self._shares[size]


def slacks_for(chain: Chain, shape: Shape, layout: Layout) -> list[tuple[int, ...]]:
    """All that a plan may have: none, the forecast's, and one more than that where it has any."""
    slacks = Forecaster(chain, layout).slacks(shape)
    return slacks + [tuple(spare + bool(spare) for spare in slack) for slack in slacks[1:]]


def usual_slack(chain: Chain, shape: Shape, layout: Layout) -> tuple[int, ...]:
    return slacks_for(chain, shape, layout)[:2][-1]


def _mean(links: list[Link]) -> Link:
    """The link that takes their mean time."""
    seconds_per_byte = sum(1 / link.bytes_per_second for link in links)
    return Link(len(links) / seconds_per_byte, sum(link.latency_seconds for link in links) / len(links))


def _compute(share: Share) -> float:
    return float(share.forward_seconds + share.backward_seconds)
