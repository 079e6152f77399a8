"""A text file as a data set of consecutive windows of its tokens.

The tokens are those of the whole text in one call, although it is tokenized in pieces. A piece ends only
where the tokenizer is seen to end a token, and starts with some of the text before it, whose tokens are
dropped, since many tokenizers treat the start of a text specially.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from autostage.api.errors import UserError
from autostage.runtime.huggingface.data.cache import Block, Facts, TokenCache
from autostage.runtime.huggingface.data.rows import FIELDS, format_of
from autostage.runtime.huggingface.pretrained import PretrainedFolder
from autostage.runtime.user_code.frames import summary

_PIECE_CHARACTERS, _CONTEXT_CHARACTERS = 2**15, 2**8
_PIECES_IN_A_BLOCK, _PIECES_AT_ONCE = 256, 8
_TRIED_CUTS = 16
_WORD_END = re.compile(r"(?<=[^\W\d_])\W|(?<=\d)\s|(?<=\S\n)\S")

_Tokenize = Callable[[list[str]], list[list[int]]]
_Piece = tuple[str, str]
"""The text before a piece, and the piece."""


class TextWindows:
    """A map-style data set of a text's tokens, cut into samples of one length."""

    def __init__(self, cache: TokenCache, blocks: list[Facts], length: int) -> None:
        self._cache, self._length = cache, length
        self._starts = np.cumsum([0, *(block["tokens"] for block in blocks)]).tolist()
        self.tokens = self._starts[-1]

    def __len__(self) -> int:
        return self.tokens // self._length

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        start = range(len(self))[index] * self._length
        stop, parts = start + self._length, []
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            first, end = self._starts[number], min(stop, self._starts[number + 1])
            with self._cache.open(number) as block:
                parts.append(block.get_slice("tokens")[start - first : end - first])
            start = end
        ids = torch.from_numpy(np.concatenate(parts, dtype=np.int64))
        return {"input_ids": ids, "labels": ids}


def text_windows(field: str, name: str, pretrained: PretrainedFolder, length: int) -> TextWindows:
    """Returns the samples of the file that the parameter `field` names."""
    path = Path(name)
    if _holds_rows(field, path):
        raise UserError(
            f"spec.params.{field}: {name} holds rows of data, and causal_lm would train on their syntax too; "
            "use the entrypoint autostage.runtime.huggingface:sft, with the file as `data`",
            "InvalidData",
        )

    def tokenize(texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return pretrained.tokenizer(texts, **options)["input_ids"]

    def blocks() -> Iterator[list[_Piece]]:
        pieces = _pieces(_read(field, path), tokenize)
        while block := list(islice(pieces, _PIECES_IN_A_BLOCK)):
            yield block

    cache = TokenCache([path], pretrained, "text")
    windows = TextWindows(cache, cache.fill(blocks, partial(_encode, tokenize=tokenize)), length)
    if not len(windows):
        raise UserError(
            f"spec.params.{field}: {name} has {windows.tokens} tokens, and one sample takes {length}; "
            "give more text or a lower sequence_length",
            "InvalidData",
        )
    return windows


def _holds_rows(field: str, path: Path) -> bool:
    if format_of(path) in (".jsonl", ".ndjson", ".parquet"):
        return True
    start = next(_read(field, path), "").lstrip()
    if format_of(path) == ".json":
        return bool(re.match(r"\[?\s*\{", start))
    try:
        row = json.loads(start.partition("\n")[0])
    except ValueError:
        return False
    return isinstance(row, dict) and not row.keys().isdisjoint(FIELDS)


def _read(field: str, path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while text := file.read(_PIECE_CHARACTERS):
                yield text
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"spec.params.{field}: {path} cannot be read as UTF-8 text ({summary(error)}); give a UTF-8 file "
            "in the code ConfigMap or on a mounted volume",
            "InvalidData",
        ) from None


def _pieces(texts: Iterator[str], tokenize: _Tokenize) -> Iterator[_Piece]:
    context, held = "", list[str]()
    for text in texts:
        if (cut := _cut(text, tokenize)) is None:
            held.append(text)
            continue
        yield context, "".join([*held, text[:cut]])
        context, held = text[cut - _CONTEXT_CHARACTERS : cut], [text[cut:]]
    if held:
        yield context, "".join(held)


def _cut(text: str, tokenize: _Tokenize) -> int | None:
    """Returns a place in the text at which what follows does not change the tokens before it, if any."""
    margin = _CONTEXT_CHARACTERS
    for match in islice(_WORD_END.finditer(text, margin, len(text) - margin), _TRIED_CUTS):
        cut = match.start()
        before, around = tokenize([text[cut - margin : cut], text[cut - margin : cut + margin]])
        if around[: len(before)] == before:
            return cut
    return None


def _encode(pieces: list[_Piece], tokenize: _Tokenize) -> Block:
    parts = []
    for start in range(0, len(pieces), _PIECES_AT_ONCE):
        some = pieces[start : start + _PIECES_AT_ONCE]
        contexts = tokenize([context for context, _ in some])
        wholes = tokenize([context + piece for context, piece in some])
        parts += [
            np.array(whole[len(skipped) :], np.int32) for skipped, whole in zip(contexts, wholes, strict=True)
        ]
    tokens = np.concatenate(parts)
    return {"tokens": tokens}, {"tokens": len(tokens)}
