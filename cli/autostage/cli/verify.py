"""`autostage verify`."""

import tempfile
from pathlib import Path

import typer

from autostage.cli.local_job import ManifestArgument, open_job, plan_here, progress_console
from autostage.cli.plan_table import print_plan
from autostage.runtime import local
from autostage.runtime.process import launcher
from autostage.runtime.verification import TOLERANCE, Comparison, gradient_job


def verify(manifest: ManifestArgument) -> None:
    """Compare the planned split's loss and gradients with the plain model's, on the first batch."""
    with open_job(manifest) as job, tempfile.TemporaryDirectory(prefix="autostage-verify-") as folder:
        topology, real = job.this_machine(), job.trace()
        probe = gradient_job(job.assignment)
        # With the real optimizer's needs, so that the split is the one that `autostage plan` shows.
        graph = real if real.whole_reason else launcher.trace(probe)
        graph.optimizer_state_factor = real.optimizer_state_factor
        graph.whole_weights_reason = real.whole_weights_reason
        plan = plan_here(graph, topology, probe.spec)
        print_plan(plan, progress_console)
        events: list[object] = []
        local.train(probe, plan, Path(folder), events.append)
        by_microbatch = probe.spec.training.micro_batch_size is not None
        result: Comparison = launcher.call(
            "autostage.runtime.plain_gradients:compare",
            probe,
            plan.pass_sizes if by_microbatch else [probe.spec.training.global_batch_size],
            Path(folder),
        )
    print(f"\nLoss       split {result.split_loss:.6f}, plain {result.plain_loss:.6f}")
    print(f"Gradients  relative L2 error {result.gradient_error:.1e}, most of it in {result.worst_parameter}")
    if by_microbatch:
        print(f"The plain model accumulated over the same micro-batches of {plan.sizes_in_words}.")
    if result.draws_noise and not result.matches:
        print("The model draws random noise, which differs between the two; switch it off to compare.")
    if plan.compiled and not result.matches:
        print("Compiled code rounds differently, which deep nets can magnify; compare with compile: false.")
    # The ranks say what was compiled, and so what the comparison covers.
    for sentence in (event for event in events if isinstance(event, str)):
        print(sentence)
    print(f"The split {'matches' if result.matches else 'DOES NOT match'} plain PyTorch to {TOLERANCE:g}.")
    raise typer.Exit(0 if result.matches else 1)
