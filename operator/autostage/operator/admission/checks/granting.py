"""Builds a plan's pods, and checks them against nodes and quotas just before the devices are granted."""

from autostage.api.documents.plan import Plan
from autostage.api.encoding.units import format_count
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.accounting.queues import Queue
from autostage.operator.admission.wait_reasons import over_quota
from autostage.operator.admission.workloads.states import GangPods, Proposal, QuotaShortfall
from autostage.operator.admission.workloads.workload import Workload
from autostage.operator.core.job import QUEUE_LABEL
from autostage.operator.core.requests import accelerators_in, free_on, lacking, usage_by_node
from autostage.operator.core.settings import SchedulingSettings
from autostage.operator.core.verdicts import Grant, Obstacle
from autostage.operator.nodes.hardware.drivers import UNFIT
from autostage.operator.specs.aggregators import aggregator_pods
from autostage.operator.specs.grace import SHORTEST_GRACE_SECONDS, grace_seconds
from autostage.operator.specs.pods import stage_pods


def gang_pods(
    workload: Workload,
    plan: Plan,
    checkpoint_bytes: float,
    queue: Queue,
    cluster: ClusterState,
    image: str,
    settings: SchedulingSettings,
    earlier: GangPods | None = None,
) -> GangPods:
    """Returns `earlier` if it was built from the same inputs, since building is much of a job's CPU cost."""
    attempt, job = workload.request.attempt, workload.job
    inputs = plan, checkpoint_bytes, attempt, queue.name, job.spec, job.applied
    if earlier and earlier.built_from == inputs:
        return earlier
    stop_seconds = grace_seconds(job.spec, plan, checkpoint_bytes)
    profile = cluster.settings.profile(plan.network_profile)
    stages = stage_pods(job, image, attempt, plan, profile, stop_seconds)
    aggregators = aggregator_pods(job, image, attempt, plan, stop_seconds)
    if queue.name is not None:
        # Without a limit, a job could keep borrowed devices by being slow to stop.
        limit_seconds = settings.stop_limit_seconds(stop_seconds)
        for pod in (*stages, *aggregators):
            pod["metadata"]["labels"][QUEUE_LABEL] = queue.name
            spec = pod["spec"]
            spec["terminationGracePeriodSeconds"] = min(spec["terminationGracePeriodSeconds"], limit_seconds)
    return GangPods(stages, aggregators, stop_seconds, inputs)


def grant(
    workload: Workload, proposal: Proposal, queue: Queue, cluster: ClusterState
) -> Grant | Obstacle | QuotaShortfall:
    """If it returns a grant, the pods already count as using their nodes and quotas."""
    request, plan, job = workload.request, proposal.plan, workload.job
    stages, aggregators, stop_seconds, _ = proposal.pods
    pairs = zip(stages, proposal.mutated_stages, strict=True)
    pods = [*(pod | {"spec": mutated["spec"]} for pod, mutated in pairs), *aggregators]
    needs, workers = usage_by_node(pods), {pod.node for pod in plan.pods}
    if queue.name and sum(map(accelerators_in, needs.values())) > plan.devices * (plan.device_type == "gpu"):
        message = f"another container of its pods asks for GPUs, which queue {queue.name} could not count"
        return Obstacle(
            "Refused", f"{message}; remove that from spec.template, or from what the cluster adds"
        )
    topology = cluster.topology(
        job, workload.spec, request.claims or (), workers, build=workload.estimate.build
    )
    usable = {node.name: node for node in topology.nodes}
    for name, needed in needs.items():
        if (name in workers and name not in usable) or (node := cluster.node(name)) is None:
            return Obstacle("DoesNotFit", f"node {name} is no longer usable")
        network = usable[name].network if name in workers else None
        if name in workers and plan.network_profile not in (None, network and network.profile):
            return Obstacle("DoesNotFit", f"node {name} no longer has network profile {plan.network_profile}")
        if short := lacking(needed, free_on(node, cluster.pod_usage.usage)):
            return Obstacle(
                "DoesNotFit", f"node {name} is short of {' and '.join(short)} for the plan's pods"
            )
    if quota_key := cluster.quotas.admit(job.namespace, pods):
        return QuotaShortfall(over_quota(quota_key), quota_key, cluster.quotas.left[quota_key], plan.devices)
    cluster.pod_usage.assume(job.key, pods)
    notes = _unfit_nodes(workload)
    if (known := workload.sample.mutations) and known.pod_devices:
        notes.append(f"A pod may have {format_count(known.pod_devices, 'device')} at most: {known.refusal}")
    given = stages[0]["spec"]["terminationGracePeriodSeconds"]
    if given < stop_seconds:
        if stop_seconds > SHORTEST_GRACE_SECONDS:
            notes.append(
                f"On a slow volume, stopping with a checkpoint may take {stop_seconds} s, but the template "
                f"or operator.maxStopSeconds allows {given} s. Steps since the last one would be repeated."
            )
        stop_seconds = given
    plan = plan.model_copy(update={"notes": [*notes, *plan.notes]})
    return Grant(request.attempt, plan, stages, queue.name, proposal.memory_share, aggregators, stop_seconds)


def _unfit_nodes(workload: Workload) -> list[str]:
    """Returns notes on the nodes whose driver or GPUs the job's torch cannot use."""
    excluded = workload.curve.eligible.excluded if workload.curve else {}
    return [
        f"Nodes left out: {count} {cause}." for cause, count in excluded.items() if cause.startswith(UNFIT)
    ]
