"""Drives a cluster as a user does, with kubectl and helm. It is the sandbox, or kind under `make kind`."""

import json
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import pytest

from autostage.sandbox.layout import OPERATOR_NAMESPACE, Sandbox
from autostage.sandbox.node.gpus import DRIVER_ANNOTATION
from autostage.sandbox.node.modes import MODE_ANNOTATION, Mode
from tests.reading import POLLED, read

T = TypeVar("T")
Object = dict[str, Any]

KIND_VOLUMES = "/var/local/autostage"
"""Where manifests/kind.yaml mounts one host folder into every node."""


@dataclass(frozen=True)
class Cluster:
    """Commands default to `namespace`."""

    env: Mapping[str, str]
    volumes: Path
    sandbox: Sandbox | None = None
    namespace: str = "default"

    @classmethod
    def of(cls, sandbox: Sandbox) -> "Cluster":
        return cls(sandbox.environment(), sandbox.volumes, sandbox)

    def within(self, namespace: str) -> "Cluster":
        return replace(self, namespace=namespace)

    def need_sandbox(self) -> Sandbox:
        """Skip the test on kind."""
        if self.sandbox is None:
            pytest.skip("needs the sandbox's node stand-in")
        return self.sandbox

    def run(
        self, program: str, *args: object, stdin: str = "", check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Run kubectl or helm. With `check=False` the caller reads a refusal from the result."""
        command = [program, "--namespace", self.namespace, *map(str, args)]
        result = subprocess.run(command, input=stdin, env=self.env, text=True, capture_output=True)
        if check and result.returncode:
            raise AssertionError(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
        return result

    def kubectl(self, *args: object, stdin: str = "") -> str:
        return self.run("kubectl", *args, stdin=stdin).stdout

    def helm(self, *args: object) -> str:
        return self.run("helm", *args).stdout

    def apply(self, *objects: Object) -> None:
        self.kubectl("apply", "-f", "-", stdin="\n".join(map(json.dumps, objects)))

    def get(self, kind: str, name: str) -> Object:
        """The object, or an empty dict if there is none."""
        if kind in POLLED:
            return read(self.env["KUBECONFIG"], kind, self.namespace, name)
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "-o", "json") or "{}")

    def items(self, kind: str, selector: str = "") -> list[Object]:
        if kind in POLLED:
            return read(self.env["KUBECONFIG"], kind, self.namespace, selector=selector)
        return json.loads(self.kubectl("get", kind, f"--selector={selector}", "-o", "json"))["items"]

    def patch(self, kind: str, name: str, patch: Object, *args: str) -> None:
        self.kubectl("patch", kind, name, "--type=merge", "-p", json.dumps(patch), *args)

    def logs(self, pod: str, *args: str) -> str:
        return self.kubectl("logs", pod, *args)

    def wait(self, probe: Callable[[], T | None], what: str, timeout: float = 60) -> T:
        """The first true result of `probe`. On a timeout, fail with the state of the namespace."""
        deadline = time.monotonic() + timeout
        while not (result := probe()):
            if time.monotonic() > deadline:
                pytest.fail(f"waited {timeout:g} s for {what}\n{self.diagnostics()}", pytrace=False)
            time.sleep(0.2)
        return result

    def diagnostics(self) -> str:
        commands = [
            ["get", "pods,persistentvolumeclaims,nodes", "-o", "wide"],
            [
                "get",
                "autoparalleljobs",
                "-o",
                r'jsonpath={range .items[*]}{.metadata.name} {.status}{"\n"}{end}',
            ],
            ["get", "events", "--sort-by=.metadata.creationTimestamp"],
        ]
        for namespace in dict.fromkeys([self.namespace, OPERATOR_NAMESPACE]):
            pods = self.run("kubectl", "get", "pods", "-n", namespace, "-o", "name", check=False).stdout
            commands += [
                ["logs", "-n", namespace, p, "--all-containers", "--tail=40"] for p in pods.split()[:8]
            ]
        results = [(command, self.run("kubectl", *command, check=False)) for command in commands]
        return "\n".join(f"$ kubectl {' '.join(c)}\n{r.stdout}{r.stderr}" for c, r in results)

    @contextmanager
    def fresh_namespace(self, level: str = "restricted") -> Iterator["Cluster"]:
        """A new namespace that enforces a Pod Security level, deleted afterwards."""
        name = f"test-{uuid.uuid4().hex[:8]}"
        labels = {"pod-security.kubernetes.io/enforce": level}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        inside = self.within(name)
        try:
            inside.wait(lambda: inside.get("serviceaccount", "default"), "the default ServiceAccount")
            yield inside
        finally:
            # The namespace controller takes its time, and the next test needs the cores and devices now.
            inside.run("kubectl", "delete", "autoparalleljobs", "--all", "--wait=false", check=False)
            self.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")
            inside.run("kubectl", "delete", "pods", "--all", "--force", "--grace-period=0", check=False)

    def config_map(self, name: str, files: Mapping[str, str]) -> None:
        self.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": dict(files)})

    def claim(self, name: str, access_mode: str = "ReadWriteMany") -> Path:
        """Create a bound claim. Its files are read and written through the folder that is returned."""
        folder = self.volumes / self.namespace / name
        size = {"storage": "1Gi"}
        spec: Object = {"accessModes": [access_mode], "resources": {"requests": size}}
        if self.sandbox is None:
            # kind's own provisioner has no ReadWriteMany, and keeps the files inside a node.
            folder.mkdir(parents=True)
            folder.chmod(0o777)
            spec |= {"storageClassName": "", "volumeName": f"{self.namespace}-{name}"}
            source = {"path": f"{KIND_VOLUMES}/{self.namespace}/{name}"}
            self.apply(
                {
                    "apiVersion": "v1",
                    "kind": "PersistentVolume",
                    "metadata": {"name": spec["volumeName"]},
                    "spec": {"accessModes": [access_mode], "capacity": size, "hostPath": source},
                }
            )
        self.apply(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
        )
        self.wait(lambda: self.get("pvc", name)["status"]["phase"] == "Bound", f"claim {name} to bind")
        return folder

    @contextmanager
    def node(
        self,
        name: str,
        labels: Mapping[str, str] | None = None,
        allocatable: Mapping[str, str] | None = None,
        taints: Sequence[Object] = (),
        mode: Mode = Mode.RUN,
        gpu_driver: Mapping[str, str] | None = None,
    ) -> Iterator[str]:
        """An extra node, ready to be scheduled on, and removed afterwards."""
        self.need_sandbox()
        annotations = {MODE_ANNOTATION: mode} | (
            {DRIVER_ANNOTATION: json.dumps(gpu_driver)} if gpu_driver else {}
        )
        node = {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": dict(labels or {}), "annotations": annotations},
            "spec": {"taints": list(taints)},
            "status": {"capacity": dict(allocatable or {})},
        }
        self.apply(node)
        try:
            self.wait(
                lambda: len(self.get("node", name)["spec"].get("taints", [])) == len(taints), f"node {name}"
            )
            yield name
        finally:
            self.kubectl("delete", "node", name, "--ignore-not-found")

    def set_node_mode(self, name: str, mode: Mode) -> None:
        self.need_sandbox()
        self.kubectl("annotate", "--overwrite", "node", name, f"{MODE_ANNOTATION}={mode}")
