"""Switches dropout off, and puts a fixed pattern in place of other noise, which differs between plans."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_GOLDEN_RATIO = 0.618034
_DRAWS = {
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm"),
    *("uniform_", "normal_", "bernoulli", "bernoulli_"),
}


def switch_off_dropout(model: nn.Module) -> None:
    """Zeroes dropout rates, and those of stochastic depth, which is usually a module's plain attribute."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and "drop" in (type(module).__name__ + name).lower() and value < 1:
                setattr(module, name, 1.0 if "keep" in name else 0.0)


@torch.compiler.assume_constant_result  # A block under the mode could otherwise not be compiled.
def _name(func: Any) -> str:
    return getattr(func, "__name__", "")


class FixedNoise(TorchFunctionMode):
    """Replaces random draws with a pattern that is the same for each sample, however a batch is divided."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        if args and "dropout" in name:
            return args[0]
        if name in _DRAWS:
            return _in_place_of(name, args, {key: v for key, v in kwargs.items() if key != "generator"})
        return func(*args, **{**kwargs, **({"dropout_p": 0.0} if "dropout_p" in kwargs else {})})


def _in_place_of(name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    if name == "randperm":
        return torch.arange(*args, **kwargs)
    if name.startswith("randint"):
        numbers = [
            *args[name == "randint_like" :],
            *(kwargs.pop(k) for k in ("low", "high", "size") if k in kwargs),
        ]
        if name == "randint":
            like = torch.empty(numbers.pop(), **{**kwargs, "dtype": kwargs.get("dtype") or torch.long})
        else:
            like = torch.empty_like(args[0], **kwargs)
        low, high = (0, *numbers)[-2:]
        return (low + _uniform(like) * (high - low)).floor().to(like.dtype)
    if name.startswith("rand"):
        like = (torch.empty_like if name.endswith("_like") else torch.empty)(*args, **kwargs)
        return (_normal if name.startswith("randn") else _uniform)(like).to(like.dtype)
    tensor, *given = args
    if name.startswith("bernoulli"):
        chance = given[0] if given else kwargs.get("p", tensor if name == "bernoulli" else 0.5)
        values = (_uniform(tensor) < chance).to(tensor.dtype)
        return values if name == "bernoulli" else tensor.copy_(values)
    keys = ("from", "to") if name == "uniform_" else ("mean", "std")
    first, second = given + [kwargs.get(keys[i], i) for i in range(len(given), 2)]
    if name == "uniform_":
        return tensor.copy_(first + (second - first) * _uniform(tensor))
    return tensor.copy_(first + second * _normal(tensor))


def _uniform(like: torch.Tensor) -> torch.Tensor:
    """Returns values spread over (0, 1) along the last dimension.

    A vector gets one value throughout, since its dimension may be the batch.
    """
    places = torch.arange(like.shape[-1] if like.ndim > 1 else 1, device=like.device)
    values = 0.01 + 0.98 * ((places + 1) * _GOLDEN_RATIO).frac()
    return (values if like.ndim else values[0]).expand(like.shape).clone()


def _normal(like: torch.Tensor) -> torch.Tensor:
    return torch.special.ndtri(_uniform(like))
