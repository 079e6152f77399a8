"""Which gradient exchanges a job allows, and what its compression costs."""

from typing import NamedTuple

from autostage.api.documents.gradient_exchange import GradientExchange, Method
from autostage.api.resources.job import Compression, JobSpec

_POWER_SGD_RANK = 4
_POWER_SGD_WIDTH = 256
"""At rank r, PowerSGD sends r(m + n) values for an m by n matrix. This is a typical mn / (m + n)."""


class ExchangeRules(NamedTuple):
    """The methods of gradient exchange that a job may use, and its gradient compression."""

    methods: tuple[Method, ...] = ("ring",)
    """Of these, the fastest that the nodes offer is used."""
    pinned: bool = False
    """The job asks for one of `methods`. The last is then only a fallback, for nodes that offer no other."""
    compression: Compression = "none"
    compression_rank: int | None = None
    most_aggregators: int | None = None

    @classmethod
    def of_job(cls, spec: JobSpec) -> "ExchangeRules":
        pin, compression = spec.parallelism.gradient_exchange, spec.training.gradient_compression
        if compression == "powersgd":
            return cls(
                compression=compression, compression_rank=spec.training.compression_rank or _POWER_SGD_RANK
            )
        if pin == "ring":
            return cls(compression=compression)
        return cls(_METHODS[pin], pin != "auto", compression)

    @classmethod
    def of_plan(cls, exchange: GradientExchange) -> "ExchangeRules":
        if exchange.method == "ring":
            return cls(compression=exchange.compression, compression_rank=exchange.compression_rank)
        most = len(exchange.aggregators) or None
        return cls((exchange.method, "ring"), True, exchange.compression, exchange.compression_rank, most)

    @property
    def needs_ddp(self) -> bool:
        return self.compression != "none"

    @property
    def may_shard(self) -> bool:
        return not self.pinned and not self.needs_ddp

    @property
    def sent_part(self) -> float:
        """The bytes sent, as a fraction of those of fp32 gradients."""
        if self.compression_rank:
            return min(self.compression_rank / _POWER_SGD_WIDTH, 1)
        return 0.5 if self.compression == "bf16" else 1.0

    @property
    def copies(self) -> float:
        """Memory that compression needs, in copies of the gradients. PowerSGD keeps its errors."""
        return {"none": 0.0, "bf16": 0.5, "powersgd": 1.0}[self.compression]

    @property
    def passes_over_gradients(self) -> float:
        """How many times compressing and expanding read or write the gradients' size in memory."""
        return {"none": 0.0, "bf16": 3.0, "powersgd": 14.0}[self.compression]


RING = ExchangeRules()
_METHODS: dict[str, tuple[Method, ...]] = {
    "auto": ("hierarchical", "switch", "aggregator", "ring"),
    "hierarchical": ("hierarchical", "ring"),
    "aggregator": ("switch", "aggregator", "ring"),
}
