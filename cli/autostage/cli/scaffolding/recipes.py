"""Drafts the fine-tuning of a Hugging Face model, with the built-in entrypoint that suits the data.

It looks only at the first row. The entrypoint reads them all, and names any that is bad.
"""

import glob
import gzip
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

from autostage.api.errors import UserError
from autostage.cli.scaffolding.draft import Draft, Entry, path_from

_PACKAGE = "autostage.runtime.huggingface"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_OTHER_FILES = ("eval_data", "eval_text", "chat_template")
_LONGEST_ROW = 2**24
_LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}


def draft_fine_tuning(model: str, data: str, given: dict[str, Any], folder: Path) -> Draft:
    """`folder` is that of the manifest. Paths in the `given` parameters are changed to start there."""
    model_path, data_path = (Path(os.path.abspath(text)) for text in (model, data))  # noqa: PTH100
    inputs, notes = list[Path](), list[str]()
    name = f"{model_path.name}-{data_path.name.partition('.')[0]}"
    if (model_path / "config.json").is_file():
        inputs.append(model_path)
        model = path_from(folder, model_path)
    elif model_path.exists() or not _HUB_NAME.fullmatch(model):
        raise UserError(
            f"{model} is neither a model's name on the Hub nor a folder with a config.json; give the model "
            "first and then the data"
        )
    if data_path.exists() or glob.has_magic(data):
        recipe = _recipe_for(_first_file(data_path))
        inputs.append(next(path for path in (data_path, *data_path.parents) if path.exists()))
        data = path_from(folder, data_path)
    elif (
        "/" in data
        and _HUB_NAME.fullmatch(data)
        and not data_path.parent.is_dir()
        and not _is_file_name(data)
    ):
        recipe = "sft"
        notes.append(f"{data} is taken to be a data set on the Hub. If it has chosen and rejected, use dpo.")
    else:
        raise UserError(f"there is no file {data}; give a file, a folder, a glob, or a data set on the Hub")
    for key in _OTHER_FILES:
        if isinstance(value := given.get(key), str) and os.path.exists(value):  # noqa: PTH110
            path = Path(os.path.abspath(value))  # noqa: PTH100
            given[key] = path_from(folder, path)
            inputs += [] if any(map(path.is_relative_to, inputs)) else [path]
    params = [Entry("model", model, "a name on the Hub, or a folder"), *_params(recipe, data)]
    if model_path not in inputs:
        params.insert(1, Entry("revision", "main", "a commit or a tag pins the model", active=False))
    if given.get("lora", _LORA) is None:  # An adapter's rate would ruin the whole model.
        params = [entry for entry in params if entry.name != "lr"]
    training = [
        Entry("epochs", 1, "or steps"),
        Entry("globalBatchSize", 8, "samples in a step, over all devices"),
        Entry("maxGradNorm", 1),
    ]
    return Draft(name, f"{_PACKAGE}:{recipe}", params, training, inputs, notes)


def _params(recipe: str, data: str) -> list[Entry]:
    if recipe == "causal_lm":
        return [
            Entry("text", data),
            Entry("eval_text", "held-out.txt", "gives eval_loss", active=False),
            Entry("sequence_length", 128, "tokens in a sample"),
            Entry("lr", 5e-5),
        ]
    packing = Entry("packing", True, "joins short rows into one sample, for speed", active=False)
    return [
        Entry("data", data),
        Entry("eval_data", "held-out.jsonl", "gives eval_loss", active=False),
        Entry("max_length", 2048, "tokens in a row, at most", active=False),
        packing if recipe == "sft" else Entry("beta", 0.1, "higher keeps closer to the original model"),
        Entry("lora", _LORA, "remove it, and lr, to train every weight"),
        Entry("lr", 2e-4 if recipe == "sft" else 1e-5),
        Entry("schedule", "linear", "or constant, cosine"),
    ]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_file_name(text: str) -> bool:
    return _suffix(Path(text)) in (*_ROW_SUFFIXES, ".txt")


def _first_file(path: Path) -> Path:
    if path.exists() and not path.is_dir():
        return path
    pattern = f"{glob.escape(str(path))}/**/*" if path.is_dir() else str(path)
    found = (Path(name) for name in glob.iglob(pattern, recursive=True) if "__MACOSX" not in name)  # noqa: PTH207
    rows = (file for file in found if _suffix(file) in (*_ROW_SUFFIXES, ".arrow") and file.is_file())
    if first := min((file for file in rows if file.name not in _METADATA), default=None):
        return first
    raise UserError(f"{path} has no JSONL, JSON, Parquet or CSV file; plain text must be one file")


def _recipe_for(path: Path) -> str:
    try:
        columns = _columns(path)
    except UnicodeError:
        raise UserError(
            f"{path} is not UTF-8 text; save it as UTF-8, as plain text, JSONL, JSON or CSV"
        ) from None
    except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise UserError(f"{path}: its first row cannot be read ({error}); correct the file") from None
    if columns is None:
        return "causal_lm"
    names = {name.strip().lower() for name in columns}
    if {"chosen", "rejected"} <= names:
        return "dpo"
    if names & {"messages", "text"} or {"prompt", "completion"} <= names:
        return "sft"
    raise UserError(
        f"{path}: its first row has {', '.join(columns) or 'nothing':.200}; a row needs messages, prompt and "
        "completion, text, or chosen and rejected"
    )


def _columns(path: Path) -> list[str] | None:
    """Returns the names in the first row, or None for plain text."""
    if not path.is_file() or not path.stat().st_size:
        raise ValueError("it is empty, or not a regular file")
    if (suffix := _suffix(path)) in (".parquet", ".arrow"):
        import pyarrow.ipc
        import pyarrow.parquet

        with path.open("rb") as table:
            is_parquet = suffix == ".parquet"
            return (
                pyarrow.parquet.read_schema(table) if is_parquet else pyarrow.ipc.open_stream(table).schema
            ).names
    opener: Any = gzip.open if path.suffix.lower() == ".gz" and suffix in _ROW_SUFFIXES else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        start = file.read(_LONGEST_ROW)
    if "\0" in start:
        raise UnicodeError
    if suffix in (".csv", ".tsv"):
        lines = (line for line in start.splitlines() if line.strip(' ",;\t|') and not line.startswith("sep="))
        return [cell.strip(' "') for cell in re.split(r"[,;\t|]", next(lines, ""))]
    if suffix not in _ROW_SUFFIXES:
        if re.match(r'[\s\[]*\{\s*"', start):
            raise UserError(f"{path} holds JSON, and would be trained on as text; give it the suffix .jsonl")
        return None
    row, _ = json.JSONDecoder(strict=False).raw_decode(start, len(start) - len(start.lstrip("[ \t\n")))
    return [name for name, value in row.items() if value is not None] if isinstance(row, dict) else []
