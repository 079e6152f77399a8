"""Finds the programs that make up a sandbox: on PATH, or once from conda-forge."""

import fcntl
import hashlib
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from autostage.api.errors import UserError

logger = logging.getLogger(__name__)

PACKAGES = (
    "bubblewrap=0.11",
    "etcd>=3.4.16,<3.7",
    "kubernetes-client=1.34",
    "kubernetes-helm=4",
    "kubernetes-server=1.34",
)
_KUBERNETES = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
PROGRAMS = (*_KUBERNETES, "etcd", "helm", "bwrap")
_INSTALL_SECONDS = 900

Binaries = dict[str, Path]


class Unavailable(UserError):
    """Raised when this machine cannot run a sandbox."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "SandboxUnavailable")


class _Bundle(NamedTuple):
    """Programs that are fetched together."""

    title: str
    packages: tuple[str, ...]
    programs: tuple[str, ...]

    @property
    def folder(self) -> Path:
        """The folder to fetch into. Its name follows the pinned versions, so other pins get their own."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        digest = hashlib.sha256(" ".join(self.packages).encode()).hexdigest()
        return cache / "autostage" / f"tools-{digest[:8]}"

    def is_fetched(self) -> bool:
        files = ("complete", *(f"bin/{name}" for name in self.programs))
        return all((self.folder / file).exists() for file in files)


_CLUSTER = _Bundle("the cluster binaries", PACKAGES, PROGRAMS)
_PROMETHEUS = _Bundle("Prometheus", ("prometheus>=2.34",), ("prometheus",))


def find_binaries() -> Binaries:
    if sys.platform != "linux":
        raise Unavailable("the sandbox needs Linux, because its pods run under bubblewrap")
    with _reporting_errors(_CLUSTER):
        found = _fetch_missing(_CLUSTER, _cluster_on_path())
        _check_bubblewrap(found["bwrap"])
    return found


def find_prometheus() -> Path:
    with _reporting_errors(_PROMETHEUS):
        return _fetch_missing(_PROMETHEUS, _on_path(_PROMETHEUS))["prometheus"]


@contextmanager
def _reporting_errors(bundle: _Bundle) -> Iterator[None]:
    try:
        yield
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(
            f"{bundle.title} cannot be fetched or run: {error}; put {', '.join(bundle.programs)} on PATH, "
            "or set XDG_CACHE_HOME to a folder that you can write"
        ) from error


def _on_path(bundle: _Bundle) -> Binaries:
    return {name: Path(path).absolute() for name in bundle.programs if (path := shutil.which(name))}


def _cluster_on_path() -> Binaries:
    found = _on_path(_CLUSTER)
    if not all(name in found for name in _KUBERNETES):
        # A lone kubectl is for some other cluster, and may be many versions from ours.
        return {name: path for name, path in found.items() if name not in _KUBERNETES}
    if (sibling := found["kube-apiserver"].with_name("kubectl")).exists():
        found["kubectl"] = sibling
    return found


def _fetch_missing(bundle: _Bundle, found: Binaries) -> Binaries:
    missing = [name for name in bundle.programs if name not in found]
    if missing and not bundle.is_fetched():
        _fetch(bundle, missing)
    return found | {name: bundle.folder / "bin" / name for name in missing}


def _fetch(bundle: _Bundle, missing: list[str]) -> None:
    folder = bundle.folder
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        raise Unavailable(
            f"the sandbox needs {', '.join(missing)}; put that on PATH, or install micromamba, mamba or "
            "conda so that it can be fetched from conda-forge"
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not bundle.is_fetched():
            _install(installer, bundle)


def _install(installer: str, bundle: _Bundle) -> None:
    folder = bundle.folder
    logger.info("Fetching %s from conda-forge into %s (once)", bundle.title, folder)
    shutil.rmtree(folder, ignore_errors=True)
    options = ["--yes", "--quiet", "--prefix", str(folder), "--override-channels", "--channel", "conda-forge"]
    result = subprocess.run(
        [installer, "create", *options, *bundle.packages],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=_INSTALL_SECONDS,
    )
    if result.returncode:
        output = "\n".join(result.stdout.strip().splitlines()[-8:])
        raise Unavailable(
            f"{Path(installer).name} could not fetch {bundle.title} from conda-forge; check the "
            f"network, or put {', '.join(bundle.programs)} on PATH. It said:\n{output}"
        )
    (folder / "complete").touch()


def _check_bubblewrap(bwrap: Path) -> None:
    namespaces = ["--unshare-user-try", "--unshare-pid", "--unshare-uts", "--unshare-ipc"]
    mounts = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    result = subprocess.run(
        [bwrap, *namespaces, *mounts, "/bin/sh", "-c", ":"], capture_output=True, text=True
    )
    if result.returncode:
        raise Unavailable(
            f"bubblewrap cannot make the namespaces that pods run in ({result.stderr.strip()}); allow "
            "unprivileged user namespaces, or use your distribution's bubblewrap package"
        )
