"""The one check that a job's image and the operator understand each other."""

from typing import ClassVar

from autostage.api.base import Versioned


class JobDocument(Versioned):
    """A document that passes between the operator and a job's image: an assignment, a graph or a plan.

    The three share one format version, so a mismatch is found by the trace, before any GPU is taken. An image
    that is too old refuses the trace pod's assignment, and the operator refuses the graph of one too new.
    """

    READS: ClassVar[tuple[int, ...]] = (1, 2)
    REMEDY: ClassVar[str] = "use one release of autostage in the job's image, the operator and the CLI"

    version: int = 2
