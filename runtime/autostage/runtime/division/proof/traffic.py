"""What the replicas' exchanges send, for the planner."""

import math

from torch import fx

from autostage.runtime.capture.program import value
from autostage.runtime.capture.sizes import SizeValues, SymbolicSizes
from autostage.runtime.division.proof.propagation import ConversionKind, SampleFlow


def exchanges_of(
    op: fx.Node, flow: SampleFlow, sizes: SymbolicSizes, whole_batch: SizeValues
) -> dict[str, int]:
    """Returns the `exchanges` and `exchanged_bytes` fields of the op's `Op`."""
    sent = [4 * 3 * value(op).shape[1]] if op in flow.norms else []
    for node, conversions in flow.conversions.get(op, {}).items():
        if any(
            conversion.kind in (ConversionKind.GATHER, ConversionKind.AVERAGE) for conversion in conversions
        ):
            sent.append(math.prod(sizes.shape(value(node), whole_batch)) * value(node).element_size())
    return {"exchanges": len(sent), "exchanged_bytes": int(sum(sent))}
