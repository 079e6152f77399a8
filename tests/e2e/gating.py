"""Runs the job of gated.py on nodes of a test's own."""

import signal
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import torch

from autostage.api.documents.assignment import Assignment
from autostage.api.manifests.reading import parse_job
from tests.e2e import gated
from tests.operator.driving import POOL_LABEL, await_phase, holding
from tests.operator.fixtures import manifest, template
from tests.runtime import harness

DEVICE_MILLICORES = 50
"""So little that the planner finds this small model worth a second device."""


@contextmanager
def cpu_pool(cluster, nodes, devices):
    """Gives the nodes' names and what a pod needs to go there."""
    name = f"cpu-{uuid.uuid4().hex[:6]}"
    size, taint = {"cpu": f"{devices * DEVICE_MILLICORES}m"}, {"key": POOL_LABEL, "effect": "NoSchedule"}
    with ExitStack() as stack:
        names = [
            stack.enter_context(cluster.node(f"{name}-{i}", {POOL_LABEL: name}, size, [taint]))
            for i in range(nodes)
        ]
        yield (
            names,
            {"nodeSelector": {POOL_LABEL: name}, "tolerations": [{"key": POOL_LABEL, "operator": "Exists"}]},
        )


class GatedJob:
    def __init__(self, cluster, name, pod, steps, training=None, **spec):
        self.cluster, self.name, self.runs = cluster, name, cluster.claim("runs")
        self.manifest = manifest(
            name,
            entrypoint="gated:job",
            params={"name": name},
            code={"configMap": "code"},
            training={"steps": steps, "globalBatchSize": gated.BATCH, "shuffle": False, **(training or {})},
            output={"claimName": "runs"},
            template=template({"resources": {"requests": {"cpu": f"{DEVICE_MILLICORES}m"}}}, **pod),
            **spec,
        )
        self.seen_steps = set()
        """Every (step, seconds) that was ever in the metrics. A step that is done again has other seconds."""
        (self.runs / f"{name}.slow").touch()
        cluster.config_map("code", {"gated.py": Path(gated.__file__).read_text()})
        cluster.apply(self.manifest)

    @property
    def status(self):
        return self.cluster.get("apj", self.name).get("status", {})

    def steps_done(self):
        with suppress(OSError, ValueError):
            records = harness.read_metrics(self.runs / self.name)
            self.seen_steps |= {(record["step"], record["seconds"]) for record in records}
            return len(records)
        return 0

    def training(self, after_attempt=0):
        """The status, once a later attempt has made a step."""

        def probe():
            self.steps_done()
            status = self.status
            assert status.get("phase") not in ("Failed", "Succeeded"), self.cluster.diagnostics()
            started = status.get("phase") == "Running" and "trainingSince" in status["scheduling"]
            return status if started and status["attempt"] > after_attempt else None

        return self.cluster.wait(probe, f"{self.name} to train after attempt {after_attempt}", 240)

    def inject(self, fault):
        (staged := self.runs / "staged").write_text(fault)
        staged.rename(self.runs / self.name / "fault")

    def finish_and_compare(self):
        (self.runs / f"{self.name}.slow").unlink()
        torch.manual_seed(0)
        assignment = Assignment(name="plain", spec=parse_job(self.manifest).spec)
        expected = harness.plain(assignment, training=gated.job(self.name))
        status = await_phase(self.cluster, self.name, "Succeeded", "Failed", timeout=240)["status"]
        assert status["phase"] == "Succeeded", self.cluster.diagnostics()
        harness.assert_matches(harness.read_result(self.runs / self.name), expected)
        assert not holding(self.cluster, self.name)
        return status


def component(cluster, name):
    """A process of this test's own sandbox."""
    supervisor = psutil.Process(int(cluster.need_sandbox().pid_file.read_text().split()[0]))
    (found,) = (child for child in supervisor.children() if child.name() == name[:15] or child.name() == name)
    return found


@contextmanager
def paused(process):
    """Afterwards it is started afresh, and so sees all that happened meanwhile at once."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.kill()
