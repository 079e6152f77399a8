"""A rank's peak memory and step time on the CPU, with and without fused ops, for 128,000 words."""

import argparse
import json
import re
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from autostage import placement
from autostage.api.documents.assignment import Assignment
from autostage.api.resources.job import JobSpec
from autostage.runtime import Training, local
from autostage.runtime.launcher import launcher

WORDS, WIDTH, LENGTH, BATCH_SIZE, STEPS = 128_000, 256, 1024, 2, 3


def job(report: str) -> Training:
    """After each step, the rank writes the peak of its resident memory to `report`."""
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
        use_cache=False,
    )

    def write(step: int, values: Mapping[str, float]) -> None:
        peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        with Path(report).open("a") as lines:
            print(peak_kib * 1024, file=lines)

    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(WORDS, (8, LENGTH))]
    return Training(
        lambda: LlamaForCausalLM(config),
        samples,
        lambda named: torch.optim.AdamW(named, 1e-3),
        on_metrics=write,
    )


def _assignment(report: Path, fuse: bool) -> Assignment:
    spec = {
        "entrypoint": "benchmarks.fused_loss:job",
        "params": {"report": str(report)},
        "training": {"steps": STEPS, "globalBatchSize": BATCH_SIZE, "fuse": fuse, "compile": False},
        "devices": {"type": "cpu", "max": 1},
        "parallelism": {"microbatches": 1, "recompute": False},
    }
    root = str(Path(__file__).parents[1])
    return Assignment(name="fused-loss", spec=JobSpec.model_validate(spec), code_dirs=[root])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="how often each side runs, in turns")
    rounds, results = parser.parse_args().rounds, []
    with tempfile.TemporaryDirectory() as folder:
        reports = {fuse: Path(folder, f"{fuse}.jsonl") for fuse in (False, True)}
        jobs = [_assignment(report, fuse) for fuse, report in reports.items()]
        local.start(jobs[0].spec)
        plans = [placement.plan(launcher.trace(j), local.this_machine(j.spec), j.spec) for j in jobs]
        steps: dict[bool, list[dict[str, float]]] = {fuse: [] for fuse in reports}
        for fuse, assignment, plan in [*zip(reports, jobs, plans, strict=True)] * rounds:
            with tempfile.TemporaryDirectory() as output:
                local.train(assignment, plan, Path(output), lambda _: None)
                lines = Path(output, "metrics.jsonl").read_text().splitlines()
                steps[fuse] += map(json.loads, lines[1:])  # The first step also warms up.
        for fuse, report in reports.items():
            peak_bytes = max(map(int, report.read_text().split()))
            seconds = statistics.median(step["seconds"] for step in steps[fuse])
            results.append((peak_bytes, seconds))
            name, loss = "Fused" if fuse else "Plain", steps[fuse][-1]["loss"]
            print(f"{name}: peak {peak_bytes / 2**20:,.0f} MiB, {seconds:.2f} s a step, last loss {loss:.5f}")
    memory, time = (fused / plain - 1 for plain, fused in zip(*results, strict=True))
    print(f"Fusing changes the whole process's peak by {memory:+.0%}, and the time by {time:+.0%}.")


if __name__ == "__main__":
    main()
