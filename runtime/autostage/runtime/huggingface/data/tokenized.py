"""Rows of data as a data set of tokens, which is read from the cache as it is needed."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, Literal

import numpy as np

from autostage.api.errors import UserError
from autostage.runtime.huggingface.data.cache import Block, Facts, TokenCache
from autostage.runtime.huggingface.data.encoding import RenderedRow, RowEncoder, TokenDocument
from autostage.runtime.huggingface.data.packing import best_fit_decreasing
from autostage.runtime.huggingface.data.rows import FIELDS, DataRow
from autostage.runtime.huggingface.data.sources import RowSource, find_sources, require_apart

Form = Literal["single", "packed", "paired"]
"""A sample is one document, several that share a row of the batch, or a chosen and a rejected one."""

_BLOCK_CHARACTERS = 2**23
_CHARACTERS_AT_ONCE = 2**18
"""A tokenizer's result takes over a hundred times its text's memory."""
_LABELLED, _FIRST = 1, 2
"""The bits of a token's flags. `_FIRST` starts a document."""


class TokenizedRows:
    """A map-style data set whose samples are lists of `TokenDocument`."""

    def __init__(self, cache: TokenCache, blocks: list[Facts]) -> None:
        self._cache = cache
        self._starts = np.cumsum([0, *(block["counts"]["samples"] for block in blocks)])
        self.counts = sum((Counter(block["counts"]) for block in blocks), Counter[str]())
        self.content_digest = hashlib.sha256(
            "".join(block["digest"] for block in blocks).encode()
        ).hexdigest()
        """Makes a change to any row a change of the run's identity."""
        sizes = [
            (tokens, labels, int(start) + index)
            for start, block in zip(self._starts, blocks, strict=False)
            for tokens, labels, index in block["extremes"]
        ]
        self.extreme_indices = [index for _, _, index in _extremes(sizes)]
        """Spares the search for the longest sample, which could miss it; see `SampleStream.one_pass`."""

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> list[TokenDocument]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = int(np.searchsorted(self._starts, index, "right")) - 1
        index = int(index - self._starts[number])
        with self._cache.open(number) as block:
            start, stop = block.get_slice("offsets")[index : index + 2].tolist()
            tokens, flags = (block.get_slice(name)[start:stop] for name in ("tokens", "flags"))
        borders = pairwise([*np.flatnonzero(flags & _FIRST), len(flags)])
        return [TokenDocument(tokens[a:b], (flags[a:b] & _LABELLED).astype(bool)) for a, b in borders]


def tokenize_splits(
    data: Any, eval_data: Any, encoder: RowEncoder, form: Form
) -> tuple[TokenizedRows, TokenizedRows | None]:
    """Returns the data that these two parameters name, tokenizing it unless the cache has it."""
    trained = find_sources("data", data)
    if eval_data is None:
        return _tokenize("data", data, trained, encoder, form), None
    held_out = find_sources("eval_data", eval_data)
    if data != eval_data:  # Naming the same for both is no accident.
        require_apart(trained, held_out)
    return _tokenize("data", data, trained, encoder, form), _tokenize(
        "eval_data", eval_data, held_out, encoder, form
    )


def _tokenize(
    field: str, value: Any, sources: list[RowSource], encoder: RowEncoder, form: Form
) -> TokenizedRows:
    settings = [form, encoder.settings, [source.selection for source in sources]]
    cache = TokenCache([file for source in sources for file in source.files], encoder.pretrained, settings)
    blocks = cache.fill(partial(_row_blocks, sources), partial(_encode, encoder=encoder, form=form))
    dataset = TokenizedRows(cache, blocks)
    counts, limit = dataset.counts, f"max_length ({encoder.max_length})"
    if not counts["rows"]:
        raise UserError(f"spec.params.{field}: {value} has no rows", "InvalidData")
    first = next((block["first_dropped"] for block in blocks if block["first_dropped"]), None)
    if not len(dataset):
        raise UserError(
            f"spec.params.{field}: no row has a token to learn within {limit}, starting with {first}; raise "
            "max_length",
            "InvalidData",
        )
    notes = {
        "dropped": f"are left out, as they have no token to learn within {limit}; the first is {first}",
        "cut": f"are cut short at {limit}",
    }
    for name, note in notes.items():
        if counts[name]:
            logging.getLogger(__name__).warning(
                f"{field}: {counts[name]:,} of {counts['rows']:,} rows {note}."
            )
    return dataset


