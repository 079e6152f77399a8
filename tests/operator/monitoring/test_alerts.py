"""`promtool test rules` on the rules as the chart renders them. Samples are a minute apart, from time 0."""

import json

import pytest

from tests.monitoring import EVERYTHING, promtool, render

OPERATOR, STANDBY = (f'namespace="autostage-system", pod="{name}"' for name in ("first", "second"))
IMPOSTOR = 'namespace="team", pod="stage0", autostage_dev_job="gpt"'
JOB = {"namespace": "team", "autostage_dev_job": "gpt", "severity": "warning"}
QUEUE = {"queue": "a", "device_type": "gpu", "severity": "warning"}
NOW, NEVER = "0+60x200", "0x200"


def stage(name, pod="stage0", job="gpt"):
    target = f'namespace="team", autostage_dev_job="{job}", pod="{pod}"'
    return f"autostage_training_{name}_timestamp_seconds{{{target}}}"


def restarts(copy=OPERATOR):
    return f'autostage_job_status_restarts_total{{{copy}, tenant="team", autostage_dev_job="gpt"}}'


def queue(wait=NOW, source=OPERATOR, **devices):
    series = {"oldest_wait_seconds": wait} | {f"{name}_devices": f"{n}x200" for name, n in devices.items()}
    return {
        f'autostage_queue_{name}{{{source}, queue="a", device_type="gpu"}}': v for name, v in series.items()
    }


def operator(copy=OPERATOR, leader="1x200", resync="0+60x200", depth=NEVER, looks=NEVER, errors=NEVER):
    series = {
        "leader": leader,
        "last_resync_timestamp_seconds": resync,
        "reconcile_queue_depth": depth,
        "reconcile_duration_seconds_count": looks,
        "reconcile_errors_total": errors,
    }
    return {f"autostage_{name}{{{copy}}}": values for name, values in series.items()}


def because(cause):
    return {"severity": "critical", "cause": cause}


STANDING_BY = operator(STANDBY, leader=NEVER, resync=NEVER)

# For each case: its series, and at some minutes the labels of the one alert that fires, or None.
CASES = {
    "AutostageJobStalled": {
        "steps go on": ({stage("last_step"): NOW}, {100: None}),
        "steps stop, in one job of two": (
            {stage("last_step", pod): "0+60x10 600x100" for pod in "ab"}
            | {stage("last_step", "c", "bert"): NOW},
            {24: None, 26: JOB},
        ),
        "a pod of the last attempt lingers": (
            {stage("last_step", "old"): NEVER, stage("last_step"): NOW},
            {60: None},
        ),
        "the job goes": ({stage("last_step"): "0x20 stale"}, {20: JOB, 22: None}),
    },
    "AutostageCheckpointOld": {
        "it saves late": (
            {stage("checkpoint", pod): "0x130 7860x20" for pod in "ab"},
            {119: None, 121: JOB, 132: None},
        ),
        "it has no output": ({stage("last_step"): NOW}, {150: None}),
    },
    "AutostageJobRestartLoop": {
        "three in a row": ({restarts(): "0x5 1x2 2x2 3x100"}, {11: None, 13: JOB, 40: None}),
        "many, far apart": ({restarts(): "0x20 1x20 2x20 3x20 4x20"}, {65: None, 90: None}),
        "across a takeover": (
            {restarts(): "0 1 2 stale", restarts(STANDBY): "_x4 2 3x20"},
            {4: None, 6: JOB},
        ),
        "old ones, in a new copy": ({restarts(STANDBY): "_x10 9x20"}, {15: None}),
    },
    "AutostageQueueStarved": {
        "short of its guarantee": (queue(used=2, guaranteed=8, limit=16), {59: None, 61: QUEUE}),
        "nothing guaranteed": (queue(used=0, guaranteed=0), {61: QUEUE}),
        "a cluster without queues": (queue(), {61: QUEUE}),
        "busy with its guarantee": (queue(used=8, guaranteed=8), {100: None}),
        "busy at its limit": (queue(used=4, guaranteed=0, limit=4), {100: None}),
        "nobody waits": (queue(NEVER, used=0, guaranteed=8), {100: None}),
        "a tenant's pod says so": (queue(source=IMPOSTOR), {100: None}),
    },
    "AutostageNodeClosed": {
        "closed, then open": (
            {f'autostage_node_closed{{{OPERATOR}, node="a", scope="all"}}': "_x5 1x10 stale"},
            {3: None, 6: {"node": "a", "scope": "all", "severity": "warning"}, 18: None},
        ),
        "a tenant's pod says so": ({f'autostage_node_closed{{{IMPOSTOR}, node="a"}}': "1x20"}, {10: None}),
    },
    "AutostageOperatorNotReconciling": {
        "idle, with a standby": (operator() | STANDING_BY, {60: None}),
        "busy, with some errors": (
            operator(depth="50x200", looks="0+600x200", errors="0+20x200"),
            {60: None},
        ),
        "gone, though a tenant's pod says not": (operator(IMPOSTOR), {9: None, 11: because("no_leader")}),
        "it loses the Lease": (operator(leader="1x10 0x100"), {20: None, 22: because("no_leader")}),
        "a standby takes over": (
            operator(leader="1x10 stale") | operator(STANDBY, leader="0x11 1x100"),
            {30: None},
        ),
        "it cannot list": (
            operator(resync="0+60x10 600x100") | STANDING_BY,
            {29: None, 33: because("no_resync")},
        ),
        "its workers hang": (
            operator(depth="5x200", looks="0+60x10 600x100"),
            {20: None, 28: because("no_progress")},
        ),
        "every look fails": (
            operator(looks="0+9x200", errors="0+9x200"),
            {9: None, 15: because("no_progress")},
        ),
    },
}


