"""What the cluster's admission chain makes of a job's pods, as a dry run has shown it."""

from dataclasses import dataclass, field

from autostage.api.resources.job import TRAINER_CONTAINER, JobSpec
from autostage.operator.core.objects import Object, dig, pick
from autostage.operator.core.requests import node_of

_PLACING = ("nodeSelector", "tolerations", "overhead", "priorityClassName", "activeDeadlineSeconds")


@dataclass(frozen=True)
class Mutations:
    """The changes that LimitRanges, RuntimeClasses, the default PriorityClass and webhooks make to a pod."""

    fields: Object = field(default_factory=dict)
    """Fields of the pod's spec as the API server returned them. `containers` leaves out the trainer."""
    limits: Object = field(default_factory=dict)
    """Resource limits that the trainer gets without asking for them."""
    pod_devices: int | None = None
    """The most devices that one pod may have, if larger pods are refused."""
    refusal: str | None = None
    """The API server's message when it refused a larger pod, or every pod."""

    @property
    def refuses_all(self) -> bool:
        return self.refusal is not None and self.pod_devices is None

    def on_spec(self, spec: JobSpec) -> JobSpec:
        """Returns the job's spec with these changes, to plan with."""
        pod = (spec.template.get("spec") or {}) | self.fields
        if "containers" in self.fields:
            pod["containers"] = [spec.trainer | {"name": TRAINER_CONTAINER}, *pod["containers"]]
        pins = spec.parallelism
        if self.pod_devices and pins.pod_layout == "Auto":
            pins = pins.model_copy(update={"pod_layout": "PerStage"})
        return spec.model_copy(update={"template": spec.template | {"spec": pod}, "parallelism": pins})

    def on_pod(self, pod: Object) -> Object:
        """Returns the pod with these changes, to count its requests without a dry run of its own."""
        trainer, *others = pod["spec"]["containers"]
        limits = self.limits | (dig(trainer, "resources", "limits") or {})
        trainer = trainer | {"resources": trainer["resources"] | {"limits": limits}}
        fields = {name: value for name, value in self.fields.items() if name != "affinity"}
        return pod | {
            "spec": pod["spec"] | fields | {"containers": [trainer, *fields.get("containers", others)]}
        }


def mutations_of(sent: Object, answer: Object) -> Mutations:
    """Compares a pod with its dry run's result. The affinity is kept only if it was not pinned to a node."""
    spec = answer["spec"]
    fields = pick(spec, *_PLACING) | ({} if node_of(sent) else pick(spec, "affinity"))
    for group in ("containers", "initContainers"):
        others = (one for one in spec.get(group) or [] if one["name"] != TRAINER_CONTAINER)
        fields[group] = [pick(one, "name", "resources", "restartPolicy") for one in others]
    asked, given = (dig(_trainer(pod), "resources", "limits") or {} for pod in (sent, answer))
    return Mutations(fields, {name: amount for name, amount in given.items() if name not in asked})


def _trainer(pod: Object) -> Object:
    return next((one for one in pod["spec"]["containers"] if one["name"] == TRAINER_CONTAINER), {})
