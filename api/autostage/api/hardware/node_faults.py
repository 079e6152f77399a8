"""The faults that jobs have met on a node. The operator keeps them in an annotation of that node."""

from pydantic import AwareDatetime

from autostage.api.base import Contract, Versioned
from autostage.api.resources.job import GROUP

FAULTS_ANNOTATION = f"{GROUP}/faults"


class Fault(Contract):
    """One failure of a job that was blamed on this node."""

    tenant: str
    """The job's queue, or else its namespace."""
    namespace: str
    job: str
    """The job's UID."""
    reason: str
    time: AwareDatetime


class Closure(Contract):
    """A period in which no new pods of a tenant, or of any, are placed on the node."""

    tenant: str | None = None
    """None closes the node to all tenants."""
    until: AwareDatetime
    times: int = 1
    """How many times in a row the node has been closed. Each closure lasts twice as long as the last."""


class NodeFaults(Versioned):
    """A node's recent faults, and the closures that they led to."""

    faults: list[Fault] = []
    closures: list[Closure] = []
