"""Finds the cross-entropy of an output head's logits, and the `argmax` of the same logits."""

import math
import operator
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import fx

from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.analysis.ordering import has_side_effects
from autostage.runtime.capture.fused_op import AUTOCAST
from autostage.runtime.capture.fusion.logits import Logits, logits_of, moved
from autostage.runtime.capture.fusion.match import Match, NewOp
from autostage.runtime.capture.fusion.patterns import FusionRules, is_float, is_op, like
from autostage.runtime.capture.kernels.head_loss import LOSS, PREDICTION, head_loss
from autostage.runtime.capture.program import Program, ancestors, arguments, kind, shape_of, value
from autostage.runtime.capture.regions import NO_GRAD, grad_is_enabled

aten = torch.ops.aten

_NONE, _SUM = 0, 2  # ATen's `reduction` argument
_LARGE_BATCH_LOGITS, _LARGE_PASS_LOGITS, _LARGE_SAMPLE_LOGITS = 2**28, 2**24, 2**22
_CHUNK_SIZES = {"gpu": (1024, 2**27), "cpu": (256, 2**24)}
"""The fewest tokens of a chunk, and else its logits. With fewer, a product would wait for the weight."""


class _Loss(NamedTuple):
    """An op that takes the log-probability of each token's label."""

    op: fx.Node
    logits: Logits
    labels: fx.Node
    ignore_index: int | None = None
    smoothing: float = 0.0
    is_summed: bool = False


class _Prediction(NamedTuple):
    """An op that gives each token's likeliest class."""

    op: fx.Node
    logits: Logits
    keeps_dim: bool


def find_head_losses(program: Program, spec: JobSpec) -> Iterator[Match]:
    """A head is fused if its loss is all that training takes from it. Logged values may read it as well."""
    rules = FusionRules(program)
    roots = (*program.named.values(), *program.named_rows.values())
    ops = sorted(ancestors(*(root for root in roots if isinstance(root, fx.Node))).union(program.ops))
    losses = [loss for op in ops if (loss := _loss(program, op)) and _is_stable(rules, loss)]
    predictions = [found for op in ops if (found := _prediction(program, op)) and _is_stable(rules, found)]
    for loss in losses:
        path = [*loss.logits.ops, loss.op]
        if any(rules.readers(op) != [reader] for op, reader in pairwise(path)):
            continue
        own = [each for each in predictions if each.logits.head == loss.logits.head]
        sharing = [each for each in own if _can_share(rules, loss, each)]
        columns = _columns(program, spec, loss.logits, loss, predicts=bool(sharing))
        yield _loss_from(columns, loss)._replace(is_worthwhile=_has_large_logits(program, spec, loss))
        for each in own:
            if each in sharing:
                yield _prediction_from(columns, loss.logits, each)
            else:
                yield _prediction_from(_columns(program, spec, each.logits, None, True), each.logits, each)
        for other in losses:
            if other is not loss and other.logits.head == loss.logits.head:
                yield _loss_from(_columns(program, spec, other.logits, other, False), other)


def _loss(program: Program, op: fx.Node) -> _Loss | None:
    if not is_op(op, "cross_entropy_loss", "nll_loss_nd", "nll_loss", "gather"):
        return None
    given = arguments(op)
    logits = logits_of(program, given["self"])
    if not logits or logits.is_normalised == (kind(op) == "cross_entropy_loss"):
        return None
    shape = shape_of(given["self"])
    if kind(op) == "gather":
        shape[logits.dim] = 1
        fits = given["dim"] % len(shape) == logits.dim == len(shape) - 1 and shape_of(op) == shape
        return _Loss(op, logits, given["index"]) if fits else None
    labels, smoothing = given["target"], given.get("label_smoothing", 0.0)
    is_plain = given["weight"] is None and not is_float(labels) and isinstance(given["ignore_index"], int)
    if not (is_plain and given["reduction"] in (_NONE, _SUM) and logits.dim == 1 and len(shape) > 1):
        return None
    return _Loss(op, logits, labels, given["ignore_index"], smoothing, given["reduction"] == _SUM)


def _prediction(program: Program, op: fx.Node) -> _Prediction | None:
    is_index = op.target is operator.getitem and op.args[1] == 1 and is_op(op.args[0], "max")
    if not (is_index or is_op(op, "argmax")):
        return None
    given = arguments(op.all_input_nodes[0] if is_index else op)
    logits = logits_of(program, given["self"])
    if not logits or logits.is_normalised or given["dim"] is None:
        return None
    is_of_classes = given["dim"] % value(given["self"]).ndim == logits.dim
    return _Prediction(op, logits, given["keepdim"]) if is_of_classes else None


def _is_stable(rules: FusionRules, reader: _Loss | _Prediction) -> bool:
    """The reader's own result may be written to, as when another term is added to the loss."""
    return rules.is_unchanged(reader.logits.ops)


