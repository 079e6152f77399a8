"""The parts of Kubernetes' own objects that Autostage reads. The API server judges the rest."""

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
    model_config = ConfigDict(extra="ignore")


class Named(PartialObject):
    name: str


class Labelled(PartialObject):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: list[str] = []


class EnvVar(Section):
    name: str
    value: str = ""
    value_from: dict[str, Any] = {}


class ResourceRequirements(Section):
    requests: Quantities = {}
    limits: Quantities = {}
    claims: list[Named] = []


class VolumeMount(Named):
    mount_path: str


class Capabilities(Section):
    add: list[str] = []
    drop: list[str] = []


class SecurityContext(PartialObject):
    """A pod's or a container's."""

    run_as_user: StrictInt | None = None
    run_as_group: StrictInt | None = None
    fs_group: StrictInt | None = None
    run_as_non_root: StrictBool | None = None
    privileged: StrictBool | None = None
    capabilities: Capabilities | None = None


class ContainerPort(PartialObject):
    container_port: StrictInt
    name: str = ""
    protocol: str = ""


class ClaimSource(PartialObject):
    claim_name: str
    read_only: StrictBool = False


class ConfigMapSource(PartialObject):
    name: str = ""


class Volume(Named):
    persistent_volume_claim: ClaimSource | None = None
    config_map: ConfigMapSource | None = None


class Container(Named):
    image: str = ""
    env: list[EnvVar] = []
    resources: ResourceRequirements | None = None
    volume_mounts: list[VolumeMount] = []
    ports: list[ContainerPort] = []
    security_context: SecurityContext | None = None


class Toleration(Section):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None


class NodeSelectorRequirement(Section):
    key: str
    operator: str
    values: list[str] = []


class NodeSelectorTerm(Section):
    match_expressions: list[NodeSelectorRequirement] = []
    match_fields: list[NodeSelectorRequirement] = []


class NodeSelector(Section):
    node_selector_terms: list[NodeSelectorTerm]


class NodeAffinity(Section):
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None
    preferred_during_scheduling_ignored_during_execution: list[dict[str, Any]] = []


class Affinity(PartialObject):
    node_affinity: NodeAffinity | None = None


class PodSpec(PartialObject):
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
    metadata: Labelled | None = None
    spec: PodSpec | None = None


class PodObject(PartialObject):
    spec: PodSpec
    status: dict[str, Any] = {}


class NodeMetadata(Named, Labelled):
    pass


class Taint(PartialObject):
    key: str
    value: str = ""
    effect: str


class NodeSpec(PartialObject):
    unschedulable: StrictBool = False
    taints: list[Taint] = []


class NodeCondition(PartialObject):
    type: str
    status: str


class NodeStatus(PartialObject):
    allocatable: Quantities = {}
    conditions: list[NodeCondition] = []


class NodeObject(PartialObject):
    metadata: NodeMetadata
    spec: NodeSpec | None = None
    status: NodeStatus | None = None


class ConfigMapMetadata(PartialObject):
    name: ObjectName


class ConfigMap(PartialObject):
    metadata: ConfigMapMetadata
    data: dict[FileName, str] = {}
    binary_data: dict[FileName, Base64Bytes] = {}
