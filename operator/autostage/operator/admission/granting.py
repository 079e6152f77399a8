"""The last check before devices are given out: the plan's real pods against the books."""

from autostage.api.encoding.units import format_count
from autostage.operator.accounting.cluster_state import Books
from autostage.operator.accounting.queues import Queue
from autostage.operator.admission.ticket import Overdraft, Proposal, Ticket
from autostage.operator.admission.waiting import over_quota
from autostage.operator.core.job import QUEUE_LABEL
from autostage.operator.core.objects import Object
from autostage.operator.core.requests import accelerators_in, free_on, lacking, usage_by_node
from autostage.operator.core.settings import Sharing
from autostage.operator.core.verdicts import Grant, Obstacle
from autostage.operator.nodes.hardware.drivers import UNFIT
from autostage.operator.specs.aggregators import aggregator_pods
from autostage.operator.specs.grace import SHORTEST_GRACE_SECONDS, grace_seconds
from autostage.operator.specs.pods import stage_pods


def gang_for(
    ticket: Ticket, proposal: Proposal, queue: Queue, books: Books, image: str, sharing: Sharing
) -> tuple[list[Object], list[Object]]:
    """The stage pods, and those of the aggregators."""
    attempt, plan, job = ticket.request.attempt, proposal.plan, ticket.job
    stop_seconds = grace_seconds(job.spec, plan, proposal.checkpoint_bytes)
    stages = stage_pods(job, image, attempt, plan, books.settings.profile(plan.network_profile), stop_seconds)
    aggregators = aggregator_pods(job, image, attempt, plan, stop_seconds)
    if queue.name is not None:
        for pod in (*stages, *aggregators):
            pod["metadata"]["labels"][QUEUE_LABEL] = queue.name
            # Or a job could keep borrowed devices by being slow to stop.
            seconds = min(
                pod["spec"]["terminationGracePeriodSeconds"], sharing.stop_limit_seconds(stop_seconds)
            )
            pod["spec"]["terminationGracePeriodSeconds"] = seconds
    return stages, aggregators


def grant(
    ticket: Ticket, proposal: Proposal, queue: Queue, books: Books, image: str, sharing: Sharing
) -> Grant | Obstacle | Overdraft:
    """A grant is in the books when this returns."""
    request, plan, job = ticket.request, proposal.plan, ticket.job
    stop_seconds = grace_seconds(job.spec, plan, proposal.checkpoint_bytes)
    stages, aggregators = gang_for(ticket, proposal, queue, books, image, sharing)
    shown = zip(stages, proposal.counted, strict=True)
    pods = [*(pod | {"spec": counted["spec"]} for pod, counted in shown), *aggregators]
    needs, workers = usage_by_node(pods), {pod.node for pod in plan.pods}
    if queue.name and sum(map(accelerators_in, needs.values())) > plan.devices * (plan.device_type == "gpu"):
        message = f"another container of its pods asks for GPUs, which queue {queue.name} could not count"
        return Obstacle(
            "Refused", f"{message}; remove that from spec.template, or from what the cluster adds"
        )
    topology = books.topology(job, ticket.spec, request.claims or (), workers, build=ticket.build)
    usable = {node.name: node for node in topology.nodes}
    for name, needed in needs.items():
        if (name in workers and name not in usable) or (node := books.node(name)) is None:
            return Obstacle("DoesNotFit", f"node {name} is no longer usable")
        network = usable[name].network if name in workers else None
        if name in workers and plan.network_profile not in (None, network and network.profile):
            return Obstacle("DoesNotFit", f"node {name} no longer has network profile {plan.network_profile}")
        if short := lacking(needed, free_on(node, books.ledger.usage)):
            return Obstacle(
                "DoesNotFit", f"node {name} is short of {' and '.join(short)} for the plan's pods"
            )
    if account := books.quotas.admit(job.namespace, pods):
        return Overdraft(over_quota(account), account, books.quotas.left[account], plan.devices)
    books.ledger.vouch(job.key, pods)
    notes = _unfit_nodes(ticket)
    if (known := ticket.mutations) and known.pod_devices:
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


def _unfit_nodes(ticket: Ticket) -> list[str]:
    excluded = ticket.outlook.reach.excluded if ticket.outlook else {}
    return [
        f"Nodes left out: {count} {cause}." for cause, count in excluded.items() if cause.startswith(UNFIT)
    ]
