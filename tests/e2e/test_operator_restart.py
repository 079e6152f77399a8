"""The operator itself: it survives kill -9, never gives a device out twice, and reports on itself."""

from collections import Counter

from autostage.api.resources.job import STAGE_LABEL
from tests.cluster import Cluster
from tests.operator.driving import await_phase, gpu_pool, operator_metrics, operator_pod, operator_process
from tests.operator.fixtures import exited, graph


def test_jobs_never_share_devices_across_a_kill(namespace: Cluster) -> None:
    names = [f"job{index}" for index in range(5)]
    with gpu_pool(namespace, nodes=2, gpus=3) as pool:
        survivor = pool.run(pool.job("survivor"))
        namespace.apply(*map(pool.job, names))
        for name in names:
            await_phase(namespace, name, "Tracing")
        reports = [c for c in namespace.items("configmaps") if c["metadata"]["name"].endswith("-report")]
        victim = operator_process(namespace)
        # All graphs arrive in one go, and the operator dies while it is handing out the devices.
        traced = [report | {"data": {"graph": graph().pack()}} for report in reports if "data" not in report]
        namespace.apply(*traced)
        victim.kill()

        def settled() -> list[str] | None:
            pods = namespace.items("pods", STAGE_LABEL)
            live = [pod for pod in pods if pod["status"]["phase"] not in ("Succeeded", "Failed")]
            assert len(live) <= 6, "more pods were made than there are GPUs"
            jobs = {job["metadata"]["name"]: job["status"]["phase"] for job in namespace.items("apj")}
            expected = Counter(Running=3, Waiting=waiting, Succeeded=3 - waiting)
            return [n for n in names if jobs[n] == "Running"] if Counter(jobs.values()) == expected else None

        def restarted() -> bool:
            (status,) = operator_pod(namespace)["status"]["containerStatuses"]
            return status["restartCount"] > 0 and status["ready"]

        waiting = 3
        namespace.wait(restarted, "the operator to come back")
        running = namespace.wait(settled, "three jobs to run and three to wait")
        assert pool.running("survivor", attempt=1, restarts=0) == survivor

        for pod in pool.running(running[0]):
            pool.set_status(pod, exited(0))
        waiting = 2
        namespace.wait(settled, "exactly one waiting job to take the freed devices")

        samples = operator_metrics(namespace)
        assert samples["autostage_jobs", "Waiting"] >= 2
        assert samples["autostage_planning_duration_seconds_count",] >= 1
        assert samples["autostage_reconcile_errors_total",] == 0
