"""300 faults in 30 jobs of three teams, on a real control plane.

The seed fixes the jobs and the order of the faults. Which pods those hit also depends on timing.
"""

import heapq
import itertools
import os
import random
import time
from collections import Counter, deque
from contextlib import ExitStack

import pytest

from autostage.api.hardware.node_faults import FAULTS_ANNOTATION
from autostage.operator.core.job import Job
from autostage.operator.kube.client import JOBS
from autostage.sandbox.lifecycle import running
from tests.chaos.api import Api
from tests.chaos.auditor import Auditor, gpus_of
from tests.chaos.faults import DECK, Faults
from tests.chaos.players import Players
from tests.cluster import Cluster
from tests.e2e.admission_chain import policy_objects, webhook
from tests.e2e.gating import GatedJob, cpu_pool
from tests.operator.driving import Pool, gpu_pool, queues
from tests.operator.fixtures import GPU
from tests.operator.miniature import ONE_GPU_STEP_SECONDS

SEED = int(os.environ.get("AUTOSTAGE_CHAOS_SEED", 0))
TEAMS = ["red", "green", "blue"]
NODES, NODE_GPUS, LIMIT = 6, 4, 10
SECONDS_BETWEEN_FAULTS, PATIENCE_SECONDS = 1, 900
OPERATOR = "system:serviceaccount:autostage-system:autostage-operator"
WRITES = {
    "apiGroups": ["", "autostage.dev", "rbac.authorization.k8s.io", "networking.k8s.io"],
    "apiVersions": ["*"],
    "operations": ["CREATE", "UPDATE", "DELETE"],
    "resources": [
        *("pods", "configmaps", "services", "serviceaccounts", "roles", "rolebindings", "networkpolicies"),
        "autoparalleljobs/status",
    ],
}


def played_jobs(pool, choices):
    """Seven for each team, and two in its namespace that will be deleted. None may fail even once."""
    for team, number in itertools.product(TEAMS, range(9)):
        fewest, seconds = choices.choice([1, 1, 2, 4]), choices.uniform(150, 700)
        job = pool.job(
            f"job{number}",
            devices={"min": fewest, "max": fewest * choices.choice([1, 2])},
            parallelism={"placer": "dp", **choices.choice([{}, {"podLayout": "PerStage"}])},
            training={"steps": int(seconds / ONE_GPU_STEP_SECONDS), "globalBatchSize": 96},
            output={"discard": True} if number == 0 else {},
            code={"configMap": "code"},
            backoffLimit=0,
        )
        job["metadata"]["namespace"] = team if number < 7 else f"{team}-spare"
        yield job


def inject(faults, players, choices):
    """Returns how many there were of each kind, once all are mended."""
    names = list(Counter(DECK).elements())
    choices.shuffle(names)
    deck, mending, order, done = deque(names), [], itertools.count(), Counter()
    deadline = time.monotonic() + 2 * len(deck) * SECONDS_BETWEEN_FAULTS + PATIENCE_SECONDS

    def go_on(fault):
        if (seconds := next(fault, None)) is not None:
            heapq.heappush(mending, (time.monotonic() + seconds, next(order), fault))
        return seconds is not None

    while deck or mending:
        assert time.monotonic() < deadline, f"nothing was left to harm by {set(deck)}"
        began = time.monotonic()
        print(f"{len(deck)} faults to go")
        if deck and go_on(getattr(faults, deck[0])()):
            done[deck.popleft()] += 1
        else:
            deck.rotate(-1)
        while mending and mending[0][0] <= time.monotonic():
            go_on(heapq.heappop(mending)[2])
        players.play()
        failed = {job.key: job.status.message for job in players.jobs if job.status.phase == "Failed"}
        assert not failed
        time.sleep(max(began + SECONDS_BETWEEN_FAULTS - time.monotonic(), 0))
    return done


