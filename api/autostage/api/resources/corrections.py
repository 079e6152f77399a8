"""What a job's earlier attempts have shown the cost model to have wrong."""

from pydantic import Field

from autostage.api.base import Contract

MAX_PACES = 200
_HEADROOM = 1.2


class Pace(Contract):
    start: int
    """The first op that it holds for, in the traced order. It holds up to the next entry's."""
    factor: float
    """On these ops' estimated work."""


class Corrections(Contract):
    memory_factor: float = 1.0
    """Plans count their tensors this many times over. Each attempt that runs out of memory raises it."""
    peak_memory_bytes: int | None = None
    """The most that a plan may put on a device whose size is not known. Running out of memory lowers it."""
    paces: list[Pace] = Field(default_factory=list)
    """From the measured times of a pipeline's stages."""

    def after_running_out(self, peak_bytes: int, memory_share: float | None) -> "Corrections":
        """So that the next plan takes clearly less than one that did not fit."""
        if memory_share:
            return self.model_copy(update={"memory_factor": round(_HEADROOM / memory_share, 3)})
        return self.model_copy(update={"peak_memory_bytes": int(peak_bytes / _HEADROOM)})

    def fallbacks(self) -> list["Corrections"]:
        """For where nothing is that lean: a plan that is at all leaner, then one as lean, then any."""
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
