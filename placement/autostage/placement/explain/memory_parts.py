"""Divides a stage's memory into what a user can act on: weights, gradients, optimizer state, activations."""

from autostage.api.documents.plan import MemoryParts
from autostage.placement.candidates.candidate import Split
from autostage.placement.costs.memory import MARGIN, communicator_bytes
from autostage.placement.costs.weights import held_bytes, optimizer_bytes, weights_of


def memory_parts(split: Split, stage: int, peak_bytes: float | None = None) -> MemoryParts:
    """The parts add up to the stage's footprint. `peak_bytes` is its tensors' peak, if that is known."""
    candidate = split.candidate
    chain, config, required = candidate.chain, candidate.config, split.footprints[stage].device_bytes
    chunks = [stats for stats, at in zip(split.chunk_stats, candidate.stage_of, strict=True) if at == stage]
    if peak_bytes is None:
        buffers = communicator_bytes(config, candidate.stage_hardware[stage].device)
        peak_bytes = required - MARGIN * len(chunks) * buffers
    weights = copies = gradients = optimizer = 0.0
    for stats in chunks:
        held, memory = held_bytes(chain, stats, config), weights_of(chain, stats, config)
        weights += held.weights
        optimizer += 0 if config.offload else optimizer_bytes(chain, stats, config)
        # The module's passes make and free their copies block by block, as they do activations.
        copies += 0 if config.runs_module else memory.copy_bytes
        gradients += held.trainable if config.runs_module else max(memory.gradient_bytes, held.trainable)
    # A step of one pass has all its gradients only once its activations are gone.
    left = max(min(peak_bytes, required) - weights - optimizer, 0)
    copies = min(copies, left)
    gradients = min(gradients, left - copies)
    return MemoryParts(
        weights_bytes=round(weights + copies),
        gradients_bytes=round(gradients),
        optimizer_bytes=round(optimizer),
        activations_bytes=round(left - copies - gradients),
        buffers_bytes=round(max(required - peak_bytes, 0)),
    )
