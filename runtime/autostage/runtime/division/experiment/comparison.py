"""Divides a few real samples as a plan would, and compares the passes with one over all of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from autostage.api.errors import UserError
from autostage.runtime.data.batch import Batch
from autostage.runtime.division.exchange.mean_sites import mismatch, unevenly_called
from autostage.runtime.division.exchange.running_statistics import statistics_of
from autostage.runtime.division.experiment.locating import ResultLog, first_combining_line
from autostage.runtime.division.experiment.rankings import pairing_of_samples, ranking_of_samples
from autostage.runtime.division.experiment.snapshot import StateSnapshot
from autostage.runtime.division.experiment.trial_batches import TrialBatches, doubling_sizes
from autostage.runtime.division.experiment.trial_passes import PassResult, TrialPasses
from autostage.runtime.model.masked_means import MeanCall, MeanTerms
from autostage.runtime.torch_private import saved_buffers
from autostage.runtime.user_code.frames import as_user_error, summary

_TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-6}
_LATER_PASSES, _EXTREME_DRAWS = (1, 10**3, 10**7), (0.001, 0.999)


class Inconclusive(Exception):
    """Raised when the experiment cannot run, or cannot tell whether samples are coupled."""

    pass


@dataclass
class ExperimentResult:
    """What differed between one pass over the samples and passes over parts of them."""

    coupling: str | None = None
    """Why the parts do not add up to the whole, leaving BatchNorm aside."""
    power: float = 0
    has_means: bool = False
    plain_means: list[int] = field(default_factory=list)
    smallest_part: int = 1
    norm_line: str | None = None
    state: str | None = None
    """State that every pass changes, so that the number of passes matters. BatchNorm's does not count."""
    state_of_samples: str | None = None
    """State that a pass writes, and that depends on its samples."""
    written: str | None = None
    """A saved buffer that a pass changes, if only once."""
    writes_weights: str | None = None
    is_linear_backwards: bool = True
    """False if a hook or a custom function clips or normalises gradients."""


class _Falsified(MeanTerms):
    """Makes the means at some sites too large."""

    def __init__(self, sites: set[int]) -> None:
        super().__init__(by_site=True)
        self._sites = sites

    def __call__(self, *parts: Any, **options: Any) -> torch.Tensor:
        mean = super().__call__(*parts, **options)
        return 2 * mean + 1 if self.calls[-1].site in self._sites else mean


