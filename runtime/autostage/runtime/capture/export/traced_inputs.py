"""The tensors that `torch.export` gets for a batch, and what it is told about their sizes."""

from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from autostage.runtime import torch_private as private
from autostage.runtime.data.batch import Batch, Dimension
from autostage.runtime.data.layout import BatchLayout


class TracedInputs:
    """Gives a trace one symbol for each group of lengths, and one for the number of samples.

    Export's symbols are dimensions of its inputs. If every tensor has several rows for a sample, an extra
    input has one, so that the others' sizes are multiples of it.
    """

    def __init__(self, layout: BatchLayout, example: Batch, has_fixed_size: bool) -> None:
        self._example = example
        self._multiples: list[dict[Dimension, int]] = [dict.fromkeys(group, 1) for group in layout.lengths]
        """Groups of dimensions, each with the multiple that it is of the group's first."""
        self._extra: list[torch.Tensor] = []
        if has_fixed_size or not layout.batch_dimensions:
            return
        counts = {place: rows.per_sample for place, rows in layout.batch_dimensions.items()}
        if 1 not in counts.values():
            (index, dimension), count = next(iter(counts.items()))
            self._extra.append(torch.zeros(example.tensors[index].shape[dimension] // count))
            counts[len(example.tensors), 0] = 1
        self._multiples.append(dict(sorted(counts.items(), key=lambda item: item[1])))

    def tensors(self) -> list[torch.Tensor]:
        # Cloned, as export would merge the two inputs in `labels = input_ids`.
        return [tensor.clone() for tensor in (*self._example.tensors, *self._extra)]

    def dynamic_shapes(self) -> list[dict[int, Any]]:
        shapes: list[dict[int, Any]] = [{} for _ in (*self._example.tensors, *self._extra)]
        for index, dimension in (place for group in self._multiples for place in group):
            shapes[index][dimension] = Dim.AUTO
        return shapes

    def as_batch(self, traced: list[torch.Tensor]) -> Any:
        """Relates the sizes of the traced `tensors`, and returns the batch that the loss takes."""
        for group in self._multiples:
            ((first, first_dimension), _), *rest = group.items()
            unit = traced[first].shape[first_dimension]
            for (index, dimension), multiple in rest:
                private.assume(traced[index].shape[dimension] == (unit if multiple == 1 else multiple * unit))
        return self._example.with_tensors(traced[: len(self._example.tensors)]).rebuild()

    def remove_extra(self, exported: ExportedProgram) -> None:
        """Takes the extra input out again. Only sizes read it, and those are computed from their formulas."""
        if not self._extra:
            return
        specs = exported.graph_signature.input_specs
        given = [spec for spec in specs if spec.kind == InputKind.USER_INPUT]
        nodes = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
        inputs = [nodes[spec.arg.name] for spec in given]
        (extra, _), (index, _), *_ = self._multiples[-1]
        inputs[extra].replace_all_uses_with(inputs[index])
        exported.graph.erase_node(inputs[extra])
        specs.remove(given[extra])
