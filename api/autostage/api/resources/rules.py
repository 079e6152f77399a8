"""Checks that span several fields of a job: in CEL for the API server, in Python for the CLI."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from autostage.api.errors import UserError
from autostage.api.resources.job import MAX_DEVICES, JobSpec


@dataclass(frozen=True)
class Figure:
    """A whole number that is worked out from the spec, in both languages."""

    cel: str
    of: Callable[[JobSpec], int]


@dataclass(frozen=True)
class Rule:
    cel: str
    holds: Callable[[JobSpec], bool]
    message: str
    template: str | None = None
    """The message with a %d for each of `figures`."""
    figures: tuple[Figure, ...] = ()
    path: tuple[str, ...] = ("spec",)
    """Wire names of the section that CEL sees as `self`."""

    @property
    def message_expression(self) -> str | None:
        # The API server finds no bound on the cost of joining strings made from numbers; format has one.
        if self.template is None:
            return None
        return f"'{self.template}'.format([{', '.join(figure.cel for figure in self.figures)}])"

    def explain(self, spec: JobSpec) -> str:
        if self.template is None:
            return self.message
        return self.template % tuple(figure.of(spec) for figure in self.figures)


def _or_one(field: str, read: Callable[[JobSpec], int | None]) -> Figure:
    return Figure(f"(has(self.{field}) ? self.{field} : 1)", lambda spec: read(spec) or 1)


def _product(*factors: Figure) -> Figure:
    return Figure(f"({' * '.join(f.cel for f in factors)})", lambda spec: prod(f.of(spec) for f in factors))


_STAGES = _or_one("parallelism.stages", lambda spec: spec.parallelism.stages)
_REPLICAS = _or_one("parallelism.replicas", lambda spec: spec.parallelism.replicas)
_TENSOR = _or_one("parallelism.tensor", lambda spec: spec.parallelism.tensor)
_MICROBATCHES = _or_one("parallelism.microbatches", lambda spec: spec.parallelism.microbatches)
_MICRO_BATCH_SIZE = _or_one("training.microBatchSize", lambda spec: spec.training.micro_batch_size)
_BATCH = Figure("self.training.globalBatchSize", lambda spec: spec.training.global_batch_size)
_PINNED = _product(_STAGES, _REPLICAS, _TENSOR)
_MIN = Figure("self.devices.min", lambda spec: spec.devices.min)
_FEWEST = Figure(
    f"(({_MIN.cel} + {_PINNED.cel} - 1) / {_PINNED.cel} * {_PINNED.cel})",
    lambda spec: -(-spec.devices.min // spec.pinned_devices) * spec.pinned_devices,
)
_MAX = Figure(f"(has(self.devices.max) ? self.devices.max : {_FEWEST.cel})", lambda spec: spec.max_devices)
_TWO_REPLICAS = _product(Figure("2", lambda _: 2), _STAGES, _TENSOR)
_PINNED_SAMPLES = _product(_REPLICAS, _MICROBATCHES, _MICRO_BATCH_SIZE)

_SHARDED = "has(self.parallelism.sharded) && self.parallelism.sharded"
_OWN_EXCHANGE = (
    "has(self.parallelism.gradientExchange) && "
    "self.parallelism.gradientExchange in ['hierarchical', 'aggregator']"
)
_COMPRESSED = "has(self.training.gradientCompression) && self.training.gradientCompression != 'none'"
_POWER_SGD = "has(self.training.gradientCompression) && self.training.gradientCompression == 'powersgd'"


def _divides_batch(what: str, *factors: Figure) -> Rule:
    """`what` has a %d for each factor."""
    divisor = _product(*factors)
    below = Figure(
        f"({_BATCH.cel} < {divisor.cel} ? {divisor.cel} : {_BATCH.cel} / {divisor.cel} * {divisor.cel})",
        lambda spec: max(_BATCH.of(spec) // divisor.of(spec), 1) * divisor.of(spec),
    )
    above = Figure(f"{below.cel} + {divisor.cel}", lambda spec: below.of(spec) + divisor.of(spec))
    # A rule over several factors stays quiet while a rule over one of them has the plainer message.
    parts = factors if len(factors) > 1 else ()
    return Rule(
        cel=" || ".join(
            [f"{_BATCH.cel} % {divisor.cel} == 0", *(f"{_BATCH.cel} % {part.cel} != 0" for part in parts)]
        ),
        holds=lambda spec: (
            _BATCH.of(spec) % divisor.of(spec) == 0 or any(_BATCH.of(spec) % part.of(spec) for part in parts)
        ),
        message=f"training.globalBatchSize must divide into {what.replace('%d', 'the pinned')}",
        template=f"training.globalBatchSize %d does not divide into {what}; use %d or %d",
        figures=(_BATCH, *factors, below, above),
    )


RULES: tuple[Rule, ...] = (
    Rule(
        cel=f"{_MIN.cel} <= {_MAX.cel}",
        holds=lambda spec: spec.devices.min <= spec.max_devices,
        message="devices.min must not be above devices.max",
        template="devices.min %d is above devices.max %d; lower min or raise max",
        figures=(_MIN, _MAX),
    ),
    Rule(
        cel=f"{_FEWEST.cel} <= {MAX_DEVICES}",
        holds=lambda spec: _FEWEST.of(spec) <= MAX_DEVICES,
        message=f"stages x replicas x tensor must not be above {MAX_DEVICES}",
        template=f"the parallelism pins need %d devices, and a job may have {MAX_DEVICES}; lower a pin",
        figures=(_FEWEST,),
    ),
    Rule(
        cel=f"{_FEWEST.cel} <= {_MAX.cel} || {_MIN.cel} > {_MAX.cel}",
        holds=lambda spec: _FEWEST.of(spec) <= spec.max_devices or spec.devices.min > spec.max_devices,
        message="a multiple of stages x replicas x tensor must lie between devices.min and devices.max",
        template="the parallelism pins (stages x replicas x tensor) need a multiple of %d devices, and "
        "devices.min and devices.max allow %d to %d; raise devices.max to %d or change the pins",
        figures=(_PINNED, _MIN, _MAX, _FEWEST),
    ),
    Rule(
        cel="!has(self.parallelism.stages) || !has(self.parallelism.replicas) || "
        f"!has(self.parallelism.tensor) || {_PINNED.cel} >= {_MIN.cel}",
        holds=lambda spec: (
            None in (spec.parallelism.stages, spec.parallelism.replicas, spec.parallelism.tensor)
            or spec.pinned_devices >= spec.devices.min
        ),
        message="stages x replicas x tensor must not be below devices.min",
        template="the parallelism pins (stages x replicas x tensor) use %d devices, fewer than "
        "devices.min %d; lower devices.min or remove a pin",
        figures=(_PINNED, _MIN),
    ),
    _divides_batch("%d replicas", _REPLICAS),
    _divides_batch("%d microbatches", _MICROBATCHES),
    _divides_batch("micro-batches of %d samples", _MICRO_BATCH_SIZE),
    _divides_batch("%d replicas x %d microbatches x %d samples", _REPLICAS, _MICROBATCHES, _MICRO_BATCH_SIZE),
    Rule(
        cel="!has(self.parallelism.replicas) || !has(self.parallelism.microbatches) || "
        f"!has(self.training.microBatchSize) || {_BATCH.cel} == {_PINNED_SAMPLES.cel} || "
        f"{_BATCH.cel} % {_PINNED_SAMPLES.cel} != 0",
        holds=lambda spec: (
            None in (spec.parallelism.replicas, spec.parallelism.microbatches, spec.training.micro_batch_size)
            or _BATCH.of(spec) == _PINNED_SAMPLES.of(spec)
            or _BATCH.of(spec) % _PINNED_SAMPLES.of(spec) != 0
        ),
        message="training.globalBatchSize must equal replicas x microbatches x microBatchSize",
        template="%d replicas x %d microbatches x microBatchSize %d make %d samples, but "
        "training.globalBatchSize is %d; remove parallelism.microbatches or make them agree",
        figures=(_REPLICAS, _MICROBATCHES, _MICRO_BATCH_SIZE, _PINNED_SAMPLES, _BATCH),
    ),
    Rule(
        cel=f"!({_SHARDED}) || !has(self.parallelism.replicas) || self.parallelism.replicas > 1",
        holds=lambda spec: not spec.parallelism.sharded or spec.parallelism.replicas != 1,
        message="parallelism.sharded spreads weights over replicas, and parallelism.replicas is 1; "
        "raise replicas or remove sharded",
    ),
    Rule(
        cel=f"!({_SHARDED}) || has(self.parallelism.replicas) || {_MAX.cel} >= {_TWO_REPLICAS.cel}",
        holds=lambda spec: (
            not spec.parallelism.sharded
            or spec.parallelism.replicas is not None
            or spec.max_devices >= _TWO_REPLICAS.of(spec)
        ),
        message="parallelism.sharded needs enough devices for 2 replicas",
        template="parallelism.sharded needs at least 2 replicas, so %d devices, and the job allows %d; "
        "raise devices.max or remove sharded",
        figures=(_TWO_REPLICAS, _MAX),
    ),
    Rule(
        cel=f"!({_SHARDED}) || !has(self.parallelism.schedule) || "
        "self.parallelism.schedule in ['gpipe', '1f1b']",
        holds=lambda spec: (
            not spec.parallelism.sharded or spec.parallelism.schedule in (None, "gpipe", "1f1b")
        ),
        message="parallelism.sharded works with the gpipe and 1f1b schedules only; "
        "change parallelism.schedule or remove sharded",
    ),
    Rule(
        cel="!has(self.parallelism.recompute) || !self.parallelism.recompute || "
        "!has(self.parallelism.schedule) || self.parallelism.schedule != 'zero-bubble'",
        holds=lambda spec: not spec.parallelism.recompute or spec.parallelism.schedule != "zero-bubble",
        message="parallelism.recompute does not work with the zero-bubble schedule; "
        "change parallelism.schedule or remove recompute",
    ),
    Rule(
        cel=f"!({_OWN_EXCHANGE}) || !({_SHARDED} || {_POWER_SGD})",
        holds=lambda spec: (
            spec.parallelism.gradient_exchange in ("auto", "ring")
            or not (spec.parallelism.sharded or spec.training.gradient_compression == "powersgd")
        ),
        message="sharded weights and powersgd use the library's own collectives; "
        "set parallelism.gradientExchange to auto or ring, or do without them",
    ),
    Rule(
        cel=f"!({_COMPRESSED}) || !({_SHARDED} || "
        "has(self.parallelism.schedule) && self.parallelism.schedule == 'zero-bubble')",
        holds=lambda spec: (
            spec.training.gradient_compression == "none"
            or not (spec.parallelism.sharded or spec.parallelism.schedule == "zero-bubble")
        ),
        message="training.gradientCompression needs DDP, which sharded weights and the zero-bubble schedule "
        "do without; remove the one or the other",
    ),
    Rule(
        cel=f"!has(self.training.compressionRank) || {_POWER_SGD}",
        holds=lambda spec: (
            spec.training.compression_rank is None or spec.training.gradient_compression == "powersgd"
        ),
        message="training.compressionRank is for powersgd; set training.gradientCompression to that, "
        "or remove the rank",
    ),
    Rule(
        cel="!has(self.path) || !self.path.matches('^/|(^|/)[.][.](/|$)')",
        holds=lambda spec: (
            spec.output is None
            or spec.output.path is None
            or not (spec.output.path.startswith("/") or ".." in spec.output.path.split("/"))
        ),
        message="output.path must be a folder inside the claim, such as runs/first: "
        "no leading / and no .. part",
        path=("spec", "output"),
    ),
    Rule(
        cel="!has(self.discard) || !self.discard || !(has(self.claimName) || has(self.path))",
        holds=lambda spec: not (spec.output and spec.output.discard and spec.output.names_a_place),
        message="output.discard keeps nothing, and output names a place too; remove the one or the other",
        path=("spec", "output"),
    ),
)


def check_spec(spec: JobSpec) -> None:
    """Refuse what the API server would refuse, in the same words."""
    for rule in RULES:
        if not rule.holds(spec):
            raise UserError(rule.explain(spec))
