"""The trace pod and the stage pods: the job's template, filled in. What the template sets wins."""

import copy
from collections.abc import Sequence
from typing import Any

from autostage.api.assignment import METRICS_PORT, POD_COMMAND, POD_IP_VARIABLE, RENDEZVOUS_PORT
from autostage.api.cluster_settings import AGGREGATOR_LABEL, SWITCH_SLOT_LABEL, NetworkProfile
from autostage.api.job import STAGE_LABEL, TRAINER_CONTAINER, JobSpec
from autostage.api.plan import Plan, Pod
from autostage.operator.capacity.eligibility import REQUIRED, tolerations_of
from autostage.operator.capacity.requests import GPU, UNIT, Resources, device_requests, parse_resources
from autostage.operator.job import ATTEMPT_LABEL, ROLE_LABEL, Job
from autostage.operator.objects import Object, dig
from autostage.operator.specs.grace import SHORTEST_GRACE_SECONDS
from autostage.operator.specs.network import join_network, profile_requests, set_switch_reduction
from autostage.operator.specs.security import restrict
from autostage.operator.specs.support import ASSIGNMENT_FILE, service_account_name
from autostage.operator.specs.template import ASSIGNMENT_DIR, CODE_DIR, OUTPUT_DIR

# A quota on cpu or memory refuses a pod that does not ask for it.
_TRACE_REQUESTS = {"cpu": "250m", "memory": "512Mi"}
ASSIGNMENT = f"{ASSIGNMENT_DIR}/{ASSIGNMENT_FILE}"
_COUNTED_LABELS = (STAGE_LABEL, AGGREGATOR_LABEL, SWITCH_SLOT_LABEL)
"""Devices and slots are counted by them, so a template cannot set them."""

# torch looks up the user's name, and the UID may have none.
_ENVIRONMENT = {"HOME": "/tmp", "USER": "autostage", "PYTHONUNBUFFERED": "1"}
# CUDA images ask for every GPU of the node unless told otherwise.
WITHOUT_GPUS = {"NVIDIA_VISIBLE_DEVICES": "void"}
_WITH_GPUS = {
    "NCCL_DEBUG": "WARN",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    # Otherwise some bmm shapes run on Triton, which fails in an image without a C compiler.
    "TORCH_DISABLE_NATIVE_JIT": "1",
}


def trace_pod(job: Job, image: str, nodes: Sequence[str] = ()) -> Object:
    labels = {ROLE_LABEL: "trace"}
    pod, trainer = from_template(job, job.trace_pod_name, labels, image, job.trace_name, writes=False)
    trainer["command"] = [*POD_COMMAND, "trace", ASSIGNMENT]
    resources = trainer.setdefault("resources", {})
    resources.pop("claims", None)
    for part in ("requests", "limits"):
        resources[part] = {
            name: amount for name, amount in resources.get(part, {}).items() if "/" not in name
        }
    for name, amount in _TRACE_REQUESTS.items():
        if name not in resources["limits"]:
            resources["requests"].setdefault(name, amount)
    add_environment(trainer, WITHOUT_GPUS)
    if nodes:
        pin(pod["spec"], nodes)
    return pod


def stage_pods(
    job: Job,
    image: str,
    attempt: int,
    plan: Plan,
    profile: NetworkProfile | None = None,
    grace_seconds: int = SHORTEST_GRACE_SECONDS,
) -> list[Object]:
    """`profile` is the one that the plan names."""
    pods = []
    for index, (name, planned) in enumerate(zip(job.stage_pod_names(attempt, plan), plan.pods, strict=True)):
        labels = {ROLE_LABEL: "train", ATTEMPT_LABEL: str(attempt), STAGE_LABEL: str(planned.stage)}
        pod, trainer = from_template(job, name, labels, image, job.attempt_name(attempt), writes=True)
        pod["spec"] |= {"hostname": name, "subdomain": job.prefix}
        keep(pod, grace_seconds)
        trainer["command"] = [*POD_COMMAND, "train", ASSIGNMENT, "--pod", str(index)]
        trainer["resources"] = trainer.get("resources", {}) | _resources(job.spec, planned, profile)
        if profile:
            join_network(pod, trainer, profile)
            add_environment(trainer, profile.env)
            set_switch_reduction(pod, trainer, profile, plan.exchange.method == "switch")
        add_environment(trainer, _device_environment(job.spec))
        _add_servers(trainer)
        pin(pod["spec"], [planned.node])
        pods.append(pod)
    return pods


def keep(pod: Object, grace_seconds: int) -> None:
    """For the pods of an attempt, all of which are needed until the ranks have saved."""
    pod["spec"].setdefault("terminationGracePeriodSeconds", grace_seconds)
    # The cluster autoscaler would otherwise stop the whole gang to tidy one node away.
    pod["metadata"]["annotations"].setdefault("cluster-autoscaler.kubernetes.io/safe-to-evict", "false")


