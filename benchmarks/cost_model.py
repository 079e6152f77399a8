"""Predicts training runs on real GPUs from their layer profiles, through the product's simulator.

The runs are Sailor's (github.com/eth-easl/sailor), on DeepSpeed's pipeline engine. What is modelled is what
that engine's source does: 1F1B in fp32; each rank of a tensor group sends its slice of an activation, and the
receiving group gathers the slices; after the last pass the tied gradients are summed, then the replicas',
with no overlap, and then the optimizer steps. The profiles include tensor parallelism's own traffic.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np

from autostage.api.dims import ParallelDims
from autostage.api.documents.graph import Graph, Op, Parameter
from autostage.api.hardware.topology import Node, Topology
from autostage.placement.config.parallel_config import OpSharing, ParallelConfig
from autostage.placement.costs.chain import Chain
from autostage.placement.costs.collectives import all_gather, all_reduce, transfer
from autostage.placement.costs.memory import demand_of, nominal_bytes
from autostage.placement.hardware.link import Link
from autostage.placement.hardware.node_devices import device_of
from autostage.placement.schedules.table import order
from autostage.placement.simulation.simulator import ChunkSeconds, StageSeconds, simulate


class Group(NamedTuple):
    """The tensor group that runs one stage for one replica."""

    gpu: str
    tensor: int
    zone: str


class Run(NamedTuple):
    """A plan file without its measurements."""

    model: str
    layers: list[list[int]]
    groups: list[list[Group]]
    """By stage, then replica."""
    micro_batch_size: int
    microbatches: int


def read_run(model: str, document: dict[str, Any]) -> Run:
    pipeline, *others = document["pipeline_list"]
    stages = pipeline["tmp_per_stage"]
    if others or len({len(stage) for stage in stages}) > 1 or any(len(n) > 1 for s in stages for n, _ in s):
        raise ValueError(
            "only one pipeline, with equal replica counts and tensor groups on one node, is modelled"
        )
    groups = [[Group(nodes[0][0], tensor, nodes[0][2]) for nodes, tensor in stage] for stage in stages]
    microbatches = -(-document["gbs"] // (document["mbs"] * len(groups[0])))
    return Run(model, pipeline["layers_per_stage"], groups, document["mbs"], microbatches)


def _link(curve: list[Any], pairs: float, message_bytes: float) -> Link:
    """One pair's part of a curve, which sums over all the pairs that were sending. It includes latency."""
    coefficients, peak = curve
    # The fits turn negative for small messages.
    rate = np.polyval(coefficients, np.log2(max(message_bytes / 1e6, 1))) * 1e9
    return Link(min(float(rate), peak), 0.0).shared_by(pairs)