def run(rules, tests, folder):
    (folder / "rules.yaml").write_text(json.dumps(rules))
    (folder / "tests.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": tests}))
    promtool("test", "rules", folder / "tests.yaml")


def check(rules, alert, cases, folder):
    """Prometheus's own ALERTS series has an alert's labels without its wording."""

    def expectation(minute, labels):
        firing = {"alertname": alert, "alertstate": "firing"}
        selector, found = (
            "ALERTS{" + ", ".join(f'{name}="{value}"' for name, value in pairs.items()) + "}"
            for pairs in (firing, firing | (labels or {}))
        )
        samples = [{"labels": found, "value": 1}] if labels else []
        return {"expr": selector, "eval_time": f"{minute}m", "exp_samples": samples}

    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [expectation(*item) for item in expected.items()],
        }
        for name, (series, expected) in cases.items()
    ]
    (group,) = rules["groups"]
    own = [rule for rule in group["rules"] if rule["alert"] == alert]  # The others would only take time.
    run({"groups": [group | {"rules": own}]}, tests, folder)


def rules_of(binaries, *flags):
    return render(binaries, EVERYTHING, *flags)["PrometheusRule", "autostage-alerts"]["spec"]


@pytest.fixture(scope="module")
def rules(binaries):
    return rules_of(binaries)


def test_every_alert_has_cases(rules):
    assert {rule["alert"] for group in rules["groups"] for rule in group["rules"]} == set(CASES)


@pytest.mark.parametrize("alert", CASES)
def test_an_alert_fires_when_it_should_and_only_then(rules, alert, tmp_path):
    check(rules, alert, CASES[alert], tmp_path)


def test_the_thresholds_come_from_the_values(binaries, tmp_path):
    seconds = ("stalled", "starved", "checkpointAge", "notReconciling", "restartWindow")
    values = [*(f"{name}Seconds=150" for name in seconds), "restarts=1"]
    rules = rules_of(binaries, *(f"--set=metrics.alerts.{value}" for value in values))
    cases = {
        "AutostageJobStalled": ({stage("last_step"): NEVER}, {2: None, 3: JOB}),
        "AutostageCheckpointOld": ({stage("checkpoint"): NEVER}, {2: None, 3: JOB}),
        "AutostageJobRestartLoop": ({restarts(): "0 0 1x10"}, {1: None, 2: JOB, 5: None}),
        "AutostageQueueStarved": (queue(), {2: None, 3: QUEUE}),
        "AutostageOperatorNotReconciling": (STANDING_BY, {2: None, 3: because("no_leader")}),
    }
    for alert, case in cases.items():
        check(rules, alert, {"sooner": case}, tmp_path)


def test_an_alert_names_its_job_and_what_to_do(rules, tmp_path):
    wording = {
        "summary": "Job team/gpt has restarted 4 times in 1800 s.",
        "description": "The cause is in status.lastFailure; see `kubectl describe apj -n team gpt`.",
    }
    fired = {"alertname": "AutostageJobRestartLoop", "eval_time": "4m"}
    test = {
        "interval": "1m",
        "input_series": [{"series": restarts(), "values": "0+1x4"}],
        "alert_rule_test": [fired | {"exp_alerts": [{"exp_labels": JOB, "exp_annotations": wording}]}],
    }
    run(rules, [test], tmp_path)
