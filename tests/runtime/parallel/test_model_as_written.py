"""The user's model trains as it was written, where DDP, FSDP or a trace would change or refuse it."""

import pytest
import torch
import transformers
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.capture.analysis import sharding_units
from autostage.runtime.model.deferred_init import build_materialized
from autostage.runtime.model.recompute import recompute_blocks
from autostage.runtime.tracer.trace import trace
from tests.runtime import harness
from tests.runtime.jobs.written_models import Written, written

DDP, FSDP = {"replicas": 2, "sharded": False}, {"replicas": 2, "sharded": True}
PASSES, STAGES = {**DDP, "microbatches": 2}, {"stages": 2, "microbatches": 2}


def job(habits, pins, training=None, **params):
    settings = {"steps": 5, **(training or {})}
    return harness.job("written_models:written", {"habits": habits, **params}, training=settings, **pins)


def check(assignment, output):
    actual = harness.train(assignment, output)
    expected = harness.plain(assignment, assignment.spec.training.micro_batch_size)
    assert actual.losses == pytest.approx(expected.losses, rel=1e-4)
    for name, start in expected.initial.items():
        moved = expected.weights[name] - start
        assert (actual.weights[name] - start - moved).norm() <= 1e-4 * moved.norm(), name
    return expected


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("habits", "pins"),
    [
        (["routed", "sparse", "dtypes"], FSDP),
        (["reentrant", "hooks", "late hooks"], PASSES),
        slow(["routed", "reentrant"], DDP),
        slow(["nested", "branch"], DDP),
        slow(["dtypes", "sparse"], FSDP),
        slow(["dtypes"], PASSES),
        slow(["dtypes"], {**STAGES, **FSDP}),
        slow(["reentrant"], FSDP),
        slow(["hooks", "late hooks", "checkpoint of the data"], STAGES),
        slow(["hooks", "late hooks"], {**STAGES, **DDP}),
    ],
    ids=str,
)
def test_it_trains_as_in_plain_pytorch(habits, pins, tmp_path):
    check(job(habits, pins), tmp_path)


@pytest.mark.parametrize(
    ("habits", "pins"), [(["routed", "sparse"], PASSES), slow(["sparse"], {**STAGES, **DDP})], ids=str
)
def test_sparse_gradients_stay_sparse_and_unused_weights_get_none(habits, pins, tmp_path):
    check(job(habits, pins, insists=True), tmp_path)


def test_a_model_with_vmap_trains_whole(tmp_path):
    with pytest.raises(UserError, match=r"torch\.vmap"):
        harness.plan_of(job(["vmap"], STAGES))
    check(job(["vmap"], PASSES), tmp_path)


def test_a_sparse_look_up_needs_neither_a_module_nor_a_graph(tmp_path):
    check(harness.job("written_models:looks_up", training={"steps": 5}, **DDP), tmp_path)


@pytest.mark.parametrize("pins", [FSDP, slow(PASSES)], ids=str)
def test_a_loss_may_call_autograd_in_evaluation_too(pins, tmp_path):
    expected = check(job(["penalty"], pins, evaluates=True), tmp_path)
    loss = expected.model(*torch.utils.data.default_collate(written([]).dataset[:8]))
    assert harness.read_metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.slow
def test_a_hook_on_a_weight_sees_each_groups_gradient(tmp_path):
    check(job(["hooks"], DDP, {"microBatchSize": 2}), tmp_path)


@pytest.fixture
def large(monkeypatch):
    """Puts back what `gathers_blocks` changes in this process."""
    monkeypatch.setattr(sharding_units, "_SMALL_BYTES", 0)


@pytest.mark.slow
@pytest.mark.usefixtures("large")
def test_sharded_blocks_may_leave_different_weights_unused(tmp_path):
    check(job(["routed", "reentrant"], FSDP, gathers_blocks=True), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habits", "cause"),
    [(["routed blocks"], "run different layers"), (["penalty", "branch"], "calls autograd")],
)
def test_what_sharding_cannot_follow_stops_the_run_with_its_cause(habits, cause, tmp_path):
    with pytest.raises(UserError, match=f"{cause}.*parallelism.sharded"):
        harness.train(job(habits, FSDP, gathers_blocks=True), tmp_path)


@pytest.mark.usefixtures("large")
def test_a_large_model_that_calls_autograd_is_not_sharded():
    assert "calls autograd" in trace(written(["penalty"]), job([], {}).spec).whole_weights_reason


def test_a_checkpoint_that_updates_statistics_twice_gets_no_graph():
    assert (
        "checkpoint updates blocks.1.2"
        in trace(written(["reentrant", "norm"]), job([], {}).spec).whole_reason
    )


@pytest.mark.slow
def test_the_model_that_the_factory_remembers_is_the_one_that_trains(tmp_path):
    check(harness.job("written_models:remembering", **DDP), tmp_path)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_sharded_stage_is_never_whole_in_fp32(tmp_path):
    params, settings = {"folder": str(tmp_path)}, {"steps": 1, "precision": "bf16"}
    pins = {**FSDP, "stages": 2, "device": "gpu"}
    assignment = harness.job("written_models:measured_at_start", params, training=settings, **pins)
    result = harness.train(assignment, tmp_path / "run")
    peaks = [int(file.read_text()) for file in tmp_path.glob("peak-*")]
    # Each replica has half of the 16 MiB, and each of the four ranks one whole layer for a moment.
    assert len(peaks) == 4 and sum(peaks) <= 21 * 2**20
    if result.events is not None:
        gathers = [e for e in result.events.where(name="all_gather") if "sharding" in e.caller]
        assert {event.dtype for event in gathers} == {"bfloat16"}
        assert sum(event.sent_bytes for event in gathers) == 2 * 8 * 2**20  # to warm up, and for the step


def test_a_recomputed_block_finds_its_buffers_as_the_first_pass_did():
    batch = torch.utils.data.default_collate(written([]).dataset[:8])
    plain, recomputing = (build_materialized(lambda: Written(["counter"]), 0) for _ in range(2))
    recompute_blocks(recomputing)
    for model in (plain, recomputing):
        (model(*batch) + model(*batch)).backward()
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([w.grad for w in model.parameters()] for model in (recomputing, plain)))


def resting(factory):
    return {name for name, module in build_materialized(factory, 0).named_modules() if not module.training}


def test_modes_stay_as_the_factory_left_them():
    def probe():
        model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)).eval()
        model[1].train()
        return model

    assert resting(probe) == {"", "0"}
    assert resting(lambda: nn.Sequential(nn.BatchNorm1d(2)).eval()) == {"", "0"}


@pytest.mark.parametrize("change", ["nothing", "new head", "a part rests", "only the head trains", "frozen"])
def test_from_pretrained_trains_but_for_what_the_factory_chose(change, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    def factory():
        model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
        match change:
            case "new head":
                model.lm_head = nn.Linear(4, 2)
            case "a part rests":
                model.transformer.drop.eval()
            case "only the head trains":
                model.transformer.requires_grad_(False)
                model.lm_head = nn.Linear(4, 2)
                model.eval().lm_head.train()
            case "frozen":
                model.requires_grad_(False)
        return model

    every = dict(factory().named_modules()).keys()
    expected = {
        "a part rests": {"transformer.drop"},
        "only the head trains": every - {"lm_head"},
        "frozen": every,
    }
    assert resting(factory) == set(expected.get(change, ()))
