"""Which parts of a conversation are labelled, under real models' templates."""

import pytest
from transformers import GenerationConfig
from transformers.utils.chat_template_utils import render_jinja_template

from autostage.api.errors import UserError
from autostage.runtime.huggingface import sft
from autostage.runtime.huggingface.data.chat import ChatTemplate, UnusableChat
from tests.runtime.huggingface import tiny
from tests.runtime.huggingface.tiny import say

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TALK = [say("user", "Hi <b>"), say("assistant", "<i>one</i>"), say("user", "one"), say("assistant", "one")]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Sky", "parameters": SCHEMA}}]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
WITH_TOOLS = [
    say("user", "Rain?"),
    say("assistant", "") | {"tool_calls": [CALL]},
    say("tool", "drizzle") | {"tool_call_id": "abcdefghi", "name": "weather"},
    say("assistant", "A bit."),
    say("user", "Thanks"),
    say("assistant", "Welcome."),
]
QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>\n'


def labelled(name, messages, first=0, **options):
    text, spans = ChatTemplate(tiny.template(name), SPECIAL).render(messages, first, options)
    return [text[start:end] for start, end in spans]


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        *((name, TALK) for name in ("smollm2", "llama3", "gemma", "gemma3", "qwen2", "mistral_nemo")),
        *((name, WITH_TOOLS) for name in ("llama3_1", "qwen2_5", "qwen3_coder", "mistral_7b_v0_3")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_turns_are_those_that_trl_has_marked(name, messages):
    options = {"tools": TOOLS} if messages is WITH_TOOLS else {}
    (text,), (spans,) = render_jinja_template(
        [messages],
        chat_template=tiny.template(f"{name}_training"),
        return_assistant_tokens_mask=True,
        **SPECIAL | options,
    )
    expected = [text[start:end] for start, end in spans]
    assert len(expected) == len(messages) // 2
    assert (
        labelled(name, messages, **options) == labelled(f"{name}_training", messages, **options) == expected
    )


def test_turns_that_a_later_one_rewrites_are_labelled_as_they_appear():
    thinking = [
        each | {"reasoning_content": "Hm."} if each["role"] == "assistant" else each for each in WITH_TOOLS
    ]
    assert labelled("qwen3", thinking, tools=TOOLS) == [
        QWEN_CALL,
        "A bit.<|im_end|>\n",
        "<think>\nHm.\n</think>\n\nWelcome.<|im_end|>\n",
    ]
    assert labelled("qwen3", TALK, enable_thinking=False) == ["<i>one</i><|im_end|>\n", "one<|im_end|>\n"]
    assert labelled("gptoss", WITH_TOOLS, tools=TOOLS) == [
        ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>',
        "<|channel|>final<|message|>A bit.<|end|>",
        "<|channel|>final<|message|>Welcome.<|return|>",
    ]
    assert labelled("llama3_1_v2", TALK) == ["<i>one</i><|eot_id|>", "one<|eot_id|>"]  # It always prompts.
    assert labelled("phi3", TALK) == ["<i>one</i><|end|>\n", "one<|end|>\n</s>"]


def test_a_model_that_stops_by_naming_the_next_speaker_learns_to():
    turns = labelled("glm4moe", WITH_TOOLS, tools=TOOLS)
    assert [turn[turn.rindex("<") :] for turn in turns] == ["<|observation|>", "<|user|>", "<|user|>"]


def test_a_greeting_turns_in_a_row_and_turns_of_no_weight():
    messages = [say("assistant", "a"), say("user", "b"), *(say("assistant", word) for word in "cde")]
    messages[3]["weight"] = 0
    assert labelled("smollm2", messages) == [f"{word}<|im_end|>\n" for word in "ace"]
    assert labelled("smollm2_training", messages, first=3) == ["e<|im_end|>\n"]


def test_marks_that_leave_out_the_end_of_the_turn_are_extended():
    source = (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<end>{% endfor %}"
    )
    text, spans = ChatTemplate(source, {}).render(TALK, 0, {})
    assert [text[start:end] for start, end in spans] == ["<i>one</i><end>", "one<end>"]


def test_a_template_may_not_lose_a_message():
    with pytest.raises(UnusableChat, match="leaves out the system message"):
        labelled("mistral_7b_v0_3", [say("system", "Be brief."), *TALK])
    with pytest.raises(UnusableChat, match="leaves out message 3, from tool"):
        labelled("phi3", WITH_TOOLS)


def test_the_text_does_not_depend_on_the_day():
    assert (
        "Today Date: 26 Jul 2024" in ChatTemplate(tiny.template("llama3_2"), SPECIAL).render(TALK, 0, {})[0]
    )


def test_openais_format_is_trained_on_as_the_template_means_it(model, cache, tmp_path):
    call = CALL | {"function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    messages = [*WITH_TOOLS[:4]]
    messages[1] = {"role": "assistant", "content": None, "tool_calls": [call]}
    messages[3] = say("assistant", [{"type": "text", "text": " A  bit. "}]) | {"tool_calls": []}
    data = tiny.write(tmp_path / "tools.jsonl", [{"messages": messages, "tools": TOOLS}])
    training = sft(model, data, chat_template=str(tiny.TEMPLATES / "qwen2_5.jinja"))
    ((tokens, is_label),), tokenizer = training.dataset[0], tiny.tokenizer()
    assert tokenizer.decode(tokens[is_label]) == QWEN_CALL + " A  bit. <|im_end|>\n"
    training.on_save(tmp_path / "saved")
    assert GenerationConfig.from_pretrained(tmp_path / "saved").eos_token_id == [
        0,
        tokenizer.vocab["<|im_end|>"],
    ]
    assert (tmp_path / "saved/chat_template.jinja").read_text() == tiny.template("qwen2_5")
    with pytest.raises(UserError, match="line 1: the chat template leaves out the tool weather"):
        sft(model, data)
