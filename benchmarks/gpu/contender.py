"""A process that trains one model until it is killed, with Autostage or by hand."""

import json
import sys
from pathlib import Path
from typing import Any

from autostage.api.documents.assignment import Assignment
from autostage.api.resources.job import JobSpec
from autostage.runtime import local
from autostage.runtime.launcher import launcher
from benchmarks.gpu.techniques import VARIANTS, Variant

AUTOSTAGE, BY_HAND = "autostage", "by hand"
_FOR_EVER = 10**6


def with_autostage(
    params: dict[str, Any], compiled: bool, memory_bytes: int, folder: Path, variant: Variant | None = None
) -> None:
    """The plan comes from the card's data sheet, as on a cluster."""
    from autostage import placement

    waits = dict.fromkeys(
        ["steps", "checkpointEverySteps", "peerTimeoutSeconds", "stallTimeoutSeconds"], _FOR_EVER
    )
    training = {"globalBatchSize": params["batch"], "precision": "bf16", "compile": compiled, **waits}
    pins = {}
    if variant:
        params = params | {"stays": True}
        training |= {"fuse": variant.fuse, "compile": None}
        pins = {"microbatches": 1, "recompute": False, "offload": False, **variant.pins}
    spec = JobSpec.model_validate(
        {"entrypoint": "benchmarks.gpu.job:job", "params": params, "training": training, "parallelism": pins}
    )
    assignment = Assignment(name="benchmark", spec=spec, code_dirs=[str(Path(__file__).parents[2])])
    local.start(spec, preload=["benchmarks.gpu.job"])
    machine = local.this_machine(spec)
    machine.nodes[0].device_memory_bytes = memory_bytes  # Other contenders may be starting on the card.
    plan = placement.plan(launcher.trace(assignment), machine, spec)
    plan.compiled = compiled
    (folder / "plan.json").write_text(plan.model_dump_json())
    local.train(assignment, plan, folder / "output", lambda event: isinstance(event, str) and print(event))


def by_hand(params: dict[str, Any], compiled: bool) -> None:
    import torch

    from benchmarks.gpu.job import job

    training = job(**params)
    with torch.device("cuda"):
        model = training.model().train()
    optimizer = training.optimizer(model.parameters(), fused=True)
    loss_of = torch.compile(training.loss) if compiled else training.loss
    loader = torch.utils.data.DataLoader(training.dataset, params["batch"], shuffle=True, pin_memory=True)
    while True:
        for batch in loader:
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of(model, [tensor.to("cuda", non_blocking=True) for tensor in batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    who, params, compiled, memory_bytes, folder = json.loads(sys.argv[1])
    if who == BY_HAND:
        by_hand(params, compiled)
    else:
        with_autostage(params, compiled, memory_bytes, Path(folder), VARIANTS.get(who))
