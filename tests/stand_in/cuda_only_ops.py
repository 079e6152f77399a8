"""Ops that torch calls for CUDA tensors and that have no CPU kernel, apart from attention."""

import torch

aten = torch.ops.aten


def _with_out_dtype(product):
    def kernel(*arguments, out=None, **scales):
        *operands, out_dtype = arguments
        first, second = operands[-2:]
        if first.dtype != second.dtype:
            raise RuntimeError("input dtypes must be the same")
        if out_dtype != first.dtype and (out_dtype, first.element_size()) != (torch.float32, 2):
            raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
        if operands[0].dtype not in (first.dtype, out_dtype):
            raise RuntimeError("self dtype must be the same as either out_dtype or mat1 dtype")
        if out is not None and out.dtype != out_dtype:
            raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
        with torch._C._DisableAutocast():
            return product(*(operand.to(out_dtype) for operand in operands), **scales, out=out)

    return kernel


def _plus(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (_plus(input_gates, input_bias) + _plus(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return o * new_cell.tanh(), new_cell, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(hidden_grad, cell_grad, cell, new_cell, gates, has_bias):
    i, f, g, o = gates.chunk(4, 1)
    hidden_grad = torch.zeros_like(cell) if hidden_grad is None else hidden_grad
    squashed = new_cell.tanh()
    cell_grad = _plus(aten.tanh_backward(hidden_grad * o, squashed), cell_grad)
    gates_grad = torch.cat(
        [
            aten.sigmoid_backward(cell_grad * g, i),
            aten.sigmoid_backward(cell_grad * cell, f),
            aten.tanh_backward(cell_grad * i, g),
            aten.sigmoid_backward(hidden_grad * squashed, o),
        ],
        1,
    )
    return gates_grad, cell_grad * f, gates_grad.sum(0) if has_bias else None


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_r, input_z, input_n = _plus(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _plus(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, hidden_n], 1)


def _gru_cell_backward(grad, saved, has_bias):
    r, z, n, hidden, hidden_n = saved.chunk(5, 1)
    n_grad = aten.tanh_backward(grad * (1 - z), n)
    shared = [aten.sigmoid_backward(n_grad * hidden_n, r), aten.sigmoid_backward(grad * (hidden - n), z)]
    gate_grads = torch.cat([*shared, n_grad], 1), torch.cat([*shared, n_grad * r], 1)
    return *gate_grads, grad * z, *(each.sum(0) if has_bias else None for each in gate_grads)


KERNELS = {
    **{
        f"{product.__name__}.{overload}": _with_out_dtype(product)
        for product in (torch.mm, torch.addmm, torch.bmm, torch.baddbmm)
        for overload in ("dtype", "dtype_out")
    },
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "record_stream": lambda tensor, stream: None,
    # Each of these turns down a faster path that the stand-in lacks.
    **dict.fromkeys(
        [
            "_nested_tensor_from_mask_left_aligned",
            *(f"_use_{name}_ctc_loss{kind}" for name in ("cudnn", "miopen") for kind in ("", ".Tensor")),
        ],
        lambda *_: False,
    ),
}
