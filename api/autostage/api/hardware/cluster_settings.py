"""The chart's values that describe a cluster's hardware: its networks and unlisted GPUs."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator

from autostage.api.encoding.quantity import parse_quantity
from autostage.api.hardware.topology import DataSheet, Fabric, Network, Positive
from autostage.api.resources.core_objects import Quantities
from autostage.api.resources.job import GROUP, Section

PROFILE_ANNOTATION = f"{GROUP}/network-profile"
"""On a stage pod, the profile that it got. In a job's template, `NO_PROFILE` keeps the job on TCP."""
NO_PROFILE = "none"
SLOTS_LABEL = f"{GROUP}/aggregation-slots"
"""On a node, how many aggregators it may run. Aggregator pods tolerate a taint of this name."""
AGGREGATOR_LABEL = f"{GROUP}/aggregator"
"""On an aggregator pod, its index in the plan."""
SWITCH_SLOT_LABEL = f"{GROUP}/switch-slot"
"""On the stage pods of a job that reduces in the switches, the profile whose slot it holds."""


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r:.60} is not allowed; {advice}")
        return text

    return AfterValidator(check)


def _check_resources(resources: dict[str, Any]) -> dict[str, Any]:
    for name, amount in resources.items():
        if name == "nvidia.com/gpu" or not re.fullmatch(r"[-.a-z0-9]+/[-.\w]+|hugepages-\w+", name, re.ASCII):
            raise ValueError(
                f"{name:.60} cannot come from a profile; name a network's resource, such as rdma/hca, "
                "or huge pages, such as hugepages-2Mi"
            )
        if parse_quantity(amount) < 1 or not parse_quantity(amount).is_integer():
            raise ValueError(f"{name:.60} must be a whole number above 0, not {amount}")
    return resources


ProfileName = Annotated[
    str,
    _matching(
        rf"(?!{NO_PROFILE}$)[a-z0-9]([-a-z0-9]{{0,61}}[a-z0-9])?",
        f"use up to 63 of a-z, 0-9 and -, and not the word {NO_PROFILE}",
    ),
]
Capability = Annotated[str, _matching(r"(?!CAP_)[A-Z][A-Z_]*", "write it like IPC_LOCK, without CAP_")]
VariableName = Annotated[str, _matching(r"[A-Za-z_]\w*", "use letters, digits and _")]
VariableValue = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
NetworkResources = Annotated[Quantities, AfterValidator(_check_resources)]


class ChartValues(Section):
    """A section of the chart's values, validated as strictly as by the chart's schema."""

    model_config = ConfigDict(strict=True)


class SpeedValues(ChartValues):
    """The nominal speed of a network."""

    gigabits_per_second: Positive
    interfaces: Annotated[int, Field(ge=1)] = 1
    latency_microseconds: Positive


class TcpSpeedValues(SpeedValues):
    """The speed of the ordinary pod network, which has defaults."""

    gigabits_per_second: Positive = Network().gigabits_per_second
    latency_microseconds: Positive = Network().latency_microseconds


class FabricValues(ChartValues, Fabric):
    """The `fabric` section: the network between nodes, racks and zones."""

    tcp: TcpSpeedValues = TcpSpeedValues()  # type: ignore[assignment]


class CatalogueEntry(ChartValues, DataSheet):
    """An entry of `gpuCatalogue`: the data sheet of one GPU product."""

    product: Annotated[
        str, _matching(r".*[A-Za-z0-9].*", "give words of the GPU's name, such as RTX 6000 Ada")
    ]


class ProfileResources(ChartValues):
    """The extended resources that a pod requests in order to use a network profile."""

    per_pod: NetworkResources = {}
    per_gpu: NetworkResources = {}


class SwitchReduction(ChartValues):
    """A fabric's ability to add up gradients in its switches."""

    slots: Annotated[int, Field(ge=0)]
    """How many jobs may use it at once."""
    features: Annotated[list[Literal["CollNet", "NVLS"]], Field(min_length=1)]


class NetworkProfile(ChartValues):
    """A fast network, and what a pod needs in order to use it."""

    name: ProfileName
    node_selector: dict[str, str] = {}
    speed: SpeedValues
    resources: ProfileResources = ProfileResources()
    switch_reduction: SwitchReduction | None = None
    annotations: dict[str, str] = {}
    capabilities: list[Capability] = []
    env: dict[VariableName, VariableValue] = {}

    def selects(self, labels: Mapping[str, str]) -> bool:
        return self.node_selector.items() <= labels.items()

    def network(self) -> Network:
        return Network(profile=self.name, **dict(self.speed))


class ClusterSettings(ChartValues):
    """All the chart's values that the planner needs."""

    network_profiles: list[NetworkProfile] = []
    fabric: FabricValues = FabricValues()
    gpu_catalogue: list[CatalogueEntry] = []
    """A list, because the first of equally good matches wins and Helm sorts a mapping's keys."""

    @field_validator("network_profiles")
    @classmethod
    def _check_names(cls, profiles: list[NetworkProfile]) -> list[NetworkProfile]:
        for name, count in Counter(profile.name for profile in profiles).items():
            if count > 1:
                raise ValueError(f"{count} profiles are named {name}; give each its own name")
        return profiles

    def profile(self, name: str | None) -> NetworkProfile | None:
        return next((profile for profile in self.network_profiles if profile.name == name), None)

    def fabric_for_planner(self) -> Fabric:
        return Fabric(**dict(self.fabric) | {"tcp": Network(**dict(self.fabric.tcp))})

    def catalogue_for_planner(self) -> dict[str, DataSheet]:
        sheets: dict[str, DataSheet] = {}
        for entry in self.gpu_catalogue:
            sheets.setdefault(entry.product, DataSheet(**entry.model_dump(exclude={"product"})))
        return sheets
