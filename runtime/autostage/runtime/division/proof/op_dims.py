"""The ops that are known, and the dimensions along which each combines or moves elements.

Along any other dimension a known op treats every position by itself. Nothing is assumed of the rest.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from autostage.runtime.capture.fused_op import traits_of
from autostage.runtime.capture.program import ATTENTION_MASK, RECURRENT, arguments, kind, value

Across = Callable[[str, int], Iterable[int]]
"""(name of an argument, its number of dimensions) -> dimensions of it, which may be negative."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RESHAPES = _names("view reshape _unsafe_view flatten unflatten ravel view_as reshape_as")
VIEWS = _names(
    """alias detach clone contiguous lift_fresh_copy unsqueeze squeeze transpose permute t numpy_T mT
    movedim moveaxis swapaxes swapdims expand expand_as broadcast_to getitem"""
)
"""The ops that only repeat elements, or renumber dimensions."""
CASTS = _names("to _to_copy type_as")
PAIR_LOSSES = _names(
    """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
    kl_div soft_margin_loss poisson_nll_loss hinge_embedding_loss margin_ranking_loss"""
)
CLASS_LOSSES = _names("cross_entropy_loss nll_loss nll_loss_nd nll_loss2d")
VECTOR_LOSSES = _names(
    """cosine_embedding_loss triplet_margin_loss multi_margin_loss multilabel_margin_loss"""
)
PRODUCTS = _names("matmul mm bmm mv dot vdot addmm baddbmm einsum linear")

# Most have no `pointwise` tag because they are composite.
_ELEMENTWISE = _names(
    """__and__ __or__ __xor__ __iand__ __ior__ __ixor__ __lshift__ __rshift__ add sub rsub mul div neg pow
    true_divide floor_divide multiply divide subtract negative absolute clip square fmod remainder where
    masked_fill copy fill zero eq ne lt le gt ge greater less greater_equal less_equal not_equal isclose
    isfinite isneginf isposinf isreal relu relu6 leaky_relu elu selu celu gelu silu mish softplus softshrink
    hardshrink hardtanh hardsigmoid hardswish log_sigmoid threshold rrelu prelu sigmoid tanh exp log logit
    dropout native_dropout feature_dropout alpha_dropout feature_alpha_dropout bernoulli normal uniform
    exponential random poisson _standard_gamma broadcast_tensors complex polar real imag conj _conj
    resolve_conj view_as_real view_as_complex one_hot arctan arctan2 arcsin arccos arcsinh arctanh
    special_expit special_logit special_erf special_erfc special_erfinv special_gammaln special_digamma
    special_ndtr special_log_ndtr special_xlogy special_log1p special_expm1 float_power heaviside
    fake_quantize_per_tensor_affine"""
)
_ALONG_DIM = _names(
    """softmax _softmax log_softmax _log_softmax _safe_softmax cumsum cumprod cummax cummin logcumsumexp
    sum nansum mean nanmean prod max min amax amin aminmax argmax argmin any all count_nonzero logsumexp
    var std var_mean std_mean norm linalg_vector_norm linalg_norm linalg_matrix_norm frobenius_norm median
    nanmedian mode kthvalue quantile topk sort argsort flip roll cat concat concatenate slice narrow select
    split split_with_sizes unsafe_split unsafe_chunk chunk tensor_split unbind glu diff repeat_interleave
    gather take_along_dim scatter scatter_add scatter_reduce index_select index_add index_copy index_fill
    slice_scatter select_scatter cosine_similarity linalg_cross linalg_vecdot fft_fft fft_ifft fft_rfft
    fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_fftshift
    fft_ifftshift"""
)
_LAST_DIMS = {
    **dict.fromkeys(
        _names("linear bilinear cdist pairwise_distance multinomial diag_embed stft") | VECTOR_LOSSES, 1
    ),
    **dict.fromkeys(_names("tril triu linalg_inv inverse linalg_det linalg_solve"), 2),
    **dict.fromkeys(_names("scaled_dot_product_attention"), 2),
    **dict.fromkeys(_names("pixel_shuffle pixel_unshuffle im2col"), 3),
}
_ALL_BUT_FIRST = _names(
    """group_norm instance_norm grid_sampler affine_grid_generator col2im convolution channel_shuffle
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell embedding_bag"""
)
_WEIGHTS = _names("weight bias running_mean running_var params w_ih w_hh b_ih b_hh offsets")


def base_name(op: fx.Node) -> str:
    """Returns the op's kind, without the underscore of an in-place form."""
    name = kind(op)
    return name if name.endswith("__") else name.removesuffix("_")


