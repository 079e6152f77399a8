"""The validation rules that span several fields of a job or a queue, written in CEL.

`codegen.crd` puts them into the CRDs, for the API server. `manifests.cel` evaluates the job's for the CLI.
"""

from dataclasses import dataclass

from autostage.api.resources.job import MAX_DEVICES, SHARDABLE_SCHEDULES, SPLIT_BACKWARD_SCHEDULES


@dataclass(frozen=True)
class Rule:
    """A condition that a valid resource meets, and the message for one that does not."""

    cel: str
    message: str
    """The cause and the remedy, with a %d for each of `values`."""
    values: tuple[str, ...] = ()
    """CEL expressions that give whole numbers."""
    path: tuple[str, ...] = ("spec",)
    """The section that CEL sees as `self`. The rule applies only if that section is set."""


def _or_one(field: str) -> str:
    return f"(has(self.{field}) ? self.{field} : 1)"


def _product(*factors: str) -> str:
    return f"({' * '.join(factors)})"


_STAGES = _or_one("parallelism.stages")
_REPLICAS = _or_one("parallelism.replicas")
_CONTEXT = _or_one("parallelism.context")
_TENSOR = _or_one("parallelism.tensor")
_SHARDS = _or_one("parallelism.shards")
_EXPERT = _or_one("parallelism.expert")
_MICROBATCHES = _or_one("parallelism.microbatches")
_MICRO_BATCH_SIZE = _or_one("training.microBatchSize")
_BATCH = "self.training.globalBatchSize"
_GRADIENT_RANKS = (
    f"(has(self.parallelism.replicas) ? self.parallelism.replicas * {_CONTEXT} : "
    f"{_EXPERT} > {_SHARDS} * {_CONTEXT} ? {_EXPERT} : {_SHARDS} * {_CONTEXT})"
)
_PINNED_DEVICES = _product(_STAGES, _GRADIENT_RANKS, _TENSOR)
_PINNED_SAMPLES = _product(_REPLICAS, _MICROBATCHES, _MICRO_BATCH_SIZE)
_DEVICES_OF_TWO_REPLICAS = _product("2", _STAGES, _TENSOR)
_MIN = "self.devices.min"
_FEWEST = f"(({_MIN} + {_PINNED_DEVICES} - 1) / {_PINNED_DEVICES} * {_PINNED_DEVICES})"
_MAX = f"(has(self.devices.max) ? self.devices.max : {_FEWEST})"

_SHARDED = (
    "(has(self.parallelism.sharded) && self.parallelism.sharded) || has(self.parallelism.shardLevel) || "
    f"{_SHARDS} > 1"
)
_RECOMPUTES = (
    "(has(self.parallelism.recompute) && self.parallelism.recompute) || "
    "has(self.parallelism.recomputeOps) || has(self.parallelism.recomputeLayers)"
)
_SPLITS_BACKWARD = (
    f"has(self.parallelism.schedule) && self.parallelism.schedule in {list(SPLIT_BACKWARD_SCHEDULES)}"
)
_SPLIT_BACKWARD_NAMES = " or ".join(SPLIT_BACKWARD_SCHEDULES)
_OWN_EXCHANGE = (
    "has(self.parallelism.gradientExchange) && "
    "self.parallelism.gradientExchange in ['hierarchical', 'aggregator']"
)
_COMPRESSED = "has(self.training.gradientCompression) && self.training.gradientCompression != 'none'"
_POWER_SGD = "has(self.training.gradientCompression) && self.training.gradientCompression == 'powersgd'"


def _divides_batch(what: str, *factors: str) -> Rule:
    """Returns the rule that the product of `factors` divides the batch. `what` has a %d for each factor."""
    divisor = _product(*factors)
    below = f"({_BATCH} < {divisor} ? {divisor} : {_BATCH} / {divisor} * {divisor})"
    # A rule over several factors holds where one factor's own rule is broken, whose message is plainer.
    parts = factors if len(factors) > 1 else ()
    return Rule(
        cel=" || ".join([f"{_BATCH} % {divisor} == 0", *(f"{_BATCH} % {part} != 0" for part in parts)]),
        message=f"training.globalBatchSize %d does not divide into {what}; use %d or %d",
        values=(_BATCH, *factors, below, f"{below} + {divisor}"),
    )


