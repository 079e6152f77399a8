"""What pods take from each node. It follows the cache, so a restarted operator starts from the truth."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from autostage.operator.accounting.allocation import Amounts
from autostage.operator.accounting.node_table import amounts_of
from autostage.operator.core.job import attempt_of
from autostage.operator.core.objects import Key, Object, dig, has_ended, key_of, owner_key
from autostage.operator.core.requests import Resources, node_of, pod_requests, total
from autostage.operator.kube.cache import Store
from autostage.operator.nodes.claims import claims_in
from autostage.operator.nodes.slots import SlotProvider, slot_provider_of_pod


@dataclass(eq=False)
class CountedPod:
    """A pod that has not ended, with its requests and the node that they are charged to."""

    pod: Object
    node: str | None
    requests: Resources

    @cached_property
    def amounts(self) -> Amounts:
        return amounts_of(self.requests)

    @cached_property
    def provider(self) -> SlotProvider | None:
        return slot_provider_of_pod(self.pod)


class PodUsage:
    """The requests of all pods, by node, namespace and job, including pods that are only assumed."""

    def __init__(self, pods: Store) -> None:
        self._pods = pods
        self._assumed: dict[Key, Object] = {}
        self._assumed_by: dict[Key, list[Key]] = {}
        self.usage: dict[str, Resources] = {}
        self.namespaces: defaultdict[str, dict[str, CountedPod]] = defaultdict(dict)
        """All pods that have not ended."""
        self.gangs: defaultdict[Key, dict[str, CountedPod]] = defaultdict(dict)
        """By job, which may have gone: its pods that have a node, and belong to an attempt or hold GPUs."""
        for pod in pods.all():
            self.update(key_of(pod))

    def assume(self, job: Key, pods: Sequence[Object]) -> None:
        """Counts these pods on their nodes before they are bound or even exist, replacing the job's last.

        Other unbound pods do not count, since anyone could pin a pod to a node that never takes it.
        """
        earlier = self._assumed_by.pop(job, [])
        for key in earlier:
            self._assumed.pop(key, None)
        if pods:
            self._assumed_by[job] = list(map(key_of, pods))
            self._assumed |= {key_of(pod): pod for pod in pods}
        for key in {*earlier, *map(key_of, pods)}:
            self.update(key)

    def update(self, key: Key) -> bool:
        """Counts that pod afresh. Returns whether a node's usage has changed."""
        namespace, name = key
        pod = self._pods.get(key) or self._assumed.get(key)
        old, new = self.namespaces[namespace].pop(name, None), None
        if old:
            self._charge(key, old, -1)
        if pod and not has_ended(pod):
            node = node_of(pod) if key in self._assumed else dig(pod, "spec", "nodeName")
            self.namespaces[namespace][name] = new = CountedPod(pod, node, pod_requests(pod["spec"]))
            self._charge(key, new, 1)
        if not self.namespaces[namespace]:
            del self.namespaces[namespace]
        before, after = ((one.node, one.requests) if one and one.node else None for one in (old, new))
        return before != after

    def users(self, namespace: str, claim: str) -> list[Object]:
        entries = self.namespaces.get(namespace, {}).values()
        return [entry.pod for entry in entries if entry.node and claim in claims_in(entry.pod["spec"])]

    def _charge(self, key: Key, entry: CountedPod, sign: int) -> None:
        if entry.node is None:
            return
        change = {name: sign * amount for name, amount in entry.requests.items()}
        self.usage[entry.node] = total(self.usage.get(entry.node, {}), change)
        if not self.usage[entry.node]["pods"]:
            del self.usage[entry.node]
        if (job := owner_key(entry.pod)) and (attempt_of(entry.pod) is not None or entry.amounts[0]):
            if sign > 0:
                self.gangs[job][key[1]] = entry
            elif self.gangs[job].pop(key[1]) and not self.gangs[job]:
                del self.gangs[job]