def is_elementwise(op: fx.Node) -> bool:
    name = base_name(op)
    if getattr(op.target, "namespace", "aten") not in ("aten", "prims"):
        return False
    if name in ("max", "min"):
        return "other" in arguments(op)
    if name in ("where", "repeat_interleave"):
        return name == "where" and "self" in arguments(op)
    return (
        name in _ELEMENTWISE | VIEWS | CASTS | PAIR_LOSSES
        or name.endswith("_like")
        or name == ATTENTION_MASK
        or torch.Tag.pointwise in getattr(op.target, "tags", ())
    )


def across(op: fx.Node) -> Across | None:
    """Returns the dimensions along which the op combines elements, or None for an unknown op.

    Reshapes and indexing have rules of their own.
    """
    if is_elementwise(op):
        return lambda argument, ndim: ()
    if traits := traits_of(op.target):
        return lambda argument, ndim: traits.across.get(argument, range(ndim))
    if getattr(op.target, "namespace", None) != "aten":
        return None
    name, given = base_name(op), arguments(op)
    if name in PRODUCTS - {"linear"}:
        return _contracted(name, given)
    dims = _dims_of_data(name, given)
    if dims is None:
        return None
    return lambda argument, ndim: range(ndim) if argument in _WEIGHTS else dims(argument, ndim)


def _dims_of_data(name: str, given: dict[str, Any]) -> Across | None:
    if name in _ALONG_DIM:
        return _along_dim(name, given)
    if name in ("stack", "repeat", "tile", "embedding"):
        return lambda argument, ndim: ()
    if (last := _last_dims(name, given)) is not None:
        return lambda argument, ndim: range(max(ndim - last, 0), ndim)
    if name in _ALL_BUT_FIRST:
        return lambda argument, ndim: range(1 if ndim > 1 else 0, ndim)
    if name in CLASS_LOSSES:
        return lambda argument, ndim: [min(1, ndim - 1)] if ndim == value(given["self"]).ndim else ()
    if name == "batch_norm":
        return lambda argument, ndim: range(ndim) if given["training"] else [1]
    if name in RECURRENT and "batch_first" in given:
        return lambda argument, ndim: (
            {0, 1, 2} - {0 if given["batch_first"] and argument == "input" else 1}
            if ndim == 3
            else range(ndim)
        )
    if name == "ctc_loss":
        return lambda argument, ndim: set(range(ndim)) - {1 if argument == "log_probs" else 0}
    if name in ("unfold", "diagonal"):
        return lambda argument, ndim: [given[key] for key in ("dimension", "dim1", "dim2") if key in given]
    if name in ("searchsorted", "bucketize"):
        return lambda argument, ndim: () if argument == "self" else [-1]
    return None


def _along_dim(name: str, given: dict[str, Any]) -> Across:
    dims = given.get("dim", given.get("dims"))
    listed = [dims] if isinstance(dims, int) else dims

    def along(argument: str, ndim: int) -> Iterable[int]:
        # The index of `index_select` and the like is a vector that runs along the op's own dimension.
        is_vector = (name.startswith("index_") and argument == "index") or argument == "repeats"
        return listed if listed and ndim and not is_vector else range(ndim)

    return along


def _last_dims(name: str, given: dict[str, Any]) -> int | None:
    if name in _LAST_DIMS:
        return _LAST_DIMS[name]
    if name in ("layer_norm", "native_layer_norm", "rms_norm"):
        return len(given["normalized_shape"])
    if name in ("pad", "constant_pad_nd"):
        padded = [index // 2 + 1 for index, width in enumerate(given["pad"]) if width != 0]
        return max(padded, default=0)
    for spatial in (1, 2, 3):
        if f"{spatial}d" in name and name.startswith("conv"):
            return spatial + 1
        if f"{spatial}d" in name and any(word in name for word in ("pool", "upsample", "_pad")):
            return spatial
    return None


def _contracted(name: str, given: dict[str, Any]) -> Across | None:
    if name == "einsum":
        return None  # Its operands share one argument; see `contracted_in_einsum`.
    added = {"self"} if name in ("addmm", "baddbmm") else set()
    left = {"addmm": "mat1", "baddbmm": "batch1"}.get(name, "self")
    return lambda argument, ndim: () if argument in added else [-1 if argument == left or ndim == 1 else -2]


def einsum_letters(equation: str, operand: int, ndim: int) -> str:
    """Returns a letter for each dimension of the operand, and a dot for each that the ellipsis covers."""
    letters = equation.replace(" ", "").partition("->")[0].split(",")[operand]
    return letters.replace("...", "." * (ndim - len(letters) + 3))


def contracted_in_einsum(equation: str, operand: int, ndim: int) -> list[int]:
    inputs, arrow, output = equation.partition("->")
    if not arrow:
        output = "." + "".join(letter for letter in inputs if inputs.count(letter) == 1)
    return [dim for dim, letter in enumerate(einsum_letters(equation, operand, ndim)) if letter not in output]