JOB_RULES: tuple[Rule, ...] = (
    Rule(
        cel="has(self.steps) || has(self.epochs)",
        message="training.steps is missing; set it, or set training.epochs",
        path=("spec", "training"),
    ),
    Rule(
        cel="!has(self.steps) || !has(self.epochs)",
        message="training.steps and training.epochs both say how long to train; remove one of them",
        path=("spec", "training"),
    ),
    Rule(
        cel="has(self.mode) || self.metric.endsWith('loss')",
        message="training.keepBest.mode is missing; set max if more of this metric is better, and else min",
        path=("spec", "training", "keepBest"),
    ),
    Rule(
        cel=f"{_MIN} <= {_MAX}",
        message="devices.min %d is above devices.max %d; lower min or raise max",
        values=(_MIN, _MAX),
    ),
    Rule(
        cel=f"{_FEWEST} <= {MAX_DEVICES}",
        message=f"the parallelism pins need %d devices, and a job may have {MAX_DEVICES}; lower a pin",
        values=(_FEWEST,),
    ),
    Rule(
        cel=f"{_FEWEST} <= {_MAX} || {_MIN} > {_MAX}",
        message="the parallelism pins need a multiple of %d devices, "
        "and devices.min and devices.max allow %d to %d; raise devices.max to %d or change the pins",
        values=(_PINNED_DEVICES, _MIN, _MAX, _FEWEST),
    ),
    Rule(
        cel="!has(self.parallelism.stages) || !has(self.parallelism.replicas) || "
        f"!has(self.parallelism.tensor) || {_PINNED_DEVICES} >= {_MIN}",
        message="the parallelism pins (stages x replicas x context x tensor) use %d devices, fewer than "
        "devices.min %d; lower devices.min or remove a pin",
        values=(_PINNED_DEVICES, _MIN),
    ),
    _divides_batch("%d replicas", _REPLICAS),
    _divides_batch("%d microbatches", _MICROBATCHES),
    _divides_batch("micro-batches of %d samples", _MICRO_BATCH_SIZE),
    _divides_batch("%d replicas x %d microbatches x %d samples", _REPLICAS, _MICROBATCHES, _MICRO_BATCH_SIZE),
    Rule(
        cel="!has(self.parallelism.replicas) || !has(self.parallelism.microbatches) || "
        f"!has(self.training.microBatchSize) || {_BATCH} == {_PINNED_SAMPLES} || "
        f"{_BATCH} % {_PINNED_SAMPLES} != 0",
        message="%d replicas x %d microbatches x microBatchSize %d make %d samples, but "
        "training.globalBatchSize is %d; remove parallelism.microbatches or make them agree",
        values=(_REPLICAS, _MICROBATCHES, _MICRO_BATCH_SIZE, _PINNED_SAMPLES, _BATCH),
    ),
    Rule(
        cel=f"!({_SHARDED}) || !has(self.parallelism.replicas) || self.parallelism.replicas > 1 || "
        f"{_CONTEXT} > 1",
        message="parallelism.sharded spreads weights over replicas, and parallelism.replicas is 1; "
        "raise replicas or remove sharded",
    ),
    Rule(
        cel=f"!({_SHARDED}) || has(self.parallelism.replicas) || {_CONTEXT} > 1 || "
        f"{_MAX} >= {_DEVICES_OF_TWO_REPLICAS}",
        message="parallelism.sharded needs at least 2 replicas, so %d devices, and the job allows %d; "
        "raise devices.max or remove sharded",
        values=(_DEVICES_OF_TWO_REPLICAS, _MAX),
    ),
    Rule(
        cel=f"!({_SHARDED}) || !has(self.parallelism.schedule) || "
        f"self.parallelism.schedule in {list(SHARDABLE_SCHEDULES)}",
        message=f"parallelism.sharded works with the {' and '.join(SHARDABLE_SCHEDULES)} schedules only; "
        "change parallelism.schedule or remove sharded",
    ),
    Rule(
        cel=f"!({_RECOMPUTES}) || !({_SPLITS_BACKWARD})",
        message=f"parallelism.recompute does not work with the {_SPLIT_BACKWARD_NAMES} schedule; "
        "change parallelism.schedule or remove recompute",
    ),
    Rule(
        cel=f"!has(self.parallelism.sharded) || self.parallelism.sharded || !({_SHARDED})",
        message="parallelism.sharded is false, and shards or shardLevel asks for sharding; remove one",
    ),
    Rule(
        cel=f"!has(self.parallelism.recompute) || self.parallelism.recompute || !({_RECOMPUTES})",
        message="parallelism.recompute is false, and recomputeOps or recomputeLayers asks to recompute; "
        "remove one of them",
    ),
    Rule(
        cel=f"!has(self.parallelism.replicas) || self.parallelism.replicas % {_SHARDS} == 0",
        message="parallelism.shards %d does not divide parallelism.replicas %d; change one of them",
        values=(_SHARDS, _REPLICAS),
    ),
    Rule(
        cel="!has(self.parallelism.sequence) || !self.parallelism.sequence || "
        "!has(self.parallelism.tensor) || self.parallelism.tensor > 1",
        message="parallelism.sequence divides tokens among a tensor group, and parallelism.tensor is 1; "
        "raise tensor or remove sequence",
    ),
    Rule(
        cel=f"({_CONTEXT} == 1 && {_EXPERT} == 1) || !(({_OWN_EXCHANGE}) || ({_COMPRESSED}))",
        message="parallelism.context and expert work only with the plain ring of gradients; set "
        "parallelism.gradientExchange to auto or ring, and remove training.gradientCompression",
    ),
    Rule(
        cel=f"!({_OWN_EXCHANGE}) || !({_SHARDED} || {_POWER_SGD})",
        message="sharded weights and powersgd use the library's own collectives; "
        "set parallelism.gradientExchange to auto or ring, or do without them",
    ),
    Rule(
        cel=f"!({_COMPRESSED}) || !({_SHARDED} || {_SPLITS_BACKWARD})",
        message="training.gradientCompression needs DDP, which sharded weights and the "
        f"{_SPLIT_BACKWARD_NAMES} schedule do without; remove the one or the other",
    ),
    Rule(
        cel=f"!has(self.training.compressionRank) || {_POWER_SGD}",
        message="training.compressionRank is for powersgd; set training.gradientCompression to that, "
        "or remove the rank",
    ),
    Rule(
        cel="!has(self.path) || !self.path.matches('^/|(^|/)[.][.](/|$)')",
        message="output.path must be a folder inside the claim, such as runs/first: "
        "no leading / and no .. part",
        path=("spec", "output"),
    ),
    Rule(
        cel="!has(self.discard) || !self.discard || !(has(self.claimName) || has(self.path))",
        message="output.discard keeps nothing, and output names a place too; remove the one or the other",
        path=("spec", "output"),
    ),
)

QUEUE_RULES: tuple[Rule, ...] = (
    *(
        Rule(
            cel="!has(self.limit) || self.guaranteed <= self.limit",
            message="guaranteed must not be above limit",
            path=("spec", quota),
        )
        for quota in ("gpus", "gpuTypes", "cpuDevices")
    ),
    Rule(
        cel="!has(self.gpuTypes) || !has(self.gpus.limit) || "
        "self.gpuTypes.map(one, one.guaranteed).sum() <= self.gpus.limit",
        message="the guarantees in gpuTypes must not add up to more than gpus.limit",
    ),
)
