"""Traces the user's loss with `torch.export`, the same way in every process."""

import builtins
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
    suppress,
)
from dataclasses import dataclass, field, replace
from functools import partial
from io import StringIO
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from autostage.api.errors import UserError
from autostage.api.resources.job import DeviceType, JobSpec, Precision
from autostage.runtime import torch_private as private
from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.capture.export.autograd_uses import AutogradUses
from autostage.runtime.capture.export.dtype_reads import DtypeReads
from autostage.runtime.capture.export.lowering import MEAN_MARKER, divided_total, lower
from autostage.runtime.capture.export.number_reads import symbolic_numbers
from autostage.runtime.capture.export.opaque import OpaqueCalls
from autostage.runtime.capture.export.python_state import (
    PassRecord,
    StateChanged,
    line_that_changes,
    user_modules,
)
from autostage.runtime.capture.export.repeated_ops import reusing_repeated_ops
from autostage.runtime.capture.export.traced_inputs import TracedInputs
from autostage.runtime.capture.export.unused_work import without_unused_work
from autostage.runtime.capture.export.zero_probabilities import ZeroProbabilities
from autostage.runtime.capture.program import Program
from autostage.runtime.capture.regions import inline_regions
from autostage.runtime.capture.sizes import SYMBOLIC
from autostage.runtime.cuda.attention import FusedAttention
from autostage.runtime.cuda.autocast_rules import cuda_autocast_on_cpu
from autostage.runtime.cuda.host_only import HostOnlyMode
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.model.call_sites import CallSite, SiteWatch
from autostage.runtime.model.masked_means import MAX_MEANS
from autostage.runtime.model.named_values import numbers_of_result, rows_of_result
from autostage.runtime.training import Training, loss_in
from autostage.runtime.user_code.frames import is_user_file, summary, user_line

# Unlike any usual width or length, so that no other size is mistaken for the batch.
TRACED_BATCH_SIZE = 11

_READS_A_NUMBER = re.compile(r"\b(float|int|round|exp|log|log2|log10|sqrt)\(")


@dataclass
class _Names:
    """What the loss returned beside itself. The graph's outputs are the loss, `numbers` and `rows`."""

    numbers: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    constants: dict[str, float] = field(default_factory=dict)


_Exported = tuple[ExportedProgram, OpaqueCalls, _Names]


class ForwardFailed(Uncapturable):
    """The forward pass raised under the tracer, and may do so on real tensors too."""


class _NeedsNumber(Uncapturable):
    """The trace stopped at a line that may only turn a tensor into a Python number."""


def autocast(precision: Precision, device_type: str) -> AbstractContextManager[Any]:
    return torch.autocast(device_type, torch.bfloat16) if precision == "bf16" else nullcontext()


@contextmanager
def host_autocast(precision: Precision, device_type: DeviceType) -> Iterator[None]:
    """Gives tensors on the host the dtypes that they would have on the job's devices."""
    with cuda_autocast_on_cpu() if device_type == "gpu" else nullcontext(), autocast(precision, "cpu"):
        yield


@contextmanager
def gpu_calls(device_type: DeviceType, view: HostOnlyMode) -> Iterator[None]:
    """Lets a GPU job's forward pass run on the host.

    Enter it directly around the pass, since `view` inspects its callers.
    """
    with ExitStack() as stack:
        if device_type == "gpu":
            stack.enter_context(FusedAttention())
            stack.enter_context(view.entered())
        yield


def checked_loss(loss: Any) -> torch.Tensor:
    """Returns the loss as a scalar tensor, or raises `UserError` if it is not one number."""
    if not (isinstance(loss, torch.Tensor) and loss.ndim <= 1 and str(loss.numel()) == "1"):
        got = "a tensor with several elements" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise UserError(
            f"the loss must be one number, not {got}; put labels in the batch, or set "
            "Training.loss, as in `lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])`",
            "InvalidLoss",
        )
    return loss.reshape(()) if loss.ndim else loss


