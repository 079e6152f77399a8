"""Creates a pod, for real or as a dry run, and adjusts any of our defaults that the cluster refuses."""

import copy
import re

from autostage.api.encoding.quantity import parse_quantity
from autostage.operator.core.job import ROLE_LABEL
from autostage.operator.core.objects import Object, dig
from autostage.operator.kube.client import ApiError, Client
from autostage.operator.specs.security import without_default_ids
from autostage.operator.submission.refusals import Refused

_OVER_LIMIT = re.compile(r'Invalid value: "([^"]+)": must be less than or equal to ([-a-z]+) limit')
_OVER_RATIO = re.compile(r"(cpu|memory) max limit to request ratio")
_HEADROOM = 2
"""A memory limit is this many times the request, which may be a prediction and too tight to kill by."""


async def submit(client: Client, pod: Object, dry_run: bool = False) -> Object:
    """Returns the API server's answer, or raises `Refused`."""
    while True:  # This ends, because each adjustment can be made only once.
        try:
            return await client.create(pod, dry_run)
        except ApiError as error:
            refused = Refused(pod, error)
        if refused.is_transient or refused.is_over_quota or refused.error.code in (404, 409):
            raise refused
        other = _within_limit_range(pod, refused.error.message)
        if other is None and not refused.is_invalid:
            other = await _with_any_ids(client, pod)
        if other is None:
            raise refused
        pod = other


def _within_limit_range(pod: Object, refusal: str) -> Object | None:
    """Returns the pod adjusted to the LimitRange that refused it, or None if nothing can be adjusted.

    Containers are matched by their amounts, since a webhook's sidecar may have shifted the message's indices.
    """
    other = copy.deepcopy(pod)
    is_trace = dig(pod, "metadata", "labels", ROLE_LABEL) == "trace"
    for container in (*other["spec"]["containers"], *other["spec"].get("initContainers", [])):
        requests, limits = (dig(container, "resources", part) or {} for part in ("requests", "limits"))
        # A default limit is for a container of any size, and ours may hold many ranks.
        for amount, name in _OVER_LIMIT.findall(refusal):
            if name in requests.keys() - limits and parse_quantity(requests[name]) == parse_quantity(amount):
                limit = amount if name == "cpu" else str(int(_HEADROOM * parse_quantity(amount)))
                container["resources"].setdefault("limits", limits)[name] = limit
        # A trace pod asks for less than its template.
        for name in limits.keys() & _OVER_RATIO.findall(refusal) if is_trace else ():
            container["resources"].setdefault("requests", requests)[name] = limits[name]
    return None if other == pod else other


async def _with_any_ids(client: Client, pod: Object) -> Object | None:
    """Returns the pod without our default user and group IDs, if only those are refused.

    OpenShift accepts only IDs in the project's range, and fills them in where a pod names none.
    """
    if (other := without_default_ids(pod)) is None:
        return None
    # Our IDs are tried once more, in case a denial of all pods has just ended.
    return other if not await _is_denied(client, other) and await _is_denied(client, pod) else None


async def _is_denied(client: Client, pod: Object) -> bool:
    try:
        await client.create(pod, dry_run=True)
    except ApiError as error:
        refused = Refused(pod, error)
        return not (refused.is_over_quota or refused.is_invalid)
    return False
