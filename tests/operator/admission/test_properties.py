"""Whatever tenants do and wherever the operator is killed, the cluster's own books stay in order."""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from autostage.api.resources.job import JOB_LABEL
from autostage.operator.scheduler import policy
from tests.operator.miniature import Miniature

NODES = {"n0": ("A100", 4), "n1": ("A100", 2), "n2": ("H100", 2)}
GUARANTEED, LIMITS, H100_LIMITS = {"a": 4, "b": 2, "c": 0}, {"a": 8, "b": 4, "c": 6}, {"a": 2, "b": 1, "c": 0}
PICK = st.integers(0, 100)


class Tenants(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = world = Miniature(*NODES.values(), patience_seconds=300)
        world.priority("high", 10)
        for team in "abc":
            types = [{"product": "H100", "limit": H100_LIMITS[team]}]
            world.queue(team, gpus={"guaranteed": GUARANTEED[team], "limit": LIMITS[team]}, gpuTypes=types)
        world.queue("d")
        world.after_write = self.no_overcommit_and_no_exceeded_limit
        self.count, self.fixed = 0, set()

    def submit(self, team, fewest, most, seconds, **more):
        self.count += 1
        self.world.submit(f"{team}/job{self.count}", fewest, most, seconds, **more)

    @rule(
        team=st.sampled_from("abc"),
        sizes=st.sampled_from([(1, 1), (1, 4), (1, 8), (2, 2), (2, 6), (3, 3), (4, 4), (6, 6), (8, 8)]),
        seconds=st.sampled_from([30, 300, 900]),
        priority=st.sampled_from([None, None, "high"]),
        resumable=st.sampled_from([True, True, True, False]),
    )
    def apply_job(self, team, sizes, seconds, priority, resumable):
        if min(sizes) <= (LIMITS if resumable else GUARANTEED)[team]:
            self.fixed |= set() if resumable else {f"job{self.count + 1}"}
            self.submit(
                team,
                *sizes,
                seconds,
                priority=priority,
                **({} if resumable else {"output": {"discard": True}}),
            )

    @rule(seconds=st.sampled_from([5, 15, 70]))
    def wait(self, seconds):
        self.world.advance(seconds)

    @rule(writes=st.integers(0, 25))
    def kill_the_operator_soon(self, writes):
        self.world.kill_after(writes)

    @precondition(lambda self: self.world.jobs())
    @rule(pick=PICK)
    def delete_job(self, pick):
        jobs = self.world.jobs()
        self.world.delete("/".join(jobs[pick % len(jobs)].key))

    @precondition(lambda self: list(self.world.pods()))
    @rule(pick=PICK)
    def delete_pod(self, pick):
        pods = list(self.world.pods())
        self.world.terminate(pods[pick % len(pods)][0])
        self.world.settle()

    @invariant()
    def no_overcommit_and_no_exceeded_limit(self):
        on_nodes, held, h100, fixed = Counter(), Counter(), Counter(), Counter()
        for pod, node, gpus in self.world.pods():
            team = pod["metadata"]["namespace"]
            on_nodes[node] += gpus
            held[team] += gpus
            h100[team] += gpus * (NODES[node][0] == "H100")
            fixed[team] += gpus * (
                pod["metadata"]["labels"][JOB_LABEL] in self.fixed and "stopsAt" not in pod["metadata"]
            )
        assert on_nodes <= Counter({name: gpus for name, (_, gpus) in NODES.items()})
        assert held <= Counter(LIMITS, d=8) and h100 <= Counter(H100_LIMITS, d=2)
        assert fixed <= Counter(GUARANTEED)

    @invariant()
    def no_partial_gang(self):
        for job in self.world.jobs():
            pods = [pod for pod in self.world.pods_of("/".join(job.key)) if "stopsAt" not in pod["metadata"]]
            planned = job.status.plan.pods if job.status.holds("Admitted") else []
            assert sorted(pod["metadata"]["name"] for pod in pods) == sorted(pod.name for pod in planned)
            assert job.status.phase != "Failed", job.status.message

    def teardown(self):
        try:
            self.no_starvation()
        finally:
            self.world.close()

    def no_starvation(self):
        """Every job ends, although small ones keep coming that would fill every gap.

        They come from the oldest job's team and from one without a guarantee, since a guarantee goes first.
        """
        world, old = self.world, {job.uid for job in self.world.jobs()}
        for tick in range(40 + 15 * len(old)):
            jobs = [job for job in world.jobs() if not job.status.finished]
            if not any(job.uid in old for job in jobs):
                return
            for team in (min(jobs, key=lambda job: job.created).namespace, "d"):
                if not any(
                    job.namespace == team and job.status.phase == "Waiting" and job.uid not in old
                    for job in jobs
                ):
                    self.submit(team, 1, 1, 250 + 100 * (tick % 3))
            world.advance(100)
            self.no_partial_gang()
        raise AssertionError(f"starved: {[(j.key, j.status.message) for j in jobs if j.uid in old]}")


TestTenants = Tenants.TestCase
TestTenants.settings = settings(
    max_examples=int(os.environ.get("AUTOSTAGE_EXAMPLES", 12)),
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # Shrinking a failure takes many minutes.
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.slow
def test_the_starvation_check_fails_without_reservations(monkeypatch):
    def run():
        machine = Tenants()
        for seconds in (200, 300, 400, 500):
            machine.submit("a", 1, 1, seconds)
        machine.submit("a", 8, 8, 300)
        machine.teardown()

    run()
    monkeypatch.setattr(policy, "reserve", lambda *_: None)
    with pytest.raises(AssertionError, match="starved"):
        run()
