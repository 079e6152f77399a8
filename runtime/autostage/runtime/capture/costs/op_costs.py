"""Arithmetic and memory traffic of one op, from its shapes.

torch's own counter gives zero for CPU attention, LSTMs and grouped matmuls, so the formulas are here.
"""

import math
import operator
from dataclasses import dataclass

import torch
from torch import fx

from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.costs.fused_work import FUSED_WORK, CostedOperand, FusedWork
from autostage.runtime.capture.fused_op import AUTOCAST, traits_of
from autostage.runtime.capture.program import RECURRENT, arguments, kind, tensors
from autostage.runtime.capture.sizes import SizeValues, expression

_MATMULS = {"linear", "addmm", "mm", "bmm", "baddbmm", "matmul", "mv"}
_GATHERS = {"embedding", "index", "index_select", "gather"}
# Passes over the data in the forward and the backward direction, where it is more than one.
_PASSES = {
    "cross_entropy_loss": (3, 5),
    "softmax": (2, 2),
    "log_softmax": (2, 2),
    "layer_norm": (2, 3),
    "group_norm": (2, 3),
    "batch_norm": (2, 3),
    "rms_norm": (3, 6),
    "gelu": (2, 3),
    "dropout": (4, 1),
    "max_pool2d": (4, 2),
}


@dataclass
class OpWork:
    """The FLOPs and memory traffic of one op, forward and backward."""

    flops: int = 0
    bytes_moved: int = 0
    backward_flops: int = 0
    backward_bytes_moved: int = 0
    output_bytes: int = 0
    sent_bytes: int | None = None


