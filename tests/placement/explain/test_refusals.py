"""What the planner says of a job that cannot run, or cannot run yet."""

import pickle
import re

import pytest

from autostage.api.errors import UserError
from autostage.placement import DoesNotFit, plan
from tests.placement.builders import GIB, cpus, gpus, job, node, transformer

WHOLE = {"whole_reason": "train.py:7 branches on data"}
COUPLED = {"coupling_reason": "samples are compared with each other"}


@pytest.mark.parametrize(
    ("fields", "spec", "message"),
    [
        ({}, job(4, 30, replicas=4), "30 does not divide into 4 replicas; use 28 or 32"),
        ({}, job(4, 30, stages=1, tensor=1), "30 divides into 1, 2 or 3 replicas. .* allow 3 or 5"),
        ({}, job(40, stages=40), "at most 23; use 23 or fewer"),
        ({}, job(12, stages=12, schedule="interleaved"), "at most 11 of 2 chunks each"),
        ({}, job(3, tensor=3), "allow only 1, 2, 4 or 8"),
        ({"whole_weights_reason": "Muon reads each one whole"}, job(2, tensor=2), "reads each one whole"),
        ({"whole_weights_reason": "Muon reads each one whole"}, job(2, sharded=True), "reads each one whole"),
        ({"fixed_micro_batch_size": 5}, job(2, stages=2), "only with micro-batches of 5 samples"),
        ({"min_micro_batch_size": 2}, job(2, size=1, stages=2), "micro-batches of 2 or more"),
        ({}, job(1, 2**30, size=1), "at most 70,000 passes"),
        (WHOLE, job(2, stages=2), "cannot be split: train.py:7 branches on data; remove the pin"),
        (WHOLE, job(3), "divides into 1 or 2 replicas; the model cannot be split .train.py:7"),
        (COUPLED | WHOLE, job(2), "each other; set devices.min to 1, or set training.microBatchSize"),
        (COUPLED, job(1, microbatches=2), "pin on parallelism.microbatches, or set training.microBatchSize"),
        (COUPLED, job(2, replicas=2), "pin on parallelism.replicas"),
        (
            {"sequence_reason": "each pass updates x"},
            job(2, size=4, replicas=2),
            "one replica: each pass updates x",
        ),
    ],
)
def test_a_job_that_no_devices_could_run_is_refused_not_kept_waiting(fields, spec, message):
    with pytest.raises(UserError, match=message) as refusal:
        plan(transformer(**fields), gpus(), spec)
    assert not isinstance(refusal.value, DoesNotFit)


@pytest.mark.parametrize(
    ("spec", "size"),
    [(job(1), 32), (job(2), 32), (job(2, replicas=1, microbatches=1), 32), (job(2, size=4), 4)],
)
def test_a_coupled_loss_sees_exactly_the_samples_that_were_asked_for(spec, size):
    assert plan(transformer(**COUPLED), gpus(2), spec).micro_batch_size == size


@pytest.mark.parametrize(
    ("topology", "spec", "message"),
    [
        (gpus(), job(1), "needs 1 GPU and 0 are free"),
        (
            gpus(1, excluded={"cordoned": 2}),
            job((2, 8)),
            r"2 GPUs and 1 is free \(nodes left out: 2 cordoned\)",
        ),
        (gpus(2, 2, single_node=True), job(4), "confines it to one node and none has more than 2"),
        (gpus(1, 1), job(2, tensor=2), "each tensor group needs 2 on one node"),
        (
            gpus(node("a", 4, free_pods=1)),
            job(2, stages=2, podLayout="PerStage"),
            "cannot take a pod for each stage",
        ),
        (gpus(node("a", 4, free_pods=0)), job(1), "4 more on nodes that cannot take another pod"),
        (
            cpus(2, memory=GIB // 2),
            job(2, kind="cpu"),
            "MiB of host memory on node node-0, which has 512.0 MiB free",
        ),
        (
            cpus(2, device_memory_bytes=2**28),
            job(2, kind="cpu"),
            r"has 256.0 MiB \(.*\); raise the trainer's",
        ),
    ],
)
def test_a_job_that_must_wait_is_told_what_is_short(topology, spec, message):
    with pytest.raises(DoesNotFit, match=message) as refusal:
        plan(transformer(), topology, spec)
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (type(copy), copy.message, copy.reason) == (
        DoesNotFit,
        refusal.value.message,
        refusal.value.reason,
    )


def test_what_is_said_to_fit_does_fit():
    graph = transformer(layers=48, width=8192)
    with pytest.raises(DoesNotFit) as refusal:
        plan(graph, gpus(2), job(2))
    needed = re.search(r"needs ([\d.]+) GiB on a device that has 80.0 GiB", refusal.value.message)
    count = re.search(r"raise devices.max \(it would fit on (\d+) GPUs", refusal.value.message)
    plan(graph, gpus(*[2] * int(count[1])), job((2, int(count[1]))))
    plan(graph, gpus(node("a", 2, device_memory_bytes=int((float(needed[1]) + 0.1) * GIB))), job(2))
    with pytest.raises(DoesNotFit):
        plan(graph, gpus(node("a", 2, device_memory_bytes=int(float(needed[1]) * 0.99 * GIB))), job(2))


def test_a_refusal_divides_the_memory_and_names_the_one_pin_in_the_way():
    graph, pins = transformer(layers=48, width=4096), {"replicas": 4, "offload": False, "schedule": "1f1b"}
    weights = sum(parameter.size_bytes for parameter in graph.parameters) / GIB
    with pytest.raises(DoesNotFit) as refusal:
        plan(graph, gpus(4), job(4, sharded=False, **pins))
    message = refusal.value.message
    parts = {
        name: float(size) / (1024 if unit == "M" else 1)
        for name, size, unit in re.findall(r"(\w+) ([\d.]+) ([MG])iB[,)]", message)
    }
    assert parts["optimizer"] == pytest.approx(2 * weights, abs=0.1)
    assert parts["gradients"] == pytest.approx(weights, abs=0.1)
    assert sum(parts.values()) == pytest.approx(float(re.search(r"needs ([\d.]+)", message)[1]), abs=0.4)
    pin = re.search(r"; remove the pin on parallelism.(\w+) \(it would fit", message)[1]
    plan(
        graph,
        gpus(4),
        job(4, **{name: value for name, value in {"sharded": False, **pins}.items() if name != pin}),
    )


def test_the_devices_that_would_fit_are_about_the_fewest():
    graph = transformer(layers=48, width=8192)
    with pytest.raises(DoesNotFit) as refusal:
        plan(graph, gpus(2), job(2, offload=False))
    count = int(re.search(r"it would fit on (\d+) GPUs", refusal.value.message)[1])
    with pytest.raises(DoesNotFit):
        plan(graph, gpus(*[2] * count), job((2, count - 2), offload=False))


def test_weights_are_not_sharded_where_padding_would_multiply_them():
    graph = transformer()
    graph.parameters[1].shape, graph.parameters[1].size_bytes = [8, 4096, 4096], GIB
    assert plan(graph, gpus(8, 8), job(16, 48, replicas=16, sharded=True)).sharded
    with pytest.raises(UserError, match="no dimension that 12 shards divide"):
        plan(graph, gpus(8, 8), job(12, 48, replicas=12, sharded=True))
