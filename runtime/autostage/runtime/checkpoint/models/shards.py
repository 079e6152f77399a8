"""Divides tensors into safetensors files of bounded size, and writes them one tensor at a time."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from autostage.runtime.checkpoint.models.layout import ModelLayout, is_adapter
from autostage.runtime.tensor_io.files import writing
from autostage.runtime.tensor_io.replicated import as_bytes
from autostage.runtime.tensor_io.safetensors_header import header_for
from autostage.runtime.weights.rearranging import evaluate, operands
from autostage.runtime.weights.stored_files import STATE_KEYS, STATE_KEYS_VERSION

FILE_BYTES = 2 * 2**30
"""Only a single tensor makes a larger file, or an adapter, since peft reads no shards."""


class Bundle(NamedTuple):
    """The keys that are made from the same tensors of the model. Both are given as meta tensors."""

    operands: dict[str, torch.Tensor]
    keys: dict[str, torch.Tensor]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.keys.values())


def bundles_of(layout: ModelLayout, stem: str, like: Mapping[str, torch.Tensor]) -> list[Bundle]:
    """`like` has the shapes and dtypes of the model's tensors. It lacks a buffer that a pass removed."""
    bundles: dict[tuple[str, ...], Bundle] = {}
    results: dict[str, Any] = {}
    for key, expression in layout.tensors[stem].items():
        if (names := tuple(operands(expression))) not in bundles:
            if not all(name in like for name in names):
                continue
            bundles[names] = Bundle({n: like[n].to(layout.dtypes.get(n, like[n].dtype)) for n in names}, {})
        bundles[names].keys[key] = evaluate(expression, bundles[names].operands, results)
    return list(bundles.values())


class Shards:
    """The files of one stem, named as `from_pretrained` expects. Each queue of bundles has one writer."""

    def __init__(self, layout: ModelLayout, stem: str, queues: list[list[Bundle]]) -> None:
        self._layout, self._stem, self._expressions = layout, stem, layout.tensors[stem]
        self.queues = [sorted(queue, key=_place_in_file) for queue in queues]
        self._operands = {
            name: like for q in queues for bundle in q for name, like in bundle.operands.items()
        }
        files: list[dict[str, torch.Tensor]] = []
        for queue in self.queues:
            size = None
            for key, like in (item for bundle in queue for item in bundle.keys.items()):
                if size is None or (size + like.nbytes > FILE_BYTES and not is_adapter(stem)):
                    files.append({})
                    size = 0
                files[-1][key] = like
                size += like.nbytes
        suffixes = [f"-{n:05d}-of-{len(files):05d}" * (len(files) > 1) for n in range(1, len(files) + 1)]
        self._files = {
            f"{stem}{suffix}.safetensors": file for suffix, file in zip(suffixes, files, strict=True)
        }

    def write(
        self, folder: Path, writer: int, wholes: Iterator[torch.Tensor], advance: Callable[[], None]
    ) -> None:
        """Writes one queue's files, and with the first queue the index. `wholes` yields its operands."""
        firsts = {next(iter(keys)): name for name, keys in self._files.items()}
        (folder / self._stem).parent.mkdir(exist_ok=True)
        with ExitStack() as open_file:
            for bundle in self.queues[writer]:
                tensors = {name: next(wholes).to(like.dtype) for name, like in bundle.operands.items()}
                results: dict[str, Any] = {}
                for key in bundle.keys:
                    if name := firsts.get(key):
                        open_file.close()
                        file = open_file.enter_context(writing(folder / name, advance))
                        file.write(self._header(self._files[name]))
                    file.write(as_bytes(evaluate(self._expressions[key], tensors, results)).numpy().data)
                del tensors, results
        assert next(wholes, None) is None
        if writer == 0 and len(self._files) > 1:
            names = {key: name for name, keys in self._files.items() for key in keys}
            size = sum(bundle.nbytes for queue in self.queues for bundle in queue)
            index = {"metadata": {"total_size": size}, "weight_map": names}
            (folder / f"{self._stem}.safetensors.index.json").write_text(
                json.dumps(index, indent=2, sort_keys=True)
            )

    def _header(self, keys: dict[str, torch.Tensor]) -> bytes:
        differing = {key: self._expressions[key] for key in keys if not self._is_as_in_state_dict(key)}
        names = operands(list(differing.values()))
        relation = {
            "version": STATE_KEYS_VERSION,
            "tensors": differing,
            "keys": {name: self._layout.state_keys[name] for name in names},
            "shapes": {name: list(self._operands[name].shape) for name in names},
        }
        metadata = {STATE_KEYS: json.dumps(relation, separators=(",", ":"))} if differing else {}
        return header_for({key: (like.shape, like.dtype) for key, like in keys.items()}, metadata)

    def _is_as_in_state_dict(self, key: str) -> bool:
        if "tensor" not in (expression := self._expressions[key]):
            return False
        if (own := self._layout.state_keys.get(expression["tensor"])) is None:
            return True
        return key in own and all(other in self._expressions for other in own) and "/" not in self._stem


def _place_in_file(bundle: Bundle) -> tuple[int, str]:
    """Wide dtypes come first, so that every tensor is aligned. The key makes the order one for all plans."""
    key, like = next(iter(bundle.keys.items()))
    return -like.itemsize, key


def write_alone(
    folder: Path,
    layout: ModelLayout,
    like: Mapping[str, torch.Tensor],
    read: Callable[[str], torch.Tensor],
    advance: Callable[[], None] = lambda: None,
) -> None:
    """Writes all of the layout's safetensors files in this process. `read` gives a tensor by its name."""
    for stem in layout.tensors:
        shards = Shards(layout, stem, [bundles_of(layout, stem, like)])
        shards.write(
            folder, 0, (read(name) for bundle in shards.queues[0] for name in bundle.operands), advance
        )
