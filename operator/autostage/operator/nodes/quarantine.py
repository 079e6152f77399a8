"""Decides when the faults that jobs report on a node close it, to whom, and for how long.

A tenant's pod can report any fault it likes, so one tenant's jobs can close a node only to that tenant.
"""

from datetime import timedelta

from autostage.api.errors import UserError
from autostage.api.hardware.node_faults import FAULTS_ANNOTATION, Closure, Fault, NodeFaults
from autostage.operator.core.objects import Object, dig

_MEMORY = timedelta(hours=24)
"""How long a fault is remembered, and a closure after its end. It is also the longest closure."""
_JOBS_TO_CLOSE = 2
_MOST_KEPT = 32


def faults_of(node: Object) -> NodeFaults:
    """Returns the record in the node's annotation. One that cannot be read counts as empty."""
    try:
        text = dig(node, "metadata", "annotations", FAULTS_ANNOTATION)
        return NodeFaults.from_json(text) if text else NodeFaults()
    except (ValueError, UserError, RecursionError):
        return NodeFaults()


def with_fault(record: NodeFaults, fault: Fault, first_seconds: int) -> tuple[NodeFaults, Closure | None]:
    """The new record, and the closure that the fault has brought about, if any."""
    now = fault.time
    recent = [one for one in record.faults if one.job != fault.job and now - one.time < _MEMORY]
    own = [*(one for one in recent if one.tenant == fault.tenant), fault][-_JOBS_TO_CLOSE:]
    faults = [*(one for one in recent if one.tenant != fault.tenant), *own][-_MOST_KEPT:]
    closures = {one.tenant: one for one in record.closures if now - one.until < _MEMORY}
    # One namespace may use several queues.
    for_all = any(one.tenant != fault.tenant and one.namespace != fault.namespace for one in faults)
    tenant, closure = None if for_all else fault.tenant, None
    earlier = closures.get(tenant)
    if (for_all or len(own) >= _JOBS_TO_CLOSE) and not (earlier and now < earlier.until):
        times = earlier.times + 1 if earlier else 1
        length = min(timedelta(seconds=first_seconds * 2 ** min(times - 1, 16)), _MEMORY)
        closures[tenant] = closure = Closure(tenant=tenant, until=now + length, times=times)
    # To close it to all again takes two tenants again.
    kept = [] if for_all else faults
    return NodeFaults(faults=kept, closures=list(closures.values())[-_MOST_KEPT:]), closure
