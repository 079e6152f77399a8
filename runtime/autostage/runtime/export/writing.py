"""Writes a checkpoint's tensors as its layout says, holding few of them at a time."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from autostage.api.errors import UserError
from autostage.runtime.checkpoint.formats.reader import LAYOUT, VALUES, CheckpointReader, OmittedWeight
from autostage.runtime.checkpoint.models.describing import describe
from autostage.runtime.checkpoint.models.finishing import run_model_code, write_other_files
from autostage.runtime.checkpoint.models.layout import MODEL_STEM, UNFINISHED_STEM, ModelLayout, whole_tensors
from autostage.runtime.checkpoint.models.shards import write_alone
from autostage.runtime.entrypoint import load_training
from autostage.runtime.export.choosing import opened
from autostage.runtime.export.request import Exported, ExportRequest
from autostage.runtime.model.deferred_init import build_deferred, state_tensors
from autostage.runtime.output.checkpoints import CheckpointManifest
from autostage.runtime.tensor_io.checksum import checksum
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import blame_user
from autostage.runtime.user_code.plain_values import NotPlain
from autostage.runtime.weights.loading import Source, model_identity
from autostage.runtime.weights.origins import Origins
from autostage.runtime.weights.stored_files import stored_tensors

_HOST = torch.device("cpu")


def write(_launcher: object, request: ExportRequest, folder: Path) -> Exported:
    """Fills `folder`. It runs in a child of the launcher, since it may run the job's code."""
    with opened(request) as (path, manifest, reader):
        if request.average and not any(key.startswith("average/") for key in reader.entries):
            raise UserError(f"{path} has no moving average; --ema needs a job with training.emaDecay")
        job = _Job(request, path, manifest) if request.job else None
        tensors = _Tensors(reader, request.average, job.origins if job else None)
        layout, remarks = _layout(reader, tensors, job)
        needs_code = UNFINISHED_STEM in layout.tensors
        if needs_code and not job:
            raise _needs_job(
                "the model's own code computes what is saved, as in a state_dict hook or a prompt"
            )
        entries = _extra_state(reader) if layout.has_extra_state else {}
        layout, others = layout.with_extra_state(entries)
        tensors.extra = {key: entries[key] for key in entries.keys() & layout.names}
        write_alone(folder, layout, tensors.like(layout.names), tensors.read)
        if damage := reader.damage(reader.evidence(0, 1, lambda: None)):
            raise ValueError(damage)
        if job and needs_code:
            others = run_model_code(folder, layout, job.training.model, manifest.seed, others, lambda: None)
        write_other_files(folder, layout.files | ({} if job else layout.on_save_files), others)
    if job and job.training.on_save:
        with blame_user("Training.on_save"):
            job.training.on_save(folder)
    elif layout.lacks_on_save and not job:
        included = ", but the tokenizer that it uses is saved" if layout.on_save_files else ""
        remarks.append(f"Training.on_save was not called{included}. To call it, export with --job JOB.yaml.")
    return Exported(manifest.step, remarks)


class _Job:
    """The job's code, with a model that has no weights."""

    def __init__(self, request: ExportRequest, path: Path, manifest: CheckpointManifest) -> None:
        assert request.job
        self.training: Training = load_training(request.job)
        self.model = build_deferred(self.training.model, manifest.seed).model
        if model_identity(self.model) != manifest.model:
            raise UserError(
                f"--job builds another model than the {manifest.model_class} of {path}; give the job "
                "that saved it",
                "CheckpointMismatch",
            )
        self.origins = Origins(self.model, self.training.weights, path.parent.parent, wanted=True)


