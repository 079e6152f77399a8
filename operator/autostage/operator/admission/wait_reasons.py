"""Why a workload waits, as the reason and message of its job's Admitted condition.

A new reason goes in `blocking_obstacle` if the job would wait even with every device free. If it depends on
other jobs, `scheduler/policy.py` must hold the gang back, and then name the cause in `_wait_reason`: add a
`WaitReason`, and give it a message in `explain_wait`. Reasons outside admission are in `lifecycle/decide.py`
if the job alone shows them, in `controller/state_reader.py` for an object that must be looked up, and in
`lifecycle/pod_states.py` for a pod that does not start.

A message must stay the same while other jobs come and go, since each change is a write to the API server.
"""

from typing import assert_never

from autostage.api.encoding.units import format_count
from autostage.operator.accounting.queues import Queue
from autostage.operator.accounting.resource_quotas import QuotaKey, ResourceQuotas
from autostage.operator.admission.workloads.states import Pending
from autostage.operator.admission.workloads.workload import Workload
from autostage.operator.core.objects import dig
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.scheduler.snapshot import Gang, WaitReason


def error_obstacle(workload: Workload, now: float) -> Obstacle | None:
    """Returns admission's own error while it sets the workload aside, or has left it without a curve."""
    if workload.error and workload.estimate.is_stale:
        return workload.error.obstacle
    return workload.active_error(now)


def blocking_obstacle(workload: Workload, queue: Queue | Obstacle) -> Obstacle | None:
    """Returns what keeps the workload from competing for devices at all."""
    unfit = workload.curve.obstacle if workload.curve and not workload.estimate.is_stale else None
    if isinstance(queue, Obstacle):
        return unfit if unfit and unfit.final else queue
    has_claims = dig(workload.spec.template, "spec", "resourceClaims")
    if has_claims and queue.name and not queue.spec.allow_resource_claims:
        message = f"queue {queue.name} cannot count the devices of the template's resourceClaims"
        return Obstacle("NoQueue", f"{message}; remove them, or have its allowResourceClaims set")
    return unfit


def explain_wait(
    reason: WaitReason, gang: Gang, workload: Workload, queue: Queue, quotas: ResourceQuotas, closed: int
) -> Obstacle:
    """Returns the scheduler's reason as a message. `closed` counts nodes that faults took out of use."""
    noun = "GPU" if workload.job.spec.devices.type == "gpu" else "CPU device"
    needs = f"the job needs {format_count(gang.options[0].devices, noun)}"
    # A job whose every pod is refused may not preempt, so the refusal is the real cause of its wait.
    if (mutations := workload.sample.mutations) and mutations.refuses_all:
        return Obstacle("Refused", str(mutations.refusal))
    match reason:
        case WaitReason.QUEUE_LIMIT:
            return Obstacle(
                "QueueLimit",
                f"{needs}, which would take queue {queue.name} over its limit; `kubectl describe apq "
                f"{queue.name}` shows that and what its other jobs hold",
            )
        case WaitReason.GUARANTEE:
            return Obstacle(
                "CannotBorrow",
                f"{needs}, and the guarantee of queue {queue.name} has too few left; a job that discards "
                "its output cannot give devices back, so it may not borrow any",
            )
        case WaitReason.RESOURCE_QUOTA:
            quota_per_device = quotas.quota_per_device(workload.job.namespace, workload.spec)
            return over_quota(
                min(
                    quota_per_device,
                    key=lambda quota_key: quotas.left[quota_key] / quota_per_device[quota_key],
                )
            )
        case WaitReason.RESERVED:
            return Obstacle("DevicesReserved", f"{needs}, and the free ones are kept for a job that is ahead")
        case WaitReason.RELEASE:
            return Obstacle("AwaitingRelease", f"{needs}, and starts when other pods have saved and stopped")
        case WaitReason.DEVICES:
            pass
        case _:
            assert_never(reason)
    if gang.free_at_no_fit is not None and (no_fit := workload.state_as(Pending).no_fit):
        return no_fit.obstacle
    excluded = workload.curve.eligible.excluded if workload.curve else {}
    excluded = {**excluded, "closed after faults": closed} if closed else excluded
    causes = ", ".join(f"{count} {cause}" for cause, count in sorted(excluded.items()))
    together = " on one node" if gang.single_node else ""
    left_out = f" (nodes left out: {causes})" if causes else ""
    return Obstacle(
        "InsufficientDevices",
        f"{needs}{together} with their CPU and memory, and other pods leave too few free{left_out}",
    )


def over_quota(quota_key: QuotaKey) -> Obstacle:
    return Obstacle(
        "Refused",
        f"the job's pods together would have exceeded quota {quota_key.quota} on {quota_key.resource}; "
        "it starts when that ResourceQuota has room",
    )
