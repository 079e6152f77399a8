"""The pod that mounts a job's claim for reading: its manifest, its start and its removal."""

import copy
import inspect
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import quote

from autostage.api.documents.reports import STOPPED
from autostage.api.errors import UserError
from autostage.api.resources.job import GROUP, TRAINER_CONTAINER
from autostage.cli.cluster.connection import NOT_FOUND, SERVER_ERROR, UNREACHABLE, Connection
from autostage.cli.cluster.exec_stream import ExecStream
from autostage.cli.cluster.job import ClusterJob
from autostage.cli.cluster.temporary import CANNOT_START, create_object, on_stop_signals
from autostage.cli.fetching import in_pod
from autostage.cli.terminal.escaping import printable
from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object, condition_of, dig, has_ended, is_deleted, name_of, pick
from autostage.operator.core.template import OUTPUT_DIR
from autostage.operator.nodes.eligibility import tolerations_of
from autostage.operator.specs.pods import WITHOUT_GPUS, pin
from autostage.operator.specs.security import restrict

FETCH_LABEL = f"{GROUP}/fetch"

_CONTAINER, _HEARTBEAT = "fetch", "/tmp/used"
_PYTHON = ("python", "-I", "-S", "-c", inspect.getsource(in_pod).split('"""', 2)[2].strip())
_IDLE_SECONDS = 900
"""A pod that nobody has used for this long exits, in case the command was killed."""
_RESOURCES = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}}
_FORBIDDEN = "; fetching takes the `edit` role in the job's namespace, and room in its quota for a small pod"
_PLATFORM_LABELS = ("kubernetes.io/arch", "kubernetes.io/os")
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class OutputSource:
    """A folder of a claim, and what a pod needs to read it."""

    claim: str
    path: str
    image: str
    run: str
    """Tells this job's files from those that another wrote to the same place."""
    template: Object = field(default_factory=dict)
    """A pod or pod template, for its user, its pull secrets and its tolerations."""

    @classmethod
    def of(cls, job: ClusterJob) -> "OutputSource":
        applied = Job(job.raw).applied
        if applied.discards_output:
            raise UserError(f"job {job.name} keeps no output, so there is nothing to fetch")
        # A pod also shows what the chart's default template added, which a tenant cannot read.
        own = (pod for pod in job.pods() if pod["spec"]["containers"][0]["name"] == TRAINER_CONTAINER)
        pod = max(own, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)
        image = applied.image or (pod["spec"]["containers"][0] if pod else job.spec.trainer).get("image")
        if not applied.output:
            raise UserError(
                f"job {job.name} has no output yet; `autostage status {job.name}` says what it waits for"
            )
        written = job.spec.template.get("spec") or {}
        spec = (pod["spec"] if pod else written) | {
            "tolerations": tolerations_of(job.spec) + _tolerations(pod)
        }
        spec["serviceAccountName"] = written.get("serviceAccountName")  # The job's own ends with it.
        template = {"metadata": pick(job.spec.template.get("metadata"), "labels"), "spec": spec}
        return cls(applied.output.claim_name, applied.output.path, image or "", Job(job.raw).uid, template)