class _Tensors:
    """Reads the model's tensors by name: from the checkpoint, or from the files that it refers to."""

    def __init__(self, reader: CheckpointReader, average: bool, origins: Origins | None) -> None:
        self._reader, self._average, self._origins, self._omitted = reader, average, origins, reader.omitted()
        self._stored_at = cache(lambda path: stored_tensors(Path(path)))
        self.extra: Mapping[str, torch.Tensor] = {}

    def like(self, names: set[str]) -> dict[str, torch.Tensor]:
        """Returns meta tensors. It raises before anything is written if a frozen weight is not found."""
        found: dict[str, Any] = dict(self.extra)
        for name in names:
            if name in self._omitted:
                self._source(name, self._omitted[name])
                found[name] = self._omitted[name]
            elif entry := self._reader.entries.get(f"model/{name}"):
                found[name] = entry
        return {
            name: torch.empty(held.shape, dtype=held.dtype, device="meta") for name, held in found.items()
        }

    def read(self, name: str) -> torch.Tensor:
        if name in self.extra:
            return self.extra[name]
        if not (weight := self._omitted.get(name)):
            is_averaged = self._average and f"average/{name}" in self._reader.entries
            values = self._reader.read_whole(f"{'average' if is_averaged else 'model'}/{name}")
            return values.to(self._reader.entries[f"model/{name}"].dtype)
        values = _whole(self._source(name, weight), weight.dtype)
        if checksum(values, [0] * values.ndim) != weight.checksum:
            raise UserError(
                f"the frozen weight {name} is no longer what the run read from {weight.path}; put those "
                "weights back, or give a --job that loads a copy of them",
                "CheckpointMismatch",
            )
        return values

    def _source(self, name: str, weight: OmittedWeight) -> Source:
        source: Source | None = None
        if self._origins and name in self._origins.of:
            source = self._origins.of[name].source
        elif weight.key and (Path(weight.path).is_file() or any(Path(weight.path).glob("*.safetensors"))):
            source = self._stored_at(weight.path).get(weight.key)
        if source is not None and list(source.shape) == weight.shape:
            return source
        lacking = (
            f"the checkpoint leaves out frozen weights, such as {name}, which the run read from {weight.path}"
        )
        if self._origins:
            raise UserError(
                f"{lacking}, and --job does not load them; give it the same weights", "CheckpointMismatch"
            )
        raise _needs_job(lacking)


def _layout(reader: CheckpointReader, tensors: _Tensors, job: _Job | None) -> tuple[ModelLayout, list[str]]:
    """Returns the checkpoint's layout, which an earlier format lacks, and remarks for the user."""
    if LAYOUT in reader.entries:
        return ModelLayout(**reader.read_object(LAYOUT, _HOST)), []
    names = [key.removeprefix("model/") for key in reader.entries if key.startswith("model/")]
    if job is None:
        keys = {name: [name] for name in names}
        remark = (
            "An earlier release saved this checkpoint, so its tensors are written under their own names, "
            "with no configuration, ties or extra state. For those, export with --job JOB.yaml."
        )
        return ModelLayout({MODEL_STEM: whole_tensors(keys)}, keys), [remark]
    as_in_base = set()
    for name in job.origins.in_base.intersection(job.origins.watched, names):
        values = tensors.read(name)
        as_in_base |= {name} if values.equal(_whole(job.origins.of[name].source, values.dtype)) else set()
    new = {name: [name] for name in set(names) - state_tensors(job.model).keys()}
    return describe(job.model, job.origins).as_trained(as_in_base, new), []


def _extra_state(reader: CheckpointReader) -> dict[str, Any]:
    try:
        return reader.read_object(VALUES, _HOST)["extra"]
    except NotPlain as error:
        raise _needs_job(
            f"the model's extra state holds objects of the job's own classes ({error})"
        ) from error


def _whole(source: Source, dtype: torch.dtype) -> torch.Tensor:
    source.read(
        [0] * len(source.shape), values := torch.empty(tuple(source.shape), dtype=dtype), lambda: None
    )
    return values


def _needs_job(cause: str) -> UserError:
    return UserError(f"{cause}; add --job JOB.yaml, with the job's code and weights on this machine")
