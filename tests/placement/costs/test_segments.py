"""Where a graph is divided into the segments that are recomputed and gathered together."""

import math
from itertools import pairwise

import pytest

from autostage.placement.config.parallel_config import OpSharing
from autostage.placement.costs.chain import Chain
from tests.placement.builders import transformer


def segments_of(graph, tensor=1):
    starts = Chain(graph, OpSharing(tensor=tensor)).activations.segment_starts
    return [graph.ops[first:stop] for first, stop in pairwise([0, *starts, len(graph.ops)])]


@pytest.mark.parametrize(("layers", "width", "tensor"), [(4, 256, 1), (12, 256, 2), (80, 8192, 8)])
def test_each_layer_the_embedding_and_the_head_have_a_segment(layers, width, tensor):
    segments = segments_of(transformer(layers, width), tensor)
    assert [ops[0].module for ops in segments] == ["", *(f"blocks.{i}.norm" for i in range(layers)), "head"]


def test_a_deep_narrow_model_takes_about_the_square_root_of_its_memory():
    graph = transformer(layers=1000, width=16, vocabulary=16)
    segments, border = segments_of(graph), graph.ops[1].output_bytes[1]
    largest = max(sum(op.saved_bytes[1] for op in ops) for ops in segments)
    least = 2 * math.sqrt(border * sum(op.saved_bytes[1] for op in graph.ops))
    assert len(segments) * border + largest < 1.2 * least


def test_without_numbered_blocks_large_weights_are_still_gathered_in_parts():
    graph = transformer(layers=32, width=2048)
    for op in graph.ops:
        op.module = ""
    sizes = [
        sum(graph.parameters[index].size_bytes for op in ops for index in op.parameters)
        for ops in segments_of(graph)
    ]
    assert max(sizes) <= sum(sizes) / 10
