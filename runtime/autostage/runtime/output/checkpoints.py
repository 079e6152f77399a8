"""The checkpoints in an output folder: which are ours, their manifests, and removing them."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from autostage.api.base import Contract, Versioned
from autostage.api.errors import UserError
from autostage.api.resources.job import KeepBest
from autostage.runtime.output.folder import OutputFolder, partials, remove_folder, write_atomically
from autostage.runtime.output.identity import RunIdentity

_MANIFEST = "checkpoint.json"
_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})")
_OUR_FILE = re.compile(r"checkpoint\.json|index\.json|rank-\d+\.tensors|\.metadata|__\d+_0\.distcp")


class BestEvaluation(Contract):
    """The best evaluation so far, for `training.keepBest`."""

    metric: str
    mode: str
    step: int
    value: float
    misses: int = 0
    """How many evaluations have followed it."""


class CheckpointManifest(Versioned):
    """`checkpoint.json`, written last. From version 2 on it also has the `sha256` of its other fields."""

    READS: ClassVar[tuple[int, ...]] = (1, 2, 3)

    version: int = 3
    step: int
    samples: int
    """Position in the stream of samples."""
    loss: float
    seed: int
    """With `step`, the whole random state."""
    model: str
    """See `model_identity`."""
    model_class: str
    optimizer_class: str
    attempt: int
    identity: RunIdentity | None = None
    """The identity of the job that saved it. Version 1 has none."""
    best: BestEvaluation | None = None
    """As it stood before this step's evaluation, which a resume repeats."""
    keep_best: KeepBest | None = None
    files: dict[str, int] = {}
    """Sizes in bytes."""
    index_sha256: str | None = None


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def committed(folder: OutputFolder) -> list[Path]:
    """Returns our checkpoints, damaged or not, with the newest last."""
    return sorted(filter(_is_ours, _named_like_ours(folder)), key=step_of)


def expired(folder: OutputFolder, keep: int) -> list[Path]:
    """Returns the checkpoints that are neither among the newest nor the best that one of those knows."""
    paths, best_steps = committed(folder), set()
    for path in paths[-keep:]:
        with suppress(OSError, ValueError):
            if best := read_manifest(path).best:
                best_steps.add(best.step)
    return [path for path in paths[:-keep] if step_of(path) not in best_steps]


def name_clashes(folder: OutputFolder) -> list[Path]:
    """The user's own folders that have a checkpoint's name."""
    return [p for p in _named_like_ours(folder) if not _is_ours(p) and (p.is_file() or any(p.iterdir()))]


def write_manifest(path: Path, checkpoint: CheckpointManifest) -> None:
    document = checkpoint.model_dump(mode="json")
    write_atomically(path / _MANIFEST, json.dumps({**document, "sha256": _digest(document)}, indent=2))


def read_manifest(path: Path) -> CheckpointManifest:
    """Raises ValueError or OSError if it is damaged, or if a file that it lists is missing or cut short."""
    text = (path / _MANIFEST).read_bytes()
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or not isinstance(document.get("version"), int):
            raise ValueError
        checkpoint = CheckpointManifest.from_json(text)
    except ValueError:
        raise ValueError(f"{_MANIFEST} is not a checkpoint's manifest") from None
    if checkpoint.version > 1 and document.pop("sha256", None) != _digest(document):
        raise ValueError(f"{_MANIFEST} does not match its checksum")
    for name, size in checkpoint.files.items():
        if (path / name).stat().st_size != size:
            raise ValueError(f"{name} is not {size} bytes long")
    return checkpoint


def newest_manifest(folder: OutputFolder) -> CheckpointManifest | None:
    for path in reversed(committed(folder)):
        with suppress(OSError, ValueError):
            return read_manifest(path)
    return None


def all_damaged(folder: OutputFolder, causes: dict[Path, str]) -> UserError:
    listed = "; ".join(f"{path.name}: {cause}" for path, cause in list(causes.items())[-3:])
    return UserError(
        f"every checkpoint in {folder.checkpoints} is damaged ({listed}), so nothing was trained or "
        "replaced; restore one from a backup, or choose another output folder",
        "CheckpointDamaged",
    )


def remove_checkpoint(folder: OutputFolder, path: Path, advance: Callable[[], None]) -> None:
    """Removes a checkpoint's own files, and keeps any that the user has put there."""
    ours = [file for file in path.iterdir() if _OUR_FILE.fullmatch(file.name)]
    if path.is_symlink():
        return
    if len(ours) == len(list(path.iterdir())):
        # Renamed first, so that a kill cannot leave half a checkpoint under a committed name.
        remove_folder(path.rename(folder.partial(folder.checkpoints, path.name)), advance)
        return
    for file in sorted(ours, key=lambda file: file.name == _MANIFEST):
        file.unlink()
        advance()


def clean_up(folder: OutputFolder, step: int, advance: Callable[[], None]) -> None:
    """Removes what killed attempts left half written, and sets damaged checkpoints after `step` aside."""
    for path in partials(folder.checkpoints, r"step-\d+"):
        remove_folder(path, advance)
    for path in committed(folder):
        if step_of(path) > step:
            names = (f"damaged-{path.name}" + f"-{number}" * (number > 1) for number in itertools.count(1))
            path.rename(next(aside for aside in map(path.with_name, names) if not aside.exists()))


def _named_like_ours(folder: OutputFolder) -> list[Path]:
    return [path for path in folder.checkpoints.glob("step-*") if _NAME.fullmatch(path.name)]


def _is_ours(path: Path) -> bool:
    """Whether we wrote it. Other programs write `.distcp` files or a `checkpoint.json`, but not both."""
    has_manifest = (path / _MANIFEST).exists()
    if any(path.glob("rank-*.tensors")) or (has_manifest and any(path.glob("__*_0.distcp"))):
        return True
    try:
        return (
            has_manifest and {"modelClass", "samples"} <= json.loads((path / _MANIFEST).read_bytes()).keys()
        )
    except (OSError, ValueError, AttributeError):
        return False


def _digest(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
