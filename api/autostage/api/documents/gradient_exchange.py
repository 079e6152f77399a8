"""How the replicas of a plan's stages add up their gradients."""

from typing import Literal, NamedTuple

from autostage.api.base import Contract
from autostage.api.resources.job import Compression

Method = Literal["ring", "hierarchical", "aggregator", "switch"]
"""`switch` is the library's all-reduce, on a fabric that reduces in its switches."""
ALL_REDUCE_BECAUSE = "Gradients go by all-reduce, because"
"""How a plan's note on that begins. The operator replaces the planner's, since it knows the cause."""


class Tree(Contract):
    """The way that one of several equal slices of a stage's gradients takes through the aggregators."""

    entries: list[int]
    """For each replica, the aggregator that it sends to."""
    parents: dict[int, int] = {}
    """Where each aggregator but the root sends its sum. The total comes back the same way."""


class ReductionLevel(NamedTuple):
    domains: list[list[int]]
    """The replicas that add up a part between them."""
    width: int
    """So many of each domain's first members own an even share of that part afterwards."""


class Routes(Contract):
    """Of one stage."""

    tiers: list[list[int]] = []
    """From the narrowest tier to the widest, a number for each replica's domain, such as its node or rack.
    Gradients are added up within the domains of each in turn, and then across."""
    trees: list[Tree] = []
    """The aggregators do the adding across. Without any, the library's all-reduce does."""

    def levels(self, replicas: int) -> tuple[list[ReductionLevel], list[list[int]]]:
        """What happens in each tier, and the teams of replicas that are left with the same part."""
        levels, teams = [], [list(range(replicas))]
        for numbers in self.tiers:
            divided = [_by_domain(team, numbers) for team in teams]
            width = min(len(domain) for domains in divided for domain in domains)
            levels.append(ReductionLevel([domain for domains in divided for domain in domains], width))
            teams = [[domain[part] for domain in domains] for domains in divided for part in range(width)]
        return levels, teams


def _by_domain(team: list[int], numbers: list[int]) -> list[list[int]]:
    domains: dict[int, list[int]] = {}
    for replica in sorted(team):  # as a process group orders its ranks
        domains.setdefault(numbers[replica], []).append(replica)
    return list(domains.values())


class GradientExchange(Contract):
    method: Method = "ring"
    bucket_bytes: int | None = None
    """Gradients leave in pieces of about this size while the backward pass runs. None is torch's default."""
    routes: list[Routes] = []
    """For each stage, unless the method is the library's."""
    aggregators: list[str] = []
    """The node of each. It takes one of that node's slots."""
    compression: Compression = "none"
    compression_rank: int | None = None
    fallback: "Fallback | None" = None
    """For the methods that need slots."""

    @property
    def in_words(self) -> str:
        count = len(self.aggregators)
        parts = [
            {
                "ring": "all-reduce",
                "hierarchical": "by node and rack, then across",
                "aggregator": f"through {count} aggregator{'s' * (count != 1)}",
                "switch": "added up in the switches",
            }[self.method]
        ]
        if self.compression != "none":
            parts.append(
                "as bf16" if self.compression == "bf16" else f"PowerSGD of rank {self.compression_rank}"
            )
        if self.bucket_bytes:
            parts.append(f"in buckets of {self.bucket_bytes >> 20} MiB")
        return ", ".join(parts)


class Fallback(Contract):
    """The same plan without slots."""

    exchange: GradientExchange
    step_seconds: float
    exchange_seconds: list[float]
    """As in `Stage`."""


GradientExchange.model_rebuild()
