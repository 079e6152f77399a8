"""Corrections to the cost model, from what a job's earlier attempts measured."""

from pydantic import Field

from autostage.api.base import Contract

MAX_PACES = 200
_HEADROOM = 1.2


class Pace(Contract):
    """A factor on the estimated time of a range of ops."""

    start: int
    """The first op of the range, in the traced order. The range ends where the next entry's starts."""
    factor: float
    """The estimated work of these ops is multiplied by this."""


class Corrections(Contract):
    """How the planner adjusts its estimates of one job's memory and speed."""

    memory_factor: float = 1.0
    """The estimated size of tensors is multiplied by this. Each attempt that runs out of memory raises it."""
    peak_memory_bytes: int | None = None
    """The most that a plan may put on a device whose size is not known. Running out of memory lowers it."""
    paces: list[Pace] = Field(default_factory=list)
    """Factors on the ops' estimated times, from the measured times of a pipeline's stages."""

    def after_running_out(self, peak_bytes: int, memory_share: float | None) -> "Corrections":
        """Returns corrections under which the next plan takes clearly less memory than the one that ran
        out."""
        if memory_share:
            return self.model_copy(update={"memory_factor": round(_HEADROOM / memory_share, 3)})
        return self.model_copy(update={"peak_memory_bytes": int(peak_bytes / _HEADROOM)})

    def fallbacks(self) -> list["Corrections"]:
        """Returns looser corrections to try in turn if no plan fits these.

        They allow a plan with a little less memory than the one that ran out, then with as much, then any.
        """
        if self.memory_factor == 1 and self.peak_memory_bytes is None:
            return []
        looser = [
            Corrections(
                memory_factor=max(self.memory_factor / slack, 1),
                peak_memory_bytes=self.peak_memory_bytes and int(self.peak_memory_bytes * slack),
                paces=self.paces,
            )
            for slack in (_HEADROOM / 1.02, _HEADROOM * 1.01)
        ]
        return [*looser, Corrections(paces=self.paces)]
