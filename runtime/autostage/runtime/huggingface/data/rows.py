"""Reads the rows of a data file, each with the place by which an error names it.

`datasets` reads a file into a table, which loses line numbers, takes "NA" and "007" for a null and a number,
and gives each tool call the arguments of all others. So JSON and CSV are read a row at a time.
"""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from autostage.api.encoding.nulls import without_nulls
from autostage.api.errors import UserError
from autostage.runtime.huggingface.params import require

FIELDS = ("messages", "prompt", "completion", "text", "chosen", "rejected", "tools", "chat_template_kwargs")
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_MESSAGES_AS_TEXT = re.compile(
    r"""(?=\s*\[\s*\{\s*["'](role|content)["']).*?["']role["']\s*:\s*["'](system|user|assistant)["']""",
    re.DOTALL | re.IGNORECASE,
)
"""Any other list is text, such as an answer that a model is to give as JSON."""
_DELIMITERS = ",;\t|"


class DataRow(NamedTuple):
    """One row of a data set, without its nulls."""

    place: str
    """Such as `train.jsonl, line 7`."""
    fields: dict[str, Any]

    def error(self, problem: str) -> UserError:
        return bad_data(self.place, problem)


def bad_data(place: object, problem: str) -> UserError:
    return UserError(f"{place}: {problem}", "InvalidData")


def format_of(path: Path) -> str:
    """Returns a file's suffix, in lower case and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path) -> Iterator[DataRow]:
    try:
        yield from READERS[format_of(path)](path)
    except (OSError, EOFError, zlib.error) as error:
        raise bad_data(path, f"it cannot be read ({error})") from None


def table_rows(name: object, records: Iterable[dict[str, Any]]) -> Iterator[DataRow]:
    """Yields the rows of an Arrow table, in which a null stands for any key that only other rows have."""
    for number, record in enumerate(records, 1):
        yield _row(f"{name}, row {number}", without_nulls(record))


def _row(place: str, value: Any) -> DataRow:
    if not isinstance(value, dict):
        raise bad_data(place, f'a row must be an object, such as {{"text": "..."}}, not {value!r:.40}')
    fields = {key.strip().lower(): item for key, item in value.items() if item is not None}
    for key, item in fields.items():  # A table's cell holds a list as JSON.
        if key == "text" or key not in FIELDS or not isinstance(item, str):
            continue
        if key in ("messages", "tools", "chat_template_kwargs") or _MESSAGES_AS_TEXT.match(item):
            try:
                fields[key] = json.loads(item or "null", strict=False)
            except ValueError as error:
                problem = f"{key} is text that is not JSON ({error}); write it with json.dumps"
                raise bad_data(place, problem) from None
    return DataRow(place, fields)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if ("\0" in line or not line.isascii()) and _NOT_UTF8.search(line):
                raise bad_data(
                    f"{path}, line {number}",
                    "it is not UTF-8 text; save the file as UTF-8, not as UTF-16 or in a Windows code page",
                )
            yield number, line.removeprefix("\ufeff")  # Files that were joined have one at each seam.


def _json_rows(path: Path) -> Iterator[DataRow]:
    """Reads one object from each line. A list, or objects over several lines, are read as a whole."""
    lines, is_first = _lines(path), True
    for number, line in lines:
        if not line.strip():
            continue
        try:
            value = json.loads(line.rstrip(), strict=False)
        except json.JSONDecodeError as error:
            if not is_first:
                raise _not_json(path, number, error) from None
            value = None
        if is_first and not isinstance(value, dict):
            yield from _json_document(path, number, line + "".join(text for _, text in lines))
            return
        is_first = False
        yield _row(f"{path}, line {number}", value)


def _json_document(path: Path, first_line: int, text: str) -> Iterator[DataRow]:
    decoder, text = json.JSONDecoder(), text.rstrip()
    is_list = text.lstrip().startswith("[")
    position, counted, line, number = text.index("[") + 1 if is_list else 0, 0, first_line, 0
    end = len(text) - (is_list and text.endswith("]"))
    while (position := _BETWEEN_ROWS.match(text, position).end()) < end:  # type: ignore[union-attr]
        line, counted, number = line + text.count("\n", counted, position), position, number + 1
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise _not_json(path, first_line + error.lineno - 1, error, line) from None
        yield _row(f"{path}, line {line}, row {number}", value)
    if is_list and position != len(text) - 1:
        raise bad_data(f"{path}, line {line}", "the list of rows does not end; the file may be cut short")


def _not_json(path: Path, line: int, error: json.JSONDecodeError, row_line: int | None = None) -> UserError:
    within = f" of line {line}" if row_line not in (None, line) else ""
    return bad_data(
        f"{path}, line {row_line or line}",
        f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}{within}); correct or "
        "remove the row",
    )


def _csv_rows(path: Path) -> Iterator[DataRow]:
    """Reads every cell as text. The delimiter is the one that makes known columns of the header."""
    lines = _lines(path)
    # Excel may name its delimiter above the header.
    headers = (pair for pair in lines if pair[1].strip(f' \n"{_DELIMITERS}') and pair[1][:4] != "sep=")
    first, header = next(headers, (0, ""))
    if not header:
        return
    csv.field_size_limit(2**31 - 1)

    def names(delimiter: str) -> list[str]:
        cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip().lower() for cell in cells]

    candidates = "\t" + _DELIMITERS if format_of(path) == ".tsv" else _DELIMITERS
    delimiter = max(candidates, key=lambda each: sum(name in FIELDS for name in names(each)))
    columns = names(delimiter)
    _check_header(f"{path}, line {first}", columns)
    texts, is_spaced = chain([header], (text for _, text in lines)), f"{delimiter} " in header
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    titles = None
    while True:
        place = f"{path}, line {first + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"its quotes do not pair up ({error}); quote the whole cell, and double those inside it"
            raise bad_data(place, problem) from None
        if cells is None:
            return
        titles = titles or cells
        if any(cells[len(columns) :]):
            raise bad_data(
                place,
                f"it has {len(cells)} cells, and the header {len(columns)}; put a cell that contains "
                f"{delimiter!r} in double quotes",
            )
        if cells != titles and any(map(str.strip, cells)):
            yield _row(place, {name: cell for name, cell in zip(columns, cells, strict=False) if cell})


def _check_header(place: str, columns: list[str]) -> None:
    known = [name for name in columns if name in FIELDS]
    if not known:
        raise bad_data(
            place,
            f"the first line must name the columns, such as prompt and completion, and it has "
            f"{', '.join(columns):.120}; add a header, or remove the lines above it",
        )
    if repeated := next((name for name in known if known.count(name) > 1), None):
        raise bad_data(place, f"two columns are called {repeated}; rename one")


def _parquet_rows(path: Path) -> Iterator[DataRow]:
    require("datasets")  # It brings pyarrow.
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            known = [name for name in file.schema_arrow.names if name.strip().lower() in FIELDS]
            batches = file.iter_batches(256, columns=known or None, use_threads=False)
            yield from table_rows(path, (record for batch in batches for record in batch.to_pylist()))
    except pyarrow.ArrowException as error:
        raise bad_data(path, f"it cannot be read as Parquet ({error})") from None


READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json_rows),
    **dict.fromkeys((".csv", ".tsv"), _csv_rows),
    ".parquet": _parquet_rows,
}
