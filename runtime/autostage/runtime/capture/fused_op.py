"""Fused ops: our functions that stand for several of a model's ops, and what the analyses know of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

AUTOCAST = "autocast"
"""The key in a fused op's `meta` that says whether it reads its `autocast` operands in bf16."""


@dataclass(frozen=True)
class FusedTraits:
    """Describes a fused op by the names of its parameters. It returns one new tensor, and writes to none."""

    across: Mapping[str, tuple[int, ...]]
    """The operands that hold tokens, each with the dimensions along which the op combines elements. Along
    the others it treats each position by itself, and the operands broadcast. The result has those positions
    too. The other operands are weights."""
    autocast: tuple[str, ...] = ()
    """The operands that it reads in bf16 under autocast. They may come in bf16 where the trace had fp32."""
    result_dtype: str | None = None
    """The parameter that sets the result's dtype. It becomes bf16 where all readers would round to that."""
    compiles: bool = False
    """torch.compile can trace it, and so join it with the ops around it."""


_TRAITS: dict[Callable[..., Any], FusedTraits] = {}


def fused(traits: FusedTraits) -> Callable[[_Function], _Function]:
    """Declares a fused op. It must run on meta tensors too, which is how its memory is counted.

    Its FLOPs and its traffic go into `FUSED_WORK`.
    """

    def declare(function: _Function) -> _Function:
        _TRAITS[function] = traits
        return function

    return declare


def traits_of(target: Any) -> FusedTraits | None:
    return _TRAITS.get(target)
