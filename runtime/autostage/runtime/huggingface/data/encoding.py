"""Turns rows into tokens, and says which tokens the loss is taken on."""

import json
import math
import os
from bisect import bisect_left, bisect_right
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autostage.runtime.huggingface.data.chat import ChatTemplate, Message, Span, UnusableChat
from autostage.runtime.huggingface.data.rows import DataRow
from autostage.runtime.huggingface.params import invalid
from autostage.runtime.huggingface.pretrained import PretrainedFolder


class TokenDocument(NamedTuple):
    """The tokens of one conversation or text."""

    tokens: np.ndarray
    labelled: np.ndarray
    """For each token, whether the model learns to predict it. The first has nothing to predict it from."""


class RenderedRow(NamedTuple):
    """A document before it is tokenized: a chat with `spans`, or plain text with a `prompt`."""

    text: str
    spans: list[Span] | None = None
    prompt: str = ""


class RowEncoder:
    """Encodes rows for one model. `chat_template` is a template, or a file with one, to use and save."""

    def __init__(self, pretrained: PretrainedFolder, max_length: int, chat_template: str | None) -> None:
        self.pretrained, self.max_length, self._tokenizer = pretrained, max_length, pretrained.tokenizer
        self._vocabulary = getattr(pretrained.text_config, "vocab_size", None) or math.inf
        self._templates: dict[bool, ChatTemplate] = {}
        if chat_template is not None:
            self._tokenizer.chat_template = _read_template(chat_template)

    @property
    def settings(self) -> Any:
        """All that decides a row's tokens, beside the tokenizer's files."""
        return self.max_length, self._tokenizer.chat_template

    def stop_tokens(self) -> list[int]:
        tag = self._template(False).stop_token
        return [token for name, token in self._tokenizer.get_added_vocab().items() if name == tag]

    def example(self, row: DataRow) -> list[RenderedRow]:
        """Renders a row for supervised training."""
        fields = row.fields
        if "prompt" in fields and "completion" in fields:
            return [self._answer(row, fields["prompt"], "completion")]
        if fields.get("messages") is not None:
            return [self._chat(row, _messages(row, "messages", fields["messages"]), 0)]
        if "text" in fields and "completion" not in fields:
            return [self._plain(row, "", _text(row, "text", fields["text"]))]
        is_pair = "chosen" in fields and "rejected" in fields
        hint = "; for chosen and rejected, use the entrypoint autostage.runtime.huggingface:dpo" * is_pair
        raise row.error(f"a row needs messages, or prompt and completion, or text; {_has(row)}{hint}")

    def pair(self, row: DataRow) -> list[RenderedRow]:
        """Renders a row's chosen and rejected answers, each after the prompt."""
        fields, names = row.fields, ("chosen", "rejected")
        if not all(name in fields for name in names):
            raise row.error(f"a row needs chosen and rejected, and may have a prompt; {_has(row)}")
        if all(isinstance(fields[name], list) for name in names):
            chosen, rejected = (_messages(row, name, fields[name]) for name in names)
            if chosen[0]["role"] != "assistant" or "prompt" not in fields:  # Both start with the prompt.
                shared = _shared_length(chosen[:-1], rejected[:-1])
                if not shared:
                    raise row.error(
                        "chosen and rejected must start with the same messages, or follow a prompt"
                    )
                return [self._chat(row, messages, shared) for messages in (chosen, rejected)]
        if "prompt" in fields:
            return [self._answer(row, fields["prompt"], name) for name in names]
        texts = [_text(row, name, fields[name]) for name in names]
        shared = len(os.path.commonprefix(texts))  # noqa: RUF071
        return [self._plain(row, text[:shared], text[shared:]) for text in texts]

    def tokenize(self, rendered: list[RenderedRow]) -> list[TokenDocument]:
        """Tokenizes many documents at once, which the tokenizer spreads over the cores."""
        bos = self._tokenizer.bos_token
        # A chat, and text that was rendered as one, bring their own special tokens.
        is_bare = [each.spans is None and not (bos and each.text.startswith(bos)) for each in rendered]
        documents = {}
        for bare in set(is_bare):
            indices = [index for index, own in enumerate(is_bare) if own == bare]
            options = {"add_special_tokens": bare, "return_attention_mask": False, "verbose": False}
            encoded = self._tokenizer([rendered[index].text for index in indices], **options)
            prompts = self._tokenizer([rendered[index].prompt for index in indices], **options)["input_ids"]
            for place, (index, tokens) in enumerate(zip(indices, encoded["input_ids"], strict=True)):
                labelled = np.zeros(len(tokens), bool)
                if (spans := rendered[index].spans) is not None:
                    _label_spans(labelled, encoded.encodings[place], spans)
                else:  # A token that joins the prompt's end to the answer's start is the answer's.
                    labelled[_shared_length(prompts[place], tokens) :] = True
                labelled[:1] = False
                documents[index] = TokenDocument(np.array(tokens, np.int32), labelled)
        return [documents[index] for index in range(len(rendered))]

    def require_embeddings(self, row: DataRow, documents: list[TokenDocument]) -> None:
        """Refuses a token that was added to the tokenizer alone. It would stop the job in mid-training."""
        highest = max(int(document.tokens.max()) for document in documents)
        if highest >= self._vocabulary:
            raise row.error(
                f"it has the token {self._tokenizer.convert_ids_to_tokens(highest)!r}, for which the model "
                "has no embedding; remove it, or save the model again after resize_token_embeddings"
            )

    def _answer(self, row: DataRow, prompt: Any, name: str) -> RenderedRow:
        answer = row.fields[name]
        if not (isinstance(prompt, list | dict) or isinstance(answer, list | dict)):
            return self._plain(row, _text(row, "prompt", prompt), _text(row, name, answer))
        asked = _messages(row, "prompt", prompt, "user")
        return self._chat(row, asked + _messages(row, name, answer, "assistant"), len(asked))

    def _plain(self, row: DataRow, prompt: str, answer: str) -> RenderedRow:
        end = self._tokenizer.eos_token or ""
        return _encodable(row, RenderedRow(prompt + answer.removesuffix(end) + end, prompt=prompt))

    def _chat(self, row: DataRow, messages: list[Message], first: int) -> RenderedRow:
        tools, options = row.fields.get("tools") or None, row.fields.get("chat_template_kwargs") or {}
        if not (isinstance(options, dict) and isinstance(tools, list | None)):
            raise row.error("tools must be a list, and chat_template_kwargs an object")
        template, options = self._template(tools is not None), options | {"tools": tools}
        for number, message in enumerate(messages, 1):
            if not template.knows_role(message["role"]):
                raise row.error(
                    f"message {number} has the role {message['role']!r}; use system, user, assistant or tool"
                )
        if not any(message["role"] == "assistant" for message in messages[first:]):
            raise row.error("it has no message from the assistant to learn from; add one, or remove the row")
        try:
            try:
                text, spans = template.render(list(map(_with_parsed_arguments, messages)), first, options)
            except UnusableChat:  # A few templates want the arguments as text.
                text, spans = template.render(messages, first, options)
        except UnusableChat as error:
            raise row.error(str(error)) from None
        for tool in [*(tools or ()), *(call for each in messages for call in each.get("tool_calls", ()))]:
            function = tool.get("function", tool) if isinstance(tool, dict) else None
            if isinstance(function, dict) and str(function.get("name", "")) not in text:
                raise row.error(
                    f"the chat template leaves out the tool {function['name']}; set chat_template to one "
                    "that knows tools"
                )
        return _encodable(row, RenderedRow(text, spans))

    def _template(self, with_tools: bool) -> ChatTemplate:
        if with_tools not in self._templates:
            tokenizer, name = self._tokenizer, self.pretrained.name
            if not tokenizer.chat_template:
                raise invalid(
                    "chat_template",
                    f" is needed for messages, since {name} has none; give a Jinja template or a file with "
                    "one, or use the model's instruct version",
                )
            if not getattr(tokenizer, "is_fast", False):
                raise invalid("model", f": for messages, {name} needs a fast tokenizer, in tokenizer.json")
            source = tokenizer.get_chat_template(tools=[] if with_tools else None)
            self._templates[with_tools] = ChatTemplate(source, tokenizer.special_tokens_map)
        return self._templates[with_tools]


