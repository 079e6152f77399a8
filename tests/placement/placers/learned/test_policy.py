"""The policy's features, network, search and training."""

import random
from dataclasses import replace
from statistics import geometric_mean

import numpy as np
import pytest
import torch

from autostage.api.errors import UserError
from autostage.placement.costs.chain import reordered
from autostage.placement.placers.learned import episodes, features
from autostage.placement.placers.learned.features import features_of
from autostage.placement.placers.learned.initial_placements import crossover
from autostage.placement.placers.learned.local_search.to_split import split_of
from autostage.placement.placers.learned.policy import SHIPPED, Policy, Variant, shipped
from autostage.placement.placers.learned.search import best_placement, coarse, proposals
from autostage.placement.placers.learned.training import trainer
from autostage.placement.placers.learned.training.dataset import TaskDataset
from autostage.placement.placers.learned.training.generated_graphs import generated_graph
from autostage.placement.placers.learned.training.network import PolicyNetwork
from autostage.placement.placers.learned.training.random_tasks import random_task
from autostage.placement.placers.learned.training.trainer import PolicyTrainer, TrainerSettings
from autostage.placement.search.budget import Deadline, PacedBudget
from tests.placement.builders import GIB, gpus, node, task_of, towers


def column(task, name):
    return features_of(task)[:, features.NAMES.index(name)]


def test_the_structure_of_a_long_tower_beside_a_short_one():
    graph = towers(layers=3)
    for op in graph.ops[4:7]:
        op.flops, op.backward_flops = (0, op.flops[1] // 2), (0, op.backward_flops[1] // 2)
    task = task_of(graph, gpus(2))
    assert (column(task, "slack") > 1e-3).tolist() == [False] * 4 + [True] * 3 + [False] * 2
    assert column(task, "is_anchor").tolist() == [1] + [0] * 6 + [1, 1]
    assert column(task, "depth") * 5 == pytest.approx([0, 1, 2, 3, 1, 2, 3, 4, 5])
    assert (column(task, "since_anchor") > 1e-3).tolist() == [0, 0, 1, 1, 0, 1, 1, 1, 0]
    assert (column(task, "repeats") > 0).tolist() == [0, 0, 1, 1, 0, 1, 1, 0, 0]


def test_features_change_neither_with_the_ops_numbers_nor_with_the_models_size():
    def of(graph, memory_gib):
        return features_of(task_of(graph, gpus(node("a", 3, device_memory_bytes=memory_gib * GIB))))

    graph, order = towers(layers=3, scale=100), [0, 4, 1, 5, 6, 2, 3, 7, 8]
    graph.ops[2].flops = (0, 3 * graph.ops[2].flops[1])
    assert of(reordered(graph, order), 800) == pytest.approx(of(graph, 800)[order], abs=1e-6)
    assert of(towers(scale=1000), 8000) == pytest.approx(of(towers(scale=100), 800), abs=0.02)


@pytest.mark.parametrize("variant", Variant)
def test_numpy_computes_what_torch_geometric_does(variant, tmp_path):
    torch.manual_seed(0)
    network, task = PolicyNetwork(variant), task_of(towers(count=3), gpus(3))
    (tmp_path / "weights").write_bytes(network.policy().to_bytes())
    policy, rows, edges = Policy.load(tmp_path / "weights"), features_of(task), task.groups.edges
    devices = torch.randn(len(rows), 2, 3, len(episodes.NAMES))
    expected = network.scores(network.encode(torch.tensor(rows), torch.tensor(edges.T.copy())), devices)
    encoded = policy.encode(rows, edges)
    scores = [policy.scores(group, seen.numpy()) for group, seen in zip(encoded, devices, strict=True)]
    assert np.array(scores) == pytest.approx(expected.detach().numpy(), abs=1e-5)

    assert np.allclose(policy.encode(rows, edges[:1]), encoded) == (variant == Variant.MLP)
    rows[:, [name in features.STRUCTURE for name in features.NAMES]] = 0
    assert np.allclose(policy.encode(rows, edges), encoded) == (variant == Variant.NO_STRUCTURE)


def test_no_proposal_overfills_a_device_while_another_has_room():
    graph = towers(layers=4, saved_bytes=GIB // 2)
    task = task_of(graph, gpus(node("small", 1, device_memory_bytes=4 * GIB), node("large", 1)))
    placements = proposals(task, PolicyNetwork().policy(), 200, np.random.default_rng(0))
    assert (placements[:, 1:] == 0).sum(axis=1).max() == 2  # Of 1 GiB each, beside the reserves.


def test_the_shipped_weights_are_small_and_place_better_than_equal_work_in_order():
    rng, ratios = random.Random("not trained on"), []
    while len(ratios) < 10:
        task = replace(coarse(random_task(generated_graph(rng), rng)), fewest_devices=1)
        work = np.cumsum(task.work_seconds[:, 0])
        even = np.minimum(work / work[-1] * task.devices, task.devices - 1).astype(int)
        placements = proposals(task, shipped(), 16, np.random.default_rng(0))
        ratios.append(task.seconds(placements).min() / task.seconds(even[None])[0])
    assert geometric_mean(ratios) < 0.9
    assert SHIPPED.stat().st_size < 5e6


def test_a_crossover_renames_like_devices_to_keep_the_loads():
    task, rng = task_of(towers(layers=9), gpus(2)), np.random.default_rng(0)
    head = np.repeat([0, 1, 0], [2, 16, 3])
    assert crossover(task, head, 1 - head, rng).tolist() == head.tolist()
    mixed = task_of(towers(layers=9), gpus(node("a", 1), node("b", 1, "Tesla-T4")))
    assert crossover(mixed, head, 1 - head, rng)[[0, -1]].tolist() == [0, 1]


def test_a_search_repeats_itself_and_is_no_slower_than_its_start_however_short():
    rng, policy = random.Random("searches"), shipped()
    for _ in range(4):
        task = coarse(random_task(generated_graph(rng), rng))
        found, again = (best_placement(task, policy, [], PacedBudget(0.2, Deadline())) for _ in range(2))
        assert found.tolist() == again.tolist()
        for budget in (PacedBudget(0.05, Deadline()), PacedBudget(1, Deadline(at=0))):
            after = best_placement(task, policy, [found], budget)
            new, old = split_of(task, after), split_of(task, found)
            assert (not new.fits, new.step_seconds) <= (not old.fits, old.step_seconds)


def test_a_training_that_is_resumed_ends_with_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_ROUNDS_BETWEEN_POINTS", 2)
    settings, threads = TrainerSettings(seed=1, rounds=4, variant=Variant.FULL), torch.get_num_threads()
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    whole.mkdir(), parts.mkdir()
    assert list(PolicyTrainer(settings, whole).run(TaskDataset([towers()]))) == [1, 2, 3, 4]
    for number in PolicyTrainer(settings, parts).run(TaskDataset([towers()])):
        if number == 3:
            break
    halfway = (parts / SHIPPED.name).read_bytes()
    assert list(PolicyTrainer(settings, parts).run(TaskDataset([towers()]))) == [3, 4]
    torch.set_num_threads(threads)
    assert halfway != (parts / SHIPPED.name).read_bytes() == (whole / SHIPPED.name).read_bytes()
    assert (parts / "curve.csv").read_text() == (whole / "curve.csv").read_text()

    with pytest.raises(UserError, match="--seed 1 --rounds 4"):
        PolicyTrainer(replace(settings, seed=2), parts)
    (parts / "course.pt").write_bytes(b"cut")
    with pytest.raises(UserError, match="remove it"):
        PolicyTrainer(settings, parts)
