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
from autostage.operator.accounting.node_table import Floor
from autostage.operator.planning.eligible_nodes import Reach
from autostage.operator.planning.process import Answer, Question
from autostage.operator.planning.scaling_curve import for_planner, survey
from autostage.operator.planning.worker import answer
from benchmarks.suite.clusters import DGX_A100, HDR
from benchmarks.suite.graphs import graph_file
from benchmarks.suite.models import SUITE

NODES, NODE_GPUS, MOST_GPUS = 8, 8, 32
GPUS = NODES * NODE_GPUS
MODELS = ("bert-large", "resnet-152", "vit-huge", "gpt2-xl", "qwen2-1.5b", "llama-7b")

_NAMES = [f"node-{index}" for index in range(NODES)]
_SIZE = {"nvidia.com/gpu": NODE_GPUS, "cpu": 128, "memory": f"{DGX_A100.host_memory_gib}Gi"}
FLOOR = Floor({"metadata": {"name": name}, "status": {"allocatable": _SIZE}} for name in _NAMES)


def _topology(seats: Collection[int]) -> Topology:
    nodes = [DGX_A100.node(name, HDR, free) for name, free in zip(_NAMES, seats, strict=False)]
    return Topology(device_type="gpu", nodes=nodes)


class Model:
    def __init__(self, name: str) -> None:
        file = graph_file(name, SUITE[name])
        self.name, self._graph, self._folder = name, file.read_text(), file.parent.with_name("answers")
        self._spec = SUITE[name].spec(MOST_GPUS).model_copy(update={"parallelism": Parallelism(placer="dp")})
        idle = _topology([NODE_GPUS] * NODES)

        async def ask(question: Question) -> Answer:
            return self._answer(question)

        reach = Reach(idle, MOST_GPUS)
        self.outlook = asyncio.run(survey(ask, self._spec, Corrections(), reach, lambda: idle))
        self.packed = {speed.devices: speed.step_seconds for speed in self.outlook.speeds}
        """The step at each size, on as few nodes as can be."""
        self.least_gpu_seconds = min(devices * seconds for devices, seconds in self.packed.items())
        self._scattered = cache(self._plan_scattered)

    def step_seconds(self, seats: Collection[int]) -> float:
        """On these numbers of GPUs on different nodes."""
        devices = sum(seats)
        if len(seats) == -(-devices // NODE_GPUS):
            return self.packed[devices]
        return max(self.packed[devices], self._scattered(devices))

    def _plan_scattered(self, devices: int) -> float:
        """A lot with more nodes than it needs is costed as if it were spread over all that it could be."""
        nodes = min(devices, NODES)
        seats = [devices // nodes + (index < devices % nodes) for index in range(nodes)]
        spec = for_planner(self._spec, devices)
        plan = self._answer(Question(topology=_topology(seats), spec=spec)).plan
        assert plan
        return plan.step_seconds

    def _answer(self, question: Question) -> Answer:
        question = question.model_copy(update={"packed_graph": self._graph})
        """Kept between runs."""
        file = self._folder / hashlib.sha256(question.model_dump_json().encode()).hexdigest()[:24]
        if not file.exists():
            print(f"Planning {self.name} on up to {question.spec.max_devices} GPUs", file=sys.stderr)
            self._folder.mkdir(exist_ok=True)
            file.write_text(answer(question).model_dump_json())
        return Answer.model_validate(json.loads(file.read_text()))
