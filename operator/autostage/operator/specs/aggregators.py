"""Aggregator pods. They have the job's image and identity, and none of its volumes, sidecars or rights."""

import copy

from autostage.api.documents.assignment import POD_COMMAND, POD_IP_VARIABLE
from autostage.api.documents.plan import Plan
from autostage.api.hardware.cluster_settings import AGGREGATOR_LABEL
from autostage.operator.core.job import ATTEMPT_LABEL, ROLE_LABEL, Job
from autostage.operator.core.objects import Object, dig, pick
from autostage.operator.nodes.slots import AGGREGATOR_REQUESTS, aggregator_tolerations
from autostage.operator.specs.grace import SHORTEST_GRACE_SECONDS
from autostage.operator.specs.pods import (
    ASSIGNMENT,
    WITHOUT_GPUS,
    add_environment,
    from_template,
    pin,
    protect_until_saved,
)
from autostage.operator.specs.security import restrict

# A NetworkPolicy cannot select ranks on the host's network, so their aggregators use that network too.
_OF_POD = (
    *("imagePullSecrets", "securityContext", "serviceAccountName", "priorityClassName", "schedulerName"),
    *("hostNetwork", "dnsPolicy", "dnsConfig", "enableServiceLinks", "restartPolicy"),
    "terminationGracePeriodSeconds",
)
_OF_CONTAINER = ("name", "image", "imagePullPolicy", "terminationMessagePolicy")
_OF_CONTEXT = ("runAsUser", "runAsGroup", "runAsNonRoot", "readOnlyRootFilesystem", "seccompProfile")
_LIMITS = {"cpu": "2", "memory": "2Gi"}


def aggregator_pods(
    job: Job, image: str, attempt: int, plan: Plan, grace_seconds: int = SHORTEST_GRACE_SECONDS
) -> list[Object]:
    nodes = enumerate(plan.exchange.aggregators)
    return [_pod(job, image, attempt, index, node, grace_seconds) for index, node in nodes]


def _pod(job: Job, image: str, attempt: int, index: int, node: str, grace_seconds: int) -> Object:
    name, assignment = job.aggregator_pod_name(attempt, index), job.attempt_name(attempt)
    labels = {ROLE_LABEL: "aggregate", ATTEMPT_LABEL: str(attempt), AGGREGATOR_LABEL: str(index)}
    pod, trainer = from_template(job, name, labels, image, assignment, writes=False)
    mount = next(one for one in trainer["volumeMounts"] if one["name"] == "autostage-assignment")
    # A quota or a LimitRange that made the trainer set limits wants them here too.
    limited = dig(trainer, "resources", "limits") or {}
    container = pick(trainer, *_OF_CONTAINER) | {
        "command": [*POD_COMMAND, "aggregate", ASSIGNMENT, "--pod", str(index)],
        "env": [v for v in trainer["env"] if "valueFrom" not in v or v["name"] == POD_IP_VARIABLE],
        "resources": {"requests": dict(AGGREGATOR_REQUESTS), "limits": pick(_LIMITS, *limited)},
        "securityContext": pick(trainer["securityContext"], *_OF_CONTEXT),
        "volumeMounts": [mount, {"name": "tmp", "mountPath": "/tmp"}],
    }
    add_environment(container, WITHOUT_GPUS)
    pod["spec"] = spec = pick(pod["spec"], *_OF_POD) | {
        "containers": [container],
        "volumes": [
            {"name": mount["name"], "configMap": {"name": assignment}},
            {"name": "tmp", "emptyDir": {}},
        ],
        "automountServiceAccountToken": False,
        "tolerations": copy.deepcopy(aggregator_tolerations(job.spec)),
    }
    # It serves no metrics, whatever the template says of the trainer.
    annotations = pod["metadata"]["annotations"].items()
    pod["metadata"]["annotations"] = {k: v for k, v in annotations if not k.startswith("prometheus.io/")}
    restrict(spec)
    protect_until_saved(pod, grace_seconds)
    pin(spec, [node])
    return pod
