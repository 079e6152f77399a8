"""`huggingface:sft` with packing on two CPU ranks: its speed against TRL's, and its memory as data grows."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from importlib.resources import files
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median, quantiles
from typing import Any

import torch
import torch.distributed as dist

from autostage.runtime import Training
from autostage.runtime.host.allocator import keep_freed_memory
from autostage.runtime.host.cores import core_shares, take_cores
from autostage.runtime.huggingface import sft
from benchmarks.training.turns import RANKS, STEPS_PER_TURN, Contender, take_turns

ROOT = Path(__file__).parents[1]
BATCH_SIZE, LENGTH = 8, 256
ROWS = 1000
"""TRL packs this many at a time. Both sides then make the same rows, and train on the same tokens."""
CASES = {"full": None, "LoRA": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}}
ACCUMULATIONS = (1, 2)
"""Tried for TRL; the faster counts."""
PATIENCE_SECONDS = 600


def save_model(folder: Path, width: int, layers: int) -> str:
    """Five layers of width 576 are SmolLM2-135M's. The vocabulary then keeps the output layer's share."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    learner, special = ByteLevelBPETokenizer(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    learner.train_from_iterator(topics.values(), 8192, special_tokens=special, show_progress=False)
    learner.save(str(folder / "learnt.json"))
    template = (files("trl") / "chat_templates/smollm2.jinja").read_text()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "learnt.json"), eos_token=special[2], chat_template=template
    )
    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    for part in (tokenizer, LlamaForCausalLM(config)):
        part.save_pretrained(folder / "model")
    return str(folder / "model")


def conversations() -> Iterator[str]:
    """Yields lines of JSON, in which about half of the tokens are the answer's."""
    generator, words = random.Random(0), " ".join(topics.values()).split()

    def message(role: str, most_words: int) -> dict[str, str]:
        start = generator.randrange(len(words) - most_words)
        return {"role": role, "content": " ".join(words[start : start + generator.randint(4, most_words)])}

    while True:
        yield json.dumps({"messages": [message("user", 25), message("assistant", 90)]}) + "\n"


def timed_job(referee: str, **params: Any) -> Training:
    training = sft(**params)
    build = training.optimizer
    training.optimizer = lambda named: take_turns(build(named), referee)
    return training


def watched_job(peaks: str, **params: Any) -> Training:
    """Has the tracer, which tokenizes, and each rank write down their peak memory."""

    def write_peak(name: str) -> None:
        peak_kib = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        Path(peaks, name).write_text(peak_kib)

    def optimizer(named: Any) -> torch.optim.Optimizer:
        built = build(named)
        if dist.is_initialized():
            built.register_step_post_hook(lambda *_: write_peak(f"rank {dist.get_rank()}"))
        return built

    training = sft(**params)
    if not Path(peaks, "tokenizing").exists():
        write_peak("tokenizing")
    build, training.optimizer = training.optimizer, optimizer
    return training


def start_autostage(
    name: str, function: str, params: dict[str, Any], *options: str, **training: Any
) -> subprocess.Popen:
    spec = {
        "entrypoint": f"benchmarks.sft:{function}",
        "params": {"max_length": LENGTH, "packing": True, "lr": 1e-5} | params,
        "training": {"globalBatchSize": BATCH_SIZE, "maxGradNorm": 1.0, "compile": False} | training,
        "devices": {"type": "cpu", "min": RANKS, "max": RANKS},
    }
    header = {"apiVersion": "autostage.dev/v1alpha1", "kind": "AutoParallelJob", "metadata": {"name": "sft"}}
    Path(f"{name}.yaml").write_text(json.dumps(header | {"spec": spec}))
    command = [sys.executable, "-m", "autostage.cli", "run", f"{name}.yaml", "--output", f"{name}.run"]
    return subprocess.Popen([*command, *options], cwd=ROOT, stdout=subprocess.DEVNULL)


def start_trl(referee: str, params: dict[str, Any], accumulation: int) -> Callable[[], None]:
    """The ranks meet through files, since torchrun's own store would listen on every interface."""
    settings = json.dumps({"referee": referee, "accumulation": accumulation} | params)
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={referee}.agent", "--rdzv-conf=store_type=file"]
    command += ["--local-addr=127.0.0.1", "-m", "benchmarks.sft", "--trl-rank", settings]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
    torchrun = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL)

    def end() -> None:
        with suppress(subprocess.TimeoutExpired):  # The ranks leave with the referee, and quietly.
            torchrun.wait(60)
        torchrun.terminate()

    return end


