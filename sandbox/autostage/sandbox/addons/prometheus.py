"""Runs Prometheus as a pod of the sandbox, with the chart's scrape configuration and alert rules."""

import hashlib
import json
import logging
from pathlib import Path

import yaml

from autostage.api.bundled import bundled
from autostage.api.errors import UserError
from autostage.sandbox.binaries import find_prometheus
from autostage.sandbox.client import Object
from autostage.sandbox.layout import NODES, OPERATOR_NAMESPACE, RELEASE, Sandbox

logger = logging.getLogger(__name__)

NAME = "sandbox-prometheus"
SELECTOR = f"app.kubernetes.io/name={NAME}"

_LABELS = {"app.kubernetes.io/name": NAME}
_PORT = 9090
_INTERVAL = "2s"
_READY_SECONDS = 120
_RBAC = "rbac.authorization.k8s.io"
_WHERE = ("--namespace", OPERATOR_NAMESPACE)


def ensure_prometheus(sandbox: Sandbox) -> None:
    """Starts Prometheus. A running one is kept, unless the release's values now give other rules."""
    program = find_prometheus().resolve()
    logger.info("Starting Prometheus")
    files = _files(sandbox)
    items = [*_rights(), _object("v1", "ConfigMap", data=files), _deployment(program, files)]
    sandbox.run("kubectl", "apply", "--filename=-", *_WHERE, stdin="\n".join(map(json.dumps, items)))
    try:
        sandbox.run("kubectl", "rollout", "status", f"deploy/{NAME}", f"--timeout={_READY_SECONDS}s", *_WHERE)
    except UserError:
        log = sandbox.run("kubectl", "logs", f"--selector={SELECTOR}", *_WHERE)
        raise UserError(f"{program} did not become ready; its log ends:\n{log}", "SandboxFailed") from None


def prometheus_url(sandbox: Sandbox) -> str:
    path = "--output=jsonpath={.items[0].status.podIP}"
    running = "--field-selector=status.phase=Running"
    address = sandbox.run("kubectl", "get", "pods", f"--selector={SELECTOR}", running, path, *_WHERE)
    return f"http://{address}:{_PORT}"


def _files(sandbox: Sandbox) -> dict[str, str]:
    """Returns the configuration and the rules. They are rendered, so that the release stays unchanged."""
    chart = bundled("charts/autostage")
    values = sandbox.run("helm", "get", "values", RELEASE, "--all", "--output=json", *_WHERE)
    if not json.loads(values)["metrics"].get("scrapeAnnotations"):
        raise UserError(
            "Prometheus would find nothing, because the release has no scrape annotations; set "
            "metrics.scrapeAnnotations=true with `helm upgrade`"
        )
    only_rules = (
        "--set=metrics.alerts.configMap=true,metrics.alerts.prometheusRule=false",
        "--show-only=templates/alerts.yaml",
    )
    text = sandbox.run("helm", "template", RELEASE, chart, "--values=-", *only_rules, *_WHERE, stdin=values)
    rules: dict[str, str] = yaml.safe_load(text)["data"]
    config = {
        "global": {"scrape_interval": _INTERVAL, "evaluation_interval": _INTERVAL},
        "rule_files": list(rules),
        "scrape_configs": yaml.safe_load((chart / "prometheus/scrape-configs.yaml").read_text()),
    }
    return rules | {"prometheus.yaml": json.dumps(config)}


def _object(api_version: str, kind: str, **fields: object) -> Object:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": NAME, "labels": _LABELS}, **fields}


def _rights() -> list[Object]:
    read_pods = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    return [
        _object("v1", "ServiceAccount"),
        _object(f"{_RBAC}/v1", "ClusterRole", rules=[read_pods]),
        _object(
            f"{_RBAC}/v1",
            "ClusterRoleBinding",
            roleRef={"apiGroup": _RBAC, "kind": "ClusterRole", "name": NAME},
            subjects=[{"kind": "ServiceAccount", "name": NAME, "namespace": OPERATOR_NAMESPACE}],
        ),
    ]


def _deployment(program: Path, files: dict[str, str]) -> Object:
    container = {
        "name": "prometheus",
        "image": "prometheus",
        "command": [
            "/run/prometheus/program",
            "--config.file=/run/prometheus/config/prometheus.yaml",
            "--storage.tsdb.path=/run/prometheus/data",
            "--storage.tsdb.retention.time=1d",
            f"--web.listen-address=$(POD_IP):{_PORT}",
        ],
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "readinessProbe": {"httpGet": {"path": "/-/ready", "port": _PORT}},
        "volumeMounts": [
            {"name": name, "mountPath": f"/run/prometheus/{name}", "readOnly": name != "data"}
            for name in ("program", "config", "data")
        ],
    }
    pod = {
        "serviceAccountName": NAME,
        # Another node may hold its pods, and run nothing.
        "nodeSelector": {"kubernetes.io/hostname": NODES[0]},
        "containers": [container],
        "volumes": [
            {"name": "program", "hostPath": {"path": str(program), "type": "File"}},
            {"name": "config", "configMap": {"name": NAME}},
            {"name": "data", "emptyDir": {}},
        ],
    }
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()
    spec = {
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": _LABELS},
        "template": {
            "metadata": {"labels": _LABELS, "annotations": {"checksum/config": digest}},
            "spec": pod,
        },
    }
    return _object("apps/v1", "Deployment", spec=spec)
