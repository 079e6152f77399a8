"""Finds out whether a job's NetworkPolicy needs egress rules.

Any egress rule cuts a pod off from everything that no rule names, such as a model hub. So a job gets such
rules only where another policy already restricts its pods.
"""

import os
from collections.abc import Callable

from autostage.operator.core.objects import UID_LABEL, Object, dig
from autostage.operator.kube.client import ENDPOINTS, POLICIES, Client
from autostage.operator.nodes.eligibility import meets
from autostage.operator.specs.isolation import Endpoint

_KEPT_SECONDS = 10
"""How long a namespace's policies are cached. The jobs of a sweep all ask at about the same time."""


class EgressDetector:
    """Reads a namespace's other NetworkPolicies to see whether they restrict a job's egress."""

    def __init__(self, client: Client, always: bool, clock: Callable[[], float]) -> None:
        self._client, self._always, self._clock = client, always, clock
        self._selectors: dict[str, list[Object]] = {}
        self._expiry = 0.0

    async def api_server(self, namespace: str, labels: list[dict[str, str]]) -> list[Endpoint] | None:
        """Returns the API server's addresses if pods with any of these labels need a rule to reach it."""
        selectors = [{}] if self._always else await self._isolating(namespace)
        if not any(_selects(selector, one) for selector in selectors for one in labels):
            return None
        # Most network plugins see the address behind the Service, and some the Service's own.
        listed = await self._client.get(ENDPOINTS, ("default", "kubernetes")) or {}
        addresses = [address for one in listed.get("endpoints") or [] for address in one["addresses"]]
        found = [Endpoint(address, port["port"]) for address in addresses for port in listed["ports"]]
        if host := os.environ.get("KUBERNETES_SERVICE_HOST"):
            found.append(Endpoint(host, int(os.environ.get("KUBERNETES_SERVICE_PORT", 443))))
        return sorted(set(found))

    async def _isolating(self, namespace: str) -> list[Object]:
        if self._clock() >= self._expiry:
            self._selectors, self._expiry = {}, self._clock() + _KEPT_SECONDS
        if (selectors := self._selectors.get(namespace)) is None:
            self._selectors[namespace] = selectors = [
                policy["spec"].get("podSelector") or {}
                async for page in self._client.pages(POLICIES, f"!{UID_LABEL}", namespace)
                for policy in page["items"]
                if "Egress" in (dig(policy, "spec", "policyTypes") or ())
            ]
        return selectors


def _selects(selector: Object, labels: dict[str, str]) -> bool:
    return (selector.get("matchLabels") or {}).items() <= labels.items() and all(
        meets(rule, labels.get(rule["key"])) for rule in selector.get("matchExpressions") or []
    )
