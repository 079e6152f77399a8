"""Words what a job waits for. The words stay the same while other jobs come and go."""

from autostage.api.encoding.units import format_count
from autostage.operator.accounting.queues import Queue
from autostage.operator.accounting.quotas import Account, Quotas
from autostage.operator.admission.ticket import Ticket
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.scheduler.snapshot import Cause, Gang


def obstacle_for(
    cause: Cause, gang: Gang, ticket: Ticket, queue: Queue, quotas: Quotas, closed: int
) -> Obstacle:
    noun = "GPU" if ticket.job.spec.devices.type == "gpu" else "CPU device"
    needs = f"the job needs {format_count(gang.options[0].devices, noun)}"
    if ticket.mutations and ticket.mutations.refuses_all:  # That keeps it from displacing others.
        return Obstacle("Refused", str(ticket.mutations.refusal))
    match cause:
        case Cause.LIMIT:
            return Obstacle(
                "QueueLimit",
                f"{needs}, which would take queue {queue.name} over its limit; `kubectl describe apq "
                f"{queue.name}` shows that and what its other jobs hold",
            )
        case Cause.GUARANTEE:
            return Obstacle(
                "CannotBorrow",
                f"{needs}, and the guarantee of queue {queue.name} has too few left; a job that discards "
                "its output cannot give devices back, so it may not borrow any",
            )
        case Cause.ACCOUNT:
            draws = quotas.draws(ticket.job.namespace, ticket.spec)
            return over_quota(min(draws, key=lambda account: quotas.left[account] / draws[account]))
        case Cause.RESERVED:
            return Obstacle("DevicesReserved", f"{needs}, and the free ones are kept for a job that is ahead")
        case Cause.RELEASE:
            return Obstacle("AwaitingRelease", f"{needs}, and starts when other pods have saved and stopped")
    if gang.refused is not None and ticket.turn.misfit:
        return ticket.turn.misfit.obstacle
    excluded = ticket.outlook.reach.excluded if ticket.outlook else {}
    excluded = {**excluded, "closed after faults": closed} if closed else excluded
    causes = ", ".join(f"{count} {cause}" for cause, count in sorted(excluded.items()))
    together = " on one node" if gang.single_node else ""
    left_out = f" (nodes left out: {causes})" if causes else ""
    return Obstacle(
        "InsufficientDevices",
        f"{needs}{together} with their CPU and memory, and other pods leave too few free{left_out}",
    )


def over_quota(account: Account) -> Obstacle:
    return Obstacle(
        "Refused",
        f"the job's pods together would have exceeded quota {account.quota} on {account.resource}; it starts "
        "when that ResourceQuota has room",
    )
