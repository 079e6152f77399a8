"""The fields of Kubernetes' own objects that Autostage reads. The API server validates the rest."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Base64Bytes, ConfigDict, StrictBool, StrictInt

from autostage.api.encoding.quantity import parse_quantity
from autostage.api.resources.job import ObjectName, Section


def check_quantity(value: Any) -> Any:
    try:
        valid = parse_quantity(value) >= 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(f"{value!r:.40} is not a quantity; write it like 2, 500m or 8Gi")
    return value


def _check_file_name(name: str) -> str:
    if not re.fullmatch(r"[-._a-zA-Z0-9]{1,253}", name) or name == "." or name.startswith(".."):
        raise ValueError("is not a file name that a ConfigMap can hold; use letters, digits, -, _ and .")
    return name


Quantities = dict[str, Annotated[Any, AfterValidator(check_quantity)]]
FileName = Annotated[str, AfterValidator(_check_file_name)]


class PartialObject(Section):
    """A section of which only some fields are declared. The others are ignored."""

    model_config = ConfigDict(extra="ignore")


class Named(PartialObject):
    """Any item with a name."""

    name: str


class Labelled(PartialObject):
    """An object's metadata, without its name."""

    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: list[str] = []


class EnvVar(Section):
    """An entry of a container's `env`."""

    name: str
    value: str = ""
    value_from: dict[str, Any] = {}


class ResourceRequirements(Section):
    """The `resources` of a container or a pod."""

    requests: Quantities = {}
    limits: Quantities = {}
    claims: list[Named] = []


class VolumeMount(Named):
    """An entry of a container's `volumeMounts`."""

    mount_path: str


class Capabilities(Section):
    """The Linux capabilities that a container adds and drops."""

    add: list[str] = []
    drop: list[str] = []


class SecurityContext(PartialObject):
    """The `securityContext` of a pod or a container."""

    run_as_user: StrictInt | None = None
    run_as_group: StrictInt | None = None
    fs_group: StrictInt | None = None
    run_as_non_root: StrictBool | None = None
    privileged: StrictBool | None = None
    capabilities: Capabilities | None = None


class ContainerPort(PartialObject):
    """An entry of a container's `ports`."""

    container_port: StrictInt
    name: str = ""
    protocol: str = ""


class ClaimSource(PartialObject):
    """A volume's `persistentVolumeClaim`."""

    claim_name: str
    read_only: StrictBool = False


class ConfigMapSource(PartialObject):
    """A volume's `configMap`."""

    name: str = ""


class Volume(Named):
    """An entry of a pod's `volumes`."""

    persistent_volume_claim: ClaimSource | None = None
    config_map: ConfigMapSource | None = None


class Container(Named):
    """An entry of a pod's `containers` or `initContainers`."""

    image: str = ""
    env: list[EnvVar] = []
    resources: ResourceRequirements | None = None
    volume_mounts: list[VolumeMount] = []
    ports: list[ContainerPort] = []
    security_context: SecurityContext | None = None


class Toleration(Section):
    """An entry of a pod's `tolerations`."""

    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None


class NodeSelectorRequirement(Section):
    """One condition on a node's labels or fields."""

    key: str
    operator: str
    values: list[str] = []


class NodeSelectorTerm(Section):
    """Conditions that a node must all meet."""

    match_expressions: list[NodeSelectorRequirement] = []
    match_fields: list[NodeSelectorRequirement] = []


class NodeSelector(Section):
    """Terms of which a node must meet one."""

    node_selector_terms: list[NodeSelectorTerm]


class NodeAffinity(Section):
    """A pod's `affinity.nodeAffinity`."""

    required_during_scheduling_ignored_during_execution: NodeSelector | None = None
    preferred_during_scheduling_ignored_during_execution: list[dict[str, Any]] = []


class Affinity(PartialObject):
    """A pod's `affinity`."""

    node_affinity: NodeAffinity | None = None


class PodSpec(PartialObject):
    """The `spec` of a pod or a pod template."""

    containers: list[Container] = []
    init_containers: list[Container] = []
    volumes: list[Volume] = []
    node_selector: dict[str, str] = {}
    tolerations: list[Toleration] = []
    affinity: Affinity | None = None
    overhead: Quantities = {}
    resources: ResourceRequirements | None = None
    security_context: SecurityContext | None = None
    service_account_name: str = ""
    service_account: str = ""
    priority_class_name: str = ""
    active_deadline_seconds: StrictInt | None = None
    termination_grace_period_seconds: StrictInt | None = None


class PodTemplate(Section):
    """A job's `spec.template`."""

    metadata: Labelled | None = None
    spec: PodSpec | None = None


class PodObject(PartialObject):
    """A Pod in a saved list of nodes and pods."""

    spec: PodSpec
    status: dict[str, Any] = {}


class NodeMetadata(Named, Labelled):
    """A node's `metadata`."""


class Taint(PartialObject):
    """An entry of a node's `taints`."""

    key: str
    value: str = ""
    effect: str


class NodeSpec(PartialObject):
    """A node's `spec`."""

    unschedulable: StrictBool = False
    taints: list[Taint] = []


class NodeCondition(PartialObject):
    """An entry of a node's `conditions`."""

    type: str
    status: str


class NodeStatus(PartialObject):
    """A node's `status`."""

    allocatable: Quantities = {}
    conditions: list[NodeCondition] = []


class NodeObject(PartialObject):
    """A Node in a saved list of nodes and pods."""

    metadata: NodeMetadata
    spec: NodeSpec | None = None
    status: NodeStatus | None = None


class ConfigMapMetadata(PartialObject):
    """A ConfigMap's `metadata`."""

    name: ObjectName


class ConfigMap(PartialObject):
    """A ConfigMap in a job's manifest, which may hold the job's code."""

    metadata: ConfigMapMetadata
    data: dict[FileName, str] = {}
    binary_data: dict[FileName, Base64Bytes] = {}
