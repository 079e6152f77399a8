"""The last check before devices are given out: the plan's real pods against the books."""

from autostage.operator.admission.ticket import Overdraft, Proposal, Ticket
from autostage.operator.admission.waiting import over_quota
from autostage.operator.books.queues import Queue
from autostage.operator.books.snapshot import Books
from autostage.operator.capacity.requests import GPU, UNIT, free_on, lacking, usage_by_node
from autostage.operator.hardware.drivers import UNFIT
from autostage.operator.lifecycle.observation import Grant, Obstacle
from autostage.operator.settings import Sharing
from autostage.operator.specs.aggregators import aggregator_pods
from autostage.operator.specs.grace import SHORTEST_GRACE_SECONDS, grace_seconds
from autostage.operator.specs.pods import stage_pods


def grant(
    ticket: Ticket, proposal: Proposal, queue: Queue, books: Books, image: str, sharing: Sharing
) -> Grant | Obstacle | Overdraft:
    """A grant is in the books when this returns."""
    request, plan, job = ticket.request, proposal.plan, ticket.job
    stop_seconds = grace_seconds(job.spec, plan, proposal.checkpoint_bytes)
    profile = books.settings.profile(plan.network_profile)
    stages = stage_pods(job, image, request.attempt, plan, profile, stop_seconds)
    aggregators = aggregator_pods(job, image, request.attempt, plan, stop_seconds)
    pods, workers = [*stages, *aggregators], {pod.node for pod in plan.pods}
    needs = usage_by_node(pods)
    if queue.name is not None:
        gpus = sum(needed.get(GPU, 0) for needed in needs.values()) // UNIT
        if gpus > plan.devices * (plan.device_type == "gpu"):
            message = (
                f"another container asks for {GPU}, which queue {queue.name} could not count; remove that"
            )
            return Obstacle("InvalidTemplate", f"spec.template: {message}", final=True)
        # Or a job could keep borrowed devices by being slow to stop.
        for spec in (pod["spec"] for pod in pods):
            if isinstance(seconds := spec["terminationGracePeriodSeconds"], int):
                spec["terminationGracePeriodSeconds"] = min(seconds, sharing.stop_limit_seconds(stop_seconds))
    topology = books.topology(job, request.claims or (), workers, build=ticket.build)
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
    given = stages[0]["spec"]["terminationGracePeriodSeconds"]
    if isinstance(given, int) and given < stop_seconds:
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
