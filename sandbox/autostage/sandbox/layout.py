"""The files in a sandbox's folder, which may hold the user's own files too."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from autostage.api.errors import UserError

RELEASE = "autostage"
OPERATOR_NAMESPACE = "autostage-system"
NODES = ("sandbox-1", "sandbox-2")

MARK = "# Written by autostage sandbox, which replaces and removes it."
_CLIENTS = ("kubectl", "helm")


@dataclass(frozen=True)
class Sandbox:
    """A sandbox's folder: the paths in it, and kubectl and helm set up for its cluster."""

    root: Path

    @classmethod
    def at(cls, folder: Path) -> "Sandbox":
        return cls(folder.expanduser().resolve())

    @property
    def kubeconfig(self) -> Path:
        return self.root / "kubeconfig"

    @property
    def bin(self) -> Path:
        return self.root / "bin"

    @property
    def volumes(self) -> Path:
        """Holds a folder `NAMESPACE/CLAIM` for each claim, and outlives the sandbox."""
        return self.root / "volumes"

    @property
    def private(self) -> Path:
        return self.root / ".autostage-sandbox"

    @property
    def logs(self) -> Path:
        return self.private / "logs"

    @property
    def state(self) -> Path:
        """Holds keys, etcd's data and the pods' files, and is deleted when the sandbox stops."""
        return self.private / "state"

    @property
    def pid_file(self) -> Path:
        """Locked by the supervisor for as long as it lives, so the pid in it is never a recycled one."""
        return self.private / "supervisor.pid"

    @property
    def public_files(self) -> list[Path]:
        return [self.kubeconfig, *(self.bin / name for name in _CLIENTS)]

    def _client_variables(self) -> dict[str, str]:
        homes = {
            f"HELM_{kind}_HOME": self.state / "helm" / kind.lower() for kind in ("CACHE", "CONFIG", "DATA")
        }
        paths = {"KUBECONFIG": self.kubeconfig, "KUBECACHEDIR": self.state / "kubectl", **homes}
        return {name: str(path) for name, path in paths.items()}

    def environment(self) -> dict[str, str]:
        """Returns this process's environment, with kubectl and helm pointed only at the sandbox."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("HELM_", "KUBE"))}
        path = f"{self.bin}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        return kept | self._client_variables() | {"PATH": path, "KUBERC": "off"}

    def write_client(self, name: str, program: Path) -> None:
        """Writes a script that runs kubectl or helm.

        Unlike a link, it defaults to the sandbox, not ~/.kube.
        """
        defaults = [
            f'[ -n "${variable}" ] || export {variable}={shlex.quote(value)}'
            for variable, value in self._client_variables().items()
        ]
        self.bin.mkdir(exist_ok=True)
        script = self.bin / name
        script.write_text(
            "\n".join(["#!/bin/sh", MARK, *defaults, f'exec {shlex.quote(str(program))} "$@"', ""])
        )
        script.chmod(0o755)

    def run(self, client: str, *args: object, stdin: str = "") -> str:
        """Runs kubectl or helm, and returns its output."""
        command = [str(self.bin / client), *map(str, args)]
        result = subprocess.run(command, input=stdin, env=self.environment(), text=True, capture_output=True)
        if result.returncode:
            raise UserError(f"{client} {args[0]} failed: {result.stderr.strip()}", "SandboxFailed")
        return result.stdout


def is_ours(path: Path) -> bool:
    """Returns whether a sandbox wrote this file, and so may replace it."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(200)
