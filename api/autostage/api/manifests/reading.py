"""Reads job manifests and saved node lists, refusing what the cluster would refuse."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autostage.api.errors import UserError
from autostage.api.manifests.cel import check_spec
from autostage.api.manifests.validation import closest, validate
from autostage.api.manifests.yaml_files import read_objects
from autostage.api.resources.core_objects import ConfigMap, NodeObject, PodObject, PodTemplate
from autostage.api.resources.job import GROUP, KIND, AutoParallelJob
from autostage.api.resources.queue import QUEUE_KIND


@dataclass(frozen=True)
class Manifest:
    """A job as read from a file, with the ConfigMaps in the same file."""

    job: AutoParallelJob
    config_maps: dict[str, dict[str, str]]
    """The `data` of each ConfigMap, by its name."""
    binary_files: dict[str, dict[str, bytes]]
    """The `binaryData` of each ConfigMap, by its name."""


def parse_job(document: dict[str, Any]) -> AutoParallelJob:
    """Reads a job that the API server has accepted. Its template is checked here, since the CRD cannot."""
    job = validate(AutoParallelJob, document)
    validate(PodTemplate, job.spec.template, at=("spec", "template"))
    return job


def validate_job(document: dict[str, Any]) -> AutoParallelJob:
    """Reads a job that no API server has seen, so the CRD's rules are evaluated too."""
    job = parse_job(document)
    check_spec(job.spec)
    return job


def read_manifest(path: Path | str) -> Manifest:
    objects = read_objects(Path(path))
    with _naming(str(path)):
        jobs = [item for item in objects if _is_job(item)]
        if not jobs:
            raise UserError(f"holds no {KIND}{_contents(objects)}; give a file with `kind: {KIND}`")
        if len(jobs) > 1:
            raise UserError(f"holds {len(jobs)} {KIND}s; put each in a file of its own")
        job = validate_job(jobs[0])
        _check_kinds(objects, "ConfigMap", _is_config_map)
        _check_kinds(objects, "List", _is_list)
    config_maps = []
    for item in _of_kind(objects, "ConfigMap"):
        with _naming(f"{path}: ConfigMap {_name(item)}"):
            config_maps.append(validate(ConfigMap, item))
    return Manifest(
        job,
        {found.metadata.name: found.data for found in config_maps},
        {found.metadata.name: found.binary_data for found in config_maps},
    )


def read_nodes(path: Path | str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns the nodes and the pods in a file that `kubectl get nodes,pods -A -o yaml` printed."""
    objects = read_objects(Path(path))
    with _naming(str(path)):
        _check_kinds(objects, "List", _is_list)
        _check_kinds(objects, "Node", lambda item: _has(item, "status", "allocatable"))
        _check_kinds(objects, "Pod", lambda item: _has(item, "spec", "nodeName", "containers"))
    nodes, pods = _of_kind(objects, "Node"), _of_kind(objects, "Pod")
    if not nodes:
        raise UserError(
            f"{path}: holds no Node{_contents(objects)}; save one with `kubectl get nodes,pods -A -o yaml`",
            "InvalidFile",
        )
    for item in nodes + pods:
        with _naming(f"{path}: {item['kind']} {_name(item)}"):
            validate(NodeObject if item["kind"] == "Node" else PodObject, item)
    name, count = Counter(map(_name, nodes)).most_common(1)[0]
    if count > 1:
        raise UserError(f"{path}: Node {name} is listed {count} times; keep one", "InvalidFile")
    return nodes, pods


@contextmanager
def _naming(source: str) -> Iterator[None]:
    """Puts `source` before each line of a `UserError`."""
    try:
        yield
    except UserError as error:
        lines = (f"{source}: {line}" for line in error.message.splitlines())
        raise UserError("\n".join(lines), error.reason) from None


def _is_job(item: dict[str, Any]) -> bool:
    """A misspelt kind counts too, so that validation can name the mistake."""
    if kind := closest(str(item.get("kind")), [KIND, QUEUE_KIND]):
        return kind == KIND
    return str(item.get("apiVersion")).startswith(GROUP)


def _is_config_map(item: dict[str, Any]) -> bool:
    return "data" in item and closest(str(item.get("kind") or "ConfigMap"), ["ConfigMap"]) is not None


def _is_list(item: dict[str, Any]) -> bool:
    return isinstance(item.get("items"), list)


def _has(item: dict[str, Any], section: str, *fields: str) -> bool:
    return isinstance(item.get(section), dict) and all(field in item[section] for field in fields)


def _check_kinds(
    objects: list[dict[str, Any]], kind: str, resembles: Callable[[dict[str, Any]], bool]
) -> None:
    """Refuses an object that resembles `kind` but has another, since it would be skipped silently."""
    for item in objects:
        if item.get("kind") != kind and resembles(item):
            given = (
                f"the kind {json.dumps(item['kind'], ensure_ascii=False):.60}"
                if item.get("kind")
                else "no kind"
            )
            raise UserError(f"{kind} {_name(item)} has {given}; write `kind: {kind}`", "InvalidFile")


def _of_kind(objects: list[dict[str, Any]], kind: str) -> list[dict[str, Any]]:
    return [item for item in objects if item.get("kind") == kind]


def _name(item: dict[str, Any]) -> str:
    metadata = item.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    return "without a name" if name is None else str(name)


def _contents(objects: list[dict[str, Any]]) -> str:
    kinds = sorted({str(item.get("kind", "a document with no kind")) for item in objects})
    return f", only {', '.join(kinds):.200}" if kinds else ""
