"""Says which hooks of a LightningModule or a DataModule are called, and refuses the others."""

import dis
import inspect
from typing import Any

from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.lit.arguments import is_lightnings

_CALLED = {
    *("training_step", "validation_step", "configure_optimizers", "configure_callbacks", "configure_model"),
    *("prepare_data", "setup", "train_dataloader", "val_dataloader", "on_before_batch_transfer"),
    *("transfer_batch_to_device", "on_after_batch_transfer", "on_fit_start", "on_train_start"),
    *("on_validation_epoch_start", "on_validation_epoch_end"),
}
_OF_THE_LOOP = {
    *("backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step", "clip_gradients"),
    *("teardown", "log", "log_dict", "configure_gradient_clipping", "configure_sharded_model"),
    *("training_step_end", "training_epoch_end", "validation_step_end", "validation_epoch_end"),
}
"""With those that start with `on_`, the methods that `fit` would call."""
_REMEDIES = {
    "configure_gradient_clipping": "set training.maxGradNorm",
    "lr_scheduler_step": "use a scheduler of torch.optim.lr_scheduler",
    "optimizer_step": "use a scheduler for the rate, or a step hook on the optimizer",
    "on_before_optimizer_step": "grad_norm is logged already; else use a step hook on the optimizer",
    "on_train_epoch_end": "log in training_step, or set on_metrics on the Training",
    **dict.fromkeys(("on_save_checkpoint", "on_load_checkpoint"), "use get_extra_state and set_extra_state"),
    **dict.fromkeys(("on_fit_end", "on_train_end", "teardown"), "set on_save on the Training"),
    **dict.fromkeys(("state_dict", "load_state_dict"), "a resumed job finds its place in the data by itself"),
}
_ACTING = {
    "backward",
    "optimizer_step",
    "optimizer_zero_grad",
    "lr_scheduler_step",
    "configure_gradient_clipping",
}
"""Lightning's own versions do something, so even an empty one is a change."""
_EPOCH_HOOKS = ("on_validation_epoch_start", "on_validation_epoch_end")


def overrides(owner: Any, name: str) -> bool:
    """Whether the script defines this method of a module or a DataModule."""
    kind = next((kind for kind in type(owner).__mro__ if name in vars(kind)), None)
    if kind is not None and not is_lightnings(kind) and not kind.__module__.startswith("torch."):
        return name in _ACTING or not _does_nothing(getattr(kind, name))
    return callable(getattr(owner, "__dict__", {}).get(name))


def _does_nothing(method: Any) -> bool:
    """Whether its body is only `pass` or a docstring, as in a project's template."""
    if not inspect.isfunction(method):
        return False
    ops = (op for op in dis.get_instructions(method) if op.opname not in ("RESUME", "NOP", "RETURN_VALUE"))
    return all(op.opname.endswith("_CONST") and op.argval is None for op in ops)


def check_hooks(owner: Any, also: tuple[str, ...] = ()) -> None:
    theirs = [kind for kind in type(owner).__mro__ if is_lightnings(kind)]
    events = {name for kind in theirs for name in vars(kind) if name.startswith("on_") and name != "on_gpu"}
    for name in sorted({*events, *_OF_THE_LOOP, *also} - _CALLED):
        if overrides(owner, name) and not name.startswith(("on_test_", "on_predict_")):
            remedy = _REMEDIES.get(name, "Autostage runs the training loop, and would not call it")
            raise refused(f"the hook {type(owner).__name__}.{name}", remedy)


def check_module(module: Any) -> None:
    name = type(module).__name__
    if not module.automatic_optimization:
        raise refused(
            f"{name}.automatic_optimization = False",
            "return one loss from training_step, and one optimizer from configure_optimizers",
        )
    check_hooks(module)
    for step in ("training_step", "validation_step"):
        if "dataloader_iter" in inspect.signature(getattr(module, step)).parameters:
            raise refused(f"dataloader_iter in {name}.{step}", "take the batch")
    _require_no_effect_on_training(module)


def _require_no_effect_on_training(module: Any) -> None:
    """The hooks around a validation run in one process, on a module without the trained weights."""
    own = [
        kind for kind in type(module).__mro__ if not is_lightnings(kind) and "torch" not in kind.__module__
    ]
    codes = {
        name: method.__code__
        for kind in reversed(own)
        for name, method in vars(kind).items()
        if inspect.isfunction(method) and not name.startswith(("__", "on_test_", "test_", "predict_"))
    }
    read = {each for name, code in codes.items() if name not in _EPOCH_HOOKS for each in code.co_names}
    for hook in filter(codes.__contains__, _EPOCH_HOOKS):
        stored = {op.argval for op in dis.get_instructions(codes[hook]) if op.opname == "STORE_ATTR"}
        changed = {name for name in stored & read if not isinstance(vars(module).get(name), list)}
        weights = {
            "parameters",
            "named_parameters",
            "state_dict",
            "load_state_dict",
            "weight",
            "requires_grad_",
        }
        for name in sorted(changed | weights.intersection(codes[hook].co_names)):
            raise refused(
                f"using `{name}` in {type(module).__name__}.{hook}",
                "that hook may only compute and log values from metrics and from lists of outputs",
            )
