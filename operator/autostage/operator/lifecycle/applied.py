"""Records a job's code, output folder and image in `status.applied`, so that they cannot change later."""

import re

from autostage.operator.core.job import CODE_LABEL, IMAGE_ANNOTATION
from autostage.operator.core.objects import dig, has_ended, name_of
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observed_state import ObservedState
from autostage.operator.lifecycle.pod_states import has_started, obstacle_of, trainer_status

NO_OUTPUT = Obstacle(
    "NoOutput",
    "the job has no place for its model, and the cluster has no default; apply it again with "
    "spec.output.claimName, or with `output: {discard: true}` to keep nothing",
)
VERSION_MISMATCH = "VersionMismatch"

_IMAGE_ID = re.compile(r"(?P<name>[^/@]+)@(?P<digest>sha256:[0-9a-f]{64})$")


def record_applied(observed: ObservedState, decision: Decision) -> None:
    decision.status.applied = applied = observed.job.applied.model_copy(deep=True)
    if applied.output and observed.locks:
        applied.output.locks = observed.locks
    refusal = observed.refusal
    making = (
        observed.to_create
        if not refusal or (refusal.until and decision.reached_or_requeue(refusal.until))
        else ()
    )
    decision.create += making
    for item in (*observed.config_maps, *making):
        if name_of(item) == observed.job.code_name and applied.code_digest is None:
            applied.code_digest = dig(item, "metadata", "labels", CODE_LABEL)


def traced_image(observed: ObservedState) -> str | None:
    """Returns the recorded image, or else the trace pod's, with its digest where known. None if unknown."""
    if image := observed.job.applied.image:
        return image
    pod = observed.pod(observed.job.trace_pod_name)
    if pod is None or not (named := dig(pod, "metadata", "annotations", IMAGE_ANNOTATION)):
        return None
    if pod["spec"].get("nodeName") and not (has_started(pod) or has_ended(pod) or obstacle_of(pod)):
        return None  # The report arrived before the pod's status, which has the digest.
    found = _IMAGE_ID.search(trainer_status(pod).get("imageID") or "")
    # An image that was loaded into the node has no digest, or one that no registry knows by this name.
    if found and "@" not in named and named.rpartition("/")[2].partition(":")[0] == found["name"]:
        return f"{named}@{found['digest']}"
    return str(named)


def follow_runtime_image(observed: ObservedState, decision: Decision) -> bool:
    """Unpins an image that cannot run this release's plans, if the chart has another for the job.

    Returns whether it did. The job is then traced again.
    """
    pinned, runtime_image = decision.applied.image, observed.settings.runtime_image
    if (
        not pinned
        or observed.job.spec.trainer.get("image")
        or runtime_image in (pinned, pinned.partition("@")[0])
    ):
        return False
    decision.applied.image = None
    return True
