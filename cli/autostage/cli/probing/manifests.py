"""The objects of one probe in a cluster. They need no rights of their own: the result is in a pod's log."""

import math
from dataclasses import dataclass

from autostage.api.documents.assignment import POD_IP_VARIABLE, RENDEZVOUS_PORT
from autostage.api.probe import PROBE_COMMAND, ProbeAssignment
from autostage.api.resources.job import GROUP, JobSpec
from autostage.cli.probing.installation import Installation
from autostage.operator.capacity.eligibility import tolerations_of
from autostage.operator.capacity.requests import UNIT, device_requests
from autostage.operator.objects import Object
from autostage.operator.specs.network import join_network, profile_requests
from autostage.operator.specs.pods import pin
from autostage.operator.specs.security import restrict
from autostage.runtime.probing.sampling import trials_of

PROBE_LABEL = f"{GROUP}/probe"

_FOLDER, _FILE = "/etc/autostage", "probe.json"
_ENVIRONMENT = {"HOME": "/tmp", "USER": "autostage", "PYTHONUNBUFFERED": "1"}
_DEVICE_ENVIRONMENT = {
    "cpu": {"NVIDIA_VISIBLE_DEVICES": "void"},
    "gpu": {"NCCL_DEBUG": "WARN", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
}
_SETUP_SECONDS = 15
"""For each trial's connections."""


@dataclass(frozen=True)
class ClusterProbe:
    name: str
    assignment: ProbeAssignment
    spec: JobSpec
    """Of a job that would ask as much of a node for each device."""
    installation: Installation

    @property
    def pod_names(self) -> list[str]:
        return [f"{self.name}-{index}" for index in range(len(self.assignment.pods))]

    @property
    def deadline_seconds(self) -> int:
        each = _SETUP_SECONDS + 3 * self.assignment.trial_seconds
        return math.ceil(self.assignment.join_seconds + each * len(trials_of(self.assignment)))

    def config_map(self) -> Object:
        return self._object("v1", "ConfigMap", self.name, data={_FILE: self.assignment.model_dump_json()})

    def dependents(self, config_map_uid: str) -> list[Object]:
        """The ConfigMap owns them, so that one deletion tidies up after a command that was killed."""
        own = {PROBE_LABEL: self.name}
        service = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": own,
            "ports": [{"name": "rendezvous", "port": RENDEZVOUS_PORT}],
        }
        objects = [self._object("v1", "Service", self.name, spec=service)]
        if self.installation.network_policies:
            peers = {"podSelector": {"matchLabels": own}}
            policy = {**peers, "policyTypes": ["Ingress"], "ingress": [{"from": [peers]}]}
            objects.append(self._object("networking.k8s.io/v1", "NetworkPolicy", self.name, spec=policy))
        objects += map(self._pod, range(len(self.assignment.pods)))
        for item in objects:
            owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": self.name, "uid": config_map_uid}
            item["metadata"]["ownerReferences"] = [owner]
        return objects

    def _pod(self, index: int) -> Object:
        seat, name = self.assignment.pods[index], self.pod_names[index]
        profile = self.installation.settings.profile(self.assignment.network_profile)
        amounts = {resource: each * seat.ranks for resource, each in device_requests(self.spec).items()}
        amounts |= profile_requests(self.spec, profile).for_pod(seat.ranks) if profile else {}
        requests = {resource: str(amount // UNIT) for resource, amount in amounts.items()}
        variables = _ENVIRONMENT | _DEVICE_ENVIRONMENT[self.assignment.device_type]
        variables |= profile.env if profile else {}
        volumes = {
            _FOLDER: {"name": "assignment", "configMap": {"name": self.name}},
            "/tmp": {"name": "tmp", "emptyDir": {}},
            "/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}},
        }
        container = {
            "name": "probe",
            "image": self.installation.image,
            "command": [*PROBE_COMMAND, f"{_FOLDER}/{_FILE}", "--pod", str(index)],
            "env": [
                {"name": POD_IP_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
                *({"name": key, "value": value} for key, value in variables.items()),
            ],
            # A limit on cores would throttle the ranks, and be measured as the link.
            "resources": {
                "requests": requests,
                "limits": {key: amount for key, amount in requests.items() if key not in ("cpu", "memory")},
            },
            "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        spec = {
            "containers": [container],
            "volumes": list(volumes.values()),
            "hostname": name,
            "subdomain": self.name,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": self.deadline_seconds,
            "terminationGracePeriodSeconds": 2,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "tolerations": tolerations_of(self.spec),
            "imagePullSecrets": list(self.installation.pull_secrets),
        }
        restrict(spec)
        pin(spec, [seat.node])
        pod = self._object("v1", "Pod", name, spec=spec)
        if profile:
            join_network(pod, container, profile)
        return pod

    def _object(self, api_version: str, kind: str, name: str, **fields: Object) -> Object:
        metadata = {"name": name, "labels": {PROBE_LABEL: self.name}, "annotations": {}}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}
