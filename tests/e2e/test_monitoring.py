"""A real Prometheus finds the operator and a job's stage pods, and answers the dashboards and the alerts."""

import json
import math
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from string import Template

import pytest
import urllib3
from typer.testing import CliRunner

from autostage.api.documents.assignment import METRICS_PORT
from autostage.api.hardware.node_faults import FAULTS_ANNOTATION, Closure, NodeFaults
from autostage.cli.commands.sandbox import app
from autostage.sandbox.addons.prometheus import SELECTOR
from autostage.sandbox.binaries import Unavailable
from autostage.sandbox.layout import OPERATOR_NAMESPACE
from autostage.sandbox.lifecycle import up
from tests.monitoring import EVERYTHING, need_prometheus, promtool, render
from tests.operator.driving import gpu_pool, operator_pod, queues, stage_pods
from tests.operator.fixtures import manifest

JOB = manifest(
    "watched.v2",
    entrypoint="monitored:job",
    params={"named": True},
    code={"configMap": "code"},
    devices={"type": "cpu", "min": 2},
    parallelism={"stages": 2, "podLayout": "PerStage"},
    training={"steps": 100_000, "globalBatchSize": 8, "checkpointEverySteps": 10, "evalEverySteps": 10},
    output={"claimName": "runs"},
)
NAME = JOB["metadata"]["name"]


class Prometheus:
    def __init__(self, url):
        self._url = url

    def get(self, path, **fields):
        answer = urllib3.request("GET", f"{self._url}/api/v1/{path}", fields=fields, timeout=30).json()
        assert answer["status"] == "success", (fields, answer)
        return answer["data"]

    def series(self, query):
        """The labels of those that have a number."""
        found = self.get("query", query=query)["result"]
        return [item["metric"] for item in found if math.isfinite(float(item["value"][1]))]


@pytest.fixture
def prometheus(cluster):
    sandbox = cluster.need_sandbox()
    need_prometheus()
    try:
        result = CliRunner().invoke(
            app, ["up", "--dir", str(sandbox.root), "--prometheus"], catch_exceptions=False
        )
        yield Prometheus(re.search(r"Prometheus is at (http://127\.\S+)", result.stderr)[1])
    finally:
        kinds = "deployments,configmaps,serviceaccounts,clusterroles,clusterrolebindings"
        cluster.within(OPERATOR_NAMESPACE).kubectl("delete", kinds, f"--selector={SELECTOR}")


def dashboard_queries(prometheus, dashboard, choices):
    """With the variables filled in as Grafana would, each from what it offers."""
    values = {"__range": "6h", "__rate_interval": "1m"}
    for variable in dashboard["templating"]["list"]:
        name, query = variable["name"], Template(variable["query"]).substitute(values)
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
            offered = prometheus.get(f"label/{label}/values", **{"match[]": selector})
        else:
            offered = query.split(",")
        values[name] = choices.get(name, offered[0])
        assert values[name] in offered
    targets = [
        target for panel in dashboard["panels"] if panel["type"] != "row" for target in panel["targets"]
    ]
    return [Template(target["expr"]).substitute(values) for target in targets]


