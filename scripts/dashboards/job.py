"""How far one job is, and where its time and memory go.

Every pod of a job reports the job-wide figures, and a stage may have several pods, so all take the `max`.
"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from scripts.dashboards.parts import (
    OPERATOR,
    Panel,
    aggregate,
    areas,
    assemble,
    label_choice,
    lines,
    number,
    words,
)

_PODS = 'namespace="$namespace", autostage_dev_job="$job"'
_STAGE = "stage {{stage}}"


def _status(name: str, by: str = "") -> str:
    selector = f'{OPERATOR}, tenant="$namespace", autostage_dev_job="$job"'
    return aggregate("max", by, f"autostage_job_status_{name}{{{selector}}}")


def _training(name: str) -> str:
    return f"max(autostage_training_{name}{{{_PODS}}})"


def _by_stage(name: str, *matchers: str) -> str:
    return f"max by (stage) (autostage_stage_{name}{{{', '.join([_PODS, *matchers])}}})"


def _activity(name: str) -> str:
    return _by_stage("step_seconds", f'activity="{name}"')


def _overview() -> list[Panel]:
    step, steps = _training("step"), _training("target_steps")
    pace = f"max(avg_over_time(autostage_training_step_seconds{{{_PODS}}}[5m]))"
    stops = {name: _status(f"{name}_total") for name in ("restarts", "preemptions", "resizes")}
    return [
        words("Phase", _status("phase", "phase, reason"), "{{phase}} {{reason}}"),
        number("Progress", "percentunit", f"{step} / {steps}"),
        number("Time left", "s", f"({steps} - {step}) * ({pace} > 0)"),
        number("Devices", "none", _status("devices")),
        number("Since the last step", "s", f"time() - {_training('last_step_timestamp_seconds')}"),
        number("Checkpoint age", "s", f"time() - {_training('checkpoint_timestamp_seconds')}"),
        lines("Loss", "none", {"training": _training("loss"), "evaluation": _training("eval_loss")}),
        lines("Step", "none", {"trained": step, "saved": _training("checkpoint_step")}),
        lines("Stops so far", "none", stops),
    ]


def _named(operator: str) -> str:
    return f'max by (name) (autostage_training_value{{{_PODS}, name{operator}"eval_.*"}})'


def _learning() -> list[Panel]:
    return [
        lines("Learning rate", "sci", {"learning rate": _training("learning_rate")}),
        lines("Gradient norm", "none", {"before clipping": _training("grad_norm")}),
        lines("Epoch", "none", {"epoch": _training("epoch")}),
        lines("Values of the loss", "none", {"{{name}}": _named("!~")}, 12),
        lines("Values of the evaluation", "none", {"{{name}}": _named("=~")}, 12),
    ]


def _speed() -> list[Panel]:
    step = {"measured": _training("step_seconds"), "predicted": _training("predicted_step_seconds")}
    return [
        lines("Step time", "s", step, 6),
        lines("Samples a second", "short", {"samples": _training("samples_per_second")}, 6),
        lines("Tokens a second", "short", {"tokens": _training("tokens_per_second")}, 6),
        lines("Share of peak FLOP/s", "percentunit", {"share": _training("peak_flops_ratio")}, 6),
    ]


def _stages() -> list[Panel]:
    mean = f"avg by (activity) (max by (stage, activity) (autostage_stage_step_seconds{{{_PODS}}}))"
    compute = {_STAGE: _activity("compute"), f"{_STAGE} predicted": _by_stage("predicted_compute_seconds")}
    memory = {_STAGE: _by_stage("memory_bytes"), f"{_STAGE} predicted": _by_stage("predicted_memory_bytes")}
    return [
        areas("Where a step goes, mean of the stages", "s", {"{{activity}}": mean}),
        lines("Compute", "s", compute),
        lines("Peak memory", "bytes", memory),
        lines("Communication", "s", {_STAGE: _activity("communication")}, 6),
        lines("Idle", "s", {_STAGE: _activity("idle")}, 6),
        lines("Waiting for data", "s", {_STAGE: _activity("data_wait")}, 6),
        lines("Held up by saving", "s", {_STAGE: _activity("checkpoint")}, 6),
    ]


def dashboard() -> Dashboard:
    variables = [
        label_choice("namespace", f"autostage_job_status_phase{{{OPERATOR}}}", "tenant"),
        label_choice(
            "job", f'autostage_job_status_phase{{{OPERATOR}, tenant="$namespace"}}', "autostage_dev_job"
        ),
    ]
    rows = {"Overview": _overview(), "Learning": _learning(), "Speed": _speed(), "Stages": _stages()}
    return assemble("job", variables, rows)