class Predictor:
    """Predicts a run's step time from the layer profiles and bandwidths in one folder."""

    def __init__(self, folder: Path) -> None:
        self._profiles, self._sizes, self._between, self._within = (
            json.loads((folder / f"{name}.json").read_text())
            for name in ("profiles_tmp", "llm_info", "multizone_bandwidths_het", "intra_node_bandwidths")
        )

    def step_seconds(self, run: Run, traffic: bool = True) -> float:
        """Replicas meet only at the end of the step, so each is played alone, and the slowest counts."""
        stages = range(len(run.layers))
        passes = order("1f1b", len(stages), run.microbatches)
        exchange = max(self._exchange_seconds(run, stage) for stage in stages) if traffic else 0.0
        update = max(
            self._update_seconds(run, stage, group) for stage in stages for group in run.groups[stage]
        )
        seconds = []
        for replica in set(zip(*run.groups, strict=True)):
            chunks = [self._chunk(run, replica, stage, traffic) for stage in stages]
            tied = self._tied_seconds(run, replica[0], replica[-1]) if traffic and len(stages) > 1 else 0.0
            seconds.append(
                simulate(passes, chunks, [StageSeconds(update=tied + exchange + update)] * len(stages))
            )
        return float(max(seconds))

    def peak_memory_bytes(self, run: Run) -> float:
        """Of the fullest GPU, with the product's allowance for the CUDA context and fragmentation."""
        stages, peaks = len(run.layers), []
        held = order("1f1b", stages, run.microbatches).in_flight
        batches = run.microbatches, run.micro_batch_size
        for layers, groups, microbatches in zip(run.layers, run.groups, held, strict=True):
            for group in set(groups):
                node = Node(name="node", free_devices=1, free_memory_bytes=0, product=group.gpu)
                device = device_of(node, Topology(device_type="gpu", nodes=[node]), "fp32")
                config = ParallelConfig(
                    ParallelDims(stages, len(groups), tensor=group.tensor), *batches, "1f1b", False, False
                )
                chain = Chain(self._graph(run, group), OpSharing())
                stats = chain.stats(layers[0], layers[-1] + 1, device, run.micro_batch_size)
                footprint = demand_of(chain, stats, config, device, False).footprint(microbatches)
                peaks.append(nominal_bytes(device, float(footprint.device_bytes)))
        return max(peaks)

    def _profile(self, run: Run, group: Group) -> dict[str, list[float]]:
        return self._profiles[run.model][group.gpu][str(run.micro_batch_size)][str(group.tensor)]

    def _layer_sizes(self, run: Run, group: Group) -> list[dict[str, int]]:
        """For one rank and one sample."""
        sizes = self._sizes[run.model][str(group.tensor)]
        return [sizes[str(layer)] for layer in range(len(sizes))]

    def _tied_bytes(self, run: Run, group: Group) -> int:
        """The head's weight is the embedding's, and is listed at both ends."""
        first, *_, last = self._layer_sizes(run, group)
        return min(first["params_bytes"], last["params_bytes"])

    def _network(self, sender: Group, receiver: Group, message_bytes: float) -> Link:
        """For one rank, while all of its tensor group send."""
        pairs = min(sender.tensor, receiver.tensor)
        for one, other in ((sender, receiver), (receiver, sender)):  # Some pairs are listed one way only.
            curves = self._between[one.zone][one.gpu][str(pairs)][other.zone].get(other.gpu, {})
            if str(pairs) in curves:
                return _link(curves[str(pairs)], pairs, message_bytes)
        raise KeyError(f"the bandwidth between {pairs} {sender.gpu} and {pairs} {receiver.gpu}")

    def _hop_seconds(self, sender: Group, receiver: Group, size_bytes: float) -> float:
        part = size_bytes / min(sender.tensor, receiver.tensor)
        return transfer(self._network(sender, receiver, part), part)

    def _gather_seconds(self, group: Group, size_bytes: float) -> float:
        if group.tensor == 1:
            return 0.0
        link = _link(self._within[group.gpu][str(group.tensor)], group.tensor / 2, size_bytes / group.tensor)
        return all_gather(link, group.tensor, size_bytes)

    def _chunk(self, run: Run, replica: tuple[Group, ...], stage: int, traffic: bool) -> ChunkSeconds:
        group, layers = replica[stage], run.layers[stage]
        profile, sizes = self._profile(run, group), self._layer_sizes(run, group)
        forward, backward, _ = np.sum([profile[str(layer)] for layer in layers], axis=0)
        output = gradient = 0.0
        if traffic and stage > 0:
            entering = sizes[layers[0] - 1]["act_output_bytes"] * run.micro_batch_size
            forward += self._gather_seconds(group, entering)
            gradient = self._hop_seconds(group, replica[stage - 1], entering)
        if traffic and stage + 1 < len(replica):
            leaving = sizes[layers[-1]]["act_output_bytes"] * run.micro_batch_size
            backward += self._gather_seconds(group, leaving)
            output = self._hop_seconds(group, replica[stage + 1], leaving)
        return ChunkSeconds(forward, backward, output_transfer=output, gradient_transfer=gradient)

    def _all_reduce_seconds(self, members: list[Group], size_bytes: float) -> float:
        """A ring goes at the pace of its slowest link."""
        if len(members) == 1:
            return 0.0
        neighbours = zip(members, members[1:] + members[:1], strict=True)
        link = min(self._network(*pair, size_bytes / len(members)) for pair in neighbours)
        return all_reduce(link, len(members), size_bytes)

    def _tied_seconds(self, run: Run, first: Group, last: Group) -> float:
        return self._all_reduce_seconds([first, last], self._tied_bytes(run, first))

    def _weight_bytes(self, run: Run, group: Group, layers: list[int]) -> int:
        sizes = self._layer_sizes(run, group)
        holds_both_ends = {0, len(sizes) - 1} <= set(layers)
        return sum(sizes[layer]["params_bytes"] for layer in layers) - holds_both_ends * self._tied_bytes(
            run, group
        )

    def _exchange_seconds(self, run: Run, stage: int) -> float:
        group = min(run.groups[stage], key=lambda group: group.tensor)
        return self._all_reduce_seconds(run.groups[stage], self._weight_bytes(run, group, run.layers[stage]))

    def _update_seconds(self, run: Run, stage: int, group: Group) -> float:
        """Every layer of a profile repeats one figure, which is too short for a step over the whole model.

        Identical layers were not all profiled, so it is read as a step over the two ends and one layer.
        """
        profile = self._profile(run, group)
        profiled_bytes = self._weight_bytes(run, group, [0, 1, len(profile) - 1])
        return profile["0"][2] * self._weight_bytes(run, group, run.layers[stage]) / profiled_bytes

    def _graph(self, run: Run, group: Group) -> Graph:
        """One rank's part of the model, with an op for each layer."""
        sizes, tied = self._layer_sizes(run, group), self._tied_bytes(run, group)
        ops, weights = [], [tied]
        for index, layer in enumerate(sizes):
            is_end = index in (0, len(sizes) - 1)
            weights.append(layer["params_bytes"] - is_end * tied)
            op = Op(
                name=str(index),
                kind="layer",
                inputs=[index - 1] if index else [],
                parameters=[0, index + 1] if is_end else [index + 1],
                output_bytes=(0, layer["act_output_bytes"]),
                saved_bytes=(0, layer["act_mem_bytes"]),
                needs_grad=True,
                cut_after=True,
            )
            ops.append(op)
        parameters = [
            Parameter(name=str(i), elements=size // 4, size_bytes=size) for i, size in enumerate(weights)
        ]
        return Graph(fingerprint=run.model, ops=ops, parameters=parameters)


def _table(predictor: Predictor, runs: dict[Path, Run]) -> str:
    """The only reader of the measurements."""
    lines = [
        "| Run | Measured, s | Predicted, s | Error | Compute only | Measured, GB | Predicted, GB | Error |",
        "|---" * 8 + "|",
    ]
    errors: dict[str, list[float]] = {"Step time": [], "Step time, compute only": [], "Peak memory": []}

    def error(name: str, predicted: float, measured: float | None) -> str:
        if not measured:
            return ""
        errors[name].append(abs(predicted / measured - 1))
        return f"{predicted / measured - 1:+.1%}"

    for file, run in runs.items():
        document = json.loads(file.read_text())
        real, real_bytes = document.get("real"), document.get("max_mem")
        seconds, memory_bytes = predictor.step_seconds(run), predictor.peak_memory_bytes(run)
        cells = [
            file.stem,
            f"{real:.3f}" if real else "",
            f"{seconds:.3f}",
            error("Step time", seconds, real),
            error("Step time, compute only", predictor.step_seconds(run, traffic=False), real),
            f"{real_bytes / 1e9:.1f}" if real_bytes else "",
            f"{memory_bytes / 1e9:.1f}",
            error("Peak memory", memory_bytes, real_bytes),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    lines.append("")
    for name, values in errors.items():
        if values:
            lines.append(
                f"{name}: median error {median(values):.1%}, mean {mean(values):.1%}, {len(values)} runs"
            )
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds plans/MODEL/*.json and the profiles")
    parser.add_argument("--json", action="store_true", help="print {plan file name: predicted seconds}")
    arguments = parser.parse_args(argv)
    files = sorted(arguments.folder.glob("plans/*/*.json"))
    if not files:
        sys.exit(f"{arguments.folder} has no plans/MODEL/*.json; name the folder that holds plans/")
    runs, seconds, file = {}, {}, arguments.folder
    try:
        predictor = Predictor(arguments.folder)
        for file in files:
            runs[file] = read_run(file.parent.name, json.loads(file.read_text()))
            seconds[file.name] = predictor.step_seconds(runs[file])
    except KeyError as error:
        sys.exit(f"{file}: {error} is missing from it or from the other files; add it, or remove the plan")
    except (OSError, ValueError) as error:
        sys.exit(f"{file}: {error}")
    print(json.dumps(seconds, indent=2) if arguments.json else _table(predictor, runs))


if __name__ == "__main__":
    main()
