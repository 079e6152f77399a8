"""Branched plans for any graph, made from the `Graph` alone as a planner would."""

from bisect import bisect_right
from itertools import pairwise

from autostage.api.documents.plan import Chunk, PassSeconds, Plan, Pod, Source, Stage
from autostage.placement.costs.chain import reordered


def legal_cuts(graph, tensor=1):
    blocks = {op.tensor_block for op in graph.ops if tensor > 1} - {None}
    spans = [[i for i, op in enumerate(graph.ops) if op.tensor_block == block] for block in blocks]
    return [
        i + 1 for i, op in enumerate(graph.ops) if op.cut_after and not any(s[0] <= i < s[-1] for s in spans)
    ]


def random_order(graph, draw, tensor=1):
    """Of whole runs between legal cuts, as `Graph` defines it. Also returns the runs' starts."""
    first, *pending, last = (range(*p) for p in pairwise([0, *legal_cuts(graph, tensor), len(graph.ops)]))
    order, starts = list(first), []
    while pending:
        done = set(order)
        ready = [
            run
            for run in pending
            if all(s in done or s in run for i in run for s in graph.ops[i].inputs + graph.ops[i].after)
        ]
        pending.remove(run := draw.choice([ready[-1], *ready]))
        starts.append(len(order))
        order += run
    return [*order, *last], starts


def sources_by_rule(graph, starts):
    """An op gets each input from the latest op that made or overwrote it."""
    latest, sources = {}, [set() for _ in starts]
    for index, op in enumerate(graph.ops):
        chunk = bisect_right(starts, index) - 1
        sources[chunk] |= {latest[value] for value in op.inputs} - {chunk}
        latest |= dict.fromkeys([index, *op.overwrites], chunk)
    return [sorted(own) for own in sources]


def random_actions(plan, draw):
    """Any order in which no pass comes before one that it waits for."""
    sources = [[source.chunk for source in chunk.sources] for chunk in plan.chunks]
    readers = [[r for r, own in enumerate(sources) if chunk in own] for chunk in range(len(sources))]
    kinds = "FIW" if plan.schedule == "zero-bubble" else "FB"
    done = {(chunk, kind): 0 for chunk in range(len(sources)) for kind in kinds}

    def is_ready(chunk, kind):
        others = {"F": sources[chunk], "W": []}.get(kind, readers[chunk])
        own = done[chunk, kinds[kinds.index(kind) - 1]] if kind != "F" else plan.microbatches
        return done[chunk, kind] < min([own, *(done[other, kind] for other in others)])

    while ready := [key for key in done if is_ready(*key)]:
        chunk, kind = draw.choice(ready)
        plan.stages[plan.chunks[chunk].stage].actions.append(f"{chunk}{kind}{done[chunk, kind]}")
        done[chunk, kind] += 1
    return plan


def plan_from(borders, stage_of, sources, draw, stages, **fields):
    """With random times, which move the transfers about, and a random order of passes."""

    def seconds():
        return draw.choice([0, 0.5, 1, 9])

    chunks = [
        Chunk(
            stage=stage,
            start=start,
            stop=stop,
            seconds=PassSeconds(forward=seconds(), backward=seconds(), weight_gradients=seconds()),
            sources=[Source(chunk=s, output_transfer=seconds(), gradient_transfer=seconds()) for s in own],
        )
        for (start, stop), stage, own in zip(pairwise(borders), stage_of, sources, strict=True)
    ]
    blank = {"nodes": ["local"], "layers": "", "parameters": 0, "peak_memory_bytes": 0, "busy_seconds": 0}
    plan = Plan(
        **{"fingerprint": "", "device_type": "cpu", "micro_batch_size": 1, **fields},
        placer="test",
        step_seconds=1,
        branched=True,
        chunks=chunks,
        stages=[Stage(**blank, actions=[]) for _ in range(stages)],
        pods=[Pod(node="local", stage=0, ranks=[0], memory_bytes=0)],
    )
    return random_actions(plan, draw)


def branched_plan(graph, spec, starts, draw, order=()):
    """`starts` maps each chunk's first op to its stage. The rest is as the job pins it."""
    pins = spec.parallelism
    plan = plan_from(
        [*starts, len(graph.ops)],
        starts.values(),
        sources_by_rule(reordered(graph, order) if order else graph, list(starts)),
        draw,
        pins.stages,
        fingerprint=graph.fingerprint,
        device_type=spec.devices.type,
        replicas=pins.replicas,
        tensor=pins.tensor,
        microbatches=pins.microbatches,
        micro_batch_size=spec.training.global_batch_size // pins.replicas // pins.microbatches,
        schedule=pins.schedule or "1f1b",
        op_order=list(order),
    )
    for stage in plan.stages:
        stage.recompute = bool(pins.recompute)
    return plan


def random_plan(graph, spec, draw, chunks):
    """The ops in a random order, in at most that many chunks, each on a random stage."""
    order, cuts = random_order(graph, draw, spec.parallelism.tensor)
    cuts.append(legal_cuts(graph, spec.parallelism.tensor)[-1])
    chosen = sorted(draw.sample(cuts, min(chunks - 1, len(cuts))))
    starts = {0: 0} | {cut: draw.randrange(spec.parallelism.stages) for cut in chosen}
    return branched_plan(graph, spec, starts, draw, order)