def _row_blocks(sources: list[RowSource]) -> Iterator[list[DataRow]]:
    """Groups the rows by the size of their values, so that a file's format does not change the packing."""
    rows, size = list[DataRow](), 0
    for row in chain.from_iterable(source.read() for source in sources):
        used = {name: value for name, value in row.fields.items() if name in FIELDS}
        # Of other columns only the names are needed, for a message.
        rows.append(DataRow(row.place, dict.fromkeys(row.fields) | used))
        if (size := size + len(repr(used))) >= _BLOCK_CHARACTERS:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _documents(rendered: list[list[RenderedRow]], encoder: RowEncoder) -> Iterator[list[TokenDocument]]:
    """Yields each row's documents."""
    start = size = 0
    for stop, texts in enumerate(rendered, 1):
        size += sum(len(each.text) for each in texts)
        if size >= _CHARACTERS_AT_ONCE or stop == len(rendered):
            documents = iter(encoder.tokenize([each for row in rendered[start:stop] for each in row]))
            for row in rendered[start:stop]:
                own = list(islice(documents, len(row)))
                if len(own) == 2 and row[0].spans is None:
                    _start_together(own)
                yield own
            start, size = stop, 0


def _start_together(pair: list[TokenDocument]) -> None:
    """Gives two answers one context, although only one of them may share a token with the prompt's end."""
    start = min(int(document.labelled.argmax()) for document in pair)
    for document in pair:
        document.labelled[max(start, 1) :] = True


def _encode(rows: list[DataRow], encoder: RowEncoder, form: Form) -> Block:
    rendered, limit = (
        list(map(encoder.pair if form == "paired" else encoder.example, rows)),
        encoder.max_length,
    )
    counts = Counter(rows=len(rows), chats=sum(texts[0].spans is not None for texts in rendered))
    samples, first_dropped = list[list[TokenDocument]](), None
    for row, whole in zip(rows, _documents(rendered, encoder), strict=True):
        cut = [TokenDocument(tokens[:limit].copy(), labelled[:limit]) for tokens, labelled in whole]
        if all(document.labelled.any() for document in cut):
            encoder.require_embeddings(row, cut)
            samples.append(cut)
            counts["cut"] += any(len(document.tokens) > limit for document in whole)
        else:
            counts["dropped"] += 1
            first_dropped = first_dropped or row.place
    if form == "packed":
        packed = best_fit_decreasing([len(sample[0].tokens) for sample in samples], limit)
        samples = [[samples[index][0] for index in indices] for indices in packed]
    return _block(samples, form, counts, first_dropped)


def _block(
    samples: list[list[TokenDocument]], form: Form, counts: Counter[str], dropped: str | None
) -> Block:
    documents = [document for sample in samples for document in sample]
    tokens = np.concatenate([np.empty(0, np.int32), *(document.tokens for document in documents)])
    flags = np.concatenate([np.empty(0, np.uint8), *(document.labelled for document in documents)])
    counts.update(samples=len(samples), tokens=len(tokens), labels=int(flags.sum()))
    flags[np.cumsum([0, *(len(document.tokens) for document in documents)])[:-1]] |= _FIRST
    offsets = np.cumsum([0, *(sum(len(document.tokens) for document in sample) for sample in samples)])
    width: Any = max if form == "paired" else sum
    sizes = [
        (width(len(d.tokens) for d in sample), width(int(d.labelled.sum()) for d in sample), index)
        for index, sample in enumerate(samples)
    ]
    facts = {"counts": {"samples": 0, **counts}, "first_dropped": dropped, "extremes": _extremes(sizes)}
    return {"tokens": tokens, "flags": flags, "offsets": offsets}, facts


def _extremes(sizes: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Picks from (tokens, labels, index) the samples with the most and the fewest of either."""
    picked = (pick(sizes, key=lambda size: size[kind]) for pick in (max, min) for kind in (0, 1))
    return list(dict.fromkeys(picked)) if sizes else []
