"""Carries the states of a Trainer's `ExportableState` callbacks over a resume."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.trainer_callback import ExportableState

from autostage.runtime.adapters.common.step_clock import StepClock

_ATTRIBUTE = "autostage_callback_states_v1"


class CallbackStates:
    """Keeps them, as JSON, among the optimizer's attributes, which a checkpoint holds."""

    def __init__(self, callbacks: list[Any], clock: StepClock, is_wanted: bool) -> None:
        """Restored callbacks replace those in the list."""
        self._callbacks, self._clock = callbacks, clock
        self._places = [
            place for place, each in enumerate(callbacks) if is_wanted and isinstance(each, ExportableState)
        ]
        self._step: int | None = None
        """The last step that the states cover. None until the checkpoint's have been looked for."""

    @contextmanager
    def kept(self, step: int) -> Iterator[list[Any]]:
        """Yields the callbacks whose states do not cover the step yet, and then keeps those states."""
        if not self._places:
            yield []
            return
        attributes = vars(self._clock.scheduler("the optimizer").optimizer)
        if self._step is None:
            self._step = self._restore(attributes[_ATTRIBUTE]) if _ATTRIBUTE in attributes else 0
        behind = [self._callbacks[place] for place in self._places if step > self._step]
        yield behind
        if behind:
            self._step, states = step, defaultdict(list)
            for callback in behind:
                states[type(callback).__name__].append(callback.state())
            attributes[_ATTRIBUTE] = json.dumps({"step": step, "states": states})

    def _restore(self, text: str) -> int:
        """Makes each callback anew from the state of its class, in order, as the Trainer does."""
        stored = json.loads(text)
        for place in self._places:
            kind = type(self._callbacks[place])
            if states := stored["states"].get(kind.__name__):
                self._callbacks[place] = kind.from_state({"args": {}, "attributes": {}} | states.pop(0))
        return stored["step"]
