"""Builds the stage pods, and the base of all of a job's pods: its template, filled in with defaults."""

import copy
from collections.abc import Sequence

from autostage.api.documents.assignment import METRICS_PORT, POD_COMMAND, POD_IP_VARIABLE, RENDEZVOUS_PORT
from autostage.api.documents.plan import Plan, Pod
from autostage.api.encoding.nulls import without_nulls
from autostage.api.hardware.cluster_settings import AGGREGATOR_LABEL, SWITCH_SLOT_LABEL, NetworkProfile
from autostage.api.resources.job import STAGE_LABEL, TRAINER_CONTAINER, JobSpec
from autostage.operator.core.job import ATTEMPT_LABEL, OUTPUT_ANNOTATION, QUEUE_LABEL, ROLE_LABEL, Job
from autostage.operator.core.objects import FINALIZER, REQUIRED, Object, dig
from autostage.operator.core.requests import UNIT, Resources, device_requests, gpu_resource, parse_resources
from autostage.operator.core.template import ASSIGNMENT_DIR
from autostage.operator.nodes.eligibility import tolerations_of
from autostage.operator.nodes.network_profiles import profile_requests
from autostage.operator.specs.assignments import ASSIGNMENT_FILE
from autostage.operator.specs.children import service_account_name
from autostage.operator.specs.grace import SHORTEST_GRACE_SECONDS
from autostage.operator.specs.network import join_network, set_switch_reduction
from autostage.operator.specs.security import restrict
from autostage.operator.specs.volumes import add_volumes

_SAMPLE_MEMORY_BYTES = 2**29
ASSIGNMENT = f"{ASSIGNMENT_DIR}/{ASSIGNMENT_FILE}"
_COUNTED_LABELS = (STAGE_LABEL, AGGREGATOR_LABEL, SWITCH_SLOT_LABEL, ATTEMPT_LABEL, QUEUE_LABEL)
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


def stage_pods(
    job: Job,
    image: str,
    attempt: int,
    plan: Plan,
    profile: NetworkProfile | None = None,
    grace_seconds: int = SHORTEST_GRACE_SECONDS,
) -> list[Object]:
    """Returns the stage pods of one attempt. `profile` is the network profile that the plan names."""
    pods = []
    for index, (name, planned) in enumerate(zip(job.stage_pod_names(attempt, plan), plan.pods, strict=True)):
        pod, trainer = _stage_pod(job, image, attempt, name, planned, profile)
        protect_until_saved(pod, grace_seconds)
        trainer["command"] = [*POD_COMMAND, "train", ASSIGNMENT, "--pod", str(index)]
        if profile:
            set_switch_reduction(pod, trainer, profile, plan.exchange.method == "switch")
        pin(pod["spec"], [planned.node])
        pods.append(pod)
    return pods


def sample_pod(job: Job, image: str, devices: int) -> Object:
    """A stage pod as far as it is known before there is a plan, for a dry run."""
    planned = Pod(node="", stage=0, ranks=list(range(devices)), memory_bytes=devices * _SAMPLE_MEMORY_BYTES)
    pod, trainer = _stage_pod(job, image, job.status.attempt + 1, f"{job.prefix}-sample", planned, None)
    protect_until_saved(pod, SHORTEST_GRACE_SECONDS)
    trainer["command"] = [*POD_COMMAND, "train", ASSIGNMENT]
    return pod


def _stage_pod(
    job: Job, image: str, attempt: int, name: str, planned: Pod, profile: NetworkProfile | None
) -> tuple[Object, Object]:
    labels = {ROLE_LABEL: "train", ATTEMPT_LABEL: str(attempt), STAGE_LABEL: str(planned.stage)}
    pod, trainer = from_template(job, name, labels, image, job.attempt_name(attempt), writes=True)
    metadata = pod["metadata"]
    metadata["finalizers"] = [*metadata.get("finalizers", []), FINALIZER]
    if (place := job.applied.output) and place.locks:
        metadata["annotations"][OUTPUT_ANNOTATION] = " ".join(place.locks)
    pod["spec"] |= {"hostname": name, "subdomain": job.prefix}
    trainer["resources"] = trainer.get("resources", {}) | _resources(job.spec, planned, profile)
    if profile:
        join_network(pod, trainer, profile)
        add_environment(trainer, profile.env)
    add_environment(trainer, _device_environment(job.spec))
    _add_servers(trainer)
    return pod, trainer


def protect_until_saved(pod: Object, grace_seconds: int) -> None:
    """Gives an attempt's pod its grace period, and keeps the cluster autoscaler from evicting it."""
    pod["spec"].setdefault("terminationGracePeriodSeconds", grace_seconds)
    # The cluster autoscaler would otherwise stop the whole gang to tidy one node away.
    pod["metadata"]["annotations"].setdefault("cluster-autoscaler.kubernetes.io/safe-to-evict", "false")


def from_template(
    job: Job, name: str, labels: dict[str, str], image: str, assignment: str, writes: bool
) -> tuple[Object, Object]:
    """Returns a pod with what trace, stage and aggregator pods share, and its trainer container."""
    template = without_nulls(job.spec.template)
    spec = template.get("spec", {})
    ours, theirs = job.child_metadata(name, labels), template.get("metadata", {})
    metadata = theirs | ours
    given = theirs.get("labels", {})
    metadata["labels"] = {name: given[name] for name in given if name not in _COUNTED_LABELS} | ours["labels"]
    metadata.setdefault("annotations", {}).pop(OUTPUT_ANNOTATION, None)

    containers = spec.get("containers", [])
    trainer: Object = next((c for c in containers if c["name"] == TRAINER_CONTAINER), {})
    trainer["name"] = TRAINER_CONTAINER
    # First, so that `kubectl logs` shows it.
    spec["containers"] = [trainer, *(c for c in containers if c is not trainer)]
    trainer["image"] = job.image(image)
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

    add_volumes(job, spec, assignment, writes)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, trainer


def add_environment(container: Object, defaults: dict[str, str]) -> None:
    """Adds the variables that are not set. They go first, so the template's can refer to them as $(NAME)."""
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
    if (gpu := gpu_resource(spec)) in requests:
        limits[gpu] = requests[gpu]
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
    """Pins the pod to the nodes by affinity. Unlike nodeName, that lets kube-scheduler check that it fits."""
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