class CostCounter:
    """Computes each op's `OpWork` for one set of batch dimensions."""

    def __init__(self, dataflow: Dataflow, values: SizeValues, on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        self._dataflow, self._program, self._values = dataflow, dataflow.program, values
        self._rows = max(math.prod(self.shape(t)) for node in self._program.inputs for t in tensors(node))

    def cost(self, op: fx.Node) -> OpWork:
        cost = self._work(op)
        if op in self._dataflow.only_in_bf16:
            cost.sent_bytes = cost.output_bytes // 2
        return cost

    def is_fp32_product(self, op: fx.Node) -> bool:
        is_fp32 = bool(self._product_flops(op)) and tensors(op)[0].dtype == torch.float32
        return is_fp32 and not (traits_of(op.target) and self._element_bytes(op) < 4)

    def has_serial_traffic(self, op: fx.Node) -> bool:
        """Whether it is a fused op with products, whose bytes are those of the kernels between them."""
        return bool(traits_of(op.target) and self._product_flops(op))

    def _work(self, op: fx.Node) -> OpWork:
        name, output = kind(op), self._bytes(op)
        if op.op == "placeholder" or self._is_view(op):
            # Reading part of a tensor costs nothing, but its gradient is scattered into zeros.
            scatters = (
                name in ("slice", "select", "split", "chunk", "unbind") and op in self._dataflow.needs_grad
            )
            return OpWork(output_bytes=output, backward_bytes_moved=2 * output * scatters)
        read = output if name in _GATHERS else sum(self._read_bytes(op, n) for n in op.all_input_nodes)
        is_one_kernel = name == "rms_norm" and not self._on_cpu
        forward_passes, backward_passes = (1, 2) if is_one_kernel else _PASSES.get(name, (1, 1))
        products = self._product_flops(op)
        elements = sum(math.prod(self.shape(tensor)) for tensor in tensors(op))
        cost = OpWork(products or elements, (read + output) * forward_passes, output_bytes=output)
        scores = self._score_bytes(op)
        cost.bytes_moved += 12 * scores
        if op in self._dataflow.needs_grad:
            receivers = [source for source in op.all_input_nodes if source in self._dataflow.needs_grad]
            operands = min(2, sum(any(t.ndim > 1 for t in tensors(source)) for source in receivers))
            cost.backward_flops = products * operands if products else elements * len(receivers)
            if name not in ("add", "add_"):
                written = sum(self._read_bytes(op, source) for source in receivers)
                cost.backward_bytes_moved = (read + output + written) * backward_passes
            cost.backward_bytes_moved += 6 * scores
        if work := self._fused_work(op):
            cost.bytes_moved, cost.backward_flops = work.bytes_moved, work.backward_flops
            cost.backward_bytes_moved = work.backward_bytes_moved * (op in self._dataflow.needs_grad)
        return cost

    def _fused_work(self, op: fx.Node) -> FusedWork | None:
        def operand(node: fx.Node) -> CostedOperand:
            learns = self._dataflow.needs_grad.issuperset((op, node))
            return CostedOperand(self.shape(tensors(node)[0]), tensors(node)[0].dtype, learns)

        if op.target not in FUSED_WORK:
            return None
        given = {name: operand(a) if isinstance(a, fx.Node) else a for name, a in arguments(op).items()}
        return FUSED_WORK[op.target](**given)

    def _element_bytes(self, op: fx.Node) -> int:
        """Returns the size of the elements that a fused op computes with."""
        floats = (t for node in op.all_input_nodes for t in tensors(node) if t.is_floating_point())
        return 2 if op.meta.get(AUTOCAST) else next(floats).element_size()

    def _score_bytes(self, op: fx.Node) -> int:
        """Returns the size of the score matrix that CPU attention writes out when it has dropout."""
        given = arguments(op)
        if not (self._on_cpu and kind(op) == "scaled_dot_product_attention" and given["dropout_p"]):
            return 0
        keys = self.shape(tensors(given["key"])[0])[-2]
        return 4 * keys * math.prod(self.shape(tensors(op)[0])[:-1])

    def shape(self, tensor: torch.Tensor) -> list[int]:
        sizes = self._program.sizes
        # A size that depends on the data is most often a selection of the batch's tokens.
        return [
            sizes.evaluate(expression(n), self._values) if sizes.is_known(n) else self._rows
            for n in tensor.shape
        ]

    def _bytes(self, node: fx.Node) -> int:
        return sum(math.prod(self.shape(tensor)) * tensor.element_size() for tensor in tensors(node))

    def _read_bytes(self, op: fx.Node, source: fx.Node) -> int:
        return self._bytes(source) // (2 if self._dataflow.reads_copy(op, source) else 1)

    def _is_view(self, op: fx.Node) -> bool:
        name, given = kind(op), arguments(op)
        if name == "dropout":
            return not (given["train"] and given["p"])
        if name in ("to", "type_as"):
            return tensors(op)[0].dtype == tensors(op.all_input_nodes[0])[0].dtype
        if name == "contiguous":
            return False
        return op.target is operator.getitem or bool(getattr(op.target, "is_view", False))

    def _product_flops(self, op: fx.Node) -> int:
        name = kind(op)
        shapes = [self.shape(t) for source in op.all_input_nodes for t in tensors(source)]
        if not shapes or not tensors(op):
            return 0
        if work := self._fused_work(op):
            return work.flops
        result = self.shape(tensors(op)[0])
        if name in _MATMULS:
            return 2 * math.prod(result) * shapes[name in ("addmm", "baddbmm")][-1]
        if name.startswith("conv") and len(shapes) > 1:
            transposed = "transpose" in name or arguments(op).get("transposed")
            return 2 * math.prod(shapes[0] if transposed else result) * math.prod(shapes[1][1:])
        if name == "scaled_dot_product_attention":
            keys = self.shape(tensors(arguments(op)["key"])[0])
            flops = 2 * math.prod(result[:-1]) * keys[-2] * (keys[-1] + result[-1])
            skips_half = arguments(op)["is_causal"] is True and not self._score_bytes(op)
            return flops // 2 if skips_half else flops
        if "grouped_mm" in name:
            return 2 * math.prod(result) * shapes[0][-1]
        if name == "einsum":
            terms = str(op.args[0]).replace(" ", "").partition("->")[0].split(",")
            extents = {
                letter: size
                for term, shape in zip(terms, shapes, strict=False)
                for letter, size in zip(reversed(term.replace("...", "")), reversed(shape), strict=False)
            }
            return 2 * max(math.prod(extents.values()), math.prod(result))
        if name in RECURRENT or name in ("autograd_function", "hooked_module"):
            weights = [tensors(source)[0] for source in op.all_input_nodes if source in self._program.state]
            return 2 * math.prod(result[:-1]) * sum(weight.numel() for weight in weights if weight.ndim > 1)
        return 0
