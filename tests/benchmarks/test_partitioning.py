"""The partitioning benchmark's reader, scorer and output."""

import json
from contextlib import suppress
from itertools import product

import pytest

from benchmarks.partitioning import __main__ as partitioning
from benchmarks.partitioning.__main__ import Workload, score


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(partitioning, "compile_kernels", lambda contiguous: None)
    monkeypatch.setattr(partitioning, "EFFORT", 500_000)


def workload(**changes):
    """A diamond, a backward node that is tied to its top, and one that may be anywhere."""
    nodes = [
        {"id": 7, "fpgaLatency": 1, "size": 4, "isBackwardNode": 0, "colorClass": 30},
        {"id": 30, "fpgaLatency": 5, "size": 1, "isBackwardNode": 0},
        {"id": 12, "fpgaLatency": 4, "size": 1, "isBackwardNode": 0},
        {"id": 900, "fpgaLatency": 2, "size": 4, "isBackwardNode": 0},
        {"id": 5, "fpgaLatency": 2, "size": 0, "isBackwardNode": 1, "colorClass": 30},
        {"id": 6, "fpgaLatency": 3, "size": 0, "isBackwardNode": 1},
    ]
    costs = {(7, 30): 0.5, (7, 12): 0.5, (30, 900): 0.25, (12, 900): 1, (900, 6): 0.125, (6, 5): 2}
    edges = [{"sourceId": a, "destId": b, "cost": cost} for (a, b), cost in costs.items()]
    return {"maxFPGAs": 3, "maxSizePerFPGA": 6, "nodes": nodes, "edges": edges} | changes


def test_the_scorer_follows_the_definition():
    graph, split = Workload(**workload()), {7: 0, 5: 0, 6: 0, 30: 1, 12: 1, 900: 2}
    assert score(graph, split, contiguous=True) == 5 + 4 + 0.5 + 0.25 + 1
    for change, fault in [({5: 1}, "colour"), ({900: 0}, "too much"), ({6: 3}, "not exist")]:
        with pytest.raises(ValueError, match=fault):
            score(graph, split | change, contiguous=False)
    roomy, looping = Workload(**workload(maxSizePerFPGA=10)), split | {900: 0}
    assert score(roomy, looping, contiguous=False) == 5 + 4 + 0.5 + 0.25 + 1
    with pytest.raises(ValueError, match="not contiguous"):
        score(roomy, looping, contiguous=True)


@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize("devices", [2, 3, 40])
def test_the_printed_assignment_is_the_best_of_all(devices, contiguous, tmp_path, capsys):
    (tmp_path / "graph.json").write_text(json.dumps(workload(maxFPGAs=devices)))
    partitioning.main([str(tmp_path / "graph.json"), "--json", *["--contiguous"] * contiguous])
    printed, graph, loads = json.loads(capsys.readouterr().out), Workload(**workload(maxFPGAs=devices)), []
    for at in product(range(min(devices, 5)), repeat=5):
        with suppress(ValueError):
            loads.append(
                score(graph, dict(zip([7, 5, 30, 12, 900, 6], [at[0], *at], strict=True)), contiguous)
            )
    assert printed.keys() == {"assignment", "seconds"}
    assignment = {int(node): at for node, at in printed["assignment"].items()}
    assert score(graph, assignment, contiguous) == min(loads)


def test_a_chain_that_fits_only_when_folded_is_split_and_tabulated(tmp_path, capsys):
    nodes = [{"id": at, "fpgaLatency": 1, "size": size} for at, size in enumerate([3, 6, 3])]
    edges = [{"sourceId": at, "destId": at + 1, "cost": 0.5} for at in range(2)]
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps(workload(nodes=nodes, edges=edges, maxFPGAs=2)))
    (tmp_path / "reference.json").write_text('{"a": {"max_load": 3}, "b": {"max_load": 12}}')
    partitioning.main([str(tmp_path)])
    *_, row, mean = (line.split(" | ") for line in capsys.readouterr().out.splitlines())
    assert (row[2], mean[3]) == ("3.0000", "-50.00%")
    with pytest.raises(SystemExit, match="no contiguous split exists"):
        partitioning.main([str(tmp_path), "--contiguous"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"nodes": [', "Invalid JSON"),
        (json.dumps(workload(maxFPGAs=0)), "maxFPGAs"),
        (json.dumps(workload(nodes=[{"id": 1}])), "nodes.0.fpgaLatency"),
        (json.dumps(workload(nodes=[{"id": 7, "fpgaLatency": 1}])), "unknown node"),
        (json.dumps(workload(nodes=workload()["nodes"] * 2)), "same id"),
        (json.dumps(workload(maxFPGAs=2, maxSizePerFPGA=4.9)), "no split exists"),
    ],
    ids=range(6),
)
def test_a_bad_or_infeasible_file_is_explained(text, cause, tmp_path):
    (tmp_path / "graph.json").write_text(text)
    with pytest.raises(SystemExit, match=cause):
        partitioning.main([str(tmp_path / "graph.json"), "--json"])
