"""The simulator's loop, in the plain arrays that numba compiles.

A *channel* carries messages one after the other: `Edges` says which outputs and gradients take which, and
each stage has one for its collectives. Stages run ahead until they need a message that has not arrived.
Only then does the network's clock advance, to the next arrival, so that whatever a stage sends afterwards
lies in the network's future.
"""

from typing import Any

import numpy as np

from autostage.placement.jit import Kernel
from autostage.placement.schedules.pass_order import F, I, W

Array = Any

_FORWARD, _BACKWARD, _WEIGHTS = range(3)
_BEFORE, _AFTER, _UPDATE, _OVERLAPPED = range(4)
_SENT, _LEFT, _THROUGH = range(3)
"""A message's times: when it was sent, its remaining seconds on a free link, and when it ended."""
_QUEUED, _DONE = range(2)


def _send(messages: Array, counts: Array, first_use: Array, channel: int, now: float, seconds: float) -> None:
    number = counts[channel, _QUEUED]
    counts[channel, _QUEUED] = number + 1
    if number and counts[channel, _DONE] == number:
        now = max(now, messages[channel, number - 1, _THROUGH])
    if counts[channel, _DONE] == number and (seconds == 0 or first_use[channel] == first_use[channel + 1]):
        messages[channel, number, _THROUGH] = now + seconds
        counts[channel, _DONE] = number + 1
    else:
        messages[channel, number, _SENT] = now
        messages[channel, number, _LEFT] = seconds


def _deliver(
    messages: Array, counts: Array, first_use: Array, port: Array, part: Array, scratch: Array, now: float
) -> tuple[int, float]:
    """Advances the shared channels until one finishes a message. Returns it, or -1, and the time."""
    load, slowdown = scratch[0], scratch[1]
    while True:
        soonest, finisher = np.inf, -1
        for use in range(len(port)):
            load[use] = 0.0
        for channel in range(len(counts)):
            slowdown[channel] = 0.0
            if counts[channel, _DONE] < counts[channel, _QUEUED]:
                sent = messages[channel, counts[channel, _DONE], _SENT]
                if sent > now:
                    soonest = min(soonest, sent)
                    continue
                slowdown[channel] = 1.0
                for use in range(first_use[channel], first_use[channel + 1]):
                    load[port[use]] += part[use]
        for channel in range(len(counts)):
            if slowdown[channel]:
                for use in range(first_use[channel], first_use[channel + 1]):
                    slowdown[channel] = max(slowdown[channel], load[port[use]])
                end = now + max(messages[channel, counts[channel, _DONE], _LEFT], 0.0) * slowdown[channel]
                if end <= soonest:
                    soonest, finisher = end, channel
        if soonest == np.inf:
            return -1, now
        for channel in range(len(counts)):
            if slowdown[channel]:
                messages[channel, counts[channel, _DONE], _LEFT] -= (soonest - now) / slowdown[channel]
        now = soonest
        if finisher >= 0:
            messages[finisher, counts[finisher, _DONE], _THROUGH] = now
            counts[finisher, _DONE] += 1
            return finisher, now


def _play(
    passes: Array,
    first_pass: Array,
    position: Array,
    chunks: Array,
    stages: Array,
    first_edge: Array,
    edge_at: Array,
    channel_of: Array,
    receiver_of: Array,
    transfers: Array,
    first_use: Array,
    port: Array,
    part: Array,
) -> float:
    """Returns the step's seconds, and leaves in `position` how far each stage got."""
    stage_count, microbatches, channels = len(stages), 0, len(receiver_of)
    first_collective = channels - stage_count
    for index in range(len(passes)):
        microbatches = max(microbatches, passes[index, 2] + 1)
    edges_on, most = np.zeros(channels, np.int64), 3
    for backwards in range(2):
        for edge in range(channel_of.shape[1]):
            edges_on[channel_of[backwards, edge]] += 1
            most = max(most, microbatches * edges_on[channel_of[backwards, edge]])
    messages, counts = np.zeros((channels, most, 3)), np.zeros((channels, 2), np.int64)
    number_of = np.zeros((2, channel_of.shape[1], microbatches), np.int64)  # From 1, in its channel.
    scratch = np.zeros((2, max(channels, len(port))))
    clock, network_clock = np.zeros(stage_count), 0.0
    runnable, is_runnable = np.zeros(stage_count, np.int64), np.zeros(stage_count, np.int64)
    for stage in range(stage_count):
        _send(messages, counts, first_use, first_collective + stage, 0.0, stages[stage, _BEFORE])
        runnable[stage], is_runnable[stage] = stage, 1
    waiting = stage_count

    while True:
        if waiting:
            waiting -= 1
            stage = runnable[waiting]
            is_runnable[stage] = 0
        else:
            channel, network_clock = _deliver(messages, counts, first_use, port, part, scratch, network_clock)
            if channel < 0:
                break
            stage = receiver_of[channel]
        collective, last = first_collective + stage, first_pass[stage + 1] - 1
        if not counts[collective, _DONE]:
            continue
        now = max(clock[stage], messages[collective, 0, _THROUGH])
        while position[stage] <= last:
            index = position[stage]
            chunk, kind, microbatch = passes[index, 0], passes[index, 1], passes[index, 2]
            backwards, arrived = int(kind != F), True
            for at in range(first_edge[backwards, chunk], first_edge[backwards, chunk + (kind != W)]):
                edge = edge_at[backwards, at]
                channel, number = channel_of[backwards, edge], number_of[backwards, edge, microbatch]
                arrived = 0 < number <= counts[channel, _DONE]
                if not arrived:
                    break
                now = max(now, messages[channel, number - 1, _THROUGH] + transfers[edge, 2 + backwards])
            if not arrived:
                break
            if index == last:
                _send(messages, counts, first_use, collective, now, stages[stage, _OVERLAPPED])
            if kind == W:
                now += chunks[chunk, _WEIGHTS]
            else:
                now += chunks[chunk, _FORWARD + backwards] - (chunks[chunk, _WEIGHTS] if kind == I else 0.0)
                for at in range(first_edge[1 - backwards, chunk], first_edge[1 - backwards, chunk + 1]):
                    edge = edge_at[1 - backwards, at]
                    channel = channel_of[backwards, edge]
                    _send(messages, counts, first_use, channel, now, transfers[edge, backwards])
                    number_of[backwards, edge, microbatch] = counts[channel, _QUEUED]
                    receiver = receiver_of[channel]
                    if not is_runnable[receiver]:
                        runnable[waiting], is_runnable[receiver] = receiver, 1
                        waiting += 1
            if index == last:
                _send(messages, counts, first_use, collective, now, stages[stage, _AFTER])
            position[stage] = index + 1
        clock[stage] = now

    done = update = 0.0
    for stage in range(stage_count):
        done = max(done, clock[stage], messages[first_collective + stage, 2, _THROUGH])
        update = max(update, stages[stage, _UPDATE])
    return done + update


play = Kernel(_play, _send, _deliver)