def from_template(
    job: Job, name: str, labels: dict[str, str], image: str, assignment: str, writes: bool
) -> tuple[Object, Object]:
    """A pod with all that the kinds share, and its trainer container."""
    template = _without_nulls(job.spec.template)
    spec = template.get("spec", {})
    ours, theirs = job.child_metadata(name, labels), template.get("metadata", {})
    metadata = theirs | ours
    given = theirs.get("labels", {})
    metadata["labels"] = {name: given[name] for name in given if name not in _COUNTED_LABELS} | ours["labels"]
    metadata.setdefault("annotations", {})

    containers = spec.get("containers", [])
    trainer: Object = next((c for c in containers if c["name"] == TRAINER_CONTAINER), {})
    trainer["name"] = TRAINER_CONTAINER
    # First, so that `kubectl logs` shows it.
    spec["containers"] = [trainer, *(c for c in containers if c is not trainer)]
    trainer["image"] = trainer.get("image") or image
    trainer.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    address = {"name": POD_IP_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    trainer["env"] = [address, *trainer.get("env", [])]
    add_environment(trainer, _ENVIRONMENT)

    spec |= {
        "restartPolicy": "Never",
        "serviceAccountName": service_account_name(job),
        "automountServiceAccountToken": True,
        "tolerations": copy.deepcopy(tolerations_of(job.spec)),
    }
    spec.setdefault("enableServiceLinks", False)
    if spec.get("hostNetwork"):
        spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    restrict(spec)

    _mount(spec, "assignment", ASSIGNMENT_DIR, {"configMap": {"name": assignment}}, read_only=True)
    _mount(spec, "tmp", "/tmp", {"emptyDir": {}})
    # The default of 64 MB is too small for NCCL and for data loaders. This grows to the pod's memory.
    _mount(spec, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    if job.spec.code:
        _mount(spec, "code", CODE_DIR, {"configMap": {"name": job.spec.code.config_map}}, read_only=True)
    if job.spec.output:
        claim = {"persistentVolumeClaim": {"claimName": job.spec.output.claim_name}}
        _mount(spec, "output", OUTPUT_DIR, claim, read_only=not writes)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, trainer


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _mount(spec: Object, name: str, path: str, source: Object, read_only: bool = False) -> None:
    mounts = spec["containers"][0].setdefault("volumeMounts", [])
    if any(mount["mountPath"].rstrip("/") == path for mount in mounts):
        return
    volumes = spec.setdefault("volumes", [])
    # The kubelet never finishes mounting a claim that two volumes of one pod name.
    claim = dig(source, "persistentVolumeClaim", "claimName")
    volume = next(
        (v for v in volumes if claim and dig(v, "persistentVolumeClaim", "claimName") == claim), None
    )
    if volume is None:
        volume = {"name": f"autostage-{name}", **source}
        volumes.append(volume)
    elif not read_only:
        _move_read_only_to_mounts(spec, volume)
    mounts.append({"name": volume["name"], "mountPath": path, "readOnly": read_only})


def _move_read_only_to_mounts(spec: Object, volume: Object) -> None:
    """On the volume, the flag would cover the output too."""
    if volume["persistentVolumeClaim"].pop("readOnly", False):
        for container in spec["containers"] + spec.get("initContainers", []):
            for mount in container.get("volumeMounts", []):
                if mount.get("name") == volume["name"]:
                    mount["readOnly"] = True


def add_environment(container: Object, defaults: dict[str, str]) -> None:
    """Ours go first, so that the template's values can refer to them as $(NAME)."""
    taken = {variable["name"] for variable in container["env"]}
    container["env"][:0] = [{"name": n, "value": value} for n, value in defaults.items() if n not in taken]


def _device_environment(spec: JobSpec) -> dict[str, str]:
    if spec.devices.type == "cpu":
        return WITHOUT_GPUS
    # NCCL prefers a secondary InfiniBand interface for its sockets, which peers may have no route to.
    own_network = not dig(spec.template, "spec", "hostNetwork")
    return _WITH_GPUS | ({"NCCL_SOCKET_IFNAME": "eth0"} if own_network else {})


def _resources(spec: JobSpec, planned: Pod, profile: NetworkProfile | None) -> Object:
    def for_all_ranks(amounts: Resources) -> dict[str, str]:
        return {name: _quantity(amount * len(planned.ranks)) for name, amount in amounts.items()}

    requests = for_all_ranks(device_requests(spec))
    limits = for_all_ranks(parse_resources(dig(spec.trainer, "resources", "limits")))
    if GPU in requests:
        limits[GPU] = requests[GPU]
    if profile:
        for name, amount in profile_requests(spec, profile).for_pod(len(planned.ranks)).items():
            requests[name] = limits[name] = _quantity(amount)
    # A prediction is good enough to reserve by, but not to kill by, so it never becomes a limit.
    requests.setdefault("memory", _quantity(planned.memory_bytes * UNIT))
    return {"requests": requests, "limits": limits}


def _quantity(thousandths: int) -> str:
    for suffix, size in (("Mi", 2**20 * UNIT), ("", UNIT)):
        if thousandths % size == 0:
            return f"{thousandths // size}{suffix}"
    return f"{thousandths}m"


def _add_servers(trainer: Object) -> None:
    ports = trainer.setdefault("ports", [])
    for name, number in (("metrics", METRICS_PORT), ("rendezvous", RENDEZVOUS_PORT)):
        if not any(port.get("name") == name or port.get("containerPort") == number for port in ports):
            ports.append({"name": name, "containerPort": number})
    # Every core is busy with training and a kill restarts the gang, so the probes are patient.
    check = {"httpGet": {"path": "/healthz", "port": METRICS_PORT}, "timeoutSeconds": 10}
    trainer.setdefault("readinessProbe", {**check, "periodSeconds": 5})
    trainer.setdefault("livenessProbe", {**check, "periodSeconds": 30, "failureThreshold": 10})


def pin(spec: Object, nodes: Sequence[str]) -> None:
    """Unlike nodeName, an affinity leaves the scheduler to check that the pod fits."""
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    terms = dig(affinity, REQUIRED, "nodeSelectorTerms") or [{}]
    # Terms are alternatives, and a field requirement takes one value.
    affinity[REQUIRED] = {
        "nodeSelectorTerms": [
            term | {"matchFields": [*term.get("matchFields", []), _named(node)]}
            for node in nodes
            for term in terms
        ]
    }


def _named(node: str) -> Object:
    return {"key": "metadata.name", "operator": "In", "values": [node]}
