"""What is known about an optimizer or a scheduler without trying it."""

import dis
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import CodeType
from typing import Any

import torch
from torch import nn

from autostage.runtime.user_code.plain_numbers import HeldNumber, numbers_in
from autostage.runtime.user_code.references import reachable, user_codes
from autostage.runtime.user_code.stale_models import built_modules

# These update each element from its own history, so a shard of a matrix is updated as the whole is.
_ELEMENTWISE = {
    *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
    *("RMSprop", "Adagrad", "Adadelta", "ASGD", "Rprop"),
}
_BITS = ("", "8bit", "32bit")
# These update each weight from its own history. Most need a GPU, and so cannot be tried in the tracer.
_PER_WEIGHT = {
    "torch": {*_ELEMENTWISE, "Adafactor", "Muon", "SparseAdam"},
    "transformers": {"Adafactor"},
    "bitsandbytes": {
        f"{paged}{name}{bits}"
        for paged in ("", "Paged")
        for name in ("Adam", "AdamW", "Lion")
        for bits in _BITS
    },
    "torchao": {f"{name}{bits}" for name in ("Adam", "AdamW") for bits in ("4bit", "8bit", "Fp8")},
    "apex": {"FusedAdam", "FusedSGD"},
    "deepspeed": {"FusedAdam", "FusedLion"},
    "transformer_engine": {"FusedAdam", "FusedSGD"},
}
_WEIGHT_NAMES = {"grad", "state"}
_STORES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_DEREF", "STORE_GLOBAL"}
_WRITER = re.compile(r"update|__set\w+|\w*[^_]_")
_torch_optimizer = import_module("torch.optim.optimizer")


def is_per_weight(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer is known to update each weight from that weight's own history."""
    kind = _kind(optimizer)
    package = kind.__module__.partition(".")[0]
    listed = kind.__name__ in _PER_WEIGHT.get(package, ())
    return listed and all(_is_from(package, step) for step in _steps(optimizer))


def is_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer is known to update each element by itself, so that weights may be sharded."""
    kind = _kind(optimizer)
    return kind.__name__ in _ELEMENTWISE and kind.__module__.startswith("torch.") and is_per_weight(optimizer)


def counts_steps_by_weight(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is known to make no difference how many calls of `step` the weights are spread over."""
    return is_per_weight(optimizer) and _kind(optimizer).__module__.startswith(("torch.", "transformers."))


def _kind(optimizer: torch.optim.Optimizer) -> type:
    """Returns the optimizer's class, skipping subclasses that only choose settings or override `step`.

    `_steps` judges such a `step`.
    """
    for kind in type(optimizer).__mro__:
        added = {name for name in vars(kind) if not name.startswith("__")} - {"step"}
        if added or kind.__module__.partition(".")[0] in _PER_WEIGHT:
            break
    return kind


def code_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Returns the objects from which all code that runs in a step is reachable."""
    return [optimizer, *_steps(optimizer), *step_hooks(optimizer)]


def _steps(optimizer: torch.optim.Optimizer) -> Iterator[Any]:
    """Yields `step`, and the functions that it wraps."""
    step: Any
    for step in (optimizer.step, type(optimizer).step):
        while step is not None:
            yield (step := getattr(step, "__func__", step))
            step = getattr(step, "__wrapped__", None)


def _is_from(package: str, function: Any) -> bool:
    """Whether the function is from `package` or torch. Its globals tell, as `wraps` copies `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] in (package, "torch")


def _hook_tables(optimizer: torch.optim.Optimizer | None) -> list[dict[int, Any]]:
    """Returns the global tables of step hooks and the optimizer's own, which a wrapper may lack."""
    own = [getattr(optimizer, f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]
    return [_torch_optimizer._global_optimizer_pre_hooks, _torch_optimizer._global_optimizer_post_hooks, *own]


def hooks_around_step(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """Returns the hooks that `step` calls before and after its update, each in torch's order."""
    global_pre, global_post, pre, post = (list(table.values()) for table in _hook_tables(optimizer))
    return global_pre + pre, post + global_post


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Returns the global step hooks, the optimizer's, and those of optimizers inside it.

    torch's own are left out: its profiler has one that only counts.
    """
    inner = [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]
    hooks = (hook for each in (optimizer, *inner) for table in _hook_tables(each) for hook in table.values())
    return [hook for hook in hooks if not _is_from("torch", hook)]


@contextmanager
def without_hooks(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Removes the step hooks for a trial, since a hook may log, save or change the model."""
    tables = [(table, dict(table)) for table in _hook_tables(optimizer)]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def reaches_model(roots: list[Any], model: nn.Module) -> bool:
    """Whether the roots refer to the model other than through an optimizer's groups, as by a closure."""
    parts = {id(part) for part in (*built_modules(), *model.modules(), *model.parameters(), *model.buffers())}
    found = reachable(roots, stop=lambda value: _is_optimizer(value) and value is not roots[0])
    return any(id(value) in parts for value, _ in found)


def may_read_weights(root: Any) -> bool:
    """Whether the code names `params`, `grad` or `state`, its only ways from an optimizer to the weights."""
    return any("params" in code.co_consts or _WEIGHT_NAMES & set(code.co_names) for code in _codes(root))


def writable_shared_numbers(running: Any, others: list[Any]) -> list[HeldNumber]:
    """Returns the numbers that `running` shares with the `others`, if its code writes to anything."""
    writes = any(
        op.opname in _STORES or (op.opname in ("LOAD_ATTR", "LOAD_METHOD") and _WRITER.fullmatch(op.argval))
        for code in _codes(running)
        for op in dis.get_instructions(code)
    )
    places = {number.place for number in numbers_in([running], _is_optimizer)} if writes else set()
    return [number for number in numbers_in(others if places else []) if number.place in places]


def _codes(root: Any) -> Iterator[CodeType]:
    return user_codes([root], _is_optimizer)


def _is_optimizer(value: Any) -> bool:
    return issubclass(type(value), torch.optim.Optimizer)
