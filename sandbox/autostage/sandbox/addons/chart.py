"""Installs the operator as on any cluster: by `helm install` of the real chart."""

import json
import logging
import time

from autostage.api.bundled import bundled
from autostage.api.errors import UserError
from autostage.api.resources.job import GROUP, PLURAL
from autostage.api.resources.queue import QUEUE_PLURAL
from autostage.sandbox.layout import OPERATOR_NAMESPACE, RELEASE, Sandbox

logger = logging.getLogger(__name__)

DEFAULT_OUTPUT = "--set=jobDefaults.output.claimName=autostage,jobDefaults.output.size=10Gi"

_READY_SECONDS = 180
_MAX_RESTARTS = 2
_OPERATOR = "--selector=app.kubernetes.io/component=operator"


def ensure_operator(sandbox: Sandbox) -> None:
    """Installs the chart unless it is there, and waits for the operator. A release keeps its values."""
    where = ("--namespace", OPERATOR_NAMESPACE)
    if RELEASE not in sandbox.run("helm", "list", "--short", *where).split():
        logger.info("Installing the operator's chart with Helm")
        chart = bundled("charts/autostage")
        sandbox.run("helm", "install", RELEASE, chart, "--create-namespace", DEFAULT_OUTPUT, *where)
    definitions = [f"crd/{plural}.{GROUP}" for plural in (PLURAL, QUEUE_PLURAL)]
    sandbox.run("kubectl", "wait", "--for=condition=Established", *definitions)
    deadline = time.monotonic() + _READY_SECONDS
    restarts_before = None
    while True:
        pods = json.loads(sandbox.run("kubectl", "get", "pods", _OPERATOR, "--output=json", *where))["items"]
        live = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        containers = [status for pod in live for status in pod["status"].get("containerStatuses", [])]
        if containers and all(status["ready"] for status in containers):
            return
        restarts = sum(status["restartCount"] for status in containers)
        restarts_before = restarts if restarts_before is None else restarts_before
        if restarts - restarts_before >= _MAX_RESTARTS or time.monotonic() > deadline:
            break
        time.sleep(0.3)
    if restarts:
        cause = sandbox.run("kubectl", "logs", live[0]["metadata"]["name"], "--previous", "--tail=30", *where)
    else:
        cause = sandbox.run("kubectl", "events", *where)
    raise UserError(f"the operator did not become ready:\n{cause}", "SandboxFailed")
