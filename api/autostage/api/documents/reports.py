"""What pods report to the operator. A tenant can forge all of it, so it is limited in size and validated."""

from typing import Annotated

from pydantic import Field

from autostage.api.base import Versioned
from autostage.api.encoding.units import format_count

GRAPH_KEY = "graph"
"""Key of the report ConfigMap that the trace pod sets to `Graph.pack()`."""
STEPS_KEY = "steps"
"""Key that it sets to `Graph.steps`, if any, so that the operator need not unpack the graph for it."""
PROGRESS_KEY = "progress"
"""Key that the pod with rank 0 sets to a `Progress`, every few seconds and after the last step."""
MEASUREMENTS_KEY = "measurements"
"""Key that the same pod sets to `Measurements.pack()` periodically. The operator never reads it."""

MAX_PROGRESS_LENGTH, MAX_STAGES = 4096, 128
MAX_MESSAGE_LENGTH = 900  # a termination message holds 4096 bytes of UTF-8
_SHOWN_VALUES = 4
TERMINATION_LOG = "/dev/termination-log"

STOPPED = "Stopped"
"""Reason of a pod that ended early because the gang was asked to stop."""
OUT_OF_MEMORY = "OutOfMemory"
"""Reason of a pod whose next plan needs more headroom."""
PEER_LOST = "PeerLost"
"""Reason of a pod that failed because another did; the cause is in that one's message."""
BAD_NODE = "BadNode"
"""Reason of a pod whose GPU, driver or network card has failed."""
NO_GPU = "NoGPU"
"""Reason of a pod whose torch finds fewer GPUs than it was given."""
BAD_SETUP = "BadSetup"
"""Reason of a pod whose image, node and settings do not work together, on any attempt."""
CUDA_ERROR, NCCL_ERROR = "CudaError", "NcclError"
"""Reasons for the errors of CUDA and NCCL that no other reason covers."""
AGGREGATOR_LOST = "AggregatorLost"
"""Reason of a pod whose aggregator died or stopped answering. The job can continue without one."""


class Progress(Versioned):
    """The latest step of an attempt, which the operator copies into the job's status."""

    attempt: Annotated[int, Field(ge=0, lt=2**31)]
    step: Annotated[int, Field(ge=0, lt=2**31)]
    first_step: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """The step that the output folder had reached when the job began."""
    last_step: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    """The step after which the job ends, which is `step` once it has stopped early."""
    loss: float
    step_seconds: Annotated[float, Field(ge=0)]
    eval_loss: float | None = None
    stage_seconds: Annotated[list[Annotated[float, Field(ge=0, le=1e6)]], Field(max_length=MAX_STAGES)] = []
    """How long each stage of a pipeline computes in a step, without its waits."""
    values: Annotated[dict[str, float], Field(exclude=True)] = {}
    """The step's or the evaluation's finite values, by their names in metrics.jsonl. They stay in the pod."""

    def evaluation_text(self) -> str:
        """Returns an evaluation's loss and its first few other values, for a line of the log."""
        others = [(name, value) for name, value in self.values.items() if name != "eval_loss"]
        shown = (f"  {name.removeprefix('eval_')} {value:.4g}" for name, value in others[:_SHOWN_VALUES])
        return f"eval loss {self.eval_loss:.4f}{''.join(shown)}"


def steps_trained(first_step: int, step: int) -> str:
    """Returns the end of a sentence that begins with "The job"."""
    if first_step >= step:
        return f"trained no step, since its output folder was already at step {step}"
    trained = f"trained {format_count(step - first_step, 'step')}"
    return f"{trained}, from the checkpoint of step {first_step} to step {step}" if first_step else trained


class Failure(Versioned):
    """The termination message of a pod that exits non-zero."""

    reason: Annotated[str, Field(pattern=r"^[A-Za-z]{1,64}$")]
    message: Annotated[str, Field(max_length=MAX_MESSAGE_LENGTH)]
    final: bool = False
    """Another attempt would end the same way."""
