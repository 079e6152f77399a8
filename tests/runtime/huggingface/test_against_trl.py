"""`sft` and `dpo` against TRL's own trainers, on the same files and in the same order."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch

from autostage.runtime import huggingface
from autostage.runtime.settings import resolve_settings
from tests.runtime import harness
from tests.runtime.huggingface import tiny

STEPS, BATCH, LENGTH = 10, 4, 72
LORA = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
OPTIMIZER = {"lr": "2e-3", "weight_decay": 0.1, "schedule": "cosine", "warmup_steps": 2}
CASES = {
    "chat, packed, LoRA": ("sft", "messages", {"packing": True, "lora": LORA}),
    "chat pairs, LoRA": ("dpo", "chat pairs", {"lora": LORA | {"lora_dropout": 0.1}}),
    "chat": ("sft", "messages", {}),
    "completions, DoRA": (
        "sft",
        "completions",
        {"lora": LORA | {"use_dora": True, "modules_to_save": ["norm"]}},
    ),
    "completions": ("sft", "completions", {}),
    "chat completions": ("sft", "chat completions", {}),
    "text, packed": ("sft", "text", {"packing": True}),
    "pairs": ("dpo", "pairs", {"beta": 0.05}),
}
VALUES = {
    "sft": {"loss": "loss", "token_accuracy": "mean_token_accuracy"},
    "dpo": {"loss": "loss", "reward_margin": "rewards/margins", "chosen_reward": "rewards/chosen"},
}


@cache
def params_of(case, model):
    _, kind, own = CASES[case]
    data = tiny.write(Path(model).parent / f"{kind}.jsonl", tiny.rows(kind, 240))
    return {"model": model, "data": data, "max_length": LENGTH, **OPTIMIZER, **own}


@cache
def trl_history(case, model):
    import datasets
    import peft
    import trl

    (recipe, kind, own), data = CASES[case], params_of(case, model)["data"]
    arguments = {
        "output_dir": str(Path(model).parent / "trl"),
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "max_length": LENGTH,
        "learning_rate": 2e-3,
        "weight_decay": 0.1,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "max_grad_norm": 1.0,
        "seed": 0,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | {name: value for name, value in own.items() if name != "lora"}
    if recipe == "sft":
        kind, config = trl.SFTTrainer, trl.SFTConfig(assistant_only_loss=kind == "messages", **arguments)
    else:
        kind, config = trl.DPOTrainer, trl.DPOConfig(**arguments)
    trainer = kind(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(
            [json.loads(line) for line in Path(data).read_text().splitlines()]
        ),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **own["lora"]) if "lora" in own else None,
    )
    trainer.train()
    return trainer.state.log_history[:STEPS]


def assert_as_in_trl(records, case, model):
    assert len(records) == STEPS
    for ours, theirs in VALUES[CASES[case][0]].items():
        expected = [record[theirs] for record in trl_history(case, model)]
        tolerance = {"rel": 1e-4} if ours == "loss" else {"abs": 1e-4}
        assert [record[ours] for record in records] == pytest.approx(expected, **tolerance), ours


def job_of(case, model, **pins):
    training = {"steps": STEPS, "globalBatchSize": BATCH, "maxGradNorm": 1.0}
    return tiny.job(CASES[case][0], params_of(case, model), training=training, **pins)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("case", [case for case in CASES if "DoRA" not in case])
def test_a_plain_loop_over_the_recipe_matches_trl(case, model, cache):
    training, records = getattr(huggingface, CASES[case][0])(**params_of(case, model)), []
    resolve_settings(training, job_of(case, model).spec.training)
    torch.manual_seed(0)
    network = tiny.load_weights(training.model(), model)
    optimizer = training.optimizer(list(network.named_parameters()))
    scheduler = training.scheduler(optimizer)
    for start in range(0, STEPS * BATCH, BATCH):
        batch = training.collate_fn([training.dataset[index] for index in range(start, start + BATCH)])
        values = training.loss(network, batch)
        values["loss"].backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        records.append({name: value.item() for name, value in values.items()})
    assert_as_in_trl(records, case, model)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("case", "pins"),
    [
        ("chat, packed, LoRA", {"stages": 2, "microbatches": 2}),
        ("chat", {}),
        ("chat", {"replicas": 2, "microbatches": 2}),
        ("completions, DoRA", {"stages": 2}),
        ("chat pairs, LoRA", {"stages": 2, "microbatches": 2}),
        ("pairs", {"replicas": 2}),
        ("pairs", {}),
        ("pairs", {"stages": 2, "microbatches": 2}),
    ],
    ids=str,
)
def test_every_plan_matches_trl(case, pins, model, tmp_path):
    harness.train(job_of(case, model, **pins), tmp_path)
    assert_as_in_trl(harness.read_metrics(tmp_path), case, model)
