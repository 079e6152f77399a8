"""The annotations by which a Prometheus without Prometheus Operator finds stage pods."""

from autostage.api.documents.assignment import METRICS_PORT
from autostage.operator.core.objects import Object

_PREFIX = "prometheus.io/"
_ANNOTATIONS = {f"{_PREFIX}scrape": "true", f"{_PREFIX}port": str(METRICS_PORT)}


def scraped(pod: Object) -> Object:
    """Returns the pod with the annotations, unless its template has any: together they name one endpoint."""
    metadata = pod["metadata"]
    if any(name.startswith(_PREFIX) for name in metadata["annotations"]):
        return pod
    return pod | {"metadata": metadata | {"annotations": metadata["annotations"] | _ANNOTATIONS}}
