"""Turns a pod's volumes into folders on this machine."""

import time
from pathlib import Path
from typing import NamedTuple

from autostage.sandbox.client import Object, RequestRefused, core_path
from autostage.sandbox.node.pods.sources import PodSources, SetupError

Files = dict[str, tuple[bytes, int | None]]
"""Content and mode, by relative path."""


class HostVolume(NamedTuple):
    """The path on this machine that backs one of a pod's volumes."""

    path: Path
    read_only: bool = False


class VolumeManager:
    """Creates one pod's volumes, and keeps their files current."""

    def __init__(self, folder: Path, sources: PodSources) -> None:
        self._folder = folder
        self._sources = sources
        self._tokens: dict[tuple[str, int], tuple[float, bytes]] = {}
        self._written: dict[str, Files] = {}
        self.by_name: dict[str, HostVolume] = {}

    async def sync(self) -> None:
        """Creates every volume, or brings it up to date."""
        for volume in self._sources.pod["spec"].get("volumes", []):
            try:
                self.by_name[volume["name"]] = await self._make(volume)
            except (SetupError, OSError, RequestRefused) as error:
                raise SetupError(
                    f'MountVolume.SetUp failed for volume "{volume["name"]}": {error}'
                ) from error

    async def _make(self, volume: Object) -> HostVolume:
        name = volume["name"]
        kind, source = next(item for item in volume.items() if item[0] != "name")
        if kind == "hostPath":
            return HostVolume(_host_path(source))
        if kind == "persistentVolumeClaim":
            return HostVolume(await self._claim(source["claimName"]), source.get("readOnly", False))
        if kind == "ephemeral":
            return HostVolume(await self._claim(f"{self._sources.pod['metadata']['name']}-{name}"))
        (self._folder / name).mkdir(parents=True, exist_ok=True)
        if kind != "emptyDir":
            files: Files = {}
            for projection in (source.get("sources") or []) if kind == "projected" else [{kind: source}]:
                files |= await self._files(*next(iter(projection.items())))
            self._write(name, files, source.get("defaultMode", 0o644))
        return HostVolume(self._folder / name, read_only=kind != "emptyDir")

    async def _claim(self, name: str) -> Path:
        claim = await self._sources.fetch("persistentvolumeclaims", name)
        if claim["status"].get("phase") != "Bound":
            raise SetupError(f"claim {name} is not bound")
        volume = await self._sources.fetch("persistentvolumes", claim["spec"]["volumeName"], namespaced=False)
        if not (source := volume["spec"].get("hostPath") or volume["spec"].get("local")):
            raise SetupError("the sandbox mounts only hostPath and local PersistentVolumes")
        return _host_path(source)

    async def _files(self, kind: str, source: Object) -> Files:
        if kind == "serviceAccountToken":
            return {source["path"]: (await self._token(source), None)}
        if kind == "downwardAPI":
            items = source.get("items", [])
            return {item["path"]: (self._sources.downward(item).encode(), item.get("mode")) for item in items}
        if kind not in ("configMap", "secret"):
            raise SetupError(f"the sandbox does not support {kind} volumes")
        optional = source.get("optional", False)
        data = await self._sources.data(
            f"{kind.lower()}s", source.get("name") or source["secretName"], optional
        )
        items = source.get("items") or [{"key": key, "path": key} for key in data]
        if not optional and (absent := [item["key"] for item in items if item["key"] not in data]):
            raise SetupError(f"{kind} references non-existent key: {absent[0]}")
        return {item["path"]: (data[item["key"]], item.get("mode")) for item in items if item["key"] in data}

    async def _token(self, source: Object) -> bytes:
        audience, seconds = key = source.get("audience", ""), source.get("expirationSeconds", 3600)
        if key not in self._tokens or self._tokens[key][0] < time.time():
            metadata, account = self._sources.pod["metadata"], self._sources.pod["spec"]["serviceAccountName"]
            spec = {
                "audiences": [audience] if audience else [],
                "expirationSeconds": seconds,
                "boundObjectRef": {
                    "apiVersion": "v1",
                    "kind": "Pod",
                    "name": metadata["name"],
                    "uid": metadata["uid"],
                },
            }
            path = core_path("serviceaccounts", f"{account}/token", metadata["namespace"])
            reply = await self._sources.client.request("POST", path, {"spec": spec})
            self._tokens[key] = time.time() + 0.8 * seconds, reply["status"]["token"].encode()
        return self._tokens[key][1]

    def _write(self, name: str, files: Files, default_mode: int) -> None:
        before = self._written.get(name, {})
        for path in before.keys() - files.keys():
            (self._folder / name / path).unlink(missing_ok=True)
        for path, (content, mode) in files.items():
            if before.get(path) != (content, mode):
                target, staged = self._folder / name / path, self._folder / ".staged"
                target.parent.mkdir(parents=True, exist_ok=True)
                staged.write_bytes(content)
                staged.chmod(default_mode if mode is None else mode)
                staged.replace(target)
        self._written[name] = files


def _host_path(source: Object) -> Path:
    path, kind = Path(source["path"]), source.get("type", "")
    if not path.exists():
        if kind == "FileOrCreate":
            path.touch()
        elif kind in ("", "DirectoryOrCreate"):
            path.mkdir(parents=True)
        else:
            raise SetupError(f"hostPath {path} does not exist")
    return path
