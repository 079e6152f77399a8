"""A probe's findings, reduced to the figures that the planner takes."""

from typing import Annotated

from pydantic import AwareDatetime, Field

from autostage.api.base import Versioned
from autostage.api.hardware.cluster_settings import ProfileName
from autostage.api.hardware.topology import InnerLinks, Rate, Speed
from autostage.api.resources.job import GROUP, DeviceType

MAX_PRODUCTS = 16


def links_annotation(device_type: DeviceType, with_profile: bool) -> str:
    """Returns the key of the Node annotation for one kind of probe. Each kind has its own, so that it does
    not overwrite the others' figures."""
    return f"{GROUP}/links-{'profile' if with_profile else device_type}"


def links_annotations(device_type: DeviceType | None = None) -> list[str]:
    kinds: list[tuple[DeviceType, bool]] = [("cpu", False), ("gpu", False), ("gpu", True)]
    return [links_annotation(*kind) for kind in kinds if device_type in (None, kind[0])]


class Links(Versioned):
    """The measured speeds of a node's links. A field is None if it was not measured."""

    device_type: DeviceType
    network_profile: ProfileName | None = None
    measured_at: AwareDatetime
    inner: Annotated[dict[str, InnerLinks], Field(max_length=MAX_PRODUCTS)] = {}
    """The links within a node, by product, as in `Topology.inner_links`."""
    network: Speed | None = None
    """The link between the nearest two nodes of a zone."""
    oversubscription: Annotated[float, Field(ge=1, le=1e11)] | None = None
    uplink_bytes_per_second: Rate | None = None
    """The bandwidth out of a rack. It is set only if the rack's nodes slowed each other down."""
    zones: Speed | None = None
