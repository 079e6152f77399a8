"""The chart's `jobDefaults`: settings for every job that does not give its own."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from autostage.api.errors import UserError
from autostage.api.manifests.validation import validate
from autostage.api.resources.core_objects import PodTemplate, check_quantity
from autostage.api.resources.job import CountOrZero, Section

_MERGE_KEYS = {"volumeMounts": "mountPath", "ports": "containerPort"}
_NAMED = ("containers", "initContainers", "volumes", "env", "imagePullSecrets")
_ADDED = ("tolerations", "envFrom")
_WHOLE = ("volumes", "env", "volumeMounts")
"""Lists whose items have fields that exclude each other, so a job's item replaces the default one."""


class DefaultOutput(Section):
    """The PersistentVolumeClaim for the output of jobs that name none."""

    claim_name: Annotated[str, Field(max_length=253)] = ""
    """A claim of this name in each job's namespace. Empty means that there is no default."""
    size: Annotated[str | int, AfterValidator(lambda size: size and check_quantity(size))] = ""
    """If set, the operator creates a claim of this size in each namespace that lacks it."""
    storage_class_name: str = ""
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"] = "ReadWriteMany"


class JobDefaults(Section):
    """The `jobDefaults` section of the chart's values."""

    output: DefaultOutput = DefaultOutput()
    template: dict[str, Any] = Field(default_factory=dict)
    ttl_seconds_after_finished: CountOrZero | None = None

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        try:
            validate(PodTemplate, self.template, at=("template",))
        except UserError as error:
            raise ValueError(error.message) from None
        return self


def merged(default: Any, own: Any, field: str = "") -> Any:
    """Merges a job's pod template over the default one: mappings by key, and lists of named items by name."""
    if isinstance(default, dict) and isinstance(own, dict):
        return default | {name: merged(default.get(name), value, name) for name, value in own.items()}
    if not (isinstance(default, list) and isinstance(own, list)):
        return default if own is None else own
    if field in _ADDED:
        return [*(item for item in default if item not in own), *own]
    if (key := "name" if field in _NAMED else _MERGE_KEYS.get(field)) is None:
        return own
    defaults = {item.get(key): item for item in default}
    items = [item if field in _WHOLE else merged(defaults.get(item.get(key)), item) for item in own]
    taken = {item.get(key) for item in own}
    return [*(item for item in default if item.get(key) not in taken), *items]
