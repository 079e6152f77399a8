"""Stores this machine's probe result, and applies it or the one that `--links` names to a topology."""

import hashlib
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from autostage.api.errors import UserError
from autostage.api.hardware.topology import Topology
from autostage.api.probe import ProbeResult
from autostage.api.resources.job import DeviceType
from autostage.placement.hardware.measured import with_probe
from autostage.runtime.host.cores import usable_cores

LINKS_VARIABLE, NO_LINKS = "AUTOSTAGE_LINKS", "none"


def stored_path(device_type: DeviceType) -> Path:
    """Returns a path named for the machine, its cores and its torch, since machines may share a home."""
    machine = repr((platform.node(), platform.machine(), len(usable_cores()), version("torch")))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (
        cache / "autostage" / f"links-{device_type}-{hashlib.sha256(machine.encode()).hexdigest()[:8]}.json"
    )


def store(result: ProbeResult) -> Path:
    path = stored_path(result.device_type)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(result.model_dump_json(indent=2))
        Path(draft.name).replace(path)
    except OSError as error:
        raise UserError(
            f"{path} cannot be written: {error.strerror}; "
            "set XDG_CACHE_HOME to a folder that you can write, or pass --no-store"
        ) from None
    return path


def forget(device_type: DeviceType | None) -> bool:
    """Removes the stored results, and returns whether there were any."""
    paths = [stored_path(kind) for kind in get_args(DeviceType) if device_type in (None, kind)]
    found = [path for path in paths if os.access(path, os.F_OK)]
    for path in found:
        try:
            path.unlink()
        except OSError as error:
            raise UserError(f"{path} cannot be removed: {error.strerror}") from None
    return bool(found)


def with_local_links(machine: Topology, choice: str | None) -> Topology:
    """Applies the result that `choice` or the environment names, or else the stored one."""
    if choice := choice or os.environ.get(LINKS_VARIABLE):
        return with_named_links(machine, choice)
    path = stored_path(machine.device_type)
    if not os.access(path, os.F_OK):  # Unlike `exists`, it does not raise for a home that is closed to us.
        return machine
    try:
        measured = with_probe(machine, read_result(path))
        note = f"`--links {NO_LINKS}` ignores those figures, and `autostage probe --forget` removes them."
    except UserError as error:
        measured, note = machine, f"The stored probe is ignored: {error}."
    return measured.model_copy(update={"notes": [" ".join([*measured.notes, note])]})


def with_named_links(topology: Topology, choice: str | None) -> Topology:
    """Applies the result in the file `choice`, if it names one."""
    if choice is None or choice == NO_LINKS:
        return topology
    result = read_result(Path(choice))
    if result.device_type != topology.device_type:
        raise UserError(
            f"{choice} is of {result.device_type} devices, and the job's are {topology.device_type}; "
            f"run `autostage probe --devices {topology.device_type}`",
            "InvalidFile",
        )
    return with_probe(topology, result)


def read_result(path: Path) -> ProbeResult:
    try:
        return ProbeResult.from_json(path.read_bytes())
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UserError as error:
        raise UserError(f"{path}: {error}", error.reason) from None
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
    except (ValueError, RecursionError):
        problem = "is not JSON"
    raise UserError(f"{path}: {problem}; make a new one with `autostage probe -o json`", "InvalidFile")
