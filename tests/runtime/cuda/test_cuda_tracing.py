"""A GPU job is traced on the host, and yet means the same there as on its ranks."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from autostage.api.errors import UserError
from autostage.runtime import Training
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.sharding_units import replaceable_by_bf16
from autostage.runtime.capture.export.exporter import LossExporter
from autostage.runtime.cuda.autocast_rules import cuda_autocast_on_cpu
from autostage.runtime.cuda.host_only import HostOnlyMode
from autostage.runtime.model.deferred_init import build_materialized, state_tensors
from autostage.runtime.model.masked_means import CountGuard
from autostage.runtime.parallel.chunks.chunk import ChunkModule, MicroBatchSizes
from autostage.runtime.parallel.chunks.label_counts import LabelCounter
from autostage.runtime.parallel.chunks.wiring import ChunkWiring
from autostage.runtime.torch_private import TorchDispatchMode, ops_with_kernel, tree_leaves
from autostage.runtime.tracer.trace import trace, training_layout
from tests import gpus
from tests.runtime import harness
from tests.runtime.harness import job

BF16 = {"precision": "bf16"}


def _arguments(op, dtypes, device):
    """Of the right types. An op that minds their values has made its casts by then."""
    tensors = (torch.ones(2, 2, dtype=dtypes[index % 2], device=device) for index in range(99))
    simple = {"int": 0, "bool": False, "float": 1.0, "number": 2, "str": "ij,jk", "List[int]": [1]}
    values = []
    for argument in op._schema.arguments:
        kind = str(argument.type)
        if argument.has_default_value():
            break
        if "Tensor" in kind:
            values.append([next(tensors), next(tensors)] if kind.startswith("List") else next(tensors))
        else:
            values.append(simple.get(kind))
    return values


def _casts(op, dtypes, device):
    """The dtypes that the op's operands are cast to before anything else happens, and its result's."""
    casts = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default and any(args[0] is given for given in operands):
                casts.append(kwargs["dtype"])
            return func(*args, **(kwargs or {}))

    operands = tree_leaves(arguments := _arguments(op, dtypes, device))
    with torch.autocast("cuda", torch.bfloat16):
        try:
            with Watch():
                return tree_leaves(op(*arguments))[0].dtype
        except (RuntimeError, IndexError, ValueError):
            return {dtype for dtype in casts if dtype.is_floating_point}


@gpus.in_process
def test_each_op_gets_the_dtypes_that_cudas_own_autocast_gives_it():
    kernels = ("cudnn", "miopen", "_thnn", "flash", "mkldnn")  # The other device has none to compare with.
    ops = ops_with_kernel("AutocastCUDA") | ops_with_kernel("AutocastCPU")
    ops = sorted((op for op in ops if not any(word in str(op) for word in kernels)), key=str)
    mixes = [(torch.bfloat16,) * 2, (torch.bfloat16, torch.float32), (torch.float32,) * 2]
    real = {(op, mix): _casts(op, mix, "cuda") for op in ops for mix in mixes}
    with cuda_autocast_on_cpu():
        ours = {key: _casts(*key, "cpu") for key in real}
    comparable = [key for key in real if type(real[key]) is type(ours[key])]
    differing = {key: (ours[key], real[key]) for key in comparable if ours[key] != real[key]}
    assert not differing, differing
    assert sum(isinstance(real[key], torch.dtype) for key in comparable) > 250
    with torch.autocast("cpu"):  # The CPU has its own rules again.
        assert torch.ones(2, dtype=torch.bfloat16).sum().dtype == torch.bfloat16


def _flat_gradients(model):
    gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return gradients


def _check_cuts(entrypoint, every):
    assignment, device = job(entrypoint, training=BF16), torch.device("cuda")
    training = harness.training_of(assignment)
    model, layout = build_materialized(training.model, 0), training_layout(training, assignment.spec)
    program = LossExporter(training, model, layout, "bf16", "gpu").trace()
    dataflow, samples = Dataflow(program), training.dataset[:4]
    model.to(device)
    plain = {}
    for rounds in (False, True):
        with torch.autocast("cuda", torch.bfloat16, enabled=rounds):
            loss = harness.plain_loss(training, model, samples, "cuda")
        loss.backward()
        plain[rounds] = _flat_gradients(model)
    own_error = (plain[True] - plain[False]).norm()
    batch = layout.samples.collate(samples)
    values = program.sizes.values_of(batch, set())
    scales = CountGuard().reciprocal(LabelCounter(dataflow, model)(batch, values)).to(device, torch.float32)
    borders = [0, *dataflow.legal_cuts[::every], len(program.ops)]
    wiring, live = ChunkWiring(dataflow, borders, branched=False), (*batch.to(device).tensors, scales)
    for index in range(len(borders) - 1):
        chunk = ChunkModule(wiring, index, device, "bf16")
        chunk.bind(state_tensors(model))
        live = chunk(*live, shape=MicroBatchSizes(values))
    live[0].backward()
    return float((_flat_gradients(model) - plain[True]).norm() / own_error), float(
        own_error / plain[False].norm()
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "entrypoint",
    [
        "gpu_habits:islands",
        "zoo:llama",
        *(pytest.param(f"zoo:{name}", marks=pytest.mark.slow) for name in ("gpt2", "bert", "t5", "vit")),
        *(pytest.param(f"zoo:{name}", marks=pytest.mark.slow) for name in ("mixtral", "lstm", "unet")),
    ],
)
def test_in_bf16_all_cuts_together_add_less_error_than_bf16_does(entrypoint):
    added, _ = gpus.call(_check_cuts, entrypoint, 1)
    assert added < 1


def _cuts_on_a_cpu_trace():
    assignment = job("gpu_habits:islands", training=BF16)
    training = harness.training_of(assignment)
    model, layout = build_materialized(training.model, 0), training_layout(training, assignment.spec)
    program = LossExporter(training, model, layout, "bf16", "cpu").trace()
    dataflow, device = Dataflow(program), torch.device("cuda")
    cut = next(at for at, op in enumerate(program.ops) if "layer_norm" in op.name) + 1
    chunk = ChunkModule(ChunkWiring(dataflow, [0, cut, len(program.ops)], branched=False), 0, device, "bf16")
    chunk.bind(state_tensors(model.to(device)))
    batch = layout.example(2)
    with pytest.raises(UserError, match="a cut would round it"):
        chunk(
            *batch.to(device).tensors,
            torch.ones(1),
            shape=MicroBatchSizes(program.sizes.values_of(batch, set())),
        )


@pytest.mark.gpu
def test_a_cut_refuses_to_round_a_value_that_is_wider_than_traced():
    gpus.call(_cuts_on_a_cpu_trace)


def _graph_without_a_gpu(assignment):
    """As in a trace pod."""
    script = (
        "import sys; from autostage.api.documents.assignment import Assignment\n"
        "from autostage.runtime.tracer.trace import trace; from autostage.runtime.entrypoint import *\n"
        "job = Assignment.from_json(sys.argv[1]); print(trace(load_training(job), job.spec).fingerprint)"
    )
    environment = {
        name: value for name, value in os.environ.items() if "STAND_IN" not in name and name != "PYTHONPATH"
    }
    command = [sys.executable, "-c", script, assignment.model_dump_json()]
    return subprocess.check_output(command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, text=True).strip()


@pytest.mark.gpu
def test_a_tracer_without_a_gpu_gets_the_graph_of_one_with():
    assignment = job("gpu_habits:placed", training=BF16, device="gpu")
    graph = harness.graph_of(assignment)
    assert graph.whole_reason is None and graph.fingerprint == _graph_without_a_gpu(assignment)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("habit", "pins"),
    [
        ("placed", {"microbatches": 1}),
        ("placed", {"stages": 2}),
        ("placed", {"replicas": 2, "microbatches": 2, "sharded": True, "recompute": True}),
        ("placed_without_a_graph", {"replicas": 2, "microbatches": 1}),
        ("own_checkpoints", {"microbatches": 2}),
        pytest.param("placed", {"tensor": 2}, marks=pytest.mark.slow),
        pytest.param("placed", {"replicas": 2, "microbatches": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.quick_cases(3)
def test_code_that_places_some_tensors_and_not_others_works_under_every_plan(habit, pins, tmp_path):
    settings = {"training": {"steps": 5}, "device": "gpu"}
    actual = harness.train(job(f"gpu_habits:{habit}", **settings, **pins), tmp_path)
    harness.assert_matches(actual, harness.plain(job(f"gpu_habits:{habit}", {"by_hand": True}, **settings)))


def test_a_loss_that_cudas_autocast_refuses_is_refused_by_the_tracer():
    assignment = job("gpu_habits:islands", training=BF16)
    assignment.spec.devices.type = "gpu"
    training = harness.training_of(assignment)
    training.loss = lambda net, batch: F.binary_cross_entropy(net(batch[0]).sigmoid()[:, 0], batch[1] / 5)
    with pytest.raises(UserError, match="binary_cross_entropy_with_logits"):
        trace(training, assignment.spec)


@pytest.mark.parametrize(
    "cast",
    [
        lambda x, weight: x.to(weight),
        lambda x, weight: x.to(weight.data.dtype),
        lambda x, weight: x * weight.new_tensor(1.001),
    ],
    ids=["to", "data", "new_tensor"],
)
def test_a_weight_that_lends_its_dtype_is_not_replaced_by_its_bf16_copy(cast):
    def replaceable(cast):
        def loss(model, batch):
            return model(cast(batch[0], model.weight)).float().mean()

        training = Training(lambda: torch.nn.Linear(4, 4), [(torch.ones(4),)] * 8, None, loss)
        layout = training_layout(training, job("none:none").spec)
        return replaceable_by_bf16(
            Dataflow(LossExporter(training, training.model(), layout, "bf16", "gpu").trace())
        )

    assert "weight" in replaceable(lambda x, weight: x)
    assert "weight" not in replaceable(cast)


def test_a_gpu_jobs_files_load_to_the_host(tmp_path):
    torch.save(torch.ones(2), tmp_path / "one.pt")
    save_file({"two": torch.ones(2)}, tmp_path / "two.safetensors")
    with HostOnlyMode().entered():
        loaded = [
            torch.load(tmp_path / "one.pt", map_location="cuda"),
            torch.load(tmp_path / "one.pt", map_location=torch.device("cuda:0")),
            load_file(tmp_path / "two.safetensors", device="cuda")["two"],
            torch.ones(2, pin_memory=True),
            torch.ones(2, dtype=torch.int64).type(torch.cuda.FloatTensor),
        ]
    assert all(tensor.is_cpu and tensor.equal(torch.ones(2)) for tensor in loaded)
