"""Finds what a job does that needs its own module, and that a fused graph would therefore refuse or miss."""

import dis
from types import CodeType

from torch import nn

from autostage.api.documents.graph import Graph
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.program import Program
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.distributed.weight_hooks import accumulates_in_groups
from autostage.runtime.torch_private import has_gradient_hooks
from autostage.runtime.tracer.graph_constants import is_held_fixed
from autostage.runtime.tracer.read_variables import Variable, holders_reached_by, variables_read_by
from autostage.runtime.training import Training
from autostage.runtime.user_code.references import job_codes

_TRIED_SAMPLES = 256
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"}
_WRITING_CALLS = {"setattr", "update"}


def why_module_is_needed(
    training: Training,
    spec: JobSpec,
    model: nn.Module,
    graph: Graph,
    traces: list[tuple[Program, BatchLayout]],
) -> str | None:
    """Returns why the job must not be fused unasked. One whose pins rule its module out loses nothing."""
    settings, pins = spec.training, spec.parallelism
    if any((degree or 1) > 1 for degree in (pins.stages, pins.context, pins.tensor, pins.expert)):
        return None
    if graph.fixed_micro_batch_size:
        return "the model fixes its batch size"
    if graph.min_micro_batch_size > (settings.micro_batch_size or settings.global_batch_size):
        return f"its graph holds only for {graph.min_micro_batch_size} or more samples"
    for name, weight in model.named_parameters() if accumulates_in_groups(settings) else ():
        if has_gradient_hooks(weight):
            return f"the hook on {name} sees each group's gradient"
    reasons = (_unfit_batch(*trace) for trace in traces)
    return _change_between_passes(training, model) or next(filter(None, reasons), None)


def _unfit_batch(program: Program, layout: BatchLayout) -> str | None:
    """Tries the first samples, since a short one may take another branch than the traced one."""
    for sample in layout.samples.one_pass(_TRIED_SAMPLES):
        batch = layout.samples.collate([sample] * 2)
        try:
            program.sizes.values_of(batch, layout.varying_extras)
        except UserError as error:
            return error.message.partition(";")[0]
    return None


def _change_between_passes(training: Training, model: nn.Module) -> str | None:
    """Searches the job's code that runs between passes for a write to what the graph holds fixed."""
    roots = [training.optimizer, training.scheduler, training.dataset, training.collate_fn]
    codes = [code for code in job_codes(roots) if code.co_name not in ("__init__", "__post_init__")]
    written = {key for code in codes for key in _written_keys(code)}
    if "requires_grad" in written:
        return "it may freeze or thaw weights as it trains"
    if not written:
        return None
    holders = holders_reached_by(roots)
    for variable in variables_read_by([training.loss, model]):
        if _key(variable) in written and is_held_fixed(variable.now()) and variable.may_be_in(holders):
            return f"it may change `{variable.name:.100}` as it trains"
    return None


def _key(variable: Variable) -> object:
    """A cell has no key but its name."""
    return variable.name if variable.key is None else variable.key


def _written_keys(code: CodeType) -> set[object]:
    """Returns the names, keys and indices that the code may write to."""
    instructions = list(dis.get_instructions(code))
    keys = {each.argval for each in instructions if each.opname in _STORES} - set(code.co_cellvars)
    if _WRITING_CALLS.intersection(code.co_names) or any(i.opname == "STORE_SUBSCR" for i in instructions):
        keys.update(word for each in code.co_consts for word in (each if type(each) is tuple else [each]))
    if {"train", "eval"}.intersection(code.co_names):
        keys.add("training")
    return keys | ({"requires_grad"} if "requires_grad_" in code.co_names else set())
