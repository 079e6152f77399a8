"""A job in a cluster, and the documents and pods that belong to it."""

import json
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote

from pydantic import ValidationError

from autostage.api.documents.graph import Graph
from autostage.api.documents.measurements import Measurements
from autostage.api.documents.plan import Plan
from autostage.api.documents.reports import GRAPH_KEY, MEASUREMENTS_KEY
from autostage.api.errors import UserError
from autostage.api.manifests.reading import parse_job
from autostage.api.resources.job import API_VERSION, PLURAL, JobSpec
from autostage.api.resources.status import JobStatus
from autostage.cli.cluster.connection import NOT_FOUND, Connection
from autostage.cli.terminal.escaping import printable
from autostage.operator.core.job import Job
from autostage.operator.core.objects import UID_LABEL, Object, dig, name_of
from autostage.operator.specs.assignments import ASSIGNMENT_FILE

_MAX_NAMES = 8


def open_cluster_job(name: str, namespace: str | None = None, context: str | None = None) -> "ClusterJob":
    """Reads a job. The cluster and the namespace default to kubectl's, and `name` may be `apj/NAME`."""
    return _read(Connection(namespace, context), name.rpartition("/")[2])


class JobEvent(NamedTuple):
    """A Kubernetes Event about the job."""

    time: datetime
    reason: str
    message: str


@dataclass(frozen=True)
class ClusterJob:
    """A job in a cluster, as it was when it was read."""

    connection: Connection
    raw: Object

    @property
    def name(self) -> str:
        return name_of(self.raw)

    @property
    def namespace(self) -> str:
        return self.connection.namespace

    @cached_property
    def spec(self) -> JobSpec:
        return parse_job(self.raw).spec

    @cached_property
    def status(self) -> JobStatus:
        try:
            return Job(self.raw).status
        except ValidationError as error:
            raise UserError(
                f"the status of job {self.name} cannot be read; use the operator's release of autostage",
                "VersionMismatch",
            ) from error

    def reread(self) -> "ClusterJob | None":
        """Returns the job as it is now, or None if it has been deleted."""
        raw = self.connection.get(_jobs_path(self.namespace, self.name))
        return ClusterJob(self.connection, raw) if raw and Job(raw).uid == Job(self.raw).uid else None

    def plan(self) -> Plan | None:
        """Returns the plan of the newest attempt."""
        return self._plan

    def graph(self) -> Graph | None:
        packed = dig(self._report, "data", GRAPH_KEY)
        return Graph.unpack(packed) if packed else None

    def measurements(self) -> Measurements | None:
        """Returns the latest measurements, unless they are of another plan or attempt than `plan()`."""
        packed = dig(self._report, "data", MEASUREMENTS_KEY)
        if not packed or (plan := self.plan()) is None:
            return None
        found = Measurements.unpack(packed)
        planned = (self._assignment.get("attempt"), plan.fingerprint, len(plan.stages))
        return found if (found.attempt, found.fingerprint, len(found.stages)) == planned else None

    def reported_at(self) -> datetime | None:
        """Returns when the pods last changed their report, by the API server's clock."""
        writes = dig(self._report, "metadata", "managedFields") or []
        return max((datetime.fromisoformat(one["time"]) for one in writes if one.get("time")), default=None)

    def events(self) -> list[JobEvent]:
        """Returns the Events, oldest first. A cluster usually keeps them for an hour."""
        selector = {"fieldSelector": f"involvedObject.uid={Job(self.raw).uid}"}
        items = dig(self.connection.get(self.path("events"), selector), "items") or []
        items.sort(key=lambda item: item["metadata"]["resourceVersion"].zfill(20))  # Times are in seconds.
        return [
            JobEvent(
                datetime.fromisoformat(item["metadata"]["creationTimestamp"]),
                item.get("reason", ""),
                item.get("message", ""),
            )
            for item in items
        ]

    def pods(self) -> list[Object]:
        selector = {"labelSelector": f"{UID_LABEL}={Job(self.raw).uid}"}
        return dig(self.connection.get(self.path("pods"), selector), "items") or []

    def path(self, *parts: str) -> str:
        """Returns the URL path of a core resource in the job's namespace."""
        return "/api/v1/namespaces/" + "/".join(quote(part, safe="") for part in (self.namespace, *parts))

    @cached_property
    def _plan(self) -> Plan | None:
        plan = self._assignment.get("plan")
        try:
            return Plan.from_json(json.dumps(plan)) if plan else None
        except ValueError as error:
            raise self._damaged_plan() from error

    @cached_property
    def _assignment(self) -> dict[str, Any]:
        if self.status.plan is None:
            return {}
        text = dig(self._config_map(self.status.plan.config_map), "data", ASSIGNMENT_FILE)
        try:
            return dict(json.loads(text or "{}"))
        except (ValueError, TypeError, RecursionError) as error:
            raise self._damaged_plan() from error

    @cached_property
    def _report(self) -> Object | None:
        return self._config_map(Job(self.raw).report_name)

    def _config_map(self, name: str) -> Object | None:
        return self.connection.get(self.path("configmaps", name))

    def _damaged_plan(self) -> UserError:
        return UserError(f"the plan of job {self.name} cannot be read; its ConfigMap has been replaced")


def _jobs_path(namespace: str, name: str = "") -> str:
    path = f"/apis/{API_VERSION}/namespaces/{quote(namespace, safe='')}/{PLURAL}"
    return f"{path}/{quote(name, safe='')}" if name else path


def _read(connection: Connection, name: str) -> ClusterJob:
    namespace = connection.namespace
    if name and (raw := connection.get(_jobs_path(namespace, name))):
        return ClusterJob(connection, raw)
    listing = connection.get(_jobs_path(namespace), {"limit": _MAX_NAMES})
    if listing is None:
        raise UserError(
            f"Autostage is not installed in the cluster at {connection.server}; "
            "choose another with --context, or install the chart"
        )
    names = [name_of(item) for item in listing["items"]] + ["..."] * bool(listing["metadata"].get("continue"))
    remedy = f"it has {', '.join(names)}" if names else "it has none, so check --namespace"
    raise UserError(printable(f"there is no job {name} in namespace {namespace}; {remedy}"), NOT_FOUND)
