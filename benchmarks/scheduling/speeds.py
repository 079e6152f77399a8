"""How fast each model trains on the simulated cluster, by the product's planner."""

import asyncio
import hashlib
import json
import sys
from collections.abc import Collection
from functools import cache

from autostage.api.hardware.topology import Topology
from autostage.api.resources.corrections import Corrections
from autostage.api.resources.job import Parallelism
from autostage.operator.accounting.node_table import NodeTable
from autostage.operator.planning.eligible_nodes import EligibleNodes
from autostage.operator.planning.process import PlanRequest, PlanResponse
from autostage.operator.planning.request_spec import spec_for_estimate
from autostage.operator.planning.scaling_curve import estimate_curve
from autostage.operator.planning.worker import answer
from benchmarks.suite.clusters import DGX_A100, HDR
from benchmarks.suite.graphs import graph_file
from benchmarks.suite.models import SUITE

NODES, NODE_GPUS, MOST_GPUS = 8, 8, 32
GPUS = NODES * NODE_GPUS
MODELS = ("bert-large", "resnet-152", "vit-huge", "gpt2-xl", "qwen2-1.5b", "llama-7b")

_NAMES = [f"node-{index}" for index in range(NODES)]
_SIZE = {"nvidia.com/gpu": NODE_GPUS, "cpu": 128, "memory": f"{DGX_A100.host_memory_gib}Gi"}
NODE_TABLE = NodeTable({"metadata": {"name": name}, "status": {"allocatable": _SIZE}} for name in _NAMES)


def _topology(devices_by_node: Collection[int]) -> Topology:
    nodes = [DGX_A100.node(name, HDR, free) for name, free in zip(_NAMES, devices_by_node, strict=False)]
    return Topology(device_type="gpu", nodes=nodes)


class Model:
    """One model of the benchmark suite, with its scaling curve on the simulated cluster."""

    def __init__(self, name: str) -> None:
        file = graph_file(name, SUITE[name])
        self.name, self._graph, self._folder = name, file.read_text(), file.parent.with_name("answers")
        self._spec = SUITE[name].spec(MOST_GPUS).model_copy(update={"parallelism": Parallelism(placer="dp")})
        idle = _topology([NODE_GPUS] * NODES)

        async def ask(request: PlanRequest) -> PlanResponse:
            return self._answer(request)

        eligible = EligibleNodes(idle, MOST_GPUS)
        self.curve = asyncio.run(estimate_curve(ask, self._spec, Corrections(), eligible, lambda: idle))
        self.packed = {point.devices: point.step_seconds for point in self.curve.points}
        """The step at each size, on as few nodes as can be."""
        self.least_gpu_seconds = min(devices * seconds for devices, seconds in self.packed.items())
        self._scattered = cache(self._plan_scattered)

    def step_seconds(self, devices_by_node: Collection[int]) -> float:
        """On these numbers of GPUs on different nodes."""
        devices = sum(devices_by_node)
        if len(devices_by_node) == -(-devices // NODE_GPUS):
            return self.packed[devices]
        return max(self.packed[devices], self._scattered(devices))

    def _plan_scattered(self, devices: int) -> float:
        """Devices on more nodes than they need are costed as if spread as widely as possible."""
        nodes = min(devices, NODES)
        devices_by_node = [devices // nodes + (index < devices % nodes) for index in range(nodes)]
        spec = spec_for_estimate(self._spec, devices)
        plan = self._answer(PlanRequest(topology=_topology(devices_by_node), spec=spec)).plan
        assert plan
        return plan.step_seconds

    def _answer(self, request: PlanRequest) -> PlanResponse:
        """Plans the request, or reads the response that an earlier run has kept."""
        request = request.model_copy(update={"packed_graph": self._graph})
        file = self._folder / hashlib.sha256(request.model_dump_json().encode()).hexdigest()[:24]
        if not file.exists():
            print(f"Planning {self.name} on up to {request.spec.max_devices} GPUs", file=sys.stderr)
            self._folder.mkdir(exist_ok=True)
            file.write_text(answer(request).model_dump_json())
        return PlanResponse.model_validate(json.loads(file.read_text()))
