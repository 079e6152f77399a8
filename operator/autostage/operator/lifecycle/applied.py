"""A job is what was applied: its code, its output folder and its image are fixed once, in its status."""

import re

from autostage.operator.core.job import CODE_LABEL, IMAGE_ANNOTATION
from autostage.operator.core.objects import dig, has_ended, name_of
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observation import Observation
from autostage.operator.lifecycle.pod_states import has_started, obstacle_of, trainer_status

NO_OUTPUT = Obstacle(
    "NoOutput",
    "the job has no place for its model, and the cluster has no default; apply it again with "
    "spec.output.claimName, or with `output: {discard: true}` to keep nothing",
)
VERSION_MISMATCH = "VersionMismatch"

_IMAGE_ID = re.compile(r"(?P<name>[^/@]+)@(?P<digest>sha256:[0-9a-f]{64})$")


def record_applied(seen: Observation, decision: Decision) -> None:
    decision.status.applied = applied = seen.job.applied.model_copy(deep=True)
    if applied.output and seen.locks:
        applied.output.locks = seen.locks
    refusal = seen.refusal
    making = seen.to_make if not refusal or (refusal.until and decision.reached(refusal.until)) else ()
    decision.create += making
    for item in (*seen.config_maps, *making):
        if name_of(item) == seen.job.code_name and applied.code_digest is None:
            applied.code_digest = dig(item, "metadata", "labels", CODE_LABEL)


def traced_image(seen: Observation) -> str | None:
    """The job's, or else that of its trace pod. None if there is no telling, or not yet."""
    if image := seen.job.applied.image:
        return image
    pod = seen.pod(seen.job.trace_pod_name)
    if pod is None or not (named := dig(pod, "metadata", "annotations", IMAGE_ANNOTATION)):
        return None
    if pod["spec"].get("nodeName") and not (has_started(pod) or has_ended(pod) or obstacle_of(pod)):
        return None  # Its report has overtaken its status.
    found = _IMAGE_ID.search(trainer_status(pod).get("imageID") or "")
    # An image that was loaded into the node has no digest, or one that no registry knows by this name.
    if found and "@" not in named and named.rpartition("/")[2].partition(":")[0] == found["name"]:
        return f"{named}@{found['digest']}"
    return str(named)


def follow_runtime_image(seen: Observation, decision: Decision) -> bool:
    """For a job whose image cannot run this release's plans. Returns whether the chart has another for it."""
    pinned, runtime_image = decision.applied.image, seen.settings.runtime_image
    if (
        not pinned
        or seen.job.spec.trainer.get("image")
        or runtime_image in (pinned, pinned.partition("@")[0])
    ):
        return False
    decision.applied.image = None
    return True
