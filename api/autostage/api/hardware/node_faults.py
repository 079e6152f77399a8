"""The faults that jobs have met on a node. The operator keeps them in an annotation of that node."""

from pydantic import AwareDatetime

from autostage.api.base import Contract, Versioned
from autostage.api.resources.job import GROUP

FAULTS_ANNOTATION = f"{GROUP}/faults"


class Fault(Contract):
    tenant: str
    """The job's queue, or else its namespace."""
    namespace: str
    job: str
    """Its UID."""
    reason: str
    time: AwareDatetime


class Closure(Contract):
    tenant: str | None = None
    """None closes the node to all."""
    until: AwareDatetime
    times: int = 1
    """How often in a row it has been closed, each time for twice as long."""


class NodeFaults(Versioned):
    faults: list[Fault] = []
    closures: list[Closure] = []
