"""A job that is applied again with changes, on a cluster."""

import pytest

from tests.operator.driving import await_phase, condition, stage_pods
from tests.runtime import harness


@pytest.mark.slow
def test_a_changed_job_is_refused_in_its_trace_pod_and_restarts_when_told(namespace):
    output = namespace.claim("runs") / "run"
    namespace.config_map(
        "code", {"train.py": (harness.ROOT / "tests/runtime/jobs/small_runs.py").read_text()}
    )

    def run(name, rate, **more):
        spec = {
            "entrypoint": "train:plain",
            "params": {"rate": rate},
            "code": {"configMap": "code"},
            "training": {"steps": 3, "globalBatchSize": 8, "shuffle": False},
            "devices": {"type": "cpu"},
            "output": {"claimName": "runs", "path": "run", **more},
        }
        header = {"apiVersion": "autostage.dev/v1alpha1", "kind": "AutoParallelJob"}
        namespace.apply({**header, "metadata": {"name": name}, "spec": spec})
        return await_phase(namespace, name, "Succeeded", "Failed", timeout=300)

    assert run("first", 0.05)["status"]["phase"] == "Succeeded"
    refusal = condition(run("second", 0.1), "Failed")
    assert refusal["reason"] == "OutputChanged" and "params.rate was 0.05 and is 0.1" in refusal["message"]
    assert not stage_pods(namespace, "second")

    assert run("third", 0.1, onChange="Restart")["status"]["phase"] == "Succeeded"
    for folder, rate in ((output, 0.1), (output / "previous" / "1", 0.05)):
        expected = harness.plain(harness.job("small_runs:plain", {"rate": rate}))
        harness.assert_matches(harness.read_result(folder), expected)
