"""The chart as Helm renders it, without a cluster."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from lupa import lua51

from autostage.api.errors import UserError
from autostage.api.hardware.cluster_settings import ClusterSettings
from autostage.api.manifests.helm_values import read_settings
from autostage.api.resources.job import GROUP, KIND
from autostage.api.resources.status import PHASES
from autostage.operator.core.objects import REQUIRED
from autostage.operator.core.settings import Settings
from autostage.operator.nodes.eligibility import meets, selects
from autostage.sandbox.binaries import Binaries
from scripts.dashboards.__main__ import FOLDER, files
from tests.monitoring import CHART, EVERYTHING, render
from tests.operator.fixtures import GPU, Object, node


def pod_specs(binaries: Binaries, chart: Path, *values: Path) -> dict[str, Object]:
    items = render(binaries, *(f"--values={path}" for path in values), chart=chart).values()
    return {i["kind"]: i["spec"]["template"]["spec"] for i in items if "template" in i.get("spec", {})}


def settings_of(operator: Object) -> ClusterSettings:
    (text,) = (v["value"] for v in operator["containers"][0]["env"] if v["name"] == "AUTOSTAGE_CLUSTER")
    return ClusterSettings.model_validate(json.loads(text))


def test_it_renders_with_the_defaults_that_reuse_values_keeps(binaries: Binaries, tmp_path: Path) -> None:
    chart = shutil.copytree(CHART, tmp_path / "chart")
    defaults = yaml.safe_load((chart / "values.yaml").read_text())
    for key in ("networkProfiles", "fabric", "gpuCatalogue", "topologyAgent"):
        del defaults[key]
    defaults["metrics"] = {"port": 8080}
    (chart / "values.yaml").write_text(json.dumps(defaults))
    specs = pod_specs(binaries, chart)
    assert list(specs) == ["Deployment"] and settings_of(specs["Deployment"]) == ClusterSettings()


def test_the_command_line_reads_empty_values_as_helm_does(binaries: Binaries, tmp_path: Path) -> None:
    emptied = tmp_path / "values.yaml"
    emptied.write_text("networkProfiles:\nfabric:\n  oversubscription: 3\n  tcp:\n")
    paths = CHART / "examples/efa.yaml", emptied
    assert read_settings(paths) == settings_of(pod_specs(binaries, CHART, *paths)["Deployment"])


@pytest.mark.parametrize(
    ("reduction", "valid"),
    [
        ({"slots": 2, "features": ["CollNet", "NVLS"]}, True),
        ({"slots": 2, "features": ["SHARP"]}, False),
        ({"slots": -1, "features": ["NVLS"]}, False),
        ({"slots": 2}, False),
    ],
)
def test_helm_and_the_operator_agree_on_switches_and_uplinks(binaries, tmp_path, reduction, valid):
    (profile,) = yaml.safe_load((CHART / "examples/infiniband.yaml").read_text())["networkProfiles"]
    profiles, path = [profile | {"switchReduction": reduction}], tmp_path / "values.yaml"
    path.write_text(json.dumps({"networkProfiles": profiles, "fabric": {"uplinkGigabitsPerSecond": 40}}))
    if valid:
        settings = settings_of(pod_specs(binaries, CHART, path)["Deployment"])
        assert settings == read_settings([path])
        assert settings.fabric_for_planner().uplink_gigabits_per_second == 40
        return
    with pytest.raises(subprocess.CalledProcessError):
        pod_specs(binaries, CHART, path)
    with pytest.raises(UserError, match="switchReduction"):
        read_settings([path])


def test_the_agent_waits_until_the_gpu_operator_has_set_up_the_runtime(binaries: Binaries) -> None:
    selector = pod_specs(binaries, CHART)["DaemonSet"]["affinity"]["nodeAffinity"][REQUIRED]
    ready_made = {f"{GPU}.present": "true"}
    installing = ready_made | {f"{GPU}.deploy.container-toolkit": "true"}
    cases = [{}, ready_made, installing, installing | {f"{GPU}.count": "8"}]
    assert [selects(selector, node("a", labels=labels)) for labels in cases] == [False, True, False, True]


def test_monitoring_can_be_turned_on_over_the_values_of_an_older_release(binaries, tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    defaults = yaml.safe_load((chart / "values.yaml").read_text())
    (chart / "values.yaml").write_text(json.dumps(defaults | {"metrics": {"port": 8080}}))
    older = render(binaries, EVERYTHING, "--set=metrics.scrapeAnnotations=true", chart=chart)
    assert older == render(binaries, EVERYTHING)


def test_only_the_annotations_are_on_by_default_and_they_can_be_turned_off(binaries):
    def annotations(items):
        pod = items["Deployment", "autostage-operator"]["spec"]["template"]
        variables = {v["name"]: v.get("value") for v in pod["spec"]["containers"][0]["env"]}
        return pod["metadata"].get("annotations"), variables["AUTOSTAGE_SCRAPE_ANNOTATIONS"]

    usual = render(binaries, "--set=metrics.port=9000,podAnnotations.team=ml")
    assert not {kind for kind, _ in usual} & {"ServiceMonitor", "PodMonitor", "PrometheusRule", "ConfigMap"}
    expected = {"prometheus.io/scrape": "true", "prometheus.io/port": "9000", "team": "ml"}
    assert annotations(usual) == (expected, "true")
    assert annotations(render(binaries, "--set=metrics.scrapeAnnotations=false")) == (None, "false")


def test_the_objects_for_monitoring_follow_the_release_and_its_values(binaries):
    labels = [f"metrics.{part}.labels.release=stack" for part in ("serviceMonitor", "podMonitor", "alerts")]
    values = [*labels, "watchNamespaces={a,b}", "metrics.dashboards.namespace=grafana"]
    items = render(binaries, EVERYTHING, f"--set={','.join(values)}", namespace="ml")
    service, monitor = items["Service", "autostage-metrics"], items["ServiceMonitor", "autostage-operator"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    stages, rule = items["PodMonitor", "autostage-stages"], items["PrometheusRule", "autostage-alerts"]
    assert stages["spec"]["namespaceSelector"] == {"matchNames": ["a", "b"]}
    assert stages["spec"]["podMetricsEndpoints"][0]["honorLabels"] is False
    assert {item["metadata"]["labels"]["release"] for item in (monitor, stages, rule)} == {"stack"}
    (rule_file,) = items["ConfigMap", "autostage-alerts"]["data"].values()
    assert yaml.safe_load(rule_file) == rule["spec"] and "autostage-system" not in rule_file

    dashboards = items["ConfigMap", "autostage-dashboards"]
    assert dashboards["metadata"]["namespace"] == "grafana"
    assert dashboards["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert len(dashboards["data"]) == 2
    for text in dashboards["data"].values():
        variables = {
            variable["name"]: variable["query"] for variable in json.loads(text)["templating"]["list"]
        }
        assert variables["operator_namespace"] == "ml"


@pytest.mark.parametrize("value", ["alerts.restarts=0", "podMonitor.interval=30", "dashboard.enabled=true"])
def test_the_schema_refuses_bad_monitoring_values(binaries, value):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        render(binaries, f"--set=metrics.{value}")
    assert "schema" in refusal.value.stderr


def test_the_dashboards_are_as_their_generator_makes_them():
    stored = {path.name: path.read_text() for path in FOLDER.iterdir()}
    assert stored == files(), "run python -m scripts.dashboards"


def environment(items: dict) -> dict[str, str]:
    (operator,) = items["Deployment", "autostage-operator"]["spec"]["template"]["spec"]["containers"]
    return {variable["name"]: variable["value"] for variable in operator["env"] if "value" in variable}


def test_the_safe_defaults_hold_over_the_values_of_an_older_release(binaries, tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    defaults = yaml.safe_load((chart / "values.yaml").read_text())
    for key in ("jobDefaults", "namespaceSelector", "excludeNamespaces", "confineOperator"):
        del defaults[key]
    (chart / "values.yaml").write_text(json.dumps(defaults))
    older, usual = render(binaries, chart=chart), render(binaries)
    assert Settings.from_environment(environment(older)) == Settings.from_environment(environment(usual))
    for items in (older, usual):
        del items["Deployment", "autostage-operator"]
    assert older == usual and ("ValidatingAdmissionPolicy", "autostage-operator") in older


@pytest.mark.parametrize(("release", "is_in"), [("autostage-system", True), ("default", False)])
def test_by_default_scrapers_reach_stage_pods_and_tenants_do_not(binaries, release, is_in):
    (peer,) = Settings.from_environment(environment(render(binaries, namespace=release))).metrics_peers
    (rule,) = peer["namespaceSelector"]["matchExpressions"]
    assert rule["key"] == "kubernetes.io/metadata.name"
    assert [meets(rule, name) for name in ("monitoring", "team", release)] == [True, False, is_in]


def test_the_namespaces_in_the_values_reach_the_operator(binaries):
    rules = [
        {"key": "tier", "operator": "NotIn", "values": ["a", "b"]},
        {"key": "x", "operator": "DoesNotExist"},
    ]
    selector = {"matchLabels": {"ml": "on"}, "matchExpressions": rules}
    flags = f"--set-json=namespaceSelector={json.dumps(selector)}", "--set=excludeNamespaces={argo*}"
    settings = Settings.from_environment(environment(render(binaries, *flags)))
    assert settings.namespace_selector == "tier notin (a,b),!x,ml in (on)"
    assert settings.system_namespaces == ["kube-*", "openshift*", "argo*", "autostage-system"]
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        render(binaries, "--set=watchNamespaces={team,kube-system}")
    assert "no job may run in kube-system" in refusal.value.stderr


def test_on_openshift_the_charts_pods_leave_their_ids_to_the_project(binaries):
    def users(*flags):
        items = render(binaries, *flags).values()
        pods = (item["spec"]["template"]["spec"] for item in items if "template" in item.get("spec", {}))
        return [tuple(map(pod["securityContext"].get, ("runAsUser", "runAsGroup"))) for pod in pods]

    openshift = "--api-versions=security.openshift.io/v1"
    assert users() == [(65532, 65532)] * 2
    assert users(openshift) == [(None, None)] * 2
    assert users(openshift, "--set=podSecurityContext.runAsUser=1000650000") == [(1000650000, None)] * 2


def test_argo_cd_neither_prunes_nor_deletes_the_crds(binaries):
    definitions = [item for (kind, _), item in render(binaries).items() if kind == "CustomResourceDefinition"]
    options = [item["metadata"]["annotations"]["argocd.argoproj.io/sync-options"] for item in definitions]
    assert [{"Prune=false", "Delete=false"} <= set(text.split(",")) for text in options] == [True, True]


def test_argo_cds_health_check_knows_every_phase():
    lua = lua51.LuaRuntime()
    scripts = yaml.safe_load((CHART / "argocd/argocd-cm.yaml").read_text())["data"]

    def health(**job):
        lua.globals().obj = lua.table_from({"metadata": {"generation": 2}} | job, recursive=True)
        return lua.execute(scripts[f"resource.customizations.health.{GROUP}_{KIND}"])["status"]

    found = {phase: health(status={"phase": phase, "observedGeneration": 2}) for phase in PHASES}
    settled = {"Succeeded": "Healthy", "Failed": "Degraded", "Suspended": "Suspended"}
    assert found == dict.fromkeys(PHASES, "Progressing") | settled
    assert health() == health(status={"phase": "Suspended", "observedGeneration": 1}) == "Progressing"
