import copy
import json
import shutil

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import default_collate

from autostage.api.errors import UserError
from autostage.runtime.weights.loading import read_state_dict
from tests.runtime import harness
from tests.runtime.jobs import overfitting

BATCH, DECAY = 8, 0.8


def job(params=None, device="cpu", pins=None, **settings):
    length = {"steps": None} if "epochs" in settings else {}
    return harness.job("overfitting:job", params, training=length | settings, device=device, **pins or {})


def plain_run(steps):
    """Returns each step's values, weights and averaged weights."""
    training = overfitting.job()
    torch.manual_seed(0)
    model = training.model()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    optimizer = training.optimizer(list(model.named_parameters()))
    scheduler, data, run = training.scheduler(optimizer), training.dataset, {}
    for step in range(1, steps + 1):
        rows = [data[i % len(data)] for i in range((step - 1) * BATCH, step * BATCH)]
        (loss := training.loss(model, default_collate(rows))).backward()
        values = {
            "loss": loss.item(),
            "learning_rate": scheduler.get_last_lr()[0],
            "grad_norm": torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item(),
            "epoch": step * BATCH / len(data),
        }
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        average.update_parameters(model)
        values["eval_loss"] = training.loss(model, default_collate(training.eval_dataset)).item()
        run[step] = values, copy.deepcopy(model.state_dict()), copy.deepcopy(average.module.state_dict())
    return run


def best_and_end(run, every, patience):
    steps = [step for step in run if step % every == 0]
    best = min(steps, key=lambda step: run[step][0]["eval_loss"])
    assert steps[0] < best < steps[-1] - patience * every
    return best, best + patience * every


def assert_model(folder, expected):
    torch.testing.assert_close(read_state_dict(folder), dict(expected), rtol=1e-4, atol=1e-6)


def read_calls(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_epochs_are_evaluated_and_every_step_is_logged_and_reported(tmp_path):
    calls, events = tmp_path / "calls", []
    assignment = job({"calls": str(calls)}, pins={"stages": 2}, epochs=2.2)
    harness.train(assignment, tmp_path / "out", observe=events.append)
    records, run = harness.read_metrics(tmp_path / "out"), plain_run(6)
    assert harness.graph_of(assignment).steps == 6
    assert {event.last_step for event in events if not isinstance(event, str)} == {6}
    assert [record["step"] for record in records if "eval_loss" in record] == [3, 5, 6]
    for record, (values, _, _) in zip(records, run.values(), strict=True):
        for name in values.keys() - ({"eval_loss"} - record.keys()):
            assert record[name] == pytest.approx(values[name], rel=1e-4), name
        assert record["samples_per_second"] == pytest.approx(BATCH / record["seconds"])
        assert "tokens_per_second" not in record
    assert read_calls(calls) == records


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"stages": 2}, {"replicas": 2, "sharded": True}),
        ({"tensor": 2}, {"replicas": 2}),
        ({"stages": 2, "replicas": 2, "sharded": True}, {}),
        ({}, {"tensor": 2}),
    ],
)
def test_the_best_and_the_average_survive_a_kill_and_another_plan(before, after, tmp_path):
    run, output = plain_run(40), tmp_path / "out"
    best, end = best_and_end(run, every=2, patience=3)
    params = {"calls": str(tmp_path / "calls"), "kill_at": best + 5}
    settings = {"steps": 40, "evalEverySteps": 2, "checkpointEverySteps": 3, "keepCheckpoints": 1}
    settings |= {"emaDecay": DECAY, "keepBest": {"patience": 3}}
    with pytest.raises(UserError, match="SIGKILL"):
        harness.train(job(params, pins=before, **settings), output)
    harness.train(job(params, pins=after, **settings), output)
    assert [record["step"] for record in harness.read_metrics(output)] == list(range(1, end + 1))
    assert_model(output / "model", run[end][1])
    assert_model(output / "model-ema", run[end][2])
    assert_model(output / "model-best", run[best][1])
    assert sorted(int(path.name[5:]) for path in (output / "checkpoints").iterdir()) == [best, end]


