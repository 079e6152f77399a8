"""A job's parallel configs, or else the reason why it has none."""

from autostage.api.dims import divisors
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.placement.config.exchange_rules import ExchangeRules
from autostage.placement.config.parallel_config import MAX_ACTIONS, ParallelConfig
from autostage.placement.costs.chain import Chains
from autostage.placement.search.config_grid import config_grid, shards_evenly
from autostage.placement.search.degrees import sharding_pin
from autostage.placement.search.pin_checks import check_pins, listed

_NO_OBSTACLE = (
    "placer",
    "pod_layout",
    "gradient_exchange",
    "bucket_mib",
    "streams",
    "offload",
    "recompute_ops",
    "recompute_layers",
)


def legal_configs(chains: Chains, spec: JobSpec) -> list[ParallelConfig]:
    """Raises a UserError that names the obstacle if there is no config."""
    check_pins(chains, spec)
    configs = list(config_grid(chains, spec, spec.devices.min, spec.max_devices))
    if not configs:
        _refuse_if_coupled(chains, spec)
        raise UserError(_why_none(chains, spec), "NoLegalPlan")
    if spec.parallelism.schedule:
        configs = [config for config in configs if config.schedule == spec.parallelism.schedule] or configs
    if spec.parallelism.gradient_exchange in ("hierarchical", "aggregator"):
        configs = [config for config in configs if config.dims.replicas > 1] or configs
    return configs


def _refuse_if_coupled(chains: Chains, spec: JobSpec) -> None:
    """Raises if coupled samples are the only reason that the job has no config."""
    graph, training = chains.graph, spec.training
    reason = graph.sequence_reason if training.micro_batch_size else graph.coupling_reason
    free = graph.model_copy(update={"coupling_reason": None, "sequence_reason": None})
    if not reason or not any(config_grid(chains, spec, spec.devices.min, spec.max_devices, free)):
        return
    pins = [name for name in ("replicas", "microbatches") if (getattr(spec.parallelism, name) or 1) > 1]
    loosen = f"remove the pin on parallelism.{' and '.join(pins)}" if pins else "set devices.min to 1"
    if training.micro_batch_size:
        message = (
            f"the groups of training.microBatchSize must run on one replica: {reason.rstrip('.')}; {loosen}"
        )
    else:
        message = (
            f"dividing the batch as this job must would change its result: {reason.rstrip('.')}; {loosen}, "
            "or set training.microBatchSize to the number of samples that one pass should see"
        )
    raise UserError(message, "CoupledLoss")


def _why_none(chains: Chains, spec: JobSpec) -> str:
    graph, pins, training = chains.graph, spec.parallelism, spec.training
    fewest, most, batch = spec.devices.min, spec.max_devices, training.global_batch_size
    facts = [
        f"parallelism.{type(pins).model_fields[name].alias} is {str(value).lower()}"
        for name, value in pins
        if value is not None and name not in _NO_OBSTACLE
    ]
    unit = (training.micro_batch_size or 1) * (pins.microbatches or 1)
    if not ExchangeRules.of_job(spec).may_shard:
        facts.append("its gradient exchange rules out sharded weights")
    shards = (pins.shards or pins.replicas or 0) * (pins.context or 1)
    if sharding_pin(pins) and shards and not shards_evenly(graph, shards):
        facts.append(f"its weights have no dimension that {shards} shards divide")
    if (pins.shards or 1) > 1 and not pins.replicas:
        facts.append(f"the replicas must be a multiple of the {pins.shards} shards")
    if (pins.expert or 1) > 1 and not pins.replicas:
        facts.append(f"replicas x context must be a multiple of {pins.expert}, to divide the experts")
    if training.micro_batch_size:
        facts.append(f"training.microBatchSize is {training.micro_batch_size}")
    if not pins.replicas:
        replicas = [count for count in divisors(max(batch // unit, 1)) if count <= most]
        facts.append(f"training.globalBatchSize {batch} divides into {listed(replicas)} replicas")
    if graph.whole_reason:
        facts.append(f"the model cannot be split ({graph.whole_reason.rstrip('.')})")
    elif graph.fixed_micro_batch_size:
        facts.append(f"the model splits only with micro-batches of {graph.fixed_micro_batch_size} samples")
    elif graph.min_micro_batch_size > 1:
        facts.append(
            f"the model splits only with micro-batches of {graph.min_micro_batch_size} or more samples"
        )
    if not graph.whole_reason and chains.undivided.max_chunks < most:
        facts.append(f"its legal cuts allow at most {chains.undivided.max_chunks} stages")
    if 2 * batch // (training.micro_batch_size or batch) > MAX_ACTIONS // most:
        facts.append(f"a step may have at most {MAX_ACTIONS:,} passes")

    counts = {config.dims.devices for config in config_grid(chains, spec, 1, 2 * most)}
    nearest = sorted(sorted(counts, key=lambda count: (abs(count - fewest), count))[:2])
    remedy = "change training.globalBatchSize or the pins"
    if nearest:
        remedy = f"set devices.min and devices.max to allow {listed(nearest)}, or {remedy}"
    wanted = f"{fewest} to {most}" if most > fewest else str(most)
    return f"no plan uses {wanted} device{'s' * (most > 1)}: {'; '.join(facts)}. To fix it, {remedy}"
