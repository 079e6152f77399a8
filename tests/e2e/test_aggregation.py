"""Two tenants share an aggregation point, and each job ends with the weights of plain PyTorch."""

from contextlib import suppress

import psutil
import pytest
from typer.testing import CliRunner

from autostage.api.hardware.cluster_settings import AGGREGATOR_LABEL, SLOTS_LABEL
from autostage.cli.main import app
from tests.e2e.gating import GatedJob, cpu_pool
from tests.operator.driving import await_phase

STEPS = 200


def submit(cluster, name, pod, stages):
    parallelism = {"stages": stages, "replicas": 2, "gradientExchange": "aggregator", "podLayout": "PerNode"}
    shape = {"devices": {"type": "cpu", "min": 2 * stages}, "parallelism": parallelism}
    return GatedJob(cluster, name, pod, STEPS, {"checkpointEverySteps": 15}, backoffLimit=0, **shape)


def admitted_plan(job):
    return await_phase(job.cluster, job.name, "Starting", "Running", timeout=240)["status"]["plan"]


def printed(command, job):
    environment = {"KUBECONFIG": job.cluster.env["KUBECONFIG"], "COLUMNS": "200"}
    result = CliRunner().invoke(app, [command, job.name, "-n", job.cluster.namespace], env=environment)
    assert result.exit_code == 0, result.output
    return result.output


def aggregator_process(cluster, pod):
    """Looked for under this test's own sandbox only."""
    supervisor = psutil.Process(int(cluster.need_sandbox().pid_file.read_text().split()[0]))
    for child in supervisor.children(recursive=True):
        with suppress(psutil.Error):
            is_launcher = child.name().startswith("python") and "aggregate" in child.cmdline()
            if is_launcher and child.environ()["HOSTNAME"] == pod:
                return child
    raise AssertionError(f"pod {pod} has no process")


@pytest.mark.slow
def test_more_jobs_than_slots_and_a_killed_aggregator_lose_nothing(cluster):
    taint = {"key": SLOTS_LABEL, "effect": "NoSchedule"}
    with (
        cluster.fresh_namespace() as red,
        cluster.fresh_namespace() as blue,
        cpu_pool(red, nodes=4, devices=2) as (_, pod),
        cluster.node("aggregation-point", {SLOTS_LABEL: "2"}, {"cpu": "4"}, [taint]) as point,
    ):
        split, unlucky = submit(red, "split", pod, stages=2), submit(blue, "unlucky", pod, stages=1)
        (own,), (doomed,) = (admitted_plan(job)["aggregators"] for job in (split, unlucky))
        assert own["node"] == doomed["node"] == point
        late = submit(blue, "late", pod, stages=1)
        assert "no slot for aggregation was free" in admitted_plan(late)["notes"][0]

        split.training()
        assert "through 1 aggregator" in (shown := printed("status", split))
        assert own["name"] in shown
        assert "[a1-aggregator0] Aggregator 0 adds up" in printed("logs", split)
        blue.wait(lambda: unlucky.steps_done() > 20, "a checkpoint", 240)
        aggregator_process(blue, doomed["name"]).kill()
        assert late.finish_and_compare()["plan"]["exchange"] == "ring"

        status = split.finish_and_compare()
        assert (status["attempt"], status["plan"]["exchange"]) == (1, "aggregator")

        status = unlucky.finish_and_compare()
        assert (status["attempt"], status["failures"], status["plan"]["exchange"]) == (2, 0, "ring")
        assert status["lastFailure"]["reason"] == "AggregatorLost"
        assert "Resuming after step" in blue.logs(status["plan"]["pods"][0]["name"])

        def slots_are_free():
            pods = [*red.items("pods", AGGREGATOR_LABEL), *blue.items("pods", AGGREGATOR_LABEL)]
            return all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in pods)

        red.wait(slots_are_free, "the aggregators to end")
