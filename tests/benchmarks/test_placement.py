"""The placement benchmark, on a profile small enough to enumerate."""

import json
from itertools import product
from threading import Event

import numpy as np
import pytest

from autostage.api.errors import UserError
from autostage.placement.candidates.problem import Problem
from autostage.placement.costs.ops import OpTimes
from autostage.placement.jit import Kernel
from autostage.placement.placers.learned.local_search import moves
from autostage.placement.placers.learned.local_search.groups import atoms_of
from autostage.placement.placers.learned.local_search.task import PlacementTask
from benchmarks.placement import annealing, comparison
from benchmarks.placement.__main__ import main
from benchmarks.placement.bounds import lower_bound_seconds
from benchmarks.placement.cases import cases
from benchmarks.placement.chains import candidate_on
from benchmarks.placement.heuristics import earliest_finish
from benchmarks.placement.profiles import REFERENCE, read_profile
from benchmarks.placement.report import Outcome, Result, as_markdown


def layer(number, module, forward, backward, output="1000000.0", parameters=4000):
    return (
        f"node{number} -- {module} -- forward_compute_time={forward}, backward_compute_time={backward}, "
        f"activation_size={output}, parameter_size={parameters}"
    )


FORK = [
    "\tnode2 -- node3",
    layer(5, "Linear(in_features=8, out_features=2)", 4, 5),
    layer(3, "LSTM(8, 8)", 10, 20, output="[1000.0; 24.0]"),
    layer(9, "Input", 500, 0, parameters=0),
    layer(2, "Conv2d(3, 8)", 1, 2),
    layer(4, "BatchNorm2d(8)", 6, 12),
    *(f"\tnode{source} -- node{reader}" for source, reader in ((9, 2), (2, 4), (3, 5), (4, 5))),
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "fork.txt").write_bytes("\r\n".join(FORK).encode())
    (tmp_path / "LICENSE.txt").write_text("MIT")
    return tmp_path


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """Compiling takes far longer than these searches."""
    monkeypatch.setattr(Kernel, "__call__", lambda self, steps, *arguments: self._function(*arguments))


@pytest.fixture
def task(folder):
    (case,) = cases(folder, clusters=["mixed-4"], microbatches=3)
    candidate = candidate_on(Problem(case.graph, case.topology, "fp32"), ["h100", "a100"], 3, "zero-bubble")
    return PlacementTask(atoms_of(candidate.chain), candidate)


def test_a_profile_keeps_its_times_and_edges(folder):
    (case,) = cases(folder, clusters=["uniform-4"])
    ops = case.graph.ops
    assert [op.name for op in ops] == ["node9", "node2", "node3", "node4", "node5", "loss"]
    assert [op.inputs for op in ops] == [[], [0], [1], [1], [2, 3], [4]]
    assert ops[2].output_bytes == (0, 1024)
    milliseconds = 1000 * OpTimes(case.graph, 1).seconds(REFERENCE, 1)
    np.testing.assert_allclose(milliseconds[:-1], [(0, 0), (1, 2), (10, 20), (6, 12), (4, 5)], rtol=1e-6)
    assert case.off_path_share == pytest.approx(18 / 60, abs=1e-3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("hello", "line 11 is neither"),
        ("\tnode5 -- node2", "cycle"),
        ("\tnode5 -- node7", "node7, which no line describes"),
        (layer(2, "ReLU", 1, 1), "node2 again"),
        (layer(6, "ReLU", "nan", 1), "'nan' for a number"),
    ],
)
def test_a_bad_profile_is_explained(tmp_path, line, cause):
    (path := tmp_path / "bad.txt").write_text("\n".join([*FORK, line]))
    with pytest.raises(UserError, match=f"bad.txt: .*{cause}"):
        read_profile(path)


def test_the_rivals_and_the_bound_against_every_placement(task):
    seconds = task.seconds(np.array(list(product(range(2), repeat=task.groups.count))))
    bound = lower_bound_seconds(task.candidate.chain.graph, task.candidate.mapping.stage_devices, 3)
    assert 0.7 * seconds.min() < bound <= seconds.min()
    assert task.seconds(earliest_finish(task)[None])[0] < seconds[0]

    start, rng = np.ones(task.groups.count, dtype=np.int64), moves.stream(np.random.default_rng(0))
    walker = annealing.Walker(task, moves.borders_of(task), start, annealing.Tuning())
    for spent in (0.0, 0.5):
        walker.advance(spent, 150, rng)
    assert task.seconds(walker.best[None])[0] == walker.best_seconds == pytest.approx(seconds.min())


def test_the_annealer_refuses_no_move_on_a_false_bound(task):
    floors, firsts = np.zeros(2), np.zeros((task.groups.count, 2))
    for placement in product(range(2), repeat=task.groups.count):
        (seconds,) = task.seconds(np.array([placement]))
        annealing.find_floors(
            task.tables, task.chunks, task.chunks.of_group[len(placement) - 1] + 1, firsts, floors
        )
        assert 0 < floors.max() <= seconds * (1 + 1e-9)


def test_the_command_judges_every_placer(folder, capsys, monkeypatch):
    monkeypatch.setattr(comparison, "_warm", warm := Event())
    warm.set()
    main([str(folder), "--clusters", "mixed-4", "--microbatches", "2", "--seconds", "0.01", "--json"])
    (outcome,) = json.loads(capsys.readouterr().out)
    steps = {placer: result["step_seconds"] for placer, result in outcome["results"].items()}
    assert outcome["lower_bound_seconds"] <= min(steps.values())
    assert steps["dp"] <= min(steps["one device"], steps["equal layers"])
    assert max(steps["annealing 0.01 s"], steps["learned 0.01 s"]) <= steps["dp, list order"]


def test_the_summary_counts_wins_and_leaves_out_what_does_not_fit():
    def outcome(is_mixed, *steps):
        placers = ("dp", "METIS", "annealing 1 s", "learned 1 s")
        results = {placer: Result(step, 4, 1.0) for placer, step in zip(placers, steps, strict=True)}
        return Outcome("graph", "cluster", 4, is_mixed, False, 0.5, results)

    text = as_markdown([outcome(True, 4, None, 4, 1), outcome(False, 1, 2, 1, 1)], [1], verbose=False)
    assert "| Placer | all (2) | branched or mixed (1) | uniform (1) | mixed (1) | 4 devices (2) |" in text
    assert "| METIS | 2.000 | none | 2.000 | none | 2.000 | 300% | 1.00 s | 1 |" in text
    assert "| 1 s | 0.500 (1/1/0) | 0.250 (1/0/0) | 1.000 (0/1/0) |" in text
