"""The trained network, run with numpy: the operator has no torch, and importing it would outlast a search.

`training/network.py` is the same network on torch-geometric.
"""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from autostage.placement.placers.learned import episodes, features
from autostage.placement.placers.learned.episodes import Episodes
from autostage.placement.placers.learned.features import Float32s
from autostage.placement.placers.learned.local_search.groups import Indices
from autostage.placement.placers.learned.local_search.task import PlacementTask

VERSION = 1
"""The format of the weights' file. It changes with the features and the layers."""
SHIPPED = Path(__file__).with_name("policy.safetensors")
WIDTH, HEAD_WIDTH, LAYERS = 32, 16, 3

Observer = Callable[[Float32s, NDArray[np.bool_]], None]

_SHAPES = {
    "embed.weight": (WIDTH, len(features.NAMES)),
    "embed.bias": (WIDTH,),
    **{f"from_sources.{layer}.lin_l.bias": (WIDTH,) for layer in range(LAYERS)},
    **{
        f"{way}.{layer}.{part}.weight": (WIDTH, WIDTH)
        for layer in range(LAYERS)
        for way, part in (("from_sources", "lin_l"), ("from_sources", "lin_r"), ("from_readers", "lin_l"))
    },
    "group.weight": (WIDTH, WIDTH),
    "group.bias": (WIDTH,),
    "device.weight": (WIDTH, len(episodes.NAMES)),
    "head.weight": (HEAD_WIDTH, WIDTH),
    "head.bias": (HEAD_WIDTH,),
    "score.weight": (1, HEAD_WIDTH),
}


class Variant(StrEnum):
    """The whole network, or one with a part left out for an ablation."""

    FULL = "full"
    NO_STRUCTURE = "no-structure"
    """Without the structural features."""
    MLP = "mlp"
    """Without messages between groups."""


class UnusableWeights(Exception):
    """The policy's file is missing, damaged or of another format."""


@dataclass(frozen=True, eq=False)
class Policy:
    """The graph network's weights, and the sampling of placements from them."""

    weights: dict[str, Float32s]

    @classmethod
    def load(cls, path: Path) -> "Policy":
        try:
            with safe_open(path, "numpy") as file:
                header = json.loads((file.metadata() or {}).get("autostage", "{}"))
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError, TypeError, ValueError) as error:
            raise UnusableWeights(f"{path.name} cannot be read ({error})") from error
        if not isinstance(header, dict) or header.get("version") != VERSION:
            raise UnusableWeights(f"{path.name} is not a policy of format {VERSION}")
        if {name: values.shape for name, values in weights.items()} != _SHAPES:
            raise UnusableWeights(f"{path.name} does not have this release's layers")
        if header.get("checksum") != _checksum(weights) or not all(
            np.isfinite(w).all() for w in weights.values()
        ):
            raise UnusableWeights(f"{path.name} is damaged")
        return cls(weights)

    def to_bytes(self) -> bytes:
        header = json.dumps({"version": VERSION, "checksum": _checksum(self.weights)})
        return save(self.weights, {"autostage": header})

    def encode(self, rows: Float32s, edges: Indices) -> Float32s:
        """Returns an embedding of each group, by GraphSAGE along and against the edges."""
        weights, adjacent = self.weights, np.zeros((len(rows), len(rows)), dtype=np.float32)
        adjacent[edges[:, 1], edges[:, 0]] = 1
        sources, readers = (a / np.maximum(a.sum(axis=1, keepdims=True), 1) for a in (adjacent, adjacent.T))
        state = np.maximum(rows @ weights["embed.weight"].T + weights["embed.bias"], 0)
        for layer in range(LAYERS):
            change = (
                sources @ state @ weights[f"from_sources.{layer}.lin_l.weight"].T
                + readers @ state @ weights[f"from_readers.{layer}.lin_l.weight"].T
                + state @ weights[f"from_sources.{layer}.lin_r.weight"].T
                + weights[f"from_sources.{layer}.lin_l.bias"]
            )
            state = state + np.maximum(change, 0)
        return state @ weights["group.weight"].T + weights["group.bias"]

    def scores(self, encoded_group: Float32s, devices: Float32s) -> Float32s:
        """One head scores every device, so it serves any number of them."""
        weights, rows = self.weights, devices.reshape(-1, devices.shape[-1])
        hidden = np.maximum(rows @ weights["device.weight"].T + encoded_group, 0)
        hidden = np.maximum(hidden @ weights["head.weight"].T + weights["head.bias"], 0)
        return (hidden @ weights["score.weight"][0]).reshape(devices.shape[:-1])

    def sample(
        self,
        task: PlacementTask,
        encoded: Float32s,
        count: int,
        rng: np.random.Generator,
        observer: Observer | None = None,
    ) -> Indices:
        """Returns `count` placements, one in each row.

        `observer` is shown what the policy sees at each step.
        """
        batch = Episodes(task, count)
        for group in encoded:
            devices, allowed = batch.observe()
            if observer:
                observer(devices, allowed)
            scores = self.scores(group, devices) + rng.gumbel(size=allowed.shape)
            batch.place(np.where(allowed, scores, -np.inf).argmax(axis=1))
        return batch.placements


def shipped() -> Policy:
    return Policy.load(SHIPPED)


def _checksum(weights: dict[str, Float32s]) -> int:
    return zlib.crc32(b"".join(weights[name].tobytes() for name in sorted(weights)))
