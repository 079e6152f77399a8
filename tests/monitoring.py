"""The chart as Helm renders it, and Prometheus's programs."""

import os
import shutil
import subprocess

import pytest
import yaml

from autostage.api.bundled import bundled
from autostage.sandbox.binaries import Unavailable, find_prometheus
from autostage.sandbox.layout import OPERATOR_NAMESPACE, RELEASE

CHART = bundled("charts/autostage")
_SWITCHES = (
    *("serviceMonitor.enabled", "podMonitor.enabled", "dashboards.enabled"),
    *("alerts.prometheusRule", "alerts.configMap"),
)
EVERYTHING = "--set=" + ",".join(f"metrics.{switch}=true" for switch in _SWITCHES)


def render(binaries, *flags, chart=CHART, namespace=OPERATOR_NAMESPACE):
    """The objects by (kind, name)."""
    command = [binaries["helm"], "template", RELEASE, chart, f"--namespace={namespace}", *flags]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    items = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {(item["kind"], item["metadata"]["name"]): item for item in items}


def _cannot_run(cause):
    stop = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
    stop(cause)


def need_prometheus():
    try:
        find_prometheus()
    except Unavailable as error:
        _cannot_run(f"no Prometheus: {error}")


def promtool(*args, stdin=""):
    """conda-forge's Prometheus comes without it."""
    if not shutil.which("promtool"):
        _cannot_run("promtool is not on PATH; Prometheus's releases and Debian's prometheus package have it")
    result = subprocess.run(["promtool", *args], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
