"""The named values of plans that run the user's own module."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.capture.export.lowering import attribute
from autostage.runtime.capture.formulas import PassValues
from autostage.runtime.capture.program import Program
from autostage.runtime.data.batch import Batch
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.division.experiment.runner import DivisionExperiment
from autostage.runtime.division.values.from_tape import LeafRules, find_rules, value_of
from autostage.runtime.model.call_sites import CallSite, SiteWatch
from autostage.runtime.model.deferred_init import build_deferred
from autostage.runtime.model.masked_means import MaskedMeans, MeanTerms
from autostage.runtime.model.named_values import numbers_of_result, rows_of_result
from autostage.runtime.model.scalar_tape import ScalarTape
from autostage.runtime.parallel.engine import EngineSetup
from autostage.runtime.parallel.named_values import ValueLog, finished_values
from autostage.runtime.training import loss_in
from autostage.runtime.user_code.stale_models import relinking_copies


class ModuleValues:
    """Reads what each pass of the module adds to the named values, in training or else in evaluation.

    With a `program`, it picks that program's terms out of the pass. Without one it takes the values as they
    are returned, unless it `uses_tape`.
    """

    def __init__(
        self, setup: EngineSetup, model: nn.Module, layout: Callable[[], BatchLayout], trains: bool
    ) -> None:
        self._setup, self._model, self._layout_of, self._trains = setup, model, layout, trains
        self.program: Program | None = None
        self.uses_tape = False
        self.samples = 1
        """The size of the next pass."""
        self.latest = PassValues()
        self.log = ValueLog(setup.parallel, trains, self._finish)
        self.has_seen_values = False
        """Whether any pass has returned a number to log."""
        self._logged_means: set[int] = set()
        self._lines: set[tuple[Any, ...]] = set()
        self._sites: dict[CallSite, int] = {}
        self._terms: dict[int, torch.Tensor] = {}
        self._tape: ScalarTape | None = None
        self._expects_values = True
        """False spares the steps of a job without values the tape, which costs time at each op."""

    def follow(self, program: Program | None, as_returned: bool = False) -> None:
        """Takes the program's formulas from now on. With none it takes the tape, unless `as_returned`."""
        self.program, self.uses_tape, self._sites = program, program is None and not as_returned, {}
        for index in self._wanted_terms():
            if program and (site := program.values.terms[index].meta.get("site")):
                self._sites[site] = index
        self._lines = {site[:3] for site in self._sites}

    @property
    def watches_calls(self) -> bool:
        return bool(self._sites)

    def mode(self, terms: MeanTerms | None) -> MaskedMeans | None:
        """Returns the mode in which the next pass must run, if any."""
        self._terms, self._tape = {}, None
        if self.uses_tape and self._expects_values:
            self._tape = ScalarTape(terms or MeanTerms())
            return self._tape
        if self._sites:
            return SiteWatch(terms or MeanTerms(), self._keep, {site.function for site in self._sites})
        return None if terms is None else MaskedMeans(terms)

    def read(self, result: Any, batch: Batch) -> None:
        """Sets `latest` from the result of the pass that has just run on the batch."""
        program, tape, own = self.program, self._tape, PassValues(self.samples)
        numbers = numbers_of_result(result, None)
        self.has_seen_values |= bool(numbers)
        if not self._trains and self._setup.training.compute_metrics:
            own.rows = rows_of_result(result, self.samples)
        if tape:
            own.expressions = tape.expressions_in(result, self.samples)
            self._logged_means = tape.means_for_values(loss_in(result), own.expressions)
        elif self.uses_tape:  # Nothing says how these were computed, so this step leaves them out.
            own.expressions = {name: {} for name in numbers}
        elif program:
            formulas = program.values.formulas
            own.returned = {n: v for n, v in numbers.items() if n in formulas and formulas[n].per_pass}
            self._read_terms(program, numbers, batch, own)
        else:
            own.returned = numbers_of_result(result, self.samples)
        self.latest, self._terms, self._tape = own, {}, None
        self._expects_values = self.has_seen_values or type(result) is dict or not self._trains

    def add_latest(self, index: int) -> None:
        """Counts the latest pass as this replica's pass number `index`."""
        own, self.latest = self.latest, PassValues()
        if own.returned or own.expressions or own.rows or (self.program and self.program.values.formulas):
            self.log.add(index, own)

    def counts_of_loss(self, terms: MeanTerms) -> list[torch.Tensor]:
        """Returns the counts of the latest pass's masked means, without those that are only logged."""
        if self.program and self.program.named:
            return list(compress(terms.counts, self.program.counted_means))
        return [count for place, count in enumerate(terms.counts) if place not in self._logged_means]

    def _finish(self, passes: list[PassValues]) -> dict[str, float]:
        program = self.program
        if program:
            paths = program.attribute_paths.items()
            program.constants.update({node: attribute(self._model, path).detach() for node, path in paths})
        results = finished_values(program.values if program else None, passes)
        for name in dict.fromkeys(name for each in passes for name in each.expressions):
            if not math.isnan(result := value_of(name, passes, self._rules)):
                results[name] = result
        return numbers_of_result(results, None)  # Each pass may have had other names.

    def _wanted_terms(self) -> set[int]:
        formulas = self.program.values.formulas.values() if self.program else ()
        return {index for formula in formulas if not formula.per_pass for index in formula.terms}

    def _keep(self, site: CallSite, tensor: torch.Tensor) -> bool:
        if site in self._sites:
            self._terms[self._sites[site]] = tensor.detach().clone()
        return site[:3] in self._lines  # Compiled code would not count its repeats of such a call.

    def _read_terms(self, program: Program, numbers: dict[str, Any], batch: Batch, own: PassValues) -> None:
        if all(formula.per_pass for formula in program.values.formulas.values()):
            return
        for name, number in numbers.items():
            self._keep(CallSite.of_returned(name), number)
        for index in self._wanted_terms():
            node = program.values.terms[index]
            if node in program.state:
                self._terms[index] = attribute(self._model, program.state[node])
            elif node in program.inputs:
                self._terms[index] = batch.tensors[program.inputs.index(node)]
        # A batch that the trace does not cover has no terms, and the values that need them are left out.
        with suppress(UserError):
            own.sizes = program.sizes.values_of(batch, self._layout.varying_extras)
            own.terms = dict(sorted(self._terms.items()))

    @cached_property
    def _layout(self) -> BatchLayout:
        return self._layout_of()

    @cached_property
    def _rules(self) -> dict[str, LeafRules]:
        """Repeats the trace's experiment, on rank 0 and only once the job has values."""
        training, spec = self._setup.training, self._setup.spec
        with relinking_copies(self._model, training.model) as factory:

            def build() -> nn.Module:
                return build_deferred(factory, spec.training.seed).model

            return find_rules(DivisionExperiment(training, spec, self._layout, build, self._trains))
