"""Creates a probe's objects, waits for its result, and deletes them however it ends."""

import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from autostage.api.documents.reports import PEER_LOST, STOPPED, Failure
from autostage.api.errors import UserError
from autostage.api.probe import ProbeResult
from autostage.cli.cluster.connection import NOT_FOUND, SERVER_ERROR, UNREACHABLE, Connection
from autostage.cli.cluster.temporary import CANNOT_START, create_object, on_stop_signals
from autostage.cli.probing.manifests import PROBE_LABEL, ProbeManifests
from autostage.cli.terminal.escaping import printable
from autostage.operator.core.objects import Object, condition_of, dig, is_deleted, name_of

_PLURALS = {
    "ConfigMap": "configmaps",
    "Service": "services",
    "NetworkPolicy": "networkpolicies",
    "Pod": "pods",
}
_FORBIDDEN_REMEDY = (
    "; the probe needs the `edit` role in a namespace that admits its pods; choose one with --namespace"
)
_UNSCHEDULABLE_SECONDS = 20
_POLL_SECONDS = 0.5

Say = Callable[[str], None]


def run_probe(connection: Connection, probe: ProbeManifests, say: Say) -> ProbeResult:
    created: list[str] = []

    def create(item: Object) -> Object:
        collection = _collection(connection.namespace, item["apiVersion"], item["kind"])
        # Recorded before the request, which may succeed although its answer never comes.
        created.append(f"{collection}/{name_of(item)}")
        try:
            return create_object(connection, collection, item, _FORBIDDEN_REMEDY)
        except UserError as error:
            if error.reason not in (UNREACHABLE, SERVER_ERROR, STOPPED):
                created.pop()
            raise

    try:
        with on_stop_signals(_stop):
            for item in probe.dependents(create(probe.config_map())["metadata"]["uid"]):
                create(item)
            _wait(connection, probe, say)
            return _result(connection, probe)
    finally:
        with on_stop_signals(signal.SIG_IGN):
            _remove(connection, probe, created, say)


def _stop(*_: object) -> None:
    raise UserError("The probe was stopped.", STOPPED)


def _collection(namespace: str, api_version: str = "v1", kind: str = "Pod") -> str:
    return f"/{'apis' if '/' in api_version else 'api'}/{api_version}/namespaces/{namespace}/{_PLURALS[kind]}"


def _remove(connection: Connection, probe: ProbeManifests, paths: list[str], say: Say) -> None:
    for path in reversed(paths):
        try:
            connection.send("DELETE", path)
        except UserError as error:
            if error.reason != NOT_FOUND:
                command = f"kubectl delete configmap {probe.name} -n {connection.namespace}"
                say(f"The probe's objects are still there ({error}). Remove them with `{command}`.")
                return


def _wait(connection: Connection, probe: ProbeManifests, say: Say) -> None:
    start, measuring = time.monotonic(), False
    while True:
        listed = connection.get(
            _collection(connection.namespace), {"labelSelector": f"{PROBE_LABEL}={probe.name}"}
        )
        pods = {name_of(pod): pod for pod in dig(listed, "items") or []}
        if dig(pods.get(probe.pod_names[0]), "status", "phase") == "Succeeded":
            return
        if problem := failure_message(probe, pods, time.monotonic() - start):
            raise UserError(printable(problem), "ProbeFailed")
        if not measuring and all(dig(pod, "status", "phase") != "Pending" for pod in pods.values()):
            measuring = True
            say("Measuring ...")
        time.sleep(_POLL_SECONDS)


def failure_message(probe: ProbeManifests, pods: Mapping[str, Object], waited_seconds: float) -> str | None:
    """Returns why the probe cannot finish, or None while it can.

    A pod that only lost its peer is named only if no other pod has a problem.
    """
    found = [
        (problem.reason == PEER_LOST, f"the probe's pod on {planned.node} {problem.message}")
        for name, planned in zip(probe.pod_names, probe.assignment.pods, strict=True)
        if (problem := _problem(pods.get(name), waited_seconds, probe.assignment.join_seconds))
    ]
    if not found and waited_seconds > probe.deadline_seconds:
        return f"the probe did not end in {probe.deadline_seconds} s; check that its nodes are ready"
    return min(found)[1] if found else None


def _problem(pod: Object | None, waited_seconds: float, start_seconds: float) -> UserError | None:
    if pod is None or is_deleted(pod):
        return UserError("was deleted, or preempted; try again")
    status = pod.get("status") or {}
    state = (status.get("containerStatuses") or [{}])[0].get("state") or {}
    if status.get("phase") == "Failed":
        return _failure(dig(state, "terminated") or status)
    if status.get("phase") != "Pending":
        return None
    if (reason := dig(state, "waiting", "reason")) in CANNOT_START:
        return UserError(f"cannot start: {dig(state, 'waiting', 'message') or reason}; check --image")
    scheduled = condition_of(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable" and waited_seconds > _UNSCHEDULABLE_SECONDS:
        cause = scheduled.get("message", "").rstrip(". ")
        return UserError(
            f"cannot be scheduled: {cause}; wait until the node is free, or choose others with --node"
        )
    if waited_seconds > start_seconds:
        return UserError(
            f"did not start in {start_seconds:g} s; if its image is still arriving, raise --timeout"
        )
    return None


def _failure(ending: Object) -> UserError:
    text = (ending.get("message") or "").strip()
    with suppress(ValueError, UserError):
        failure = Failure.from_json(text)
        return UserError(f"failed: {failure.message}", failure.reason)
    if "No module named" in text:
        return UserError("has an image without the probe; upgrade the chart, or pass --image")
    return UserError(f"failed: {text[-400:] or ending.get('reason') or 'it left no message'}")


def _result(connection: Connection, probe: ProbeManifests) -> ProbeResult:
    for line in connection.lines(f"{_collection(connection.namespace)}/{probe.pod_names[0]}/log", {}):
        with suppress(ValueError):  # Progress and the libraries' warnings are in the same log.
            if line.startswith("{"):
                return ProbeResult.from_json(line)
    raise UserError("the probe's first pod ended without a result in its log; check --image", "ProbeFailed")
