"""The numbered tasks of a training. They are the same for every seed, and are made when first needed."""

import random
from collections.abc import Sequence
from functools import cache

import numpy as np

from autostage.api.documents.graph import Graph
from autostage.placement.placers.learned.local_search.list_schedule import MIN_PENALTY
from autostage.placement.placers.learned.search import coarse
from autostage.placement.placers.learned.training.generated_graphs import generated_graph
from autostage.placement.placers.learned.training.imitation import expert_placement
from autostage.placement.placers.learned.training.random_tasks import random_task
from autostage.placement.placers.learned.training.rollouts import Rollouts, TrainingTask

_TRACED_SHARE = 0.15


class TaskDataset:
    """Random tasks by number, each with an expert's placement to imitate. Negative numbers are held out."""

    def __init__(self, traced: Sequence[Graph]) -> None:
        self._traced = traced
        self.demonstration = cache(self._demonstration)

    def held_out(self, count: int) -> list[TrainingTask]:
        return [self.demonstration(-1 - number).training_task for number in range(count)]

    def _demonstration(self, number: int) -> Rollouts:
        """Returns a task with the expert's placement. A task for which none fits is drawn again."""
        rng = random.Random(f"task {number}")
        while True:
            is_traced = rng.random() < _TRACED_SHARE and self._traced and number >= 0
            graph = rng.choice(self._traced) if is_traced else generated_graph(rng)
            training_task = TrainingTask.of(coarse(random_task(graph, rng)))
            placement = expert_placement(
                training_task.task, np.random.default_rng(rng.getrandbits(32))
            ).placement
            demonstration = training_task.replay(placement[None])
            if (
                demonstration.slowdowns[0] < MIN_PENALTY
                and demonstration.of_chosen(demonstration.allowed).all()
            ):
                return demonstration
