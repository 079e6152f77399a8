"""Reads the labels of a timeline's spans, and names their kinds for people."""

from autostage.api.documents.measurements import COMMUNICATION, DATA, UPDATE
from autostage.api.schedule.transfer_order import Pass

KINDS = {
    "F": "forward",
    "B": "backward",
    "I": "input gradients",
    "W": "weight gradients",
    UPDATE: "update",
    DATA: "waiting for data",
    COMMUNICATION: "communication",
}


def pass_of(label: str) -> Pass | None:
    """Returns the pass that a label names, or None for a wait or the update."""
    if label in (DATA, UPDATE, COMMUNICATION):
        return None
    kind = label.strip("0123456789")
    chunk, _, microbatch = label.partition(kind)
    return Pass(int(chunk), kind, int(microbatch))


def kind_of(label: str) -> str:
    """Returns a label's key in `KINDS`."""
    return label.strip("0123456789")
