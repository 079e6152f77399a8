"""What is in force while an entrypoint builds a `Trainer`.

Every rank and the trace pod run that code, so it may take no GPU, hold no large model, and write nothing.
"""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from tqdm import tqdm  # type: ignore[import-untyped]
from transformers import Trainer, TrainingArguments

from autostage.runtime.adapters.common.skeletons import build_skeleton
from autostage.runtime.adapters.hf.arguments import REFUSED, refuse_field
from autostage.runtime.adapters.hf.unread_models import switched, unread_models
from autostage.runtime.user_code.references import job_codes

_ON_THE_HOST = {
    "use_cpu": True,
    **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config", "parallelism_config", "ddp_backend")),
    **dict.fromkeys(("torch_compile_backend", "torch_compile_mode")),
    **dict.fromkeys(("torch_compile", "use_liger_kernel", "enable_jit_checkpoint"), False),
    **dict.fromkeys(("activation_offloading", "precompute_ref_log_probs"), False),
}
"""Settings for speed or placement that would act before `from_trainer` sees them."""


@contextmanager
def preparing() -> Iterator[None]:
    tqdm.set_lock(threading.RLock())  # Its default is a semaphore, which a rank would leave behind.
    finish_arguments, call_model_init = TrainingArguments.__post_init__, Trainer.call_model_init

    def finish_on_host(args: Any) -> None:
        if args.push_to_hub:  # The Trainer would create the repository.
            raise refuse_field(args, "push_to_hub", REFUSED["push_to_hub"])
        for name in _ON_THE_HOST.keys() & vars(args).keys():
            setattr(args, name, _ON_THE_HOST[name])
        args.output_dir, tf32, args.tf32 = scratch, args.tf32, None
        finish_arguments(args)
        args.tf32, args.mixed_precision = tf32, "no"  # The runtime enters autocast itself.

    def init_model(trainer: Any, trial: Any = None) -> Any:
        if loads_pretrained(trainer.model_init):
            return call_model_init(trainer, trial)
        with switched(False):
            return build_skeleton(lambda: call_model_init(trainer, trial))

    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.object(TrainingArguments, "__post_init__", finish_on_host),
        patch.object(Trainer, "call_model_init", init_model),
        unread_models(),
    ):
        yield


def loads_pretrained(model_init: Any) -> bool:
    """Such a model is loaded once and copied, which reads less than calling `model_init` again does."""
    return any("from_pretrained" in code.co_names for code in job_codes([model_init]))
