"""Reads the link speeds that `autostage probe --store` left on nodes. A bad one is logged and ignored."""

import logging
from collections.abc import Iterable
from functools import lru_cache

from autostage.api.errors import UserError
from autostage.api.hardware.link_costs import slowest, with_links
from autostage.api.hardware.links import Links, links_annotation
from autostage.api.hardware.topology import Topology
from autostage.operator.core.objects import Object, dig, name_of

logger = logging.getLogger(__name__)

MAX_LINKS_LENGTH = 2**13


def with_stored_links(topology: Topology, nodes: Iterable[Object]) -> Topology:
    """Returns the topology with measured links. Where its nodes' figures differ, the slowest is used."""
    annotations = {name_of(node): dig(node, "metadata", "annotations") for node in nodes}
    found: dict[str | None, dict[str, Links]] = {None: {}}
    for node in topology.nodes:
        for profile in {None, node.network.profile if node.network else None}:
            key = links_annotation(topology.device_type, with_profile=profile is not None)
            text = dig(annotations, node.name, key)
            links = _parse(key, text) if isinstance(text, str) else None
            if links and (links.device_type, links.network_profile) == (topology.device_type, profile):
                found.setdefault(profile, {})[text] = links
    for profile in sorted(found, key=lambda name: name or ""):
        if found[profile]:
            topology = with_links(topology, slowest(list(found[profile].values())))
    return topology


@lru_cache(maxsize=1024)
def _parse(key: str, text: str) -> Links | None:
    """Cached, since admission reads every node for every job, and one probe's nodes share their text."""
    try:
        if len(text) <= MAX_LINKS_LENGTH:
            return Links.from_json(text)
        problem = f"it is longer than {MAX_LINKS_LENGTH} characters"
    except (UserError, ValueError, RecursionError) as error:
        problem = " ".join(str(error).split())
    logger.warning("A node's %s is ignored: %.300s; run `autostage probe --cluster --store`", key, problem)
    return None
