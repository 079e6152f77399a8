"""Writes the models of a finished run: the last, the moving average and the best."""

from collections.abc import Callable

from autostage.runtime.checkpoint.manager import CheckpointManager
from autostage.runtime.checkpoint.state import TrainingState
from autostage.runtime.output.checkpoints import BestEvaluation
from autostage.runtime.output.folder import AVERAGE_MODEL, BEST_MODEL
from autostage.runtime.training import Training


def write_final_models(
    checkpoints: CheckpointManager,
    state: TrainingState,
    training: Training,
    best: BestEvaluation | None,
    say: Callable[[str], None],
) -> None:
    """Every rank must call this. Each model overwrites the live weights, so none needs memory of its own."""
    model, local = state.model, state.local
    checkpoints.write_model(model, local, training)
    if state.average:
        state.average.overwrite_weights()
        checkpoints.write_model(model, local, training, AVERAGE_MODEL)
        say(f"The moving average of the weights is in {AVERAGE_MODEL}/.")
    if best is None:
        return
    found = f"The best {best.metric} was {best.value:.4g}, after step {best.step}"
    if checkpoints.load_best(model, local, best.step):
        checkpoints.write_model(model, local, training, BEST_MODEL)
        say(f"{found}; that model is in {BEST_MODEL}/.")
    else:
        say(f"{found}, but its checkpoint is damaged or gone, so it is not written.")
