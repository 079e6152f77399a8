"""Keeps frozen weights out of checkpoints for as long as they equal the files that they came from."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime.checkpoint.formats.reader import OmittedWeight
from autostage.runtime.distributed.local_state import LocalState
from autostage.runtime.tensor_io.checksum import MODULUS, checksum
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.tensor_io.progress import SharedProgress
from autostage.runtime.tensor_io.replicated import ReplicatedPieces
from autostage.runtime.weights.loading import read_pieces
from autostage.runtime.weights.origins import Origins
from autostage.runtime.weights.pretrained import forget_converted_values


class FrozenWatch:
    """Compares the ranks' frozen weights with their files, by checksums that do not depend on the plan.

    Nothing else shows that a weight is unchanged: a hook may write to it through `.data`. Every rank must
    make the same calls.
    """

    def __init__(self, model: nn.Module, origins: Origins, progress: SharedProgress) -> None:
        """It needs the model before it is sharded."""
        self.origins, self._progress = origins, progress
        self._dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
        self._shapes = {name: list(weight.shape) for name, weight in model.named_parameters()}
        self._in_files: dict[str, int] = {}
        self._restored: set[str] = set()

    def watch(self, local: LocalState, as_read: Collection[str]) -> None:
        """Takes the checksums of the files' values. `as_read` was just filled from `Training.weights`."""
        origins, weights = self.origins, self.origins.weights
        known = {
            n for n in as_read if weights and n in origins.of and origins.of[n].path == weights.path.resolve()
        }
        # A node may lack a folder that rank 0 has. What it then fails to read matches no checksum.
        shared: list[Any] = [origins.watched, known | self._restored]
        dist.broadcast_object_list(shared, group=local.parallel.host_group, group_src=0)
        names, known = shared

        def stored_values(piece: TensorPiece) -> torch.Tensor:
            if piece.key in known:
                return piece.values
            values = torch.zeros(piece.values.shape, dtype=piece.values.dtype)
            if (origin := origins.of.get(piece.key)) and tuple(origin.source.shape) == piece.whole_shape:
                origin.source.read(piece.offsets, values, self._progress.advance)
            return values

        self._in_files = self._checksums(local, names, stored_values)
        forget_converted_values()

    def unchanged(self, local: LocalState) -> dict[str, int]:
        """Returns the checksums of the tensors that equal their files."""
        now = self._checksums(local, self._in_files, lambda piece: piece.values)
        return {name: value for name, value in now.items() if value == self._in_files[name]}

    def to_omit(self, unchanged: Mapping[str, int]) -> dict[str, OmittedWeight]:
        """Describes the `unchanged` weights for a checkpoint. Only rank 0's descriptions are complete."""
        omitted = {}
        for name in filter(self._dtypes.__contains__, unchanged):
            origin = self.origins.of.get(name)
            place = (str(origin.path), origin.key) if origin else ("", None)
            omitted[name] = OmittedWeight(unchanged[name], self._dtypes[name], self._shapes[name], *place)
        return omitted

    def restore(self, local: LocalState, omitted: Mapping[str, OmittedWeight], checkpoint: Path) -> None:
        """Reads the weights that a checkpoint has left out, and raises unless they are those that it had."""

        def differing(names: Collection[str]) -> list[str]:
            now = self._checksums(local, names, lambda piece: piece.values.to(omitted[piece.key].dtype))
            return [name for name in names if now[name] != omitted[name].checksum]

        has_values = bool(self._in_files or self._restored)
        if not (names := differing(omitted) if has_values else list(omitted)):
            return
        replicated, sources = ReplicatedPieces(local), {n: o.source for n, o in self.origins.of.items()}
        for name in filter(set(names).__contains__, local.tensors):
            replicated.add(name, name, local.tensors[name])
        replicated.load(lambda pieces: read_pieces(sources, pieces, self._progress.advance), self._progress)
        if changed := differing(names):
            raise UserError(
                f"the checkpoint {checkpoint} leaves out frozen weights that were read from "
                f"{omitted[changed[0]].path}, and the job now gives other values for {changed[0]}"
                f"{f' and {len(changed) - 1} more' if len(changed) > 1 else ''}; give it the same weights as "
                "before, or choose another output folder",
                "CheckpointMismatch",
            )
        self._restored = set(omitted)

    def _checksums(
        self, local: LocalState, names: Collection[str], values_of: Callable[[TensorPiece], torch.Tensor]
    ) -> dict[str, int]:
        if not names:
            return {}
        # Apart, since a buffer may have another size on each replica, and would shift the weights' division.
        weights, buffers, sums = ReplicatedPieces(local), ReplicatedPieces(local), dict.fromkeys(names, 0)
        for name, tensor in local.tensors.items():
            if name in sums and local.parallel.stage in local.stages[name]:
                (weights if isinstance(tensor, nn.Parameter) else buffers).add(name, name, tensor)
        with self._progress.shared():
            for piece in (*weights.own_part(), *buffers.own_part()):
                sums[piece.key] += checksum(values_of(piece), piece.offsets)
                self._progress.advance()
        # In halves, which cannot overflow as the ranks add them up.
        halves = torch.tensor([divmod(value % MODULUS, 2**32) for value in sums.values()])
        dist.all_reduce(halves, group=local.parallel.host_group)
        return {
            name: (high * 2**32 + low) % MODULUS
            for name, (high, low) in zip(sums, halves.tolist(), strict=True)
        }