def fetch_pod(name: str, source: OutputSource, holder: Object | None, user: int | None = None) -> Object:
    """Returns the manifest. `holder` is a pod that has the claim, if that confines it to one node."""
    given = copy.deepcopy(source.template.get("spec", {}))
    trainer: Object = next((c for c in given.get("containers") or [] if c["name"] == TRAINER_CONTAINER), {})
    security = given.get("securityContext") or {}
    security |= pick(trainer.get("securityContext"), "runAsUser", "runAsGroup", "runAsNonRoot")
    security |= {} if user is None else {"runAsUser": user, "runAsNonRoot": user != 0}
    security.pop("fsGroupChangePolicy", None)
    if group := security.pop("fsGroup", None):  # As the fsGroup, it could take over the volume's files.
        security["supplementalGroups"] = [*(security.get("supplementalGroups") or []), group]
    container = pick(trainer, "imagePullPolicy") | {
        "name": _CONTAINER,
        "image": source.image,
        "command": [*_PYTHON, "wait", _HEARTBEAT, str(_IDLE_SECONDS)],
        "env": [{"name": key, "value": value} for key, value in WITHOUT_GPUS.items()]
        + [one for one in trainer.get("env") or [] if one["name"] == "PATH" and "value" in one],
        "resources": _RESOURCES,
        "securityContext": {"readOnlyRootFilesystem": True},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        # Only the mount is read-only: a node that attached the volume so could not give it to the job.
        # And it is of the whole claim, since the kubelet would create a missing subPath as root.
        "volumeMounts": [
            {"name": "output", "mountPath": OUTPUT_DIR, "readOnly": True},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }
    tolerations = [*(given.get("tolerations") or []), *_tolerations(holder)]
    spec = pick(given, "imagePullSecrets", "serviceAccountName") | {
        "containers": [container],
        "volumes": [
            {"name": "output", "persistentVolumeClaim": {"claimName": source.claim}},
            {"name": "tmp", "emptyDir": {}},
        ],
        "securityContext": security,
        "nodeSelector": pick(given.get("nodeSelector"), *_PLATFORM_LABELS),
        "tolerations": [one for index, one in enumerate(tolerations) if one not in tolerations[:index]],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    restrict(spec)
    if holder:
        pin(spec, [holder["spec"]["nodeName"]])
    labels = (dig(source.template, "metadata", "labels") or {}) | {FETCH_LABEL: name}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec}


@contextmanager
def reading_pod(
    connection: Connection,
    source: OutputSource,
    user: int | None,
    start_seconds: float,
    say: Callable[[str], None],
) -> Iterator[Callable[[], ExecStream]]:
    """Starts the pod, and gives a function that opens a stream to `in_pod`. Removes the pod at the end."""
    namespace = f"/api/v1/namespaces/{quote(connection.namespace, safe='')}"
    name = f"autostage-fetch-{secrets.token_hex(4)}"
    path, pods = f"{namespace}/pods/{name}", dig(connection.get(f"{namespace}/pods"), "items") or []
    manifest = fetch_pod(name, source, _holder(connection, namespace, source.claim, pods), user)
    command = [*_PYTHON, "serve", _HEARTBEAT, str(PurePosixPath(OUTPUT_DIR, source.path))]

    def connect() -> ExecStream:
        pod = connection.get(path)
        if pod is None or is_deleted(pod) or has_ended(pod):
            raise UserError(f"the pod {name} was stopped; run the command again to go on", "FetchFailed")
        return ExecStream(connection, path, _CONTAINER, command, _FORBIDDEN)

    def stop(*_: object) -> None:
        raise UserError("Stopped. Run the command again to go on.", STOPPED)

    may_exist = True  # The request may succeed although its answer never comes.
    try:
        with on_stop_signals(stop):
            try:
                create_object(connection, f"{namespace}/pods", manifest, _FORBIDDEN)
            except UserError as error:
                may_exist = error.reason in (UNREACHABLE, SERVER_ERROR, STOPPED)
                raise
            for left in filter(has_ended, pods):  # by a command that was killed
                if dig(left, "metadata", "labels", FETCH_LABEL) == name_of(left):
                    with suppress(UserError):
                        connection.send("DELETE", f"{namespace}/pods/{name_of(left)}")
            say(f"Starting the pod {name}, to read {source.path} on the claim {source.claim} ...")
            _await_start(connection, path, start_seconds)
            yield connect
    finally:
        with on_stop_signals(signal.SIG_IGN):
            try:
                if may_exist:
                    connection.send("DELETE", path)
            except UserError as error:
                if error.reason != NOT_FOUND:
                    removal = f"kubectl delete pod {name} -n {connection.namespace}"
                    say(f"The pod is still there ({error}). Remove it with `{removal}`.")


def _tolerations(pod: Object | None) -> list[Object]:
    return dig(pod, "spec", "tolerations") or []


def _holder(connection: Connection, namespace: str, claim_name: str, pods: list[Object]) -> Object | None:
    """Returns a pod that has the claim, unless other nodes can mount it too."""
    claim = connection.get(f"{namespace}/persistentvolumeclaims/{quote(claim_name, safe='')}")
    if claim is None or is_deleted(claim):
        raise UserError(printable(f"there is no claim {claim_name} in namespace {connection.namespace}"))
    modes = set(claim["spec"].get("accessModes") or ())
    for pod in pods if "ReadWriteMany" not in modes else ():
        claims = (dig(one, "persistentVolumeClaim", "claimName") for one in pod["spec"].get("volumes") or [])
        if claim_name in claims and pod["spec"].get("nodeName") and not has_ended(pod):
            if "ReadWriteOncePod" in modes:
                raise UserError(
                    f"the claim {claim_name} is ReadWriteOncePod, and the pod {name_of(pod)} has it; "
                    "fetch once that has ended, or suspend its job"
                )
            return pod
    return None


def _await_start(connection: Connection, path: str, start_seconds: float) -> None:
    deadline = time.monotonic() + start_seconds
    while True:
        pod = connection.get(path)
        if pod is None or is_deleted(pod):
            raise UserError("the fetch's pod was deleted, or preempted; try again", "FetchFailed")
        statuses = dig(pod, "status", "containerStatuses") or []
        state = next((one.get("state") or {} for one in statuses if one["name"] == _CONTAINER), {})
        if "running" in state:
            return
        ending = state.get("terminated") or (pod["status"] if has_ended(pod) else None)
        if problem := ending or (dig(state, "waiting", "reason") in CANNOT_START and state["waiting"]):
            cause = printable((problem.get("message") or problem.get("reason") or "").strip()[-400:])
            raise UserError(
                f"the fetch's pod cannot start: {cause}; pass --image with any image that has Python 3.9 "
                "or newer",
                "FetchFailed",
            )
        if time.monotonic() > deadline:
            raise UserError(
                f"the fetch's pod did not start in {start_seconds:g} s: {_obstacle(connection, path, pod)}; "
                "try again, or raise --timeout",
                "FetchFailed",
            )
        time.sleep(_POLL_SECONDS)


def _obstacle(connection: Connection, path: str, pod: Object) -> str:
    """Returns the scheduler's refusal or the latest warning, such as that the volume cannot be attached."""
    selector = {"fieldSelector": f"involvedObject.uid={pod['metadata']['uid']},type=Warning"}
    events = dig(connection.get(f"{path.rsplit('/', 2)[0]}/events", selector), "items") or [{}]
    message = condition_of(pod, "PodScheduled").get("message") or events[-1].get("message")
    return printable((message or "its image may still be arriving").rstrip(". "))