def _read_template(given: str) -> str:
    if "{{" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise invalid(
            "chat_template", f" is neither a Jinja template nor a UTF-8 file that holds one ({error})"
        ) from None


def _has(row: DataRow) -> str:
    return f"this one has values for {', '.join(row.fields):.200}" if row.fields else "this one is empty"


def _text(row: DataRow, name: str, value: Any) -> str:
    if type(value) not in (str, int):  # How a fraction or a truth value was spelt is lost by now.
        raise row.error(f"{name} must be text in quotes, not {value!r:.60}")
    return str(value)


def _messages(row: DataRow, name: str, value: Any, speaker: str | None = None) -> list[Message]:
    """Returns checked messages. With a `speaker`, text stands for one message of theirs."""
    if speaker and not isinstance(value, list):
        value = [value if isinstance(value, dict) else {"role": speaker, "content": _text(row, name, value)}]
    if not (isinstance(value, list) and value):
        raise row.error(f"{name} must be a list of messages, not {value!r:.60}")
    messages = []
    for number, given in enumerate(value, 1):
        if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
            raise row.error(f"message {number} of {name} needs a role and a content, and is {given!r:.80}")
        message = {key: item for key, item in given.items() if item is not None and item != []}
        message["role"] = message["role"].strip().lower()
        with suppress(TypeError, ValueError, KeyError):  # A table may hold them as JSON.
            message["tool_calls"] = json.loads(message["tool_calls"])
        if not isinstance(message.get("tool_calls", []), list):
            raise row.error(f"the tool_calls of message {number} must be a list")
        content, what = message.get("content"), f"the content of message {number} of {name}"
        if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
            if any(part["type"] != "text" for part in content):
                raise row.error(f"{what} has a part that is not text; only text can be trained on")
            message["content"] = "".join(_text(row, what, part.get("text")) for part in content)
        elif content is None and "tool_calls" not in message:
            raise row.error(f"message {number} of {name} has no content")
        elif message["role"] == "tool" and not isinstance(content, str):
            message["content"] = json.dumps(content, ensure_ascii=False)
        elif content is not None:
            message["content"] = _text(row, what, content)
        messages.append(message)
    return messages


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI's format has a call's arguments as JSON text, which most templates would quote again."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        with suppress(TypeError, ValueError, KeyError):
            function = call["function"]
            call = call | {"function": function | {"arguments": json.loads(function["arguments"])}}
        calls.append(call)
    return {"content": ""} | message | {"tool_calls": calls}


def _encodable(row: DataRow, rendered: RenderedRow) -> RenderedRow:
    try:
        rendered.text.encode()
    except UnicodeEncodeError as error:
        half = rendered.text[error.start]
        raise row.error(f"it has {half!a}, which is half of a character; remove that") from None
    return rendered


def _label_spans(labelled: np.ndarray, encoding: Any, spans: list[Span]) -> None:
    """Labels each token that overlaps a span."""
    tokens = range(len(labelled))
    for start, end in spans:
        first = bisect_right(tokens, start, key=lambda token: _extent(encoding, token)[1])
        labelled[first : bisect_left(tokens, end, key=lambda token: _extent(encoding, token)[0])] = True


def _extent(encoding: Any, token: int) -> Span:
    """A tokenizer may trim the spaces from a token's offsets, and leave one that is only spaces empty."""
    start, end = encoding.token_to_chars(token)
    return min(start, end - 1), end


def _shared_length(one: list[Any], other: list[Any]) -> int:
    differing = (index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(one), len(other)))
