"""`autostage verify`, which compares a split with plain PyTorch."""

from typing import Annotated

import typer

from autostage.cli.local.job import open_job, plan_for_this_machine
from autostage.cli.options import ManifestArgument
from autostage.cli.terminal.console import progress_console
from autostage.cli.terminal.plan_table import print_plan
from autostage.runtime.launcher import launcher
from autostage.runtime.verification import check
from autostage.runtime.verification.check import STEPS, TOLERANCE, VerificationResult

StepsOption = Annotated[int, typer.Option(min=1, help="How many of the job's first steps to compare.")]


def verify(manifest: ManifestArgument, steps: StepsOption = STEPS) -> None:
    """Train a few steps under the planned split and in a plain PyTorch loop, and compare the two."""
    with open_job(manifest) as job:
        topology, real = job.this_machine(), job.trace()
        verified = check.verified_job(job.assignment, steps)
        # Without dropout a model may trace where the real one does not. The real one's limits still apply.
        graph = real if len(real.ops) == 1 else launcher.trace(verified)
        graph.whole_reason = graph.whole_reason or real.whole_reason
        graph.whole_weights_reason = graph.whole_weights_reason or real.whole_weights_reason
        graph.sequence_reason = graph.sequence_reason or real.sequence_reason
        plan = plan_for_this_machine(graph, topology, verified.spec)
        print_plan(plan, progress_console)
        events: list[object] = []
        result = check.verify(verified, plan, events.append)
    _print_differences(result)
    if size := verified.spec.training.micro_batch_size:
        print(f"The plain loop accumulated over groups of {size}, as training.microBatchSize asks.")
    if job.assignment.spec.training.gradient_compression != "none":
        print("Gradients were not compressed, since compression changes the result on purpose.")
    if result.draws_noise and not result.matches:
        print("The model draws random noise, which differs between the two; switch it off to compare.")
    if plan.compiled and not result.matches:
        print("Compiled code rounds differently, which deep nets can magnify; compare with compile: false.")
    # The ranks say what was compiled, and so what the comparison covers.
    for sentence in (*result.remarks, *(event for event in events if isinstance(event, str))):
        print(sentence)
    print(f"The split {'matches' if result.matches else 'DOES NOT match'} plain PyTorch to {TOLERANCE:g}.")
    raise typer.Exit(0 if result.matches else 1)


def _print_differences(result: VerificationResult) -> None:
    step = len(result.plain_losses)
    split, plain = result.split_losses[step - 1], result.plain_losses[-1]
    print(f"\nLoss of step {step}: split {split:.6f}, plain {plain:.6f}")
    for kind, difference in result.differences.items():
        line = f"{kind:<10} relative L2 error {difference.error:.1e}"
        if difference.unexplained != difference.error:
            line += f", of which rounding leaves {difference.unexplained:.1e} unexplained"
        print(f"{line}; most of it in {difference.worst}" if difference.error and difference.worst else line)
