"""Pads tokenized samples into a batch."""

from dataclasses import dataclass

import numpy as np
import torch

from autostage.runtime.huggingface.data.encoding import TokenDocument

IGNORED = -100
_SMALLEST_WIDTH = 2
"""A tracer takes a dimension of 1 for a constant."""


@dataclass(frozen=True)
class PaddingCollator:
    """Makes `input_ids`, their `attention_mask`, and `labels`: the token that each row of logits predicts.

    With `selects_logits`, there are labels only for the positions in `logits_to_keep`, so that the output
    layer skips prompts.
    """

    selects_logits: bool
    packed: bool = False
    """Whether a sample's documents share a row, in which `position_ids` show their borders."""
    paired: bool = False
    """Whether a sample has a row for each of its two documents, in a dimension after the batch's."""
    collates_apart: bool = False
    """Whether padding changes no result; see `SampleStream.collates_apart`."""

    def __call__(self, samples: list[list[TokenDocument]]) -> dict[str, torch.Tensor]:
        rows = [[document] for sample in samples for document in sample] if self.paired else samples
        lengths = [[len(document.tokens) for document in row] for row in rows]
        width = max(map(sum, lengths))
        tokens = _padded([np.concatenate([d.tokens for d in row]) for row in rows], width, 0)
        labelled = _padded([np.concatenate([d.labelled for d in row]) for row in rows], width, 0)
        batch = {"input_ids": tokens, "attention_mask": _padded([np.ones(sum(n)) for n in lengths], width, 0)}
        if self.packed:  # The padding is one more document.
            positions = [np.concatenate([np.arange(n) for n in (*own, width - sum(own))]) for own in lengths]
            batch["position_ids"] = _padded(positions, width, 0)
        # No document's first token is labelled, so none is predicted from the one before.
        labels = np.roll(np.where(labelled, tokens, IGNORED), -1, axis=1)
        if self.selects_logits:
            kept = [np.flatnonzero(row != IGNORED) for row in labels]
            most = max(_SMALLEST_WIDTH, *map(len, kept))
            batch["logits_to_keep"] = _padded(kept, most, 0)
            labels = _padded([row[own] for row, own in zip(labels, kept, strict=True)], most, IGNORED)
        batch["labels"] = labels
        shape = (len(samples), 2, -1) if self.paired else (len(samples), -1)
        return {name: torch.from_numpy(values.reshape(shape)) for name, values in batch.items()}


def _padded(rows: list[np.ndarray], width: int, filler: int) -> np.ndarray:
    result = np.full((len(rows), width), filler, np.int64)
    for target, row in zip(result, rows, strict=True):
        target[: len(row)] = row
    return result
