"""Where a node is in the network, from the labels that clouds and Topograph set."""

from collections.abc import Mapping

ZONE_LABEL = "topology.kubernetes.io/zone"

_LEVELS = range(8)
_NVIDIA = "network.topology.nvidia.com"
# Each from the widest domain to the rack.
_FAMILIES = [
    [f"fabric.topograph.run/tier-{level}" for level in reversed(_LEVELS)],
    [f"{_NVIDIA}/{level}" for level in ("core", "spine", "leaf")],
    # gce-topology-host is one machine. As the last level, it would give each node a rack of its own.
    [f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock")],
    [f"topology.k8s.aws/network-node-layer-{level}" for level in _LEVELS],
    # These stand in for a rack where no switch is named.
    [f"{_NVIDIA}/accelerator"],
    ["nvidia.com/gpu.clique"],
    ["cloud.google.com/gce-topology-host"],
]


def switches_of(labels: Mapping[str, str]) -> list[str]:
    """Returns the switches above a node, from the first family of labels that it has. Families overlap."""
    for family in _FAMILIES:
        if found := [labels[key] for key in family if labels.get(key)]:
            return found
    return []
