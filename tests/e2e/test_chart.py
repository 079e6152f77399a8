"""The chart, installed with Helm on a real API server."""

import json
import shutil
from pathlib import Path

import pytest

from autostage.api.bundled import bundled
from autostage.operator.core.job import Job
from autostage.operator.specs.children import service
from autostage.sandbox.layout import OPERATOR_NAMESPACE
from tests.cluster import Cluster
from tests.operator.fixtures import manifest

CHART = bundled("charts/autostage")
CRD = "autoparalleljobs.autostage.dev"


def test_upgrade_updates_the_crd_and_uninstall_keeps_jobs(bare_cluster: Cluster, tmp_path: Path) -> None:
    older = Path(shutil.copytree(CHART, tmp_path / "chart"))
    (definition,) = (older / "definitions").glob("*jobs.yaml")
    definition.write_text(definition.read_text().replace("- apj\n", "- older\n"))

    def short_names() -> list[str]:
        return bare_cluster.get("crd", CRD)["spec"]["names"]["shortNames"]

    with bare_cluster.fresh_namespace("restricted") as cluster:
        try:
            cluster.helm("install", "mine", older)
            assert short_names() == ["older"]
            cluster.wait(lambda: cluster.items("pods"), "Pod Security to admit the operator")

            cluster.helm(
                "upgrade",
                "mine",
                CHART,
                "--set=runtimeImage.repository=team/runtime,runtimeImage.tag=20300101",
                f"--set=replicaCount=2,watchNamespaces={{{cluster.namespace}}}",
            )
            assert short_names() == ["apj"]
            cluster.kubectl("rollout", "status", "deployment/mine-autostage-operator", "--timeout=120s")

            def trace_pod(name: str) -> dict:
                cluster.apply(manifest(name, template={"spec": {"nodeSelector": {"no": "where"}}}))
                return cluster.wait(
                    lambda: cluster.items("pods", f"autostage.dev/job={name}"), "a trace pod"
                )[0]

            def leader() -> str:
                return cluster.get("lease", "mine-autostage-operator")["spec"]["holderIdentity"]

            bare_cluster.apply(manifest("unwatched"))
            assert trace_pod("job")["spec"]["containers"][0]["image"] == "team/runtime:20300101"
            cluster.kubectl("delete", "pod", first := leader())
            assert trace_pod("later") and leader() != first
            assert "status" not in bare_cluster.get(CRD, "unwatched")
            account = f"--as=system:serviceaccount:{cluster.namespace}:mine-autostage-operator"
            assert bare_cluster.run(
                "kubectl", "auth", "can-i", "create", "pods", account, check=False
            ).returncode

            event = {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"name": "closed"},
                "involvedObject": {"kind": "Node", "name": "any"},
            }
            bare_cluster.kubectl("create", "--dry-run=server", account, "-f-", stdin=json.dumps(event))

            def warning(**spec: object) -> str:
                text = json.dumps(manifest("new", **spec))
                return cluster.run("kubectl", "apply", "--dry-run=server", "-f-", stdin=text).stderr

            assert all("no place for its model" in warning(output=one) for one in (None, {"path": "mine"}))
            assert warning() == warning(output={"claimName": "runs"}) == ""

            cluster.helm("uninstall", "mine")
            assert cluster.get(CRD, "job")
            assert not cluster.items("deployments,clusterroles", "app.kubernetes.io/instance=mine")
            cluster.helm("install", "mine", CHART)
            assert cluster.get(CRD, "job")
        finally:
            cluster.helm("uninstall", "mine", "--ignore-not-found")
            cluster.kubectl("delete", "crd", CRD, "autoparallelqueues.autostage.dev", "--ignore-not-found")


@pytest.mark.slow
def test_namespaces_are_chosen_by_name_or_label_and_may_be_deleted(bare_cluster: Cluster) -> None:
    def install(*flags: str) -> None:
        system.helm("upgrade", "--install", "autostage", CHART, "--reset-values", *flags)
        system.kubectl("rollout", "status", "deployment/autostage-operator", "--timeout=120s")

    def is_run(team: Cluster, name: str) -> None:
        team.apply(manifest(name, suspend=True))
        team.wait(lambda: "status" in team.get(CRD, name), f"the status of {name}")

    def refusal(team: Cluster, name: str) -> str:
        text = json.dumps(service(Job(team.get(CRD, name))))
        account = f"--as=system:serviceaccount:{system.namespace}:autostage-operator"
        return team.run(
            "kubectl", "create", "--dry-run=server", account, "-f-", stdin=text, check=False
        ).stderr

    fresh = bare_cluster.fresh_namespace
    with fresh() as system, fresh() as blue, fresh() as green, fresh() as gold:
        try:
            both = f"--set=watchNamespaces={{{blue.namespace},{green.namespace}}}"
            install(both)
            green.apply(manifest("held", suspend=True))
            green.kubectl("delete", "namespace", green.namespace)
            install(both, "--set=operator.logLevel=DEBUG")  # The operator starts again, without green.
            is_run(blue, "first")

            install(
                f"--set=watchNamespaces={{{blue.namespace}}}", "--set=namespaceSelector.matchLabels.ml=gpu"
            )
            is_run(blue, "second")
            gold.apply(manifest("early", suspend=True))
            assert "namespaces whose jobs it runs" in refusal(gold, "early") and refusal(blue, "first") == ""
            assert "status" not in gold.get(CRD, "early")
            gold.kubectl("label", "namespace", gold.namespace, "ml=gpu")
            is_run(gold, "early")
            assert refusal(gold, "early") == ""
        finally:
            system.helm("uninstall", "autostage", "--ignore-not-found")
            system.kubectl("delete", "crd", CRD, "autoparallelqueues.autostage.dev", "--ignore-not-found")


@pytest.mark.parametrize("value", ["runtimeimage.tag=x", "operator.resyncSeconds=0", "replicas=2"])
def test_the_schema_refuses_bad_values(cluster: Cluster, value: str) -> None:
    result = cluster.run("helm", "template", CHART, "--set", value, check=False)
    assert result.returncode
    assert "schema" in result.stderr


@pytest.mark.parametrize(
    "action",
    [
        "get secrets",
        "list secrets",
        "create pods --subresource=exec",
        "create serviceaccounts --subresource=token",
        "delete nodes",
        "escalate roles",
        "bind clusterroles",
        "create clusterrolebindings",
        "update autoparalleljobs",
        "update autoparallelqueues",
    ],
)
def test_the_operator_lacks_the_right(cluster: Cluster, action: str) -> None:
    def may(action: str) -> str:
        account = f"system:serviceaccount:{OPERATOR_NAMESPACE}:autostage-operator"
        return cluster.run("kubectl", "auth", "can-i", *action.split(), "--as", account, check=False).stdout

    assert (may("create pods"), may(action)) == ("yes\n", "no\n")