def trl_rank(referee: str, accumulation: int, model: str, data: str, lora: dict[str, Any] | None) -> None:
    import datasets
    import peft
    import trl

    rank = int(os.environ["RANK"])
    take_cores(core_shares(RANKS, None)[rank])
    dist.init_process_group("gloo", f"file://{referee}.ranks", rank=rank, world_size=RANKS)
    datasets.disable_progress_bars()
    settings = trl.SFTConfig(
        output_dir=f"{referee}.run",
        max_length=LENGTH,
        packing=True,
        assistant_only_loss=True,
        learning_rate=1e-5,
        max_steps=10**6,
        per_device_train_batch_size=BATCH_SIZE // RANKS // accumulation,
        gradient_accumulation_steps=accumulation,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list(list(map(json.loads, Path(data).read_text().splitlines())))
    adapter = lora and peft.LoraConfig(task_type="CAUSAL_LM", **lora)
    trainer = trl.SFTTrainer(model, settings, train_dataset=rows, peft_config=adapter)
    take_turns(trainer.create_optimizer(), referee)
    keep_freed_memory()
    with suppress(EOFError):  # The referee has gone.
        trainer.train()
    os._exit(0)


def compare_speed(folder: Path, model: str, case: str, rounds: int) -> None:
    (data := folder / "speed.jsonl").write_text("".join(islice(conversations(), ROWS)))
    params = {"model": model, "data": str(data), "lora": CASES[case]}
    packed = sft(model, data, max_length=LENGTH, packing=True).dataset

    def tokens_in_a_step(turn: int) -> float:
        samples = range(turn * STEPS_PER_TURN * BATCH_SIZE, (turn + 1) * STEPS_PER_TURN * BATCH_SIZE)
        return (
            sum(len(each.tokens) for index in samples for each in packed[index % len(packed)])
            / STEPS_PER_TURN
        )

    def start_ours(referee: str) -> Callable[[], None]:
        return start_autostage(
            referee, "timed_job", params | {"referee": referee}, steps=10**6, shuffle=False
        ).kill

    starts = {"Autostage": start_ours} | {
        f"TRL-{n}": partial(start_trl, params=params, accumulation=n) for n in ACCUMULATIONS
    }
    with ExitStack() as stack:
        contenders = {}
        for name, start in starts.items():
            referee = str(folder / f"{case}-{name}")
            contenders[name] = Contender(referee, partial(start, referee), patience_seconds=PATIENCE_SECONDS)
            stack.callback(contenders[name].end)
        speeds: dict[str, list[float]] = {name: [] for name in contenders}
        for contender in contenders.values():  # Its heap still grows.
            contender.turn()
        for turn in range(2, rounds + 2):
            for name in list(contenders)[:: 1 if turn % 2 else -1]:
                speeds[name].append(tokens_in_a_step(turn) / contenders[name].turn())
    ours = speeds.pop("Autostage")
    name, theirs = max(speeds.items(), key=lambda item: median(item[1]))
    low, middle, high = quantiles((a / b for a, b in zip(ours, theirs, strict=True)), method="inclusive")
    print(
        f"{case}: Autostage {median(ours):.0f} real tokens a second, TRL {median(theirs):.0f} "
        f"(accumulating {name.removeprefix('TRL-')}); ratio {middle:.2f} ({low:.2f}-{high:.2f})"
    )


def measure_memory(folder: Path, model: str, megabytes: float) -> int:
    """Returns the larger of the ranks' peaks, in KiB."""
    (peaks := folder / f"peaks-{megabytes}").mkdir()
    with (data := folder / "memory.jsonl").open("w") as file:
        size = 0
        for line in conversations():
            if (size := size + file.write(line)) >= megabytes * 1e6:
                break
    began, params = time.time(), {"peaks": str(peaks), "model": model, "data": str(data)}
    # Measured times could give the two sizes different plans.
    if start_autostage(str(peaks), "watched_job", params, "--no-measure", steps=50).wait():
        sys.exit("autostage run failed")
    ranks = max(int(file.read_text()) for file in peaks.glob("rank *"))
    seconds, peak = (tokenizing := peaks / "tokenizing").stat().st_mtime - began, int(tokenizing.read_text())
    print(
        f"{megabytes:g} MB of data: a rank's peak is {ranks / 1024:.0f} MiB; the tracer had tokenized it "
        f"after {seconds:.0f} s, with a peak of {peak / 1024:.0f} MiB"
    )
    return ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--model", help="a chat model's name or folder, in place of the shrunken SmolLM2")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--megabytes", nargs=2, type=float, default=[100, 1000])
    parser.add_argument("--trl-rank", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.trl_rank:
        return trl_rank(**arguments.trl_rank)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        os.environ.update(
            GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR", HF_DATASETS_CACHE=f"{name}/cache"
        )
        if arguments.only != "memory":
            model = arguments.model or save_model(Path(name), 576, 5)
            for case in arguments.cases:
                compare_speed(Path(name), model, case, max(2, arguments.rounds))
        if arguments.only != "speed":  # The smaller the model, the more any growth shows.
            model = save_model(Path(name), 36, 2)
            small, large = (measure_memory(Path(name), model, size) for size in arguments.megabytes)
            print(f"A rank's memory grows by {large / small - 1:.1%}")


if __name__ == "__main__":
    main()
