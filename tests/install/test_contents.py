"""What a wheel holds."""

import subprocess
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def files(folder: Path, prefix: str = "") -> set[str]:
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {f"{prefix}{path.relative_to(folder)}" for path in paths}


def test_the_wheel_holds_the_code_the_chart_the_crds_and_the_demo_and_nothing_else(wheel: Path) -> None:
    expected: set[str] = set()
    for package in ("api", "cli", "operator", "placement", "report", "runtime", "sandbox"):
        expected |= files(CHECKOUT / package)
    for folder in ("charts/autostage", "crds", "manifests/demo"):
        expected |= files(CHECKOUT / folder, f"autostage/bundled/{folder}/")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert "autostage/__init__.py" not in names
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_a_git_url_installs_the_same_files_as_the_wheel(from_wheel: Path, from_git: Path) -> None:
    wheel_files, git_files = (
        files(next(env.glob("lib/*/site-packages/autostage"))) for env in (from_wheel, from_git)
    )
    assert wheel_files and wheel_files == git_files


def test_the_installed_copy_does_not_lean_on_the_checkout(from_wheel: Path, tmp_path: Path) -> None:
    code = """
import autostage.api.bundled
print(autostage.api.bundled.bundled('crds'), *autostage.__path__, sep='\\n')
"""
    paths = subprocess.check_output(
        [from_wheel / "bin/python", "-c", code], cwd=tmp_path, text=True
    ).splitlines()
    assert len(paths) == 2 and all(Path(path).is_relative_to(from_wheel) for path in paths)
