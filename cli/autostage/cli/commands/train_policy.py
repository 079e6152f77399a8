"""`autostage train-policy`, which trains the learned placer's policy."""

from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from autostage.api.documents.graph import Graph
from autostage.api.resources.job import JobSpec
from autostage.cli.terminal.console import progress_console
from autostage.placement.placers.learned.policy import SHIPPED, Variant
from autostage.runtime import Training, local

_SHIPPED_ROUNDS = 2000


def train_policy(
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="Folder for the weights and the learning curve.")
    ],
    seed: Annotated[int, typer.Option(min=0, max=2**31)] = 0,
    rounds: Annotated[
        int, typer.Option(min=0, help="Of imitation, then PPO. 0 leaves it untrained.")
    ] = _SHIPPED_ROUNDS,
    variant: Annotated[Variant, typer.Option(help="A part to leave out, for an ablation.")] = Variant.FULL,
) -> None:
    """Train the learned placer's policy, resuming what DIR holds. The defaults give the shipped weights."""
    # Imported late, so that the other commands start without torch.
    from autostage.placement.placers.learned.training.dataset import TaskDataset
    from autostage.placement.placers.learned.training.trainer import PolicyTrainer, TrainerSettings

    with local.exclusive(output):
        trainer = PolicyTrainer(TrainerSettings(seed, rounds, variant), output)
        traced = traced_examples() if trainer.rounds_done < rounds else []
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        with Progress(*columns, console=progress_console, transient=True) as bar:
            task, shown = bar.add_task("", total=rounds, completed=trainer.rounds_done), 0
            for number in trainer.run(TaskDataset(traced)):
                bar.update(task, completed=number)
                for point in trainer.curve[shown:]:
                    bar.console.print(
                        f"round {point.round}/{rounds}  step over a perfect balance: "
                        f"median {point.median:.3f}, best {point.best:.3f}",
                        highlight=False,
                    )
                shown = len(trainer.curve)
    print(f"The weights are in {output / SHIPPED.name}, and the learning curve in {output / 'curve.csv'}")


def traced_examples() -> list[Graph]:
    """Returns the graphs of the small models that the policy trains on."""
    from torch.optim import AdamW

    from autostage.placement.placers.learned.training.models import examples
    from autostage.runtime.tracer.trace import trace

    spec = JobSpec.model_validate(
        {"entrypoint": "models:example", "training": {"steps": 1, "globalBatchSize": 4}}
    )
    graphs = []
    for name, (model, sample) in examples().items():
        progress_console.print(f"Tracing the {name} ...")
        graphs.append(trace(Training(model, [sample] * 4, AdamW), spec))
    return graphs