def assert_pod_monitor_fits(monitor, pod, text):
    """Prometheus Operator cannot run here, so its object is held against a real pod and what that serves."""
    (endpoint,), labels = monitor["podMetricsEndpoints"], pod["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert [labels[name] for name in monitor["podTargetLabels"]] == [NAME]
    (trainer,) = (c for c in pod["spec"]["containers"] if c["name"] == endpoint["relabelings"][0]["regex"])
    assert {port["name"]: port["containerPort"] for port in trainer["ports"]}[
        endpoint["port"]
    ] == METRICS_PORT
    names = re.findall(r"^\w+", text, re.MULTILINE)
    assert all(re.fullmatch(endpoint["metricRelabelings"][0]["regex"], name) for name in names)
    assert 0 < len(names) < monitor["sampleLimit"]


def test_every_dashboard_query_and_alert_has_data_from_a_running_job(namespace, prometheus, binaries):
    chart, tenant = render(binaries, EVERYTHING), namespace.namespace
    two = {"guaranteed": 2, "limit": 2}
    quota = {"gpus": two, "gpuTypes": [{"product": "A100", **two}], "cpuDevices": {"limit": 0}}

    def await_series(query, seconds=180):
        return namespace.wait(lambda: prometheus.series(query), query, seconds)

    with gpu_pool(namespace) as pool, queues(namespace, watched={"namespaces": [tenant], **quota}):
        namespace.claim("runs")
        namespace.config_map("code", {"monitored.py": Path(__file__).with_name("monitored.py").read_text()})
        namespace.apply(JOB, pool.job("suspended", suspend=True))
        # Pods with GPUs run nothing here, so Prometheus is told to pass them by.
        held = pool.job("held")
        held["spec"]["template"]["metadata"] = {"annotations": {"prometheus.io/scrape": "false"}}
        pool.submit(held)

        await_series(f'autostage_job_status_phase{{autostage_dev_job="{NAME}", reason="QueueLimit"}}')
        await_series('autostage_queue_oldest_wait_seconds{queue="watched", device_type="cpu"} > 0')
        namespace.patch("apq", "watched", {"spec": {"cpuDevices": {"limit": 2}}})
        await_series("count(count by (stage) (autostage_stage_step_seconds)) == 2")
        await_series(f'autostage_tenant_gpu_seconds_total{{tenant="{tenant}"}} > 0')

        pods = stage_pods(namespace, NAME)
        targets = [target["labels"] for target in prometheus.get("targets")["activeTargets"]]
        assert len(targets) == 3
        assert {(one["namespace"], one["pod"], one.get("autostage_dev_job")) for one in targets} == {
            (OPERATOR_NAMESPACE, operator_pod(namespace)["metadata"]["name"], None),
            *((tenant, pod["metadata"]["name"], NAME) for pod in pods),
        }

        for text in chart["ConfigMap", "autostage-dashboards"]["data"].values():
            queries = dashboard_queries(prometheus, json.loads(text), {"namespace": tenant, "job": NAME})
            assert len(queries) > 20
            for query in queries:
                await_series(query, 60)

        (loaded,) = prometheus.get("rules")["groups"]
        # Only a closed node has its series, and from here on that alert fires.
        closed = NodeFaults(closures=[Closure(tenant="other", until=datetime.now(UTC) + timedelta(hours=1))])
        namespace.kubectl(
            "annotate", "node", pool.nodes[0], f"{FAULTS_ANNOTATION}={closed.model_dump_json()}"
        )
        (rendered,) = chart["PrometheusRule", "autostage-alerts"]["spec"]["groups"]
        assert [rule["name"] for rule in loaded["rules"]] == [rule["alert"] for rule in rendered["rules"]]
        for rule in loaded["rules"]:
            assert rule["health"] == "ok" and rule["state"] != "firing", rule
            for selector in re.findall(r"autostage_(?!dev_job)\w+(?:\{.*?\})?", rule["query"]):
                await_series(selector, 60)

        served = urllib3.request(
            "GET", f"http://{pods[0]['status']['podIP']}:{METRICS_PORT}/metrics"
        ).data.decode()
        assert_pod_monitor_fits(chart["PodMonitor", "autostage-stages"]["spec"], pods[0], served)
        manual = (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text()
        names = {name for name in re.findall(r"# TYPE (\w+)", served) if not name.endswith("_created")}
        assert names <= set(re.findall(r"autostage_\w+", manual))

        namespace.kubectl("delete", "apj", "--all")
    left = '{__name__=~"autostage_.+", autostage_dev_job=~"watched.v2|held|suspended"} or {queue="watched"}'
    namespace.wait(lambda: not prometheus.series(left), "the series of the jobs and the queue to go", 120)
    promtool("check", "metrics", stdin=served)


def test_a_lack_of_prometheus_is_told_before_anything_starts(binaries, tmp_path, monkeypatch):
    (programs := tmp_path / "path").mkdir()
    for name, path in binaries.items():
        (programs / name).symlink_to(path)
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(Unavailable, match=r"needs prometheus; .* install micromamba"):
        up(tmp_path / "sandbox", prometheus=True)
    assert not list((tmp_path / "sandbox").iterdir())
