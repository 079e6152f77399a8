"""How the replicas of a plan's stages add up their gradients."""

from typing import Literal, NamedTuple

from autostage.api.base import Contract
from autostage.api.resources.job import Compression

Method = Literal["ring", "hierarchical", "aggregator", "switch"]
"""`switch` is the library's all-reduce, on a fabric that reduces in its switches."""
ALL_REDUCE_BECAUSE = "Gradients go by all-reduce, because"
"""The start of a plan's note on why it uses all-reduce. The operator, which knows the cause, replaces the
planner's note."""


class Tree(Contract):
    """The route through the aggregators of one of several equal slices of a stage's gradients."""

    entries: list[int]
    """For each replica, the aggregator that it sends to."""
    parents: dict[int, int] = {}
    """Where each aggregator but the root sends its sum. The total comes back the same way."""


class TierReduction(NamedTuple):
    """One tier of a hierarchical exchange, such as the sums within each node."""

    domains: list[list[int]]
    """The groups of replicas that each add up one part of the gradients."""
    width: int
    """How many of each group's first members own an even share of that part afterwards."""


class Routes(Contract):
    """The way that one stage's gradients take through the network."""

    tiers: list[list[int]] = []
    """For each tier from the narrowest to the widest, the number of each replica's domain, such as its
    node or rack. Gradients are added up within the domains of each tier in turn, and then across domains."""
    trees: list[Tree] = []
    """The aggregators that add up across domains. Without any, an all-reduce does."""

    def levels(self, replicas: int) -> tuple[list[TierReduction], list[list[int]]]:
        """Returns each tier's reduction, and the groups of replicas that own the same part after the last."""
        levels, owner_groups = [], [list(range(replicas))]
        for numbers in self.tiers:
            divided = [_by_domain(group, numbers) for group in owner_groups]
            width = min(len(domain) for domains in divided for domain in domains)
            levels.append(TierReduction([domain for domains in divided for domain in domains], width))
            owner_groups = [
                [domain[part] for domain in domains] for domains in divided for part in range(width)
            ]
        return levels, owner_groups


def _by_domain(group: list[int], numbers: list[int]) -> list[list[int]]:
    domains: dict[int, list[int]] = {}
    for replica in sorted(group):  # as a process group orders its ranks
        domains.setdefault(numbers[replica], []).append(replica)
    return list(domains.values())


class GradientExchange(Contract):
    """A plan's method of adding up gradients, with its routes and compression."""

    method: Method = "ring"
    bucket_bytes: int | None = None
    """Gradients leave in pieces of about this size while the backward pass runs. None is torch's default."""
    routes: list[Routes] = []
    """One for each stage. Empty if the method is `ring` or `switch`."""
    aggregators: list[str] = []
    """The node of each aggregator, which takes one of that node's slots."""
    compression: Compression = "none"
    compression_rank: int | None = None
    fallback: "Fallback | None" = None
    """Set for the methods that need slots: `aggregator` and `switch`."""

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
    """What changes in a plan if it gets no aggregation slot."""

    exchange: GradientExchange
    step_seconds: float
    exchange_seconds: list[float]
    """Each stage's `Stage.exchange_seconds`."""


GradientExchange.model_rebuild()
