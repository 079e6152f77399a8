"""The notes of a plan: the guesses that it rests on, and the pins that did not apply."""

from autostage.api.documents.gradient_exchange import ALL_REDUCE_BECAUSE
from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.candidate import Split
from autostage.placement.hardware.node_devices import device_of, guesses_note, unused_gpu_notes
from autostage.placement.mapping.device_mapping import DeviceMapping

_NOTABLE_GAIN = 1.5


def plan_notes(plan: Plan, split: Split, spec: JobSpec) -> list[str]:
    return [*dict.fromkeys(_notes(split.candidate.chain.graph, split, spec)), *_unmet_exchange(plan, spec)]


def _notes(graph: Graph, split: Split, spec: JobSpec) -> list[str]:
    config, mapping = split.candidate.config, split.candidate.mapping
    notes = [*graph.notes, *mapping.cluster.topology.notes]
    if graph.whole_reason:
        notes.append(f"The model trains whole, because it cannot be split: {graph.whole_reason}")
    if spec.parallelism.schedule not in (None, config.schedule):
        notes.append(f"The {spec.parallelism.schedule} schedule does not apply, because there is one stage.")
    if config.offload and spec.devices.type == "cpu":
        notes.append("parallelism.offload does not apply, because CPU devices already use host memory.")
    elif config.offload and not spec.parallelism.offload:
        notes.append("Nothing fits with the optimizer's state on the GPUs, so it travels in each step.")
    for on_node in (on_node for ranks in mapping.stage_ranks for on_node in ranks):
        notes += filter(
            None, [guesses_note(on_node.machine.node, mapping.cluster.topology, on_node.pod_ranks)]
        )
    notes += unused_gpu_notes(mapping.cluster.topology, {machine.node.name for machine in mapping.ranks_on})
    if spec.devices.type == "gpu" and spec.training.precision == "fp32":
        notes += _bf16_gain(mapping)
    if mapping.profile is None and len(mapping.ranks_on) > 1 and any(m.profile for m in mapping.ranks_on):
        notes.append("Its nodes do not all have the same network profile, so they talk over TCP.")
    return notes


def _bf16_gain(mapping: DeviceMapping) -> list[str]:
    """Returns a note on how much faster bf16 would be, on the GPU that gains least."""
    devices = (device_of(machine.node, mapping.cluster.topology, "bf16") for machine in mapping.ranks_on)
    gain, name = min(
        (device.flops_per_second / device.fp32_flops_per_second, device.name) for device in devices
    )
    note = (
        f"The job trains in fp32. In bf16, {name} multiplies matrices {gain:.0f} times as fast; "
        "training.precision chooses that."
    )
    return [note] * (gain >= _NOTABLE_GAIN)


def _unmet_exchange(plan: Plan, spec: JobSpec) -> list[str]:
    pin = spec.parallelism.gradient_exchange
    if pin == "auto" or plan.exchange.method != "ring" or pin == "ring":
        return []
    if plan.replicas == 1:
        return [f"The {pin} exchange does not apply, because there is one replica."]
    cause = (
        "no aggregation slot is free"
        if pin == "aggregator"
        else "no node or rack has just some of the replicas"
    )
    return [f"{ALL_REDUCE_BECAUSE} {cause}."]
