"""The numbered tasks of a training. They are the same for every seed, and are made when first needed."""

import random
from collections.abc import Sequence
from functools import cache

import numpy as np

from autostage.api.documents.graph import Graph
from autostage.placement.branched.list_schedule import UNFIT
from autostage.placement.learned.search import coarse
from autostage.placement.learned.training.experience import Exercise, Experience
from autostage.placement.learned.training.generated import generated_graph
from autostage.placement.learned.training.tasks import random_task
from autostage.placement.learned.training.teacher import taught

_TRACED_SHARE = 0.15


class Syllabus:
    def __init__(self, traced: Sequence[Graph]) -> None:
        self._traced = traced
        self.lesson = cache(self._lesson)

    def held_out(self, count: int) -> list[Exercise]:
        return [self.lesson(-1 - number).exercise for number in range(count)]

    def _lesson(self, number: int) -> Experience:
        """A task and the teacher's placement. A task for which it finds none that fits is drawn again."""
        rng = random.Random(f"task {number}")
        while True:
            is_traced = rng.random() < _TRACED_SHARE and self._traced and number >= 0
            graph = rng.choice(self._traced) if is_traced else generated_graph(rng)
            exercise = Exercise.of(coarse(random_task(graph, rng)))
            placement = taught(exercise.task, np.random.default_rng(rng.getrandbits(32))).placement
            lesson = exercise.replay(placement[None])
            if lesson.slowdowns[0] < UNFIT and lesson.of_chosen(lesson.allowed).all():
                return lesson
