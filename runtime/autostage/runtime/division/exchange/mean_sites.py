"""Whether the means over labels of different passes can be paired, in a model without a graph."""

from collections import Counter
from collections.abc import Collection, Sequence

from autostage.runtime.model.masked_means import MeanCall


def unevenly_called(passes: Sequence[Sequence[MeanCall]]) -> set[int]:
    """Returns the call sites that passes reach unequally often, as in a loop over samples.

    A pass may skip a site altogether.
    """
    counted = [Counter(call.site for call in calls) for calls in passes]
    sites = {site for counts in counted for site in counts}
    return {site for site in sites if len({counts[site] for counts in counted} - {0}) > 1}


def mismatch(passes: Sequence[Sequence[MeanCall]], plain: Collection[int]) -> str | None:
    """Returns why the passes' means cannot be paired by call site, or None. Sites in `plain` are exempt."""
    uneven, branches = unevenly_called(passes), dict[int, int]()
    for call in (call for calls in passes for call in calls):
        unpaired = call.site in uneven or branches.setdefault(call.site, call.branches) != call.branches
        if unpaired and call.site not in plain:
            return f"the samples decide which means the loss takes{call.where}"
    return None