def test_the_auditor_notices_a_gpu_that_is_given_twice_and_a_limit_that_is_passed():
    auditor = Auditor(None, node_gpus=4, team_limit=5)
    for uid, (namespace, node) in enumerate([("red", "a"), ("red-spare", "b"), ("blue", "a")]):
        terms = {"nodeSelectorTerms": [{"matchFields": [{"values": [node]}]}]}
        spec = {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}
        spec["containers"] = [{"resources": {"limits": {GPU: "3"}}}]
        pod = {"metadata": {"uid": uid, "namespace": namespace}, "spec": spec, "status": {"phase": "Pending"}}
        auditor.see({"type": "ADDED", "object": pod})
    assert set(auditor.violations) == {"red has 6 of 5 GPUs", "a has 6 of 4 GPUs"}


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_job_ends_well_and_no_gpu_is_given_twice_or_leaked(binaries, tmp_path):
    choices = random.Random(SEED)
    with ExitStack() as stack:
        cluster = Cluster.of(stack.enter_context(running(tmp_path)))
        for name in (*TEAMS, *(f"{team}-spare" for team in TEAMS)):
            cluster.kubectl("create", "namespace", name)
            cluster.within(name).config_map("code", {"gated.py": ""})
        share = {"gpus": {"guaranteed": 8, "limit": LIMIT}, "minRunSeconds": 5}
        stack.enter_context(queues(cluster, **{t: {"namespaces": [t, f"{t}-spare"], **share} for t in TEAMS}))
        pool = stack.enter_context(gpu_pool(cluster, NODES, NODE_GPUS))
        _, pod = stack.enter_context(cpu_pool(cluster, nodes=2, devices=3))
        cluster.apply(*policy_objects("freeze", "false", "no new pods for now", {"freeze": "on"}))
        api, auditor = Api(cluster), stack.enter_context(Auditor(cluster, NODE_GPUS, LIMIT))
        players = Players(api, auditor)
        faults = Faults(cluster, api, auditor, players, TEAMS, pool.nodes, SEED)
        stack.enter_context(webhook(cluster, faults.review, [WRITES], everywhere=True, user=OPERATOR))

        shapes = [{"max": 1}, {"min": 2}, {"max": 1}]
        real = [
            GatedJob(
                cluster.within(team),
                "real",
                pod,
                1500,
                {"checkpointEverySteps": 10},
                devices={"type": "cpu", **devices},
            )
            for team, devices in zip(TEAMS, shapes, strict=True)
        ]
        played = list(played_jobs(pool, choices))
        for job in played:
            cluster.within(job["metadata"]["namespace"]).apply(job)
        for job in real:
            job.training()

        done = inject(faults, players, choices)
        assert (len(real) + len(played), done.total()) == (30, 300)

        players.pace = 30
        cluster.kubectl("annotate", "nodes", "--all", f"{FAULTS_ANNOTATION}-")

        def all_ended():
            time.sleep(1)
            players.play()
            return all(job.status.finished for job in players.jobs if job.name != "real")

        cluster.within("red").wait(all_ended, "every job to end", PATIENCE_SECONDS)
        for job in real:
            job.finish_and_compare()
        players.jobs = [Job(raw) for raw in api.items(JOBS.path())]
        assert Counter((job.namespace, job.status.phase) for job in players.jobs) == {
            (team, "Succeeded"): 8 for team in TEAMS
        }
        restarts = sum(job.status.restarts for job in players.jobs)

        # Only the pods are ours to let go. The namespaces themselves can take minutes longer.
        cluster.wait(
            lambda: "spare" not in cluster.kubectl("get", "pods", "-A"), "the deleted jobs' pods to go"
        )
        cluster.wait(
            lambda: not any(gpus_of(pod) or pod["metadata"].get("finalizers") for pod in auditor.pods),
            "the GPUs",
        )
        for team in TEAMS:  # Together these need every GPU.
            last = Pool(cluster.within(team), pool.name, pool.nodes)
            last.run(
                last.job(
                    "last",
                    devices={"min": 8},
                    parallelism={},
                    output={},
                    training=played[0]["spec"]["training"],
                )
            )
        assert not auditor.violations and auditor.most_of_a_team > 8 and restarts > 50
        print(f"{restarts} restarts, {auditor.changes} changes to pods")