@pytest.mark.slow
@pytest.mark.gpu
def test_the_best_and_the_average_on_gpus(tmp_path):
    run = plain_run(40)
    best, end = best_and_end(run, every=2, patience=1)
    settings = {"steps": 40, "evalEverySteps": 2, "emaDecay": DECAY, "keepBest": {"patience": 1}}
    harness.train(job(device="gpu", pins={"replicas": 2, "sharded": True}, **settings), tmp_path)
    assert_model(tmp_path / "model-ema", run[end][2])
    assert_model(tmp_path / "model-best", run[best][1])


def test_on_metrics_ends_training_for_good_unless_the_job_is_made_longer(tmp_path):
    calls, output = tmp_path / "calls", tmp_path / "out"
    params = {"calls": str(calls), "stop_at": 2}
    for _ in range(2):
        harness.train(job(params, steps=4), output)
        assert_model(output / "model", plain_run(2)[2][1])
        assert "eval_loss" in harness.read_metrics(output)[1]
    harness.train(job(params, steps=5), output)
    assert [call["step"] for call in read_calls(calls)] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_an_evaluation_at_which_on_metrics_stopped_counts_once(tmp_path):
    best, end = best_and_end(plain_run(40), every=2, patience=3)
    params = {"calls": str(tmp_path / "calls"), "stop_at": best + 2}
    for steps in (39, 40):
        harness.train(job(params, steps=steps, evalEverySteps=2, keepBest={"patience": 3}), tmp_path / "out")
    assert len(harness.read_metrics(tmp_path / "out")) == end


@pytest.mark.slow
def test_a_shorter_runs_last_evaluation_can_stay_the_best(tmp_path):
    run = plain_run(40)
    best, _ = best_and_end(run, every=1, patience=1)
    for steps in (best, best + 12):
        settings = {"evalEverySteps": best + 4, "checkpointEverySteps": 1, "keepCheckpoints": 1}
        harness.train(job(steps=steps, keepBest={}, **settings), tmp_path)
    assert_model(tmp_path / "model-best", run[best][1])


@pytest.mark.slow
def test_a_lost_best_checkpoint_is_named_and_a_restart_moves_every_model(tmp_path):
    settings, said = {"steps": 30, "evalEverySteps": 2, "emaDecay": DECAY, "keepBest": {}}, []
    settings["logTo"] = ["tensorboard"]
    harness.train(job(**settings), tmp_path)
    best, _ = best_and_end(plain_run(30), every=2, patience=1)
    shutil.rmtree(tmp_path / "checkpoints" / f"step-{best:08d}")
    (tmp_path / "model-best" / "notes.txt").write_text("mine")
    harness.train(job(**settings), tmp_path, observe=said.append)
    assert any(f"after step {best}, but its checkpoint is" in text for text in said if isinstance(text, str))
    restart = job(steps=1, seed=1)
    restart.on_change = "Restart"
    harness.train(restart, tmp_path)
    assert {path.name for path in tmp_path.glob("model*")} == {"model"}
    assert (tmp_path / "previous/1/model-best/notes.txt").read_text() == "mine"
    assert {"model-ema", "tensorboard"} <= {path.name for path in (tmp_path / "previous/1").iterdir()}


def test_the_average_is_planned_for():
    plain, averaged = (harness.graph_of(job(**settings)) for settings in ({}, {"emaDecay": 0.9}))
    assert averaged.optimizer_state_factor == plain.optimizer_state_factor + 1


def test_tensorboard_finds_each_step_once_after_a_kill_and_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    params, output = {"calls": str(tmp_path / "calls"), "kill_at": 6}, tmp_path / "out"
    assignment = job(params, steps=8, checkpointEverySteps=4, evalEverySteps=2, logTo=["tensorboard"])
    with pytest.raises(UserError, match="SIGKILL"):
        harness.train(assignment, output)
    harness.train(assignment, output)
    events, records = EventAccumulator(str(output / "tensorboard")).Reload(), harness.read_metrics(output)
    for name in ("loss", "eval_loss"):
        expected = [(r["step"], pytest.approx(r[name])) for r in records if name in r]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected
    assert len(records) == 8
