"""Autostage as users get it: built from the working tree and installed outside the checkout."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterable
from pathlib import Path

import pytest
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]


def _run(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def _install_alone(requirement: str, folder: Path) -> Path:
    """Returns the site-packages of a new environment that holds none of the dependencies."""
    venv.create(folder, symlinks=True)
    _run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", requirement)
    (site_packages,) = folder.glob("lib/*/site-packages")
    return site_packages


def _install(requirement: str, folder: Path) -> Path:
    site_packages = _install_alone(requirement, folder)
    # Lends the third-party packages. Python reads no .pth file in a folder added this way, so the
    # editable install of the checkout stays out of sight.
    (site_packages / "third_party.pth").write_text(sysconfig.get_path("purelib"))
    return folder


@pytest.fixture(scope="session")
def wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("wheel")
    _run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def from_wheel(wheel: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    return _install(str(wheel), tmp_path_factory.mktemp("from-wheel"))


@pytest.fixture(scope="session")
def from_git(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Through a repository of its own, so that uncommitted changes are tested too."""
    repository = tmp_path_factory.mktemp("repository")
    _run("git", "init", "--bare", repository)
    git = ["git", "-C", CHECKOUT, f"--git-dir={repository}", "--work-tree=."]
    _run(*git, "add", "--all")
    _run(
        *git,
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "--no-gpg-sign",
        "-m",
        "Test",
    )
    env = _install(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("from-git"))
    # The wheel's copy shows that an installed planner compiles its loops, so this one is spared that.
    (site_packages,) = env.glob("lib/*/site-packages")
    for file in (CHECKOUT / "placement").rglob("*.nb[ic]"):
        copy = site_packages / file.relative_to(CHECKOUT / "placement")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    return env


def _link(requirements: Iterable[str], site_packages: Path) -> None:
    """Links this environment's copies of exactly the distributions that pip would install."""
    waiting, seen = list(map(Requirement, requirements)), set()
    while waiting:
        wanted = waiting.pop()
        if (key := (wanted.name, *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        distribution = importlib.metadata.distribution(wanted.name)
        for name in {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}:
            if not (site_packages / name).is_symlink():
                (site_packages / name).symlink_to(str(distribution.locate_file(name)))
        for needed in map(Requirement, distribution.requires or []):
            if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *wanted.extras)):
                waiting.append(needed)


@pytest.fixture(scope="session")
def images(wheel: Path, tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    """By Dockerfile target, an environment with the wheel and only what that image installs."""
    folder = tmp_path_factory.mktemp("images")
    _run(sys.executable, CHECKOUT / "scripts/requirements.py", folder)
    found = {target: folder / target for target in ("operator", "runtime")}
    for target, env in found.items():
        _link((folder / f"{target}.txt").read_text().splitlines(), _install_alone(str(wheel), env))
    return found
