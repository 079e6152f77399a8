"""Renders a conversation with a chat template, and finds the assistant's turns in the text.

Few templates mark those turns, and many render a turn differently once another follows it, so a shorter
conversation is no prefix of the whole. Instead the whole is rendered a second time, with a placeholder for
each message next to an assistant's turn. What lies between two placeholders is that turn, in the template's
headers and closings.
"""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

Message = dict[str, Any]
Span = tuple[int, int]
"""The start and end of a part of a text, in characters."""

_DATE = datetime(2024, 7, 26)
"""What templates get as today's date. The real one would change the samples between pods and resumes."""
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_GENERATION_BLOCK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_ATOM = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_CLOSING = re.compile(rf"({_TAG})\s*")
_ROLES = ("system", "developer", "user", "assistant", "tool")


class UnusableChat(ValueError):
    """Says why a conversation cannot be trained on with this template."""


class _Glue(NamedTuple):
    """What a template puts around an assistant's turn between two of the user's."""

    opening: str
    """From the end of the user's text to where the model starts to generate."""
    header: str
    """The part of `opening` that is the generation prompt."""
    closing: str
    """What ends the turn."""
    dangling: str
    """The generation prompt, if the template adds it even when it is not asked to."""
    stop_token: str | None
    """The last tag of a conversation that ends with the turn."""
    stops_at_next_role: bool
    """Whether a turn has no end of its own, so that the model stops by starting the next speaker's."""


