"""kube-scheduler's rules on which nodes a pod may use, apart from free resources: taints and selectors."""

from autostage.api.resources.job import JobSpec
from autostage.operator.core.objects import REQUIRED, Object, dig, is_deleted, is_ready, name_of
from autostage.operator.core.requests import GPU, gpu_resource


def tolerations_of(spec: JobSpec) -> list[Object]:
    """Returns the template's tolerations, and one for the taint that GPU nodes usually carry."""
    own = dig(spec.template, "spec", "tolerations") or []
    resource = gpu_resource(spec) if spec.devices.type == "gpu" else ""
    keys = dict.fromkeys(
        [GPU if resource.startswith("nvidia.com/") else resource, resource] if resource else []
    )
    usual = ({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in keys)
    return [*own, *(toleration for toleration in usual if toleration not in own)]


def closed_to(tolerations: list[Object], node: Object) -> str | None:
    """Why the node takes no pod with these tolerations, if it does not."""
    if is_deleted(node) or not is_ready(node):
        return "not ready"
    if dig(node, "spec", "unschedulable"):
        return "cordoned"
    for taint in dig(node, "spec", "taints") or []:
        if taint["effect"] != "PreferNoSchedule" and not any(_tolerates(t, taint) for t in tolerations):
            return f"tainted {taint['key']}"
    return None


def exclusion(spec: JobSpec, node: Object) -> str | None:
    """Why the job's pods cannot go to this node, if they cannot."""
    if cause := closed_to(tolerations_of(spec), node):
        return cause
    labels = dig(node, "metadata", "labels") or {}
    if not (dig(spec.template, "spec", "nodeSelector") or {}).items() <= labels.items():
        return "outside the template's nodeSelector"
    if not selects(dig(spec.template, "spec", "affinity", "nodeAffinity", REQUIRED), node):
        return "outside the template's node affinity"
    return None


def selects(selector: Object | None, node: Object) -> bool:
    """Whether a NodeSelector, the type that node affinities use, matches. None matches every node."""
    return selector is None or any(_matches(term, node) for term in selector.get("nodeSelectorTerms") or [])


def _tolerates(toleration: Object, taint: Object) -> bool:
    return (
        toleration.get("effect") in (None, "", taint["effect"])
        and toleration.get("key") in (None, "", taint["key"])
        and (
            toleration.get("operator") == "Exists"
            or (toleration.get("value") or "") == (taint.get("value") or "")
        )
    )


def _matches(term: Object, node: Object) -> bool:
    labels = dig(node, "metadata", "labels") or {}
    checks = [meets(rule, labels.get(rule["key"])) for rule in term.get("matchExpressions") or []]
    checks += [meets(rule, name_of(node)) for rule in term.get("matchFields") or []]
    return bool(checks) and all(checks)


def meets(rule: Object, value: str | None) -> bool:
    """Whether a label's value satisfies one requirement of a selector."""
    values = rule.get("values") or []
    match rule["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator:
            try:
                difference = int(value or "") - int(values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if operator == "Gt" else difference < 0
    return False
