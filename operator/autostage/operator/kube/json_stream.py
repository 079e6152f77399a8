"""Parses the API server's lists and watches as they arrive. One page of a list may take 500 MB."""

import codecs
import json
import sys
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from autostage.operator.core.objects import Object

_DECODER = json.JSONDecoder()
_DEEPEST = 10_000
"""The API server accepts objects nested this deeply, ten times Python's usual recursion limit."""


def _parse(text: str, start: int = 0) -> tuple[Any, int]:
    """Returns the value that starts there, and where it ends."""
    try:
        return _DECODER.raw_decode(text, start)
    except RecursionError:
        sys.setrecursionlimit((usual := sys.getrecursionlimit()) + _DEEPEST)
        try:
            return _DECODER.raw_decode(text, start)
        finally:
            sys.setrecursionlimit(usual)


class _Reader:
    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content, self._text, self._at = content, "", 0
        self._decode = codecs.getincrementaldecoder("utf-8")().decode

    async def skip(self, marks: str) -> str:
        """Returns the first character that is neither one of these nor white space."""
        while True:
            if self._at == len(self._text) and not await self._read_more():
                raise aiohttp.ClientPayloadError("the list ended early")
            if (character := self._text[self._at]) not in marks and not character.isspace():
                return character
            self._at += 1

    async def take(self, mark: str) -> bool:
        """Consumes the character `mark` if it comes next, and returns whether it did."""
        found = await self.skip(",:") == mark
        self._at += found
        return found

    async def value(self) -> Any:
        await self.skip(",:")
        while True:
            try:
                value, self._at = _parse(self._text, self._at)
            except ValueError as error:
                if not await self._read_more():
                    raise aiohttp.ClientPayloadError(f"the list is not JSON: {error}") from None
            else:
                return value

    async def _read_more(self) -> bool:
        """Reads until the unparsed text has doubled, so that a large value is not reparsed for each chunk."""
        parts = [self._text[self._at :]]
        missing = len(parts[0]) + 1
        while missing > 0 and (chunk := await self._content.readany()):
            parts.append(self._decode(chunk))
            missing -= len(parts[-1])
        self._text, self._at = "".join(parts), 0
        return len(self._text) > len(parts[0])


async def list_parts(content: aiohttp.StreamReader) -> AsyncIterator[Object]:
    """Yields a one-item list for each item, and then an empty list that has the list's other fields."""
    reader, rest = _Reader(content), Object()
    if not await reader.take("{"):
        raise aiohttp.ClientPayloadError("the list is not a JSON object")
    while not await reader.take("}"):
        name = await reader.value()
        if name == "items" and await reader.take("["):
            while not await reader.take("]"):
                yield {"items": [await reader.value()]}
        else:
            rest[name] = await reader.value()
    yield rest | {"items": []}


async def lines(content: aiohttp.StreamReader) -> AsyncIterator[Object]:
    """Yields the JSON object on each line. aiohttp's own line reader refuses long lines."""
    begun: list[bytes] = []
    async for chunk in content.iter_any():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, begun = b"".join([*begun, end]), []
            try:
                yield _parse(line.decode())[0]
            except ValueError as error:
                raise aiohttp.ClientPayloadError(f"the event is not JSON: {error}") from None
        begun.append(rest)
