"""What becomes of each field of `TrainingArguments` and of TRL's configurations."""

import dataclasses
import math
from typing import Any

from autostage.api.errors import UserError
from autostage.api.resources.job import KeepBest, TrainingSettings
from autostage.runtime.adapters.common.agreement import (
    Stated,
    require_length,
    require_precision,
    steps_between_evaluations,
)
from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.user_code.references import is_job_module, namespace_of

HONOURED = {
    *("per_device_train_batch_size", "gradient_accumulation_steps", "average_tokens_across_devices"),
    *("num_train_epochs", "max_steps", "learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs"),
    *("warmup_steps", "optim", "optim_args", "optim_target_modules", "weight_decay", "adam_beta1"),
    *("adam_beta2", "adam_epsilon", "max_grad_norm", "label_smoothing_factor", "bf16", "tf32", "use_cache"),
    *("neftune_noise_alpha", "seed", "data_seed", "full_determinism", "report_to", "eval_strategy"),
    *("eval_steps", "prediction_loss_only", "include_for_metrics", "batch_eval_metrics", "save_strategy"),
    *("save_steps", "save_total_limit", "load_best_model_at_end", "metric_for_best_model"),
    *("greater_is_better", "dataloader_drop_last", "remove_unused_columns", "label_names"),
    *("train_sampling_strategy", "length_column_name", "log_level", "generation_config", "run_name"),
    *("model_init_kwargs", "trust_remote_code", "router_aux_loss_coef", "chat_template_path"),
    *("dataset_text_field", "dataset_kwargs", "dataset_num_proc", "eos_token", "pad_token", "max_length"),
    *("truncation_mode", "shuffle_dataset", "packing", "packing_strategy", "eval_packing"),
    *("pad_to_multiple_of", "completion_only_loss", "assistant_only_loss", "loss_type", "loss_weights"),
    *("disable_dropout", "ld_alpha", "f_divergence_type", "f_alpha_divergence_coef", "label_smoothing"),
    *("beta", "use_weighting", "discopop_tau", "center_rewards_coefficient"),
    "restore_callback_states_from_checkpoint",
}
"""The trainer's own code applies these, or `stated_settings` does."""
REPLACED = {
    *("use_cpu", "local_rank", "fsdp", "fsdp_config", "deepspeed", "parallelism_config"),
    *("accelerator_config", "ddp_backend", "ddp_timeout", "ddp_find_unused_parameters", "ddp_bucket_cap_mb"),
    *("ddp_broadcast_buffers", "ddp_static_graph", "activation_checkpointing"),
    *("activation_checkpointing_kwargs", "gradient_checkpointing", "gradient_checkpointing_kwargs"),
    *("activation_offloading", "torch_compile", "torch_compile_backend", "torch_compile_mode"),
    *("use_liger_kernel", "liger_kernel_config", "torch_empty_cache_steps", "padding_free"),
    *("precompute_ref_log_probs", "precompute_ref_batch_size", "dataloader_num_workers"),
    *("dataloader_pin_memory", "dataloader_persistent_workers", "dataloader_prefetch_factor"),
    *("dataloader_multiprocessing_context", "dataloader_in_order", "per_device_eval_batch_size"),
    *("eval_accumulation_steps", "eval_use_gather_object", "bf16_full_eval", "fp16_full_eval", "output_dir"),
    *("save_on_each_node", "save_only_model", "enable_jit_checkpoint"),
    *("ignore_data_skip", "logging_strategy", "logging_steps"),
    *("logging_first_step", "logging_nan_inf_filter", "log_on_each_node", "log_level_replica"),
    *("disable_tqdm", "include_num_input_tokens_seen", "skip_memory_metrics", "project"),
}
"""These concern speed, placement or the keeping of records, which Autostage decides."""
INERT = {
    *("do_train", "do_eval", "do_predict", "hub_token", "hub_private_repo", "hub_model_id", "hub_strategy"),
    *("hub_always_push", "hub_revision", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"),
    *("ref_model_mixup_alpha", "ref_model_sync_steps", "sortish_sampler", "predict_with_generate"),
    *("generation_max_length", "generation_num_beams"),
}
"""`Trainer.train` reads these only together with something that is refused, or not at all."""
REFUSED = {
    "fp16": "use bf16=True and training.precision: bf16",
    "auto_find_batch_size": "remove it; the plan divides the batch so that it fits",
    "push_to_hub": "upload model/ when the job has ended, or set on_save on the Training",
    "resume_from_checkpoint": "a job resumes by itself; load other weights with from_pretrained",
    "eval_on_start": "remove it",
    "eval_delay": "remove it",
    "eval_do_concat_batches": "compute_metrics gets joined arrays, padded with -100",
    "debug": "remove it; a job stops at the first loss that is not finite",
    "sync_ref_model": "the reference model stays frozen",
}
"""These must have their defaults. Each has its remedy."""


def refuse_field(args: Any, name: str, remedy: str) -> UserError:
    return refused(f"{type(args).__name__}.{_written(args, name)}", remedy)


def _written(args: Any, name: str) -> str:
    value = getattr(args, name)
    return f"{name}={getattr(value, 'value', value)!r}"


def _has_default(args: Any, name: str) -> bool:
    field, value = type(args).__dataclass_fields__[name], getattr(args, name)
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return value == default or (value == [] and not default)


def _is_unset(args: Any, name: str) -> bool:
    """Tells a float's default from the same number in the script, as in `num_train_epochs=3`."""
    default = type(args).__dataclass_fields__[name].default
    return getattr(args, name) is default if isinstance(default, float) else _has_default(args, name)


def check_fields(args: Any) -> None:
    """Refuses what cannot be honoured, and any field of another release that is not at its default."""
    libraries = [kind for kind in type(args).__mro__ if not is_job_module(namespace_of(kind))]
    for field in dataclasses.fields(libraries[0]):  # The script's own fields are for its own code.
        name = field.name
        if field.init and name not in HONOURED | REPLACED | INERT and not _has_default(args, name):
            raise refuse_field(args, name, REFUSED.get(name, "Autostage does not know it, so leave it unset"))
    if any(part in args.optim for part in ("lomo", "layerwise", "schedule_free")):
        raise refuse_field(args, "optim", "it needs a training loop of its own, so choose another")
    if args.lr_scheduler_type == "greedy":
        raise refuse_field(args, "lr_scheduler_type", "use reduce_lr_on_plateau")
    if getattr(args, "train_sampling_strategy", "") == "batch_rebalance":
        raise refuse_field(args, "train_sampling_strategy", "use random or group_by_length")


def check_against(args: Any, settings: TrainingSettings, epoch_steps: int | None) -> None:
    """Raises if the script and the manifest disagree on a setting that only the manifest can make."""
    steps = Stated(_written(args, "max_steps"), args.max_steps) if args.max_steps > 0 else None
    epochs = Stated(_written(args, "num_train_epochs"), args.num_train_epochs)
    require_length(
        settings, epoch_steps, steps, None if steps or _is_unset(args, "num_train_epochs") else epochs
    )
    is_trls = args.bf16 and type(args).__dataclass_fields__["bf16"].default is None
    source = _written(args, "bf16") + " (TRL's default)" * is_trls
    require_precision(settings, Stated(source, "bf16" if args.bf16 else "fp32", _has_default(args, "bf16")))


def stated_settings(
    args: Any, settings: TrainingSettings, epoch_steps: int | None, patience: int | None
) -> dict[str, Stated]:
    """Returns the script's values for the fields of `spec.training`."""

    def stated(name: str, value: Any) -> Stated:
        return Stated(_written(args, name), value, _is_unset(args, name))

    def interval(strategy: str, name: str) -> Stated | None:
        if getattr(args, strategy) == "epoch" and epoch_steps:
            every = (
                steps_between_evaluations(settings, epoch_steps, 1) if name == "eval_steps" else epoch_steps
            )
            return stated(strategy, every) if every or settings.eval_every_steps != epoch_steps else None
        if getattr(args, strategy) == "epoch":
            raise refuse_field(args, strategy, "the data set has no length, so count in steps")
        if getattr(args, strategy) != "steps" or _has_default(args, name):
            return None
        every = getattr(args, name)
        return stated(name, math.ceil(every * settings.last_step if every < 1 else every))

    seed = "seed" if args.data_seed is None else "data_seed"
    found = {
        "seed": stated(seed, getattr(args, seed)),
        "max_grad_norm": stated("max_grad_norm", float(max(args.max_grad_norm or 0, 0)) or None),
        "eval_every_steps": interval("eval_strategy", "eval_steps"),
        "checkpoint_every_steps": interval("save_strategy", "save_steps"),
        "keep_checkpoints": stated("save_total_limit", args.save_total_limit)
        if args.save_total_limit
        else None,
    }
    if args.load_best_model_at_end or args.save_strategy == "best" or patience:
        if not (metric := args.metric_for_best_model):
            raise refused("EarlyStoppingCallback without metric_for_best_model", "set that argument")
        mode = "max" if args.greater_is_better else "min"
        rule = KeepBest(metric=f"eval_{metric.removeprefix('eval_')}", mode=mode, patience=patience)
        found["keep_best"] = stated("metric_for_best_model", rule)
    return {name: value for name, value in found.items() if value}