class _Comparison:
    """Compares a pass over all of the samples with passes over parts of them, in one dtype."""

    def __init__(self, passes: TrialPasses, batches: TrialBatches, dtype: torch.dtype) -> None:
        self._passes, self._batches, self._tolerance = passes, batches, _TOLERANCE[dtype]
        self._statistics = statistics_of(passes.proxy.model)

    def result(self, powers: Sequence[float]) -> ExperimentResult:
        passes, batch, result = self._passes, self._batches.whole(), ExperimentResult()
        whole = self._run(batch)
        once = passes.snapshot()
        if not math.isfinite(whole.loss) or not all(g.isfinite().all() for g in whole.gradients.values()):
            raise Inconclusive("its loss or gradient on the trial's weights is not finite")
        again = self._run(batch, scale=8.0, fresh=False)
        result.norm_line = passes.norm_line
        result.state = self._changed(once, passes.snapshot()) or (
            None if self._close(whole.loss, again.loss) else "something that the next pass reads"
        )
        scaled = self._run(batch, scale=8.0) if result.state else again
        if not self._close(whole.loss, scaled.loss):
            raise Inconclusive("two passes over the same samples gave different losses")
        result.is_linear_backwards = not self._differing(whole.gradients, [scaled.gradients], [1.0])
        written = (
            n for n, _ in passes.proxy.model.named_parameters() if self._differs(n, passes.start, once)
        )
        result.writes_weights = min(passes.proxy.written_views, default=None) or next(written, None)
        saved = sorted(saved_buffers(passes.proxy.model).keys() - self._statistics)
        result.written = next((name for name in saved if self._differs(name, passes.start, once)), None)
        result.state = result.state or result.writes_weights
        if not result.is_linear_backwards:
            result.coupling = "a hook or a custom function changes gradients by their size"
        elif self._batches.count > 1:
            self._divide(whole, again, once, powers, result)
        return result

    def _divide(
        self,
        whole: PassResult,
        again: PassResult,
        once: StateSnapshot,
        powers: Sequence[float],
        result: ExperimentResult,
    ) -> None:
        for result.smallest_part in range(self._batches.smallest_part, 3):
            sizes = doubling_sizes(self._batches.count, result.smallest_part)
            try:
                batches = self._batches.parts(sizes)
                parts = [self._run(batch) for batch in batches]
                break
            except (Inconclusive, UserError) as failure:
                if result.smallest_part == 2 or self._batches.count < 4:
                    result.coupling = f"it does not run on a part of the batch: {failure}"
                    return
        result.state_of_samples = self._state_of_samples(once, again, result.state is not None)
        calls = [part.terms.calls for part in parts]
        plain = unevenly_called([whole.terms.calls, *calls]) | self._only_logged(whole)
        result.plain_means = sorted(plain)
        result.has_means = any(call.site not in plain for call in whole.terms.calls)
        result.coupling = mismatch([whole.terms.calls, *calls], plain) or self._reads_a_count(whole, parts[0])
        if self._batches.checks_shapes:
            result.coupling = result.coupling or ranking_of_samples(whole.rankings, parts[0].rankings)
            counts = self._batches.count, sizes[-1]
            result.coupling = result.coupling or pairing_of_samples(
                whole.rankings, parts[-1].rankings, counts
            )
        if result.coupling:
            return
        shares = [size / self._batches.count for size in sizes]
        parts = self._weighted(batches, parts, shares, plain)
        differences = [self._difference(whole, parts, shares, power) for power in powers]
        if None in differences:
            result.power = powers[differences.index(None)]
        else:
            result.coupling = f"{differences[0]}{self._where(batches)}"

    def _where(self, parts: list[Batch]) -> str:
        logs = []
        for batch in (self._batches.whole(), *parts):
            self._passes.log = log = ResultLog()
            self._run(batch)
            logs.append(log)
        self._passes.log = None
        line = first_combining_line(logs[0], logs[1:])
        return line and f"; they are first combined{line}"

    def _state_of_samples(self, once: StateSnapshot, again: PassResult, is_carried: bool) -> str | None:
        """Returns state whose value depends on the samples.

        Call it right after the pass over the last part.
        """
        passes = self._passes
        after_part = passes.snapshot()
        names = (once.tensors.keys() | after_part.tensors.keys()) - self._statistics
        if name := min(passes.proxy.written_views, default=None) or next(
            (name for name in sorted(names) if self._differs(name, once, after_part)), None
        ):
            return name
        if not is_carried:
            return None
        try:
            following = self._run(self._batches.whole(), fresh=False)
        except Inconclusive:
            return "something that the next pass reads"
        counters = (name for name, value in once.attributes.items() if isinstance(value, int))
        counted = (
            name for name in counters if self._counts_samples(name, once, after_part, passes.snapshot())
        )
        return next(
            counted, None if self._close(again.loss, following.loss) else "something that the next pass reads"
        )

    def _counts_samples(
        self, name: str, once: StateSnapshot, after_part: StateSnapshot, after_both: StateSnapshot
    ) -> bool:
        """Whether the attribute counts samples.

        Such a counter may act only much later, as after a warm-up.
        """
        first, part, both = (snapshot.attributes.get(name) for snapshot in (once, after_part, after_both))
        return part != first != both

    def _only_logged(self, whole: PassResult) -> set[int]:
        """Returns the sites of the means that only logged values use, such as an accuracy for each class.

        They have no gradient, and falsifying them changes neither the loss nor its gradients.
        """
        calls = whole.terms.calls if whole.has_values else []
        sites = {call.site for call in calls} - {call.site for call in calls if call.has_gradient}
        if not sites:
            return set()
        terms = _Falsified(sites)
        with suppress(Inconclusive):
            other = self._run(self._batches.whole(), terms)
            if self._close(whole.loss, other.loss) and not self._differing(
                whole.gradients, [other.gradients], [1.0]
            ):
                return sites
        return set()

    def _reads_a_count(self, whole: PassResult, part: PassResult) -> str | None:
        """Checks whether the loss uses a label count that it reads into Python.

        These few samples may all have equally many labels, so the count is falsified to see if the loss
        changes.
        """
        reads = whole.terms.counts_read
        if not reads or len(reads) != len(part.terms.counts_read):
            return None
        try:
            falsified = self._run(self._batches.whole(), MeanTerms(by_site=True, miscounts=True))
        except Inconclusive:
            return None
        return (
            None if self._close(whole.loss, falsified.loss) else f"it uses a count over the batch{reads[0]}"
        )

    def _weighted(
        self, batches: list[Batch], parts: list[PassResult], shares: list[float], plain: set[int]
    ) -> list[PassResult]:
        """Returns the parts' results with each mean over labels weighted as the ranks would weight it."""
        totals: dict[Any, float] = {}
        for part in parts:
            for call in part.terms.calls:
                totals[call.key] = totals.get(call.key, 0.0) + float(call.count)

        def rerun(batch: Batch, part: PassResult, share: float) -> PassResult:
            def weigh(call: MeanCall) -> float | None:
                return (
                    None
                    if call.site in plain
                    else float(call.guard.reciprocal(totals.get(call.key, 0))) / share
                )

            scales = ((weigh(call), float(call.guard.reciprocal(call.count))) for call in part.terms.calls)
            is_even = all(scale is None or math.isclose(scale, own, rel_tol=1e-7) for scale, own in scales)
            return part if is_even else self._run(batch, MeanTerms(weigh, by_site=True))

        return list(map(rerun, batches, parts, shares))

    def _difference(
        self, whole: PassResult, parts: list[PassResult], shares: list[float], power: float
    ) -> str | None:
        factors = [share ** (1 - power) for share in shares]
        loss = sum(part.loss * factor for part, factor in zip(parts, factors, strict=True))
        size = sum(abs(part.loss) * factor for part, factor in zip(parts, factors, strict=True))
        subject = f"for {self._batches.count} samples"
        if not abs(loss - whole.loss) <= self._tolerance * size:
            return f"{subject} the loss is {whole.loss:.6g}, but {loss:.6g} when they are divided"
        if name := self._differing(whole.gradients, [part.gradients for part in parts], factors):
            return f"{subject} the gradient of {name} changes when they are divided"
        return None

    def _differing(
        self, whole: Mapping[str, torch.Tensor], parts: list[dict[str, torch.Tensor]], factors: list[float]
    ) -> str | None:
        """Returns the name of a gradient that the parts do not add up to, or None.

        A gradient that is all rounding, such as that of a key's bias, is judged against the largest.
        """
        floor = 1e-2 * max((float(gradient.norm()) for gradient in whole.values()), default=0.0)
        for name in dict.fromkeys([*whole, *(name for part in parts for name in part)]):
            terms = [part[name] * factor for part, factor in zip(parts, factors, strict=True) if name in part]
            error = torch.as_tensor(sum(terms) - whole.get(name, 0)).norm()
            if not error <= self._tolerance * (sum(float(term.norm()) for term in terms) + floor):
                return name
        return None

    def _changed(self, before: StateSnapshot, after: StateSnapshot) -> str | None:
        names: Iterable[str] = sorted({*after.tensors, *after.attributes} - self._statistics)
        return next((name for name in names if self._differs(name, before, after)), None)

    def _differs(self, name: str, one: StateSnapshot, other: StateSnapshot) -> bool:
        first, second = (
            snapshot.tensors.get(name, snapshot.attributes.get(name)) for snapshot in (one, other)
        )
        if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
            return type(first) is not type(second) or bool(first != second and first == first)
        if first.shape != second.shape or first.dtype != second.dtype:
            return True
        first, second = first.to_dense(), second.to_dense()
        if first.equal(second):
            return False
        return not (first.is_floating_point() and first.allclose(second, self._tolerance / 10, 0, True))

    def _close(self, one: float, other: float) -> bool:
        return math.isclose(one, other, rel_tol=self._tolerance / 10)

    def _run(
        self, batch: Batch, terms: MeanTerms | None = None, scale: float = 1.0, fresh: bool = True
    ) -> PassResult:
        try:
            return self._passes.run(batch, terms, scale, fresh)
        except Exception as error:
            blamed = as_user_error(error, "a trial pass on the CPU")
            raise Inconclusive(blamed.message or summary(error)) from error


def compare_passes(
    passes: TrialPasses, batches: TrialBatches, dtype: torch.dtype, powers: Sequence[float]
) -> ExperimentResult:
    """Runs the comparison, then again with counters far ahead and with extreme random draws.

    A term of the loss may have no weight until a counter has run on, or appear only with a rare draw.
    """
    comparison, start = _Comparison(passes, batches, dtype), passes.start
    result = comparison.result(powers)
    variants: list[tuple[int, float | None]] = [(later, None) for later in _LATER_PASSES if result.state]
    variants += [(0, forced) for forced in _EXTREME_DRAWS if passes.draws.has_drawn]
    try:
        for later, passes.draws.forced in variants:
            if result.coupling or result.state_of_samples:
                break
            passes.start = start
            passes.fast_forward(batches.whole(), later)
            with suppress(Inconclusive):
                other = comparison.result((result.power,))
                result.coupling, result.state_of_samples = other.coupling, other.state_of_samples
                result.has_means |= other.has_means
                result.norm_line = other.norm_line
    finally:
        passes.start, passes.draws.forced = start, None
    return result
