"""What is left of the ResourceQuotas, counted from the pods so that it agrees with `PodUsage`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autostage.api.resources.job import JobSpec
from autostage.operator.accounting.pod_usage import PodUsage
from autostage.operator.core.objects import Object, dig, key_of
from autostage.operator.core.requests import (
    UNIT,
    Resources,
    device_requests,
    parse_resources,
    pod_requests,
    total,
)
from autostage.operator.nodes.eligibility import meets

_SHORT_NAMES = {name: f"requests.{name}" for name in ("cpu", "memory", "ephemeral-storage")}
_SHORT_NAMES["count/pods"] = "pods"


class QuotaKey(NamedTuple):
    """One resource of one ResourceQuota."""

    namespace: str
    quota: str
    resource: str


class ResourceQuotas:
    """The room left in each ResourceQuota. It is built afresh for every cycle."""

    def __init__(self, items: Iterable[Object], pod_usage: PodUsage) -> None:
        self.left: dict[QuotaKey, int] = {}
        self._of: defaultdict[str, list[tuple[Object, list[QuotaKey]]]] = defaultdict(list)
        for item in items:
            hard = parse_resources(dig(item, "spec", "hard"))
            keys = {QuotaKey(*key_of(item), name): amount for name, amount in hard.items()}
            self._of[key_of(item)[0]].append((item["spec"], list(keys)))
            self.left |= keys
        for namespace in list(self._of):
            for entry in pod_usage.namespaces.get(namespace, {}).values():
                self._take(self._of_pod(namespace, entry.pod["spec"], entry.requests))

    def quota_per_device(self, namespace: str, spec: JobSpec) -> dict[QuotaKey, int]:
        """Returns what each of the job's devices takes from each quota, as far as the spec tells."""
        if namespace not in self._of:
            return {}
        limits = parse_resources(dig(spec.trainer, "resources", "limits"))
        return self._by_quota_key(namespace, spec.template.get("spec") or {}, device_requests(spec), limits)

    def short_for(
        self, namespace: str, pods: Sequence[Object], replaced: Sequence[Object] = ()
    ) -> QuotaKey | None:
        """Returns a quota that the pods would exceed once the `replaced` ones have gone, or None."""
        needs, freed = self._needs(namespace, pods), self._needs(namespace, replaced)
        return next((one for one in needs if needs[one] - freed.get(one, 0) > self.left[one]), None)

    def admit(self, namespace: str, pods: Sequence[Object]) -> QuotaKey | None:
        """Counts all of the pods, or none of them and returns a quota that they would exceed."""
        if (short := self.short_for(namespace, pods)) is None:
            self._take(self._needs(namespace, pods))
        return short

    def _needs(self, namespace: str, pods: Sequence[Object]) -> dict[QuotaKey, int]:
        needs: defaultdict[QuotaKey, int] = defaultdict(int)
        for pod in pods if namespace in self._of else ():
            for quota_key, amount in self._of_pod(namespace, pod["spec"], pod_requests(pod["spec"])).items():
                needs[quota_key] += amount
        return needs

    def _take(self, needs: dict[QuotaKey, int]) -> None:
        for quota_key, amount in needs.items():
            self.left[quota_key] -= amount

    def _of_pod(self, namespace: str, pod: Object, requests: Resources) -> dict[QuotaKey, int]:
        sidecars = (one for one in pod.get("initContainers") or [] if one.get("restartPolicy") == "Always")
        containers = (*pod["containers"], *sidecars)
        limits = (parse_resources(dig(container, "resources", "limits")) for container in containers)
        return self._by_quota_key(namespace, pod, requests, total(*limits))

    def _by_quota_key(
        self, namespace: str, pod: Object, requests: Resources, limits: Resources
    ) -> dict[QuotaKey, int]:
        charges = {f"requests.{name}": amount for name, amount in requests.items()}
        charges |= {f"limits.{name}": amount for name, amount in limits.items() if "/" not in name}
        charges |= {"pods": UNIT} if "pods" in requests else {}
        return {
            quota_key: amount
            for quota, keys in self._of[namespace]
            if _covers(quota, pod)
            for quota_key in keys
            if (amount := charges.get(_SHORT_NAMES.get(quota_key.resource, quota_key.resource)))
        }


def _covers(quota: Object, pod: Object) -> bool:
    """Whether the quota's scopes include the pod. An unknown scope is left to the API server."""
    deadline = "activeDeadlineSeconds" in pod
    plain = {"Terminating": deadline, "NotTerminating": not deadline, "NotBestEffort": True}
    rules = [{"scopeName": scope, "operator": "Exists"} for scope in quota.get("scopes") or []]
    return all(
        meets(rule, pod.get("priorityClassName"))
        if rule["scopeName"] == "PriorityClass"
        else plain.get(rule["scopeName"], False)
        for rule in [*rules, *(dig(quota, "scopeSelector", "matchExpressions") or [])]
    )
