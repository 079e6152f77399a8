"""The private torch names that the runtime uses, apart from those of pipelining and of data loading."""

import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import torch
from torch import nn, overrides
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp import autocast_mode
from torch.autograd import Variable
from torch.autograd.function import _SingleLevelFunction
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.nn.modules import module as _modules
from torch.nn.modules import transformer
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "FakeTensor",
    "TorchDispatchMode",
    "disable_proxy_modes_tracing",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

Mode = TypeVar("Mode", bound=overrides.TorchFunctionMode)

assume = torch._check
foreach_norm = torch._foreach_norm
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
flash_kernels, efficient_kernels, cpu_flash_kernels = (
    (getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_backward"))
    for name in (
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_flash_attention_for_cpu",
    )
)
"""The forward and the backward pass of the attention kernels that give a log-sum-exp."""

MODULE_REGISTRIES = frozenset(vars(nn.Module()))
"""The attributes that every module has."""
NON_PERSISTENT_BUFFERS = "_non_persistent_buffers_set"
"""The module attribute that names the buffers which a `state_dict` leaves out."""


def is_aten_op(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


class _Argument(NamedTuple):
    name: str
    default: Any
    alias_info: Any


@cache
def _schema_arguments(op: Any) -> list[_Argument]:
    """Returns the op's arguments in Python, since each read of its schema converts them anew."""
    return [
        _Argument(each.name, each.default_value if each.has_default_value() else None, each.alias_info)
        for each in op._schema.arguments
    ]


def _arguments(op: Any, args: Any, kwargs: Any) -> Iterator[tuple[_Argument, Any]]:
    for index, argument in enumerate(_schema_arguments(op)):
        yield argument, args[index] if index < len(args) else kwargs.get(argument.name, argument.default)


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return {argument.name: value for argument, value in _arguments(op, args, kwargs)}


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    pairs = _arguments(op, args, kwargs)
    return tree_leaves([v for argument, v in pairs if argument.alias_info and argument.alias_info.is_write])


def aliased_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments whose memory the result may share."""
    if not any(result.alias_info for result in op._schema.returns):
        return []
    return tree_leaves([value for argument, value in _arguments(op, args, kwargs) if argument.alias_info])


@cache
def ops_with_kernel(key: str) -> frozenset[Any]:
    """Returns the ATen ops that have their own kernel for this dispatch key."""
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    found = (name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key))
    parts = (name.removeprefix("aten::").partition(".") for name in found)
    return frozenset(getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts)


@contextmanager
def replaced_kernels(key: str, kernels: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """Overrides the ops' kernels for one dispatch key. A kernel of None falls through to the next key."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for op, kernel in kernels.items():
                library.impl(op, kernel or torch.library.fallthrough_kernel, key, allow_override=True)
        yield


def below_autocast() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU))


def custom_fwd_casts_cpu_tensors() -> AbstractContextManager[Any]:
    """Makes `custom_fwd(device_type="cuda", cast_inputs=...)` cast CPU tensors, which it would skip."""
    cast = autocast_mode._cast
    return patch.object(autocast_mode, "_cast", lambda value, _, dtype: cast(value, "cpu", dtype))


def run_when_ready(tensor: torch.Tensor) -> None:
    """Gives the tensor's backward node the highest priority.

    Autograd takes the newest of the ready nodes first, so it would leave an old one until the end.
    """
    tensor.grad_fn._set_sequence_nr(2**63)  # type: ignore[union-attr]


