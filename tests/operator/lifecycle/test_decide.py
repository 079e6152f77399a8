"""The decisions that turn on time or on a race, which a live cluster cannot be made to show on demand."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import pytest

from autostage.api.documents.reports import PROGRESS_KEY, STEPS_KEY, Progress
from autostage.operator.core.backoff import retry_delay
from autostage.operator.core.job import Job
from autostage.operator.core.objects import name_of
from autostage.operator.core.settings import Settings
from autostage.operator.core.verdicts import Grant
from autostage.operator.lifecycle.decide import decide
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observed_state import ObservedState
from autostage.operator.nodes.inventory import topology_for
from autostage.operator.specs.pods import stage_pods
from autostage.placement import plan
from tests.operator.fixtures import Object, exited, graph, job_of, node, trainer_status

START = datetime(2030, 1, 1, tzinfo=UTC)
RUNNING = {"phase": "Running", "containerStatuses": [trainer_status({"running": {"startedAt": "now"}})]}
PEER_LOST = exited(1, {"reason": "PeerLost", "message": "rank 1 went away"}, START)
CRASH = exited(1, {"reason": "UserCodeFailed", "message": "boom"}, START + timedelta(seconds=1))


class World:
    """One job, with the objects that its decisions have made."""

    def __init__(self, **spec: Any) -> None:
        job = job_of(**{"devices": {"min": 2}, "parallelism": {"stages": 2, "podLayout": "PerStage"}} | spec)
        self.observed = ObservedState(job, START, Settings(runtime_image="runtime"))

    @property
    def pods(self) -> list[Object]:
        return list(self.observed.pods)

    def step(self, seconds: float = 0, store_status: bool = True, **changes: Any) -> Decision:
        observed = replace(self.observed, now=self.observed.now + timedelta(seconds=seconds))
        decision = decide(replace(observed, **changes))
        for item in decision.create:
            item["metadata"]["creationTimestamp"] = observed.now.isoformat()
        status = decision.status.model_dump(mode="json", exclude_none=True)
        known = set(map(name_of, observed.config_maps))
        made = [
            item for item in decision.create if item["kind"] == "ConfigMap" and name_of(item) not in known
        ]
        self.observed = replace(
            observed,
            job=Job(observed.job.raw | {"status": status}) if store_status else observed.job,
            pods=[*observed.pods, *(item for item in decision.create if item["kind"] == "Pod")],
            config_maps=[*observed.config_maps, *made],
        )
        return decision

    def trace(self) -> Grant:
        self.step()
        self.observed.config_maps[0]["data"] = {"graph": graph().pack()}
        self.step()
        self.observed = replace(self.observed, pods=[])
        assert self.step().wants_devices
        job = self.observed.job
        found = plan(graph(), topology_for(job.spec, [node("a", gpus=2)], []), job.spec)
        return Grant(1, found, stage_pods(job, "runtime", 1, found))

    def launch(self, *statuses: Object) -> "World":
        self.step(verdict=self.trace())
        for pod, status in zip(self.pods, statuses, strict=True):
            pod["status"] = status
        return self


def deleted(decision: Decision) -> list[str]:
    return [name_of(item).removeprefix("job-abcdef-") for item, _ in decision.delete]


def test_a_second_look_changes_nothing() -> None:
    world = World().launch(RUNNING, RUNNING)
    first, second = world.step(), world.step(100)
    assert first.status.phase == "Running"
    assert (second.status, second.create, second.delete, second.events) == (first.status, [], [], [])


def test_a_lost_peer_waits_for_the_real_cause_but_not_for_ever() -> None:
    world = World().launch(PEER_LOST, RUNNING)
    waiting = world.step(1)
    assert (waiting.status.last_failure, waiting.recheck_time) == (None, START + timedelta(seconds=75))
    assert world.step(75).status.last_failure.reason == "PeerLost"


@pytest.mark.parametrize(
    ("status", "reason", "words", "failures"),
    [
        (CRASH, "UserCodeFailed", "boom", 1),
        (exited(137, reason="OOMKilled"), "OOMKilled", "host memory", 1),
        (exited(139, "Segmentation fault\n"), "PodFailed", "code 139: Segmentation fault", 1),
        (exited(1, '{"version": 1, "reason": "not one word"}'), "PodFailed", "code 1", 1),
        (
            {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no GPU"},
            "PodEvicted",
            "no GPU",
            0,
        ),
        (
            CRASH | {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "Preempted"}]},
            "PodEvicted",
            "Preempted",
            0,
        ),
        (
            {
                "phase": "Failed",
                "initContainerStatuses": [exited(2)["containerStatuses"][0] | {"name": "fetch"}],
            },
            "InitFailed",
            "fetch",
            1,
        ),
    ],
)
def test_the_cause_is_not_the_peer_that_noticed(
    status: Object, reason: str, words: str, failures: int
) -> None:
    decision = World().launch(PEER_LOST, status).step(2)
    failure = decision.status.last_failure
    assert (failure.reason, decision.status.failures, decision.status.phase) == (
        reason,
        failures,
        "Restarting",
    )
    assert words in failure.message
    assert deleted(decision) == ["a1-stage0"]


def test_a_final_failure_is_not_retried() -> None:
    final = exited(1, {"reason": "ForeignCheckpoint", "message": "another model's", "final": True})
    decision = World().launch(RUNNING, final).step()
    assert (decision.status.phase, decision.status.condition("Failed").reason) == (
        "Failed",
        "ForeignCheckpoint",
    )
    assert deleted(decision) == ["a1-stage0"]


def test_retry_delays_double_up_to_a_minute() -> None:
    assert [retry_delay(tries).seconds for tries in (1, 2, 3, 6, 7, 10**6)] == [1, 2, 4, 32, 60, 60]


def test_the_next_attempt_waits_for_old_pods_unless_their_node_is_dead() -> None:
    world = World().launch(RUNNING, CRASH)
    world.step()
    world.pods[0]["metadata"]["deletionTimestamp"] = (START + timedelta(seconds=300)).isoformat()
    assert not world.step(329).wants_devices
    assert world.step(1).wants_devices


@pytest.mark.parametrize(
    ("status", "reason", "seconds"),
    [
        (
            {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]},
            "Unschedulable",
            30,
        ),
        (
            {"containerStatuses": [trainer_status({"waiting": {"reason": "ImagePullBackOff"}})]},
            "ImagePullFailed",
            30,
        ),
        (
            {"containerStatuses": [trainer_status({"waiting": {"reason": "ContainerCreating"}})]},
            "StartTimeout",
            1800,
        ),
    ],
)
def test_a_gang_that_cannot_start_gives_its_devices_back(status: Object, reason: str, seconds: int) -> None:
    world = World(backoffLimit=0).launch(RUNNING, status)
    assert world.step(seconds - 1).status.phase == "Starting"
    decision = world.step(1)
    assert (decision.status.phase, decision.status.last_failure.reason) == ("Restarting", reason)
    assert deleted(decision) == ["a1-stage0", "a1-stage1"]


def test_a_launch_that_a_crash_cut_short_is_undone() -> None:
    world = World()
    world.step(verdict=world.trace(), store_status=False)
    decision = world.step()
    assert deleted(decision) == ["a1-stage0", "a1-stage1", "a1"]
    assert (decision.status.attempt, decision.status.restarts, decision.wants_devices) == (1, 0, False)


@pytest.mark.parametrize(
    ("status", "phase", "reason"),
    [
        (CRASH, "Failed", "UserCodeFailed"),
        (exited(0), "Failed", "NoGraph"),
        (exited(139), "Restarting", "PodFailed"),
        (exited(1, {"reason": "ReportFailed", "message": "timed out"}), "Restarting", "ReportFailed"),
    ],
)
def test_a_trace_is_repeated_unless_it_blames_the_job(status: Object, phase: str, reason: str) -> None:
    world = World()
    world.step()
    world.pods[0]["status"] = status
    decision = world.step()
    assert (decision.status.phase, decision.events[-1].reason, decision.delete) == (phase, reason, [])
    assert bool(world.step(1).create) == (phase == "Restarting")


def test_the_deadline_counts_from_the_last_resume_and_ends_a_wait_too() -> None:
    world = World(activeDeadlineSeconds=100)
    world.trace()
    for suspend in (True, False):
        spec = world.observed.job.raw["spec"] | {"suspend": suspend}
        world.observed = replace(world.observed, job=Job(world.observed.job.raw | {"spec": spec}))
        world.step(90)
    assert world.step(99).wants_devices
    assert world.step(1).status.condition("Failed").reason == "DeadlineExceeded"


@pytest.mark.parametrize(
    ("first_step", "words"),
    [(0, "trained 9 steps;"), (6, "trained 3 steps, from the checkpoint of step 6"), (9, "trained no step")],
)
def test_a_finished_job_gives_the_steps_that_it_trained(first_step: int, words: str) -> None:
    world = World(training={"steps": 9, "globalBatchSize": 8}, output={"claimName": "runs"})
    world.launch(*[exited(0) | {"phase": "Succeeded"}] * 2)
    progress = Progress(attempt=1, step=9, first_step=first_step, loss=1.0, step_seconds=0)
    world.observed.report_config_map["data"][PROGRESS_KEY] = progress.model_dump_json()
    assert world.step().status.message.startswith(words)


@pytest.mark.parametrize("length", [{"epochs": 2}, {"steps": 50}])
def test_the_status_has_the_steps_that_epochs_or_an_early_stop_come_to(length: Object) -> None:
    world = World(training={"globalBatchSize": 8, **length}, output={"claimName": "runs"})
    world.launch(RUNNING, RUNNING)
    report = world.observed.report_config_map["data"]
    for forged in ("many", "-1", "9" * 12):
        report[STEPS_KEY] = forged
        assert world.step().status.steps is None
    report[STEPS_KEY] = "50" if "epochs" in length else ""
    report[PROGRESS_KEY] = Progress(attempt=1, step=3, last_step=50, loss=1, step_seconds=1).model_dump_json()
    assert world.step().status.steps == (50 if "epochs" in length else None)
    report[PROGRESS_KEY] = Progress(attempt=1, step=9, last_step=9, loss=1, step_seconds=1).model_dump_json()
    for pod in world.pods:
        pod["status"] = exited(0) | {"phase": "Succeeded"}
    assert world.step().status.message.startswith("trained 9 steps;")


def test_a_trace_that_hangs_fails_the_job_and_one_that_cannot_start_does_not() -> None:
    def after_an_hour(trainer: Object) -> Decision:
        world = World(template={"spec": {"containers": [{"name": "shipper"}]}})
        world.step()
        sidecar = RUNNING["containerStatuses"][0] | {"name": "shipper"}
        statuses = [trainer_status(trainer), sidecar]
        world.pods[0]["status"] = {"startTime": START.isoformat(), "containerStatuses": statuses}
        return world.step(3600)

    assert after_an_hour({"running": {}}).status.condition("Failed").reason == "TraceTimeout"
    waited = after_an_hour({"waiting": {"reason": "CreateContainerConfigError"}}).status
    assert (waited.phase, waited.failures) == ("Restarting", 0)
