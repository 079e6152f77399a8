"""The file system that a container sees, as bubblewrap arguments.

The root is a private tmpfs with this machine's folders bound into it read-only. A folder that needs a
new mount point is rebuilt the same way, entry by entry, so nothing is ever created on the machine.
"""

import os
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from autostage.sandbox.node.bubblewrap.image import HostImage

_ROOT = Path("/")
_TMP = Path("/tmp")
_PRIVATE = (Path("/dev"), Path("/proc"), Path("/run"))
"""/run would show the sockets of the machine's daemons, and its ServiceAccount if it is a pod itself."""


class BindMount(NamedTuple):
    """A path of this machine, and where a container sees it."""

    source: Path
    target: Path
    read_only: bool = False


def mount_arguments(
    mounts: Iterable[BindMount], image: HostImage, working_dir: Path, read_only_root: bool
) -> list[str]:
    """Returns bubblewrap's arguments for the mounts. Of two at one path the later is used."""
    by_target = {_resolved(mount.target): mount for mount in mounts}
    hidden = [*by_target, *_PRIVATE]
    needed = [*image.paths, Path("/etc/resolv.conf").resolve()]
    for path in filter(os.path.exists, needed):
        # Under /tmp the whole top folder is kept: it holds the user's data beside the sandbox or checkout.
        path = Path(*path.parts[:3]) if path.is_relative_to(_TMP) else path
        if any(parent in hidden for parent in path.parents):
            by_target.setdefault(path, BindMount(path, path, read_only=True))
    by_target |= {path: BindMount(path, path) for path in image.writable_paths}

    working_dir = _resolved(working_dir)
    absent = filterfalse(os.path.exists, [*by_target, working_dir])
    rebuilt = {_ROOT} | {parent for path in absent for parent in path.parents}
    arguments = [*_machine(_ROOT, rebuilt, set(hidden)), "--dev", "/dev", "--proc", "/proc", "--dir", "/run"]
    for target in sorted(by_target):
        mount = by_target[target]
        # A volume stays writable until the mount points inside it are made. The machine's own never is.
        arguments += ["--ro-bind" if mount.read_only and mount.source == target else "--bind"]
        arguments += [str(mount.source), str(target)]
    arguments += ["--dir", str(working_dir), "--chdir", str(working_dir)]
    frozen = [target for target, mount in by_target.items() if mount.read_only]
    for target in [*frozen, _ROOT] if read_only_root else frozen:
        arguments += ["--remount-ro", str(target)]
    return arguments


def _resolved(target: Path) -> Path:
    """Resolves links, since bubblewrap cannot mount through an absolute one such as /var/run."""
    target = Path(os.path.normpath(_ROOT / target))
    return target if target.is_relative_to("/dev") else Path(os.path.realpath(target))


def _machine(folder: Path, rebuilt: set[Path], hidden: set[Path]) -> Iterator[str]:
    try:
        entries = sorted(folder.iterdir())
    except PermissionError:
        return
    for entry in entries:
        if entry in hidden or not os.path.lexists(entry):
            continue
        if entry.is_symlink():
            yield from ("--symlink", str(entry.readlink()), str(entry))
        elif entry in rebuilt and entry.is_dir():
            yield from ("--dir", str(entry), *_machine(entry, rebuilt, hidden))
        else:
            yield from ("--ro-bind-try", str(entry), str(entry))