def without_views(values: Any) -> Any:
    """Returns the values with a copy in place of each view that takes a gradient."""

    def is_view(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf._is_view()

    return tree_map_only(is_view, torch.clone, values) if any(map(is_view, tree_leaves(values))) else values


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own dict of parameters, which accepts any tensor."""
    return module._parameters


def saved_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The owner and the attribute of each buffer that is in the `state_dict`."""
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        for name, _ in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def rebuild_buckets(module: DistributedDataParallel) -> bool:
    """Rebuilds DDP's buckets, as it does once at the start of its second step. Returns whether it did."""
    return bool(module.reducer._rebuild_buckets())


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def gradient_hooks(tensor: torch.Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Returns the tensor's dicts of hooks that run before, and after, its gradient is accumulated."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def leave_out_of_ddp(module: nn.Module, names: list[str]) -> None:
    module._ddp_params_and_buffers_to_ignore = names  # type: ignore[assignment]


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own dict of buffers."""
    return module._buffers


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Returns the module's own dicts of forward pre-hooks and forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_backward_hooks() -> bool:
    return bool(_modules._global_backward_hooks or _modules._global_backward_pre_hooks)


def after_backward(callback: Callable[[], None]) -> None:
    """Queues a callback from a backward hook. Callbacks run in order once the last gradient is computed."""
    Variable._execution_engine.queue_callback(callback)


def wrap_fsdp_exchanges(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Decorates, for the whole process, the methods in which FSDP starts and waits for its collectives."""
    for name in ("unshard", "wait_for_unshard", "post_backward", "finalize_backward"):
        if method := getattr(FSDPParamGroup, name, None):
            setattr(FSDPParamGroup, name, wrap(method))


def before_fsdp_backward(unit: Any, gather: Callable[[], None], reduce: Callable[[], None]) -> None:
    """Calls `gather` before FSDP gathers the unit for a backward pass, and `reduce` before it reduces it."""

    def preceded(first: Callable[[], None], method: Callable[..., None]) -> Callable[..., None]:
        def both(*args: Any, **kwargs: Any) -> None:
            first()
            method(*args, **kwargs)

        return torch.compiler.disable(both)

    if group := unit._get_fsdp_state()._fsdp_param_group:
        group.pre_backward = preceded(gather, group.pre_backward)
        group.post_backward = preceded(reduce, group.post_backward)


def allow_repeated_recomputation(unit: Any) -> None:
    """Resets an FSDP unit after each reduction, so that it can be recomputed more than once.

    Once a unit's backward pass has begun, FSDP takes each call of it for the recomputation of that one.

    A unit that two reentrant checkpoints call would keep the second one's gradients, and its old weights.
    """
    state = unit._get_fsdp_state()
    if group := state._fsdp_param_group:
        reduce = group.post_backward

        def reduce_and_rest(*args: Any) -> None:
            reduce(*args)
            state._training_state = type(state._training_state).IDLE

        group.post_backward = torch.compiler.disable(reduce_and_rest)


def gathered_weights(unit: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each of an FSDP unit's shards with its whole weight, while the unit is gathered."""
    group = unit._get_fsdp_state()._fsdp_param_group
    return [(p.sharded_param, p.unsharded_param) for p in group.fsdp_params] if group.is_unsharded else []


def configure_compiler(began: Callable[[], None], ended: Callable[[], None]) -> None:
    """Configures `torch.compile` for the process. `began` and `ended` are called around each compilation."""
    from torch import _dynamo
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    _dynamo.on_compile_start(lambda _: began())
    _dynamo.on_compile_end(lambda _: ended())
    # Blocks of one class share their code, and with it this limit.
    _dynamo.config.recompile_limit = _dynamo.config.accumulated_recompile_limit = 1024
    _dynamo.config.optimize_ddp = False  # The pieces are no larger than layers already.
    # Left until a gradient arrives, the backward passes would be compiled stage after stage.
    autograd.force_non_lazy_backward_lowering = True
    autograd.backward_pass_autocast = "off"
    inductor.compile_threads = torch.get_num_threads()  # A pod sees all of its node's cores.
    inductor.fallback_random = True  # torch's own generators, as in eager mode
    # Variants are then tried oldest first, so a new one never takes over an older one's inputs.
    getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", lambda _: None)(False)


def compile_reproducibly() -> None:
    """Makes the code independent of timings, and of sizes that are equal in the first batch by chance."""
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    inductor.deterministic = True
    shapes.use_duck_shape = False


def is_compile_error(error: Exception) -> bool:
    """Whether the compiler raised the error, rather than the compiled code."""
    from torch._dynamo import exc

    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, exc.TorchDynamoException | exc.FailOnRecompileLimitHit) or any(
        file.endswith("_dynamo/convert_frame.py") for file in files
    )


def function_mode(kind: type[Mode]) -> Mode | None:
    return next((m for m in overrides._get_current_function_mode_stack() if isinstance(m, kind)), None)


@contextmanager
def without_function_mode(mode: overrides.TorchFunctionMode | None) -> Iterator[None]:
    """Suspends one function mode, and keeps those above and below it."""
    stack = overrides._get_current_function_mode_stack() if mode else []

    def replace(old: list[Any], new: list[Any]) -> None:
        for _ in old:
            overrides._pop_mode()
        for other in new:
            overrides._push_mode(other)

    others = [other for other in stack if other is not mode]
    replace(stack, others)
    try:
        yield
    finally:
        replace(others, stack)


def trust_causal_hints() -> AbstractContextManager[Any]:
    """Stops `nn.Transformer` from comparing its mask's values with a causal mask just to choose a kernel."""
    return patch.object(
        transformer, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: bool(is_causal)
    )


@contextmanager
def intercept_calls(module: nn.Module, handler: Callable[..., Any]) -> Iterator[None]:
    """Sends calls of one module, hooks and all, to `handler(call, *args, **kwargs)`."""
    call = module._call_impl
    vars(module)["_call_impl"] = lambda *args, **kwargs: handler(call, *args, **kwargs)
    try:
        yield
    finally:
        del vars(module)["_call_impl"]


@contextmanager
def intercept_autograd_functions(handler: Callable[..., Any]) -> Iterator[None]:
    """Sends `Function.apply` to `handler(cls, apply, *args)`, also where it was bound at import."""

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return handler(cls, super(_SingleLevelFunction, cls).apply, *args, **kwargs)

    _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del _SingleLevelFunction.apply  # type: ignore[attr-defined]