class ChatTemplate:
    """One Jinja chat template, with the special tokens that it may name."""

    def __init__(self, source: str, special_tokens: dict[str, Any]) -> None:
        self._source = _TODAY.sub(lambda call: json.dumps(_DATE.strftime(call[2])), source)
        self._special_tokens = special_tokens
        self._glues: dict[str, _Glue] = {}

    @property
    def stop_token(self) -> str | None:
        """The tag at which generation must stop."""
        return self._glue({}).stop_token

    def knows_role(self, role: str) -> bool:
        return role in _ROLES or (
            role != "model" and bool(re.search(f"['\"]{re.escape(role)}['\"]", self._source))
        )

    def render(self, messages: list[Message], first: int, options: dict[str, Any]) -> tuple[str, list[Span]]:
        """Returns the text, and where the assistant's turns are from message `first` on.

        `options` are the template's variables, such as `tools`.
        """
        if messages[0]["role"] == "system" and not self._keeps_system_message:
            raise UnusableChat(
                "the chat template leaves out the system message once there is an answer; put its text into "
                "the user's message, or set chat_template"
            )
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        wanted = [index for index in answers if index >= first and messages[index].get("weight") != 0]
        if wanted == answers and _GENERATION_BLOCK.search(self._source):
            text, spans = self._run(messages, return_assistant_tokens_mask=True, **options)
            return text, [self._with_closing(text, span, options) for span in spans[0]]
        text, glue = self._text(messages, options), self._glue(options)
        found = self._turns(text, messages, options)
        if glue.stops_at_next_role and messages[-1]["role"] == "assistant":
            text += glue.closing
            found[answers[-1]] = found[answers[-1]][0], len(text)
        return text, [found[index] for index in wanted]

    @cached_property
    def _keeps_system_message(self) -> bool:
        return _placeholder(0) in self._text(_placeholders("system", "user", "assistant"), {})

    def _turns(self, text: str, messages: list[Message], options: dict[str, Any]) -> dict[int, Span]:
        """Returns the span of each of the assistant's messages, by its index."""
        groups = groupby(range(len(messages)), lambda index: messages[index]["role"] == "assistant")
        runs = [list(indices) for is_answer, indices in groups if is_answer]
        neighbours = {index for run in runs for index in (run[0] - 1, run[-1] + 1)}
        marked = [
            message | {"content": _placeholder(index)} if index in neighbours else message
            for index, message in enumerate(messages)
        ]
        outline, glue = self._text(marked, options), self._glue(options)
        spans, cursor = dict[int, Span](), 0
        for run in runs:
            before, after = run[0] - 1, run[-1] + 1

            def ending(stop: int, prompt: bool = False, before: int = before) -> str:
                """What follows the previous placeholder, in a conversation that ends early."""
                return _after(self._text(marked[:stop], options, prompt), marked, before)

            piece = _after(outline, marked, before)
            if after < len(messages):
                piece = piece[: len(piece) - len(_after(piece, marked, after)) - len(_placeholder(after))]
            if before < 0:
                start = piece.find(glue.header) + len(glue.header) if glue.header in piece else -1
            else:
                is_usual = messages[before]["role"] == "user"
                start = _shared(glue.opening if is_usual else ending(run[0], prompt=True), piece)
            if after == len(messages):
                end = len(piece.removesuffix(glue.dangling))
            else:
                is_usual = messages[after]["role"] == "user" and "tool_calls" not in messages[run[-1]]
                end = _end_of_turn(
                    piece, glue, None if is_usual else ending(after).removesuffix(glue.dangling)
                )
            offset = text.rfind(piece) if after == len(messages) else text.find(piece, cursor)
            if offset < 0 or not 0 <= start <= end:
                raise _cannot_find(run[0])
            spans |= _each_message(text, (offset + start, offset + end), run, glue)
            cursor = offset + end
        return spans

    def _with_closing(self, text: str, span: Span, options: dict[str, Any]) -> Span:
        """Extends a marked turn over its closing. Without it, the model would not learn to stop."""
        closing = self._glue(options).closing
        return span[0], span[1] + len(closing) * text.startswith(closing, span[1])

    def _glue(self, options: dict[str, Any]) -> _Glue:
        options = {name: value for name, value in options.items() if name != "tools"}
        if (key := repr(options)) not in self._glues:
            self._glues[key] = _probe(lambda messages, prompt: self._text(messages, options, prompt))
        return self._glues[key]

    def _text(self, messages: list[Message], options: dict[str, Any], prompt: bool = False) -> str:
        return self._run(messages, add_generation_prompt=prompt, **options)[0]

    def _run(self, messages: list[Message], **variables: Any) -> tuple[str, list[list[Span]]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = self._special_tokens | variables
        try:
            texts, spans = render_jinja_template([messages], chat_template=self._source, **variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise UnusableChat(f"the chat template fails on it ({type(error).__name__}: {error})") from error
        return texts[0], spans


def _probe(render: Callable[[list[Message], bool], str]) -> _Glue:
    chat = _placeholders("user", "assistant", "user", "assistant")
    opening, asked = (_after(render(chat[:1], prompt), chat, 0) for prompt in (True, False))
    last = _after(render(chat[:2], False), chat, 1)
    between = _after(render(chat, False), chat, 1).partition(_placeholder(2))[0]
    dangling = ""
    if last == opening == asked and (own := _CLOSING.match(last)):
        last, asked, dangling = own[0], own[0], last[own.end() :]
    closing, tag = between[: _shared(between, last)], _CLOSING.search(between)
    stops_at_next_role = False
    if tag and not re.search(_TAG, closing):
        stops_at_next_role = not re.search(_TAG, last)
        closing = between[: tag.end(1) if stops_at_next_role else tag.end()]
    answered = _after(render(chat, False), chat, 0)
    header = opening[_shared(opening, asked) : _shared(opening, answered)]
    if opening == asked:  # The template ignores add_generation_prompt, or the user's turn ends with it.
        opening = header = answered.partition(_placeholder(1))[0].rstrip(" ")
    tags = re.findall(_TAG, last) or re.findall(_TAG, closing)
    return _Glue(opening, header, closing, dangling, tags[-1] if tags else None, stops_at_next_role)


def _end_of_turn(piece: str, glue: _Glue, as_last: str | None) -> int:
    """Returns where the next speaker's header starts, or -1. `as_last` is the piece if none follows."""
    closing = glue.closing
    if as_last is not None:  # A call of a tool may have a closing of its own.
        tags = list(_CLOSING.finditer(as_last))
        own = tags[-1][0] if tags and tags[-1].end() == len(as_last) else None
        if piece.startswith(as_last):
            end = len(as_last)
        elif own and own in piece:
            end = piece.rfind(own) + len(own)
        else:
            end = -1
        if end >= 0:
            following = _CLOSING.search(piece, end) if glue.stops_at_next_role else None
            return following.end(1) if following else end
    return piece.rfind(closing) + len(closing) if closing and closing in piece else -1


def _each_message(text: str, span: Span, run: list[int], glue: _Glue) -> dict[int, Span]:
    """Divides the span of several messages of the assistant in a row, leaving out the headers among them."""
    spans, (start, end) = {}, span
    for index in run[:-1]:
        border = text.find(glue.closing + glue.header, start, end)
        if border < 0 or not glue.header:
            raise _cannot_find(index + 1)
        spans[index] = start, border + len(glue.closing)
        start = spans[index][1] + len(glue.header)
    return spans | {run[-1]: (start, end)}


def _cannot_find(index: int) -> UnusableChat:
    return UnusableChat(
        f"message {index + 1} cannot be found in what the chat template makes of it; set chat_template to "
        "one that has {% generation %} blocks around the assistant's turns"
    )


def _placeholder(index: int) -> str:
    return f"AUTOSTAGE{index}PLACEHOLDER"


def _placeholders(*roles: str) -> list[Message]:
    return [{"role": role, "content": _placeholder(index)} for index, role in enumerate(roles)]


def _after(text: str, messages: list[Message], index: int) -> str:
    if index < 0:
        return text
    _, found, rest = text.partition(_placeholder(index))
    if not found:
        raise UnusableChat(
            f"the chat template leaves out message {index + 1}, from {messages[index]['role']}; remove the "
            "message, or set chat_template"
        )
    return rest


def _shared(one: str, other: str) -> int:
    """Returns the length of the start that two texts share, without a part of a tag or a word."""
    if other.startswith(one):
        return len(one)
    return next(atom.start() for atom in _ATOM.finditer(one) if not other.startswith(atom[0], atom.start()))