def _can_share(rules: FusionRules, loss: _Loss, prediction: _Prediction) -> bool:
    """Whether the loss's logits include the prediction's, and can be computed by the time that it is."""

    def calls(moves: list[tuple[fx.Node, int]]) -> list[Any]:
        return [(op.target, op.args[1:]) for op, _ in moves]

    first = calls(loss.logits.selecting_moves)
    if loss.logits.steps != prediction.logits.steps or calls(prediction.logits.moves[: len(first)]) != first:
        return False
    if prediction.op > loss.op:
        return True
    indices = [node for op, _ in loss.logits.moves for node in op.all_input_nodes[1:]]
    needed = ancestors(loss.labels, *indices)
    late = [op for op in needed if op > prediction.op]
    read = {loss.labels, *late, *(node for op in late for node in op.all_input_nodes)}
    return not (
        prediction.op in needed or any(map(has_side_effects, late)) or any(map(rules.is_written, read))
    )


def _has_large_logits(program: Program, spec: JobSpec, loss: _Loss) -> bool:
    traced, sizes, samples = value(loss.logits.head.ops[0]), program.sizes, spec.training.global_batch_size
    if not all(map(sizes.is_known, traced.shape)):
        return False
    logits = math.prod(sizes.shape(traced, sizes.values_at(samples)))
    if sizes.batch_symbol is None:  # They are those of one micro-batch.
        return logits >= _LARGE_PASS_LOGITS
    return logits >= max(_LARGE_BATCH_LOGITS, samples * _LARGE_SAMPLE_LOGITS)


def _columns(program: Program, spec: JobSpec, logits: Logits, loss: _Loss | None, predicts: bool) -> NewOp:
    """Returns the fused op, on hidden states that have made the logits' moves."""
    head, product = logits.head, logits.head.ops[0]
    shape = [*value(logits.ops[-1]).shape]
    del shape[logits.dim]
    width = value(head.hidden).shape[-1]
    hidden = moved(head.hidden, head.hidden, logits.moves, width)
    if logits.dim != len(shape):
        order = [dim for dim in range(len(shape) + 1) if dim != logits.dim] + [logits.dim]
        hidden = NewOp(aten.permute.default, (hidden, order), like(head.hidden, [*shape, width]))
    labels: Any = loss and loss.labels
    if loss and kind(loss.op) != "gather":
        labels = NewOp(aten.unsqueeze.default, (labels, -1), like(labels, [*shape, 1]))
    dtype, (tokens, elements) = value(product).dtype, _CHUNK_SIZES[spec.devices.type]
    chunk_tokens = max(tokens, elements // value(product).shape[-1] // tokens * tokens)
    options = (loss.ignore_index, loss.smoothing, loss.is_summed) if loss else (None, 0.0, False)
    args = (hidden, head.weight, head.bias, labels, dtype, chunk_tokens, head.transposed, logits.steps)
    meta = {AUTOCAST: dtype == torch.bfloat16, "nn_module_stack": product.meta.get("nn_module_stack")}
    learns = loss and loss.op in program.index and logits.has_gradient and grad_is_enabled(loss.op)
    meta["regions"] = None if learns else [NO_GRAD]
    for made in _new_ops(hidden):  # Or they would run in the regions of a prediction that comes first.
        made.meta["regions"] = None
    result = like(product, [*shape, 1 + predicts], torch.promote_types(dtype, torch.float32))
    return NewOp(head_loss, (*args, *options, predicts), result, meta)


def _new_ops(last: Any) -> Iterator[NewOp]:
    while isinstance(last, NewOp):
        yield last
        last = last.args[0]


def _column(columns: NewOp, index: int) -> NewOp:
    traced = columns.value
    return NewOp(aten.select.int, (columns, -1, index), traced.new_empty(traced.shape[:-1]))


def _loss_from(columns: NewOp, loss: _Loss) -> Match:
    result, dtype = _column(columns, LOSS), value(loss.op).dtype
    traced = result.value
    if loss.is_summed:
        site = {"site": loss.op.meta.get("site")}  # A logged value takes this sum as its term.
        result = NewOp(aten.sum.default, (result,), traced.new_empty(()), site)
    elif kind(loss.op) == "gather":
        negated = NewOp(aten.neg.default, (result,), traced)
        result = NewOp(aten.unsqueeze.default, (negated, -1), traced.new_empty([*traced.shape, 1]))
    else:  # A write to the result must not reach the predictions.
        result = NewOp(aten.clone.default, (result,), traced)
    if result.value.dtype != dtype:
        return Match(loss.op, aten.to.dtype, (result, dtype))
    return Match(loss.op, result.target, result.args)


def _prediction_from(columns: NewOp, computed: Logits, prediction: _Prediction) -> Match:
    """`computed` are the logits that the fused op takes its columns from."""
    op, logits, column = prediction.op, prediction.logits, _column(columns, PREDICTION)
    shape = [*column.value.shape]
    result: Any = NewOp(aten.to.dtype, (column, torch.int64), like(op, shape))
    shape.insert(computed.dim, 1)
    result = NewOp(aten.unsqueeze.default, (result, computed.dim), like(op, shape))
    if [move for move, _ in computed.moves] != [move for move, _ in logits.moves]:
        selecting = computed.selecting_moves
        last, dim = selecting[-1] if selecting else (computed.ops[0], -1)
        shape = [*value(last).shape]
        shape[dim] = 1
        result = NewOp(aten.reshape.default, (result, shape), like(op, shape))
        result = moved(result, op, logits.moves[len(selecting) :], 1)
    if prediction.keeps_dim:
        return Match(op, aten.alias.default, (result,))
    return Match(op, aten.squeeze.dim, (result, logits.dim))