@dataclass
class LossExporter:
    """Traces a job's loss, with its model, into a `Program`."""

    training: Training
    model: nn.Module
    layout: BatchLayout
    precision: Precision
    device_type: DeviceType = "cpu"
    """Where the program will run. The trace is on the host either way."""
    keeps_rows: bool = False
    """Whether the program also gives the loss's tensors that have a row for each sample."""
    _has_symbolic_numbers: bool = False

    @classmethod
    def of_job(
        cls, training: Training, model: nn.Module, layout: BatchLayout, spec: JobSpec
    ) -> "LossExporter":
        return cls(training, model, layout, spec.training.precision, spec.devices.type)

    def trace(self, fixed_batch_size: int | None = None) -> Program:
        """Returns the program, with a symbolic batch size unless one is given. Raises `Uncapturable`."""
        try:
            return self._trace_either_branch(fixed_batch_size)
        except _NeedsNumber:
            with suppress(Uncapturable):
                program = replace(self, _has_symbolic_numbers=True)._trace_either_branch(fixed_batch_size)
                if any(isinstance(root, fx.Node) for root in program.named.values()):
                    return program
            raise

    def _trace_either_branch(self, fixed_batch_size: int | None) -> Program:
        view = HostOnlyMode()
        try:
            return self._trace(fixed_batch_size, view)
        except ForwardFailed:
            if not view.has_claimed_gpu:
                raise
        # The model's GPU branch may need a real GPU. Its other branch is plain torch, and runs anywhere.
        return self._trace(fixed_batch_size, HostOnlyMode(tensors_claim_gpu=False))

    def _trace(self, fixed_batch_size: int | None, view: HostOnlyMode) -> Program:
        if not self.layout.regular:
            raise Uncapturable(
                "the batch is not made of tensors that each have one batch dimension, as when "
                "Training.collate_fn is padding-free or gives samples different numbers of rows"
            )
        example = self.layout.example(fixed_batch_size or TRACED_BATCH_SIZE)
        unavailable = {path: _Unavailable(path) for path in self.layout.varying_extras}
        example = replace(example, extras={**example.extras, **unavailable})
        traced = TracedInputs(self.layout, example, has_fixed_size=bool(fixed_batch_size))
        on_gpu, dtype_reads = self.device_type == "gpu", DtypeReads(self.model)
        export = partial(self._export, traced, view, dtype_reads)
        exported, opaque, names = self._without_state(export)
        traced.remove_extra(exported)
        inline_regions(exported.graph_module, on_gpu)
        opaque.restore(exported.graph)
        program = lower(exported, self.model, example, self.layout.batch_dimensions, on_gpu)
        program.inspected = dtype_reads.names
        outputs = exported.graph.output_node().args[0][1:]
        program.named = dict(zip(names.numbers, outputs, strict=False)) | names.constants
        program.named_rows = dict(zip(names.rows, outputs[len(names.numbers) :], strict=True))
        return program

    def _without_state(self, export: Callable[[Any], _Exported]) -> _Exported:
        """Exports the loss, and raises `Uncapturable` if it carries Python state between passes.

        A pass that changes something in Python is traced again, to see whether the next one differs.
        """

        def watched() -> tuple[PassRecord, _Exported]:
            record = PassRecord(self.model, self.training.loss)
            with record.around_export():
                return record, export(record.watching)

        first, result = watched()
        if first.change is None:
            return result
        try:
            second, again = watched()
        except ForwardFailed:
            raise first.change from None
        if isinstance(second.change, StateChanged):
            export(partial(line_that_changes, second.change, self.model, self.training.loss))
        if second.change or first.calls != second.calls or not _are_alike(result, again):
            raise second.change or first.change
        return again

    def _export(
        self, traced: TracedInputs, view: HostOnlyMode, dtype_reads: DtypeReads, watch: Any
    ) -> _Exported:
        opaque, names = OpaqueCalls(), _Names()

        def loss(model: nn.Module, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
            means = SiteWatch(
                lambda total, count, guard: opaque.mark(MEAN_MARKER, divided_total, total, count, *guard),
                _note_site,
            )
            batch = traced.as_batch(tensors)
            with (
                reusing_repeated_ops(),
                opaque.recording(model),
                private.trust_causal_hints(),
                self._symbolic_len(),
                symbolic_numbers(self._user_modules() if self._has_symbolic_numbers else ()),
                AutogradUses(model),
                ZeroProbabilities(),
                watch(),
                means,
                dtype_reads.watching(),
                gpu_calls(self.device_type, view),
            ):
                result = self.training.compute_result(model, batch)
                own = checked_loss(loss_in(result))
            return own, *self._named_outputs(result, tensors, names)

        inputs, dynamic = (traced.tensors(), torch.ones(MAX_MEANS)), traced.dynamic_shapes()
        try:
            with _quiet(), without_unused_work(), host_autocast(self.precision, self.device_type):
                root = _Root(self.model, loss)
                exported = torch.export.export(root, inputs, dynamic_shapes=(dynamic, None), strict=False)
                return exported, opaque, names
        except UserError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            innermost = [frame for frame in frames if is_user_file(frame.filename)][-1:]
            # The user's line may only call a library's model, whose own line then says more.
            where = ",".join(dict.fromkeys([user_line(frames), user_line(innermost)]))
            if "DataDependent" in type(error).__name__:
                reads = any(_READS_A_NUMBER.search(frame.line or "") for frame in innermost)
                refusal = _NeedsNumber if reads else Uncapturable
                raise refusal(f"its control flow depends on the values in a tensor{where}") from error
            raise ForwardFailed(f"it cannot be traced{where}: {summary(error)}") from error

    def _named_outputs(self, result: Any, batch: list[torch.Tensor], names: _Names) -> list[Any]:
        """Returns the values beside the loss that the graph must compute, and fills in their `names`."""
        dimensions = self.layout.batch_dimensions.items()
        samples = next((batch[index].shape[at] // rows.per_sample for (index, at), rows in dimensions), None)
        numbers = numbers_of_result(result, 1 if str(samples) == "1" else None)
        traced = {name: n for name, n in numbers.items() if isinstance(n, (torch.Tensor, *SYMBOLIC))}
        rows = rows_of_result(result, samples) if self.keeps_rows else {}
        for name, number in traced.items():
            if isinstance(number, torch.Tensor):
                _note_site(CallSite.of_returned(name), number)
        names.numbers, names.rows = list(traced), list(rows)
        names.constants = {name: float(number) for name, number in numbers.items() if name not in traced}
        return [*traced.values(), *rows.values()]

    def _user_modules(self) -> list[ModuleType]:
        return user_modules(self.model, self.training.loss)

    @contextmanager
    def _symbolic_len(self) -> Iterator[None]:
        """Replaces `len` in the user's modules.

        The built-in returns an int, which would fix the batch size.
        """

        def symbolic_len(value: Any) -> Any:
            return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else builtins.len(value)

        with ExitStack() as stack:
            for module in self._user_modules():
                if not hasattr(module, "len"):
                    stack.enter_context(patch.object(module, "len", symbolic_len, create=True))
            yield


def _note_site(site: CallSite, tensor: torch.Tensor) -> bool:
    """Marks the tensor's node with the first call that gave it."""
    tracing = get_proxy_mode()
    if tracing and (slot := get_proxy_slot(tensor, tracing.tracer, None)):
        slot.proxy.node.meta.setdefault("site", site)
    return False


def _are_alike(first: _Exported, second: _Exported) -> bool:
    (one, its_calls, its_names), (other, other_calls, other_names) = first, second

    def is_same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) is torch.Tensor and a.dtype == b.dtype and a.equal(b))

    return (
        str(one.graph) == str(other.graph)
        and its_names == other_names
        and its_calls.settings == other_calls.settings
        and one.constants.keys() == other.constants.keys()
        and all(is_same(value, other.constants[name]) for name, value in one.constants.items())
    )


class _Root(nn.Module):
    def __init__(self, model: nn.Module, loss: Any) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: list[torch.Tensor], scales: torch.Tensor) -> fx.Node:
        return self.loss(self.model, batch)


class _Unavailable:
    """Stands in for a part of the batch that changes but is no tensor, such as a list of file names."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _refuse(self, *_: Any) -> Any:
        where = user_line(traceback.extract_stack())
        raise Uncapturable(f"it reads {self._path}, which is not a tensor{where}")

    __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __int__ = __float__ = __index__ = _refuse
    __hash__ = object.__hash__


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences export, which on failure prints the partial graph and advice that does not apply here."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
