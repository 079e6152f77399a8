"""The Kubernetes objects of one probe.

Its pods start from the same defaults as a job's. They need no rights, since the result is in a pod's log.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from autostage.api.documents.assignment import RENDEZVOUS_PORT
from autostage.api.hardware.cluster_settings import NetworkProfile
from autostage.api.probe import PROBE_COMMAND, ProbeAssignment
from autostage.api.resources.job import API_VERSION, GROUP, KIND, JobSpec
from autostage.cli.probing.installation import Installation
from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object
from autostage.operator.core.requests import UNIT, device_requests
from autostage.operator.nodes.network_profiles import profile_requests
from autostage.operator.specs.assignments import ASSIGNMENT_FILE
from autostage.operator.specs.network import join_network
from autostage.operator.specs.pods import ASSIGNMENT, WITHOUT_GPUS, add_environment, from_template, pin
from autostage.runtime.probing.sampling import trials_of

PROBE_LABEL = f"{GROUP}/probe"

_DEVICE_ENVIRONMENT = {"cpu": WITHOUT_GPUS, "gpu": {"NCCL_DEBUG": "WARN", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}}
_SETUP_SECONDS = 15
"""Allowed for each trial to open its connections."""


@dataclass(frozen=True)
class ProbeManifests:
    """Builds a probe's ConfigMap, Service, NetworkPolicy and pods."""

    name: str
    assignment: ProbeAssignment
    spec: JobSpec
    """A job with the probe's tolerations and its requests for each device."""
    installation: Installation

    @property
    def pod_names(self) -> list[str]:
        return [f"{self.name}-{index}" for index in range(len(self.assignment.pods))]

    @property
    def deadline_seconds(self) -> int:
        each = _SETUP_SECONDS + 3 * self.assignment.trial_seconds
        return math.ceil(self.assignment.join_seconds + each * len(trials_of(self.assignment)))

    def config_map(self) -> Object:
        data = {ASSIGNMENT_FILE: self.assignment.model_dump_json()}
        return self._object("v1", "ConfigMap", self.name, data=data)

    def dependents(self, config_map_uid: str) -> list[Object]:
        """Returns the other objects.

        The ConfigMap owns them, so that one deletion removes them all even after the command was killed.
        """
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

    @cached_property
    def _job(self) -> Job:
        """The job that the operator's builder makes the pods for. It is never sent to the cluster."""
        metadata = {"name": self.name, "namespace": "default", "uid": self.name}
        spec = self.spec.model_dump(mode="json", by_alias=True, exclude_unset=True)
        return Job({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec})

    def _pod(self, index: int) -> Object:
        planned, name = self.assignment.pods[index], self.pod_names[index]
        profile = self.installation.settings.profile(self.assignment.network_profile)
        of_job, container = from_template(
            self._job, name, {}, self.installation.image, self.name, writes=False
        )
        # Without a job's labels and owner, the operator leaves the pod alone.
        pod = self._object("v1", "Pod", name, spec=of_job["spec"])
        del pod["spec"]["serviceAccountName"]
        pod["spec"] |= {
            "hostname": name,
            "subdomain": self.name,
            "activeDeadlineSeconds": self.deadline_seconds,
            "terminationGracePeriodSeconds": 2,
            "automountServiceAccountToken": False,
            "imagePullSecrets": list(self.installation.pull_secrets),
        }
        container |= {
            "name": "probe",
            "command": [*PROBE_COMMAND, ASSIGNMENT, "--pod", str(index)],
            "resources": self._resources(planned.ranks, profile),
        }
        if profile:
            join_network(pod, container, profile)
            add_environment(container, profile.env)
        add_environment(container, _DEVICE_ENVIRONMENT[self.assignment.device_type])
        pin(pod["spec"], [planned.node])
        return pod

    def _resources(self, ranks: int, profile: NetworkProfile | None) -> Object:
        amounts = {resource: each * ranks for resource, each in device_requests(self.spec).items()}
        amounts |= profile_requests(self.spec, profile).for_pod(ranks) if profile else {}
        requests = {resource: str(amount // UNIT) for resource, amount in amounts.items()}
        # A limit on cores would throttle the ranks, and be measured as the link.
        limits = {key: amount for key, amount in requests.items() if key not in ("cpu", "memory")}
        return {"requests": requests, "limits": limits}

    def _object(self, api_version: str, kind: str, name: str, **fields: Object) -> Object:
        metadata = {"name": name, "labels": {PROBE_LABEL: self.name}, "annotations": {}}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}
