"""Replaces every container image with this Python environment and a few of the user's variables."""

import os
import shlex
import site
import sys
from dataclasses import dataclass
from pathlib import Path

import autostage.api
from autostage.sandbox.network import API_ADDRESS

_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_PASSED = (*_CERTIFICATES, "LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "TZ")
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_CACHES = ("HF_HOME", "HF_HUB_CACHE")


@dataclass(frozen=True)
class HostImage:
    """The variables and paths of this machine that every container gets."""

    environment: dict[str, str]
    paths: tuple[Path, ...]
    """These stay visible when a volume is mounted above them."""
    writable_paths: tuple[Path, ...]

    @classmethod
    def build(cls, folder: Path) -> "HostImage":
        """Writes scripts for `python` and `autostage` into `folder`, since PATH may have neither."""
        folder.mkdir()
        python = shlex.quote(sys.executable)
        for name, command in {
            "python": python,
            "python3": python,
            "autostage": f"{python} -P -m autostage.cli",
        }.items():
            (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / name).chmod(0o755)

        passed = {
            name: value
            for name, value in os.environ.items()
            if name in _PASSED or name.startswith("HF_") or name.upper() in _PROXIES
        }
        if any(name.upper() in _PROXIES for name in passed):
            direct = [
                passed.get("no_proxy") or passed.get("NO_PROXY"),
                API_ADDRESS,
                "127.0.0.0/8,.svc,.cluster.local",
            ]
            passed["no_proxy"] = passed["NO_PROXY"] = ",".join(filter(None, direct))
        environment = passed | {
            "PATH": f"{folder}:{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
            "HOME": "/tmp",
            "USER": "autostage",
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
            "PYTHONUSERBASE": site.getuserbase(),
        }
        caches = tuple(Path(passed[name]).resolve() for name in _CACHES if passed.get(name))
        for cache in caches:
            if os.access(cache.parent, os.W_OK):
                cache.mkdir(exist_ok=True)
        needed = [str(folder), sys.prefix, sys.base_prefix, *sys.path, *autostage.__path__]
        needed += [passed[name] for name in _CERTIFICATES if name in passed]
        paths = {
            spelling for path in needed if path for spelling in (Path(path).absolute(), Path(path).resolve())
        }
        return cls(
            environment, tuple(sorted(filter(os.path.exists, paths))), tuple(filter(os.path.isdir, caches))
        )
