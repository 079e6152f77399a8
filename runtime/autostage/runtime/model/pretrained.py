"""Lets transformers read the weights that it renames or fuses as it loads them."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from autostage.runtime.model.drawing import draw
from autostage.runtime.model.hollow import build_skeleton, is_pretrained
from autostage.runtime.shards.pieces import Piece


class Converter:
    """`from_pretrained` runs as a model factory, so weights that are not asked for stay hollow."""

    def __init__(self, folder: Path, model: Any, advance: Callable[[], None]) -> None:
        self._folder, self._model, self._not_found = folder, model, set[str]()
        self._skeleton = build_skeleton(self._load, 0, advance)
        self.shapes = {
            name: parameter.shape
            for name, parameter in self._skeleton.model.named_parameters()
            if name not in self._not_found
        }

    @staticmethod
    def applies(folder: Path, model: nn.Module) -> bool:
        return is_pretrained(model) and (folder / "config.json").is_file()

    def read(self, pieces: list[Piece], advance: Callable[[], None]) -> None:
        draw(self._load, 0, self._skeleton, pieces, pieces, advance)

    def _load(self) -> nn.Module:
        configuration = copy.deepcopy(self._model.config)
        loaded, report = type(self._model).from_pretrained(
            self._folder, config=configuration, output_loading_info=True
        )
        self._not_found = set(report["missing_keys"])
        return loaded
