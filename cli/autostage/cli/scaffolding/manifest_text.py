"""Puts a draft into words: YAML with comments, in which every name and path stays text."""

import json
import math
import re
import shlex
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from autostage.api.hardware.gpus import Gpu
from autostage.api.resources.job import API_VERSION, KIND, TRAINER_CONTAINER
from autostage.cli.scaffolding.draft import Draft, Entry, path_from

_CONFIG_MAP_BYTES = 10**6
"""A ConfigMap holds 1 MiB, names included."""
_KEY = re.compile(r"\w[\w.-]{0,200}", re.ASCII)
_PLAIN = re.compile(
    r"(?!(y|n|yes|no|true|false|on|off|null)$)[a-z/_][\w./-]*(:\w+)?", re.ASCII | re.IGNORECASE
)
_WORKING_DIR, _CLAIM = "/data", "data"
_LONGEST_NAME = 50


def manifest_text(draft: Draft, path: Path, gpus: Sequence[Gpu]) -> str:
    """`path` is where the manifest goes, and `gpus` are those of this machine."""
    name, file = job_name(draft.name), _argument(path.name)
    steps, inputs = _delivery(name, draft.inputs, path.parent)
    has_bf16 = bool(gpus) and all(float(gpu.compute_capability or 0) >= 8 for gpu in gpus)
    is_recipe = draft.entrypoint.startswith("autostage.")
    precision = Entry("precision", "bf16", "faster on A100 and later GPUs", active=has_bf16 and is_recipe)
    training = [
        *draft.training,
        *([] if any(setting.name == precision.name for setting in draft.training) else [precision]),
        Entry("logTo", ["tensorboard"], "or wandb, mlflow", active=False),
        Entry("keepBest", {"metric": "eval_loss"}, "writes model-best/; needs evaluation data", active=False),
    ]
    devices = [
        Entry("type", "gpu")
        if gpus
        else Entry("type", "cpu", "this machine has no GPU; gpu for a cluster's"),
        Entry("max", max(len(gpus), 1), "the planner splits the job over as many of these as help"),
    ]
    header = [
        "Run these in this file's folder. On this machine:",
        f"  autostage run {file} --output runs/{name}",
        "On a cluster:",
        *steps,
        f"  kubectl apply -f {file}",
        f"  autostage logs {name} --follow",
        f"  autostage fetch {name}",
        *draft.notes,
    ]
    output = Entry(
        "output", {"claimName": "runs"}, "needed if the cluster has no default claim", active=False
    )
    lines = [
        *(f"# {_one_line(line)}" for line in header),
        f"apiVersion: {API_VERSION}",
        f"kind: {KIND}",
        *_section("metadata", [Entry("name", name)], ""),
        "spec:",
        f"  entrypoint: {_flow(draft.entrypoint)}",
        *_section("params", draft.params, "  "),
        *_section("training", training, "  "),
        *_section("devices", devices, "  "),
        *_settings([output], "  "),
        *inputs,
    ]
    return "".join(f"{line}\n" for line in lines)


def job_name(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall("[a-z0-9]+", letters))[:_LONGEST_NAME].rstrip("-") or "job"


def _delivery(name: str, inputs: list[Path], folder: Path) -> tuple[list[str], list[str]]:
    """Returns how the local files get to the pods: the steps for the user, and the manifest's lines.

    In a pod each file has the same path as here, so that one manifest serves both.
    """
    if not inputs:
        return [], []
    paths, config_map = [path_from(folder, path) for path in inputs], f"{name}-files"
    keys = [
        path.name if _KEY.fullmatch(path.name) else "file" + re.sub(r"[^A-Za-z0-9.]", "", path.suffix)
        for path in inputs
    ]
    is_small = all(map(Path.is_file, inputs)) and sum(p.stat().st_size for p in inputs) <= _CONFIG_MAP_BYTES
    create = f"  kubectl create configmap {config_map}"
    if is_small and keys == paths:
        remark = "the pods' working directory; holds 1 MiB, so add any other small file that the job opens"
        command = " ".join([create, *(f"--from-file={key}" for key in keys)])
        return [command], list(_settings([Entry("code", {"configMap": config_map}, remark)], "  "))
    if is_small and len(inputs) == 1:
        steps = [f"{create} --from-file={keys[0]}=/dev/stdin < {shlex.quote(paths[0])}"]
        volume: dict[str, Any] = {"configMap": {"name": config_map}}
    else:
        keys = [str(PurePosixPath(path).relative_to("/") if path.startswith("/") else path) for path in paths]
        keys = [path.name for path in inputs] if len({p.name for p in inputs}) == len(inputs) else keys
        copies = (
            f"    {shlex.quote(path)} as {shlex.quote(key)}" for path, key in zip(paths, keys, strict=True)
        )
        steps = [f"  A ConfigMap holds 1 MiB and no folders, so copy these to the claim `{_CLAIM}`:", *copies]
        volume = {"persistentVolumeClaim": {"claimName": _CLAIM, "readOnly": True}}
    mounts = [
        {
            "name": "files",
            "subPath": key,
            "mountPath": str(PurePosixPath(_WORKING_DIR, path)),
            "readOnly": True,
        }
        for path, key in zip(paths, keys, strict=True)
    ]
    return steps, [
        "  template:  # shows pods the files under the paths that they have here",
        "    spec:",
        "      volumes:",
        f"        - {_flow({'name': 'files', **volume})}",
        "      containers:",
        f"        - name: {TRAINER_CONTAINER}",
        f"          workingDir: {_WORKING_DIR}",
        "          volumeMounts:",
        *(f"            - {_flow(mount)}" for mount in mounts),
    ]


def _section(name: str, settings: list[Entry], indent: str) -> list[str]:
    return [f"{indent}{name}:", *_settings(settings, f"{indent}  ")] if settings else []


def _settings(settings: Iterable[Entry], indent: str) -> Iterator[str]:
    for name, value, remark, active in settings:
        line = f"{indent}{'' if active else '# '}{_flow(name)}: {_flow(value)}"
        yield f"{line}  # {remark}" if remark else line


def _flow(value: Any) -> str:
    """Returns a value as one line of YAML, which kubectl reads as the same value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN.fullmatch(value):
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")


def _argument(name: str) -> str:
    return shlex.quote(f"./{name}" if name.startswith("-") else name)


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
