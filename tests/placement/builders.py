"""Graphs, clusters and specs for the planner's tests."""

import random
from typing import Any

from autostage.api.dims import ParallelDims
from autostage.api.documents.graph import Graph, Op, Parameter, TensorBlock
from autostage.api.hardware.topology import Node, Topology
from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.placers.learned.local_search.groups import atoms_of
from autostage.placement.placers.learned.local_search.task import PlacementTask

GIB = 2**30
A100 = "NVIDIA-A100-SXM4-80GB"


def transformer(
    layers: int = 4,
    width: int = 256,
    vocabulary: int = 1000,
    tokens: int = 128,
    tied: bool = False,
    **fields: Any,
) -> Graph:
    """A stack of residual MLP blocks between an embedding and an output head."""
    ops = [Op(name="tokens", kind="input", output_bytes=(0, 8 * tokens))]
    parameters: list[Parameter] = []

    def weight(module: str, elements: int, sharded: bool = False) -> int:
        parameters.append(
            Parameter(
                name=f"{module}.weight", elements=elements, size_bytes=4 * elements, tensor_sharded=sharded
            )
        )
        return len(parameters) - 1

    def add(
        module: str, inputs: list[int], features: int, matrix: int | None = None, block: int | None = None
    ) -> int:
        size = 4 * tokens * features
        elements = parameters[matrix].elements if matrix is not None and module != "embed" else 0
        ops.append(
            Op(
                name=f"op{len(ops)}",
                kind="linear" if elements else "pointwise",
                module=module,
                inputs=inputs,
                parameters=[] if matrix is None else [matrix],
                flops=(0, 2 * tokens * elements),
                backward_flops=(0, 4 * tokens * elements),
                bytes_moved=(4 * elements, 2 * size),
                backward_bytes_moved=(8 * elements, 3 * size),
                output_bytes=(0, size),
                saved_bytes=(0, size),
                needs_grad=True,
                cut_after=True,
                tensor_block=block,
            )
        )
        return len(ops) - 1

    hidden = add("embed", [0], width, weight("embed", vocabulary * width))
    for layer in range(layers):
        name = f"blocks.{layer}"
        norm = add(f"{name}.norm", [hidden], width)
        up = add(f"{name}.up", [norm], 4 * width, weight(f"{name}.up", 4 * width**2, True), layer)
        active = add(f"{name}.act", [up], 4 * width, block=layer)
        down = add(f"{name}.down", [active], width, weight(f"{name}.down", 4 * width**2, True), layer)
        hidden = add(name, [hidden, down], width)
    logits = add("head", [hidden], vocabulary, 0 if tied else weight("head", vocabulary * width))
    add("", [logits, 0], 1)
    blocks = [TensorBlock(reduced_bytes=(0, 4 * tokens * width))] * layers
    defaults = {"fingerprint": "test", "tensor_blocks": blocks, "tensor_limit": 8}
    return Graph(ops=ops, parameters=parameters, **(defaults | fields))


def random_graph(rng: random.Random, length: int) -> Graph:
    """Has skip connections, views, illegal cuts, and tied, frozen and unread parameters."""
    sizes = [rng.randrange(1, 50) * 2**20 for _ in range(length)]
    parameters = [
        Parameter(name=f"p{index}", elements=size // 4, size_bytes=size, trainable=rng.random() < 0.8)
        for index, size in enumerate(sizes)
    ]
    ops = [Op(name="batch", kind="input", output_bytes=(0, 1000), cut_after=True)]
    for index in range(1, length):
        op = Op(
            name=f"op{index}",
            kind="view",
            inputs=sorted({index - 1, rng.randrange(index)}),
            output_bytes=(rng.randrange(100), rng.randrange(10**6)),
            needs_grad=rng.random() < 0.8,
            cut_after=rng.random() < 0.8,
        )
        if index == 1 or rng.random() < 0.8:
            op.kind, op.parameters = "linear", rng.sample(range(length), rng.randrange(3))
            op.flops = op.backward_flops = (0, rng.randrange(1, 10**10))
            op.saved_bytes = (0, rng.randrange(10**7))
        ops.append(op)
    return Graph(fingerprint="random", ops=ops, parameters=parameters)


def job(
    devices: int | tuple[int, int] = 2,
    batch: int = 32,
    kind: str = "gpu",
    size: int | None = None,
    **pins: Any,
) -> JobSpec:
    fewest, most = devices if isinstance(devices, tuple) else (devices, devices)
    return JobSpec.model_validate(
        {
            "entrypoint": "train:job",
            "training": {"steps": 1, "globalBatchSize": batch, "microBatchSize": size},
            "devices": {"type": kind, "min": fewest, "max": most},
            "parallelism": pins,
        }
    )


def node(name: str, devices: int, product: str | None = A100, **fields: Any) -> Node:
    return Node(
        name=name, free_devices=devices, product=product, **({"free_memory_bytes": 2048 * GIB} | fields)
    )


def gpus(*nodes: Node | int, **fields: Any) -> Topology:
    built = [entry if isinstance(entry, Node) else node(f"node-{i}", entry) for i, entry in enumerate(nodes)]
    return Topology(device_type="gpu", nodes=built, **fields)


def cpus(*devices: int, memory: int = 16 * GIB, **fields: Any) -> Topology:
    nodes = [
        node(f"node-{i}", count, None, free_memory_bytes=memory, **fields) for i, count in enumerate(devices)
    ]
    return Topology(device_type="cpu", nodes=nodes)


def towers(layers: int = 4, count: int = 2, saved_bytes: int = 2**20, scale: int = 1, **fields: Any) -> Graph:
    """Stacks of like layers side by side, between the batch and a join."""
    ops, ends = [Op(name="batch", kind="input", output_bytes=(0, scale * 2**16), cut_after=True)], []
    parameters: list[Parameter] = []

    def layer(module: str, inputs: list[int], flops: int) -> int:
        parameters.append(Parameter(name=f"{module}.weight", elements=2**20, size_bytes=scale * 2**22))
        amounts = {
            "flops": flops,
            "backward_flops": 2 * flops,
            "output_bytes": 2**16,
            "saved_bytes": saved_bytes,
        }
        ops.append(
            Op(
                name=f"op{len(ops)}",
                kind="linear",
                module=module,
                inputs=inputs,
                parameters=[len(parameters) - 1],
                needs_grad=True,
                cut_after=True,
                **{name: (0, scale * amount) for name, amount in amounts.items()},
            )
        )
        return len(ops) - 1

    for tower in range(count):
        ends.append(0)
        for index in range(layers):
            ends[-1] = layer(f"tower{tower}.{index}", ends[-1:], 10**10)
    layer("loss", [layer("join", ends, 10**9)], 10**8)
    defaults = {"fingerprint": "towers"}
    return Graph(ops=ops, parameters=parameters, **(defaults | fields))


def task_of(graph, topology, microbatches=4, schedule="1f1b", size=2):
    """Over all the free devices, with a group for each atom."""
    problem = Problem(graph, topology, "fp32")
    stage_nodes = [[(one.name, 1)] for one in topology.nodes for _ in range(one.free_devices)]
    config = ParallelConfig(ParallelDims(stages=len(stage_nodes)), microbatches, size, schedule, False, False)
    candidate = problem.split(config, stage_nodes, [], [], pod_per_node=True).candidate
    return PlacementTask(atoms_of(candidate.chain), candidate)
