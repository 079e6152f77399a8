"""Reads the topology agent's record of a node's GPUs. An unusable record is logged and ignored."""

import logging

from pydantic import ValidationError

from autostage.api.errors import UserError
from autostage.api.hardware.gpus import GPUS_ANNOTATION, NodeGpus
from autostage.operator.core.objects import Object, dig, name_of

logger = logging.getLogger(__name__)

MAX_RECORD_LENGTH = 2**16
_MAX_NODES = 20_000

_latest: dict[str, tuple[str, NodeGpus | None]] = {}
"""The last parsed record of each node. Admission reads every node for every job, and records rarely change.
"""


def record_of(node: Object) -> NodeGpus | None:
    name, text = name_of(node), dig(node, "metadata", "annotations", GPUS_ANNOTATION)
    if text is None:
        return None
    if name not in _latest or _latest[name][0] != text:
        if len(_latest) >= _MAX_NODES:
            _latest.clear()
        _latest[name] = text, _parse(name, text)
    return _latest[name][1]


def _parse(node: str, text: str) -> NodeGpus | None:
    try:
        if len(text) <= MAX_RECORD_LENGTH:
            return NodeGpus.from_json(text)
        problem = f"it is longer than {MAX_RECORD_LENGTH} characters"
    except UserError as error:
        problem = error.message
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
    except (ValueError, RecursionError):
        problem = "it is not JSON"
    logger.warning("Node %s is costed by its labels. Its %s is ignored: %s", node, GPUS_ANNOTATION, problem)
    return None
