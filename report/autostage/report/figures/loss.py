"""The plots of metrics.jsonl: the loss, and a smaller one for each other value."""

from autostage.report.figures.curve import Curve, curve
from autostage.report.history import History, Series

_COLUMNS = 3
_STRAIGHT = {"learning_rate", "epoch"}
"""They start near 0, and a logarithmic scale would hide their shape."""
_LAST = ("grad_norm", "learning_rate", "tokens_per_second", "samples_per_second", "epoch")
"""Every run has these, so the user's own come first."""


def loss_figure(history: History, width: float) -> Curve | None:
    return _plot(history, "loss", history.loss, history.span, width) if history.loss.steps else None


def value_figures(history: History, width: float) -> dict[str, Curve]:
    """Returns a plot for each name, which also has the dots of its `eval_` counterpart."""
    others = [name for name in history.values if name != "eval_loss"]
    names = [name for name in others if name == (bare := name.removeprefix("eval_")) or bare not in others]
    names.sort(key=lambda name: _LAST.index(name) if name in _LAST else -1)
    span, empty = history.span if names else (0, 0), Series()
    return {
        name: _plot(
            history, name, empty if name.startswith("eval_") else history.values[name], span, width / _COLUMNS
        )
        for name in names
    }


def _plot(history: History, name: str, trained: Series, span: tuple[int, int], width: float) -> Curve:
    dotted = name if name.startswith("eval_") else f"eval_{name}"
    best_step = history.best.step if history.best and history.best.metric == dotted else None
    evaluated = history.values.get(dotted, Series())
    return curve(trained, evaluated, span, width, best_step, name not in _STRAIGHT)
