"""The templates behind `chat_format`'s names."""

import json
from typing import NamedTuple

from .. import arguments
from ..errors import UnsupportedError
from ..gguf_file import CHAT_TEMPLATE_KEY
from ..loaded import Loaded

OWN = "chat_template.default"


class Format(NamedTuple):
    template: str | None  # `None` for the file's own
    stops: tuple[str, ...] = ()  # for a model that has no end token for the format


def _turn(pattern: str) -> str:
    before, after = (
        json.dumps(part).replace("{eos}", '" ~ eos_token ~ "').replace("{bos}", '" ~ bos_token ~ "')
        for part in pattern.split("{}")
    )
    return "{{ " + before + " }}{{ held.text ~ message.content }}{{ " + after + " }}{% set held.text = '' %}"


def _format(system: str, user: str, assistant: str, *stops: str, folds_system: bool = False) -> Format:
    """`{}` stands for a turn's content. With `folds_system`, that turn opens the user's next one."""
    before, after = map(json.dumps, system.split("{}"))
    folded = "{% set held.text = held.text ~ " + before + " ~ message.content ~ " + after + " %}"
    opening = json.dumps(assistant.partition("{}")[0].rstrip(" "))
    template = (
        "{% set held = namespace(text='') %}{% for message in messages %}"
        "{% if message.role == 'system' %}" + (folded if folds_system else _turn(system))
        + "{% elif message.role == 'assistant' %}" + _turn(assistant)
        + "{% else %}" + _turn(user) + "{% endif %}{% endfor %}"
        "{% if held.text %}{% set message = {'content': ''} %}" + _turn(user) + "{% endif %}"
        "{% if add_generation_prompt %}{{ " + opening + " }}{% endif %}"
    )  # fmt: skip
    return Format(template, stops)


def _headed(pattern: str, *stops: str) -> Format:
    """All turns look alike, but for the name of their role."""
    system, user, assistant = (pattern.replace("{role}", role) for role in ("system", "user", "assistant"))
    return _format(system, user, assistant, *stops)


# Calls are in Hermes's syntax, which most models that know ChatML have seen.
_CHATML_WITH_TOOLS = r"""
{%- set has_system = messages[0].role == 'system' %}
{%- if tools or has_system %}
    {{- '<|im_start|>system\n' ~ (messages[0].content if has_system else '') }}
    {%- if tools %}
        {{- ('\n\n' if has_system else '') ~ 'These functions are available:\n<tools>\n' }}
        {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
        {{- '</tools>\nTo call one, write:\n<tool_call>\n' }}
        {{- '{"name": its name, "arguments": a JSON object}\n</tool_call>' }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if message.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' ~ message.content ~ '\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content }}
        {%- for call in message.tool_calls or [] %}
            {{- ('\n' if message.content or not loop.first else '') ~ '<tool_call>\n' }}
            {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
            {{- '\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

_CHATML = _headed("<|im_start|>{role}\n{}<|im_end|>\n", "<|im_end|>")
FORMATS = {
    "alpaca": _format("{}\n\n", "### Instruction:\n{}\n\n", "### Response:\n{}\n\n", "\n\n### Instruction:"),
    "chatml": _CHATML,
    "chatml-function-calling": Format(_CHATML_WITH_TOOLS, _CHATML.stops),
    "gemma": _format(
        "{}\n\n",
        "<start_of_turn>user\n{}<end_of_turn>\n",
        "<start_of_turn>model\n{}<end_of_turn>\n",
        "<end_of_turn>",
        folds_system=True,
    ),
    "llama-2": _format("<<SYS>>\n{}\n<</SYS>>\n\n", "{bos}[INST] {} [/INST]", " {} {eos}", folds_system=True),
    "llama-3": _headed("<|start_header_id|>{role}<|end_header_id|>\n\n{}<|eot_id|>", "<|eot_id|>"),
    "mistral-instruct": _format("{}\n\n", "[INST] {} [/INST]", "{}{eos}", folds_system=True),
    "openchat": _format(
        "{}<|end_of_turn|>",
        "GPT4 Correct User: {}<|end_of_turn|>",
        "GPT4 Correct Assistant: {}<|end_of_turn|>",
        "<|end_of_turn|>",
    ),
    "qwen": _CHATML,
    "vicuna": _format("{} ", "USER: {} ", "ASSISTANT: {}{eos}"),
    "zephyr": _headed("<|{role}|>\n{}{eos}\n"),
}


def usual_format(state: Loaded) -> str:
    """The file's own template, else the format whose end mark is a token, else llama-cpp-python's default."""
    if CHAT_TEMPLATE_KEY in state.file.metadata:
        return OWN
    has_tokens = "tokenizer.ggml.tokens" in state.file.metadata
    for name in ("llama-3", "gemma", "chatml"):
        if has_tokens and state.vocabulary.token_id(FORMATS[name].stops[0]) is not None:
            return name
    return "llama-2"


def find_format(state: Loaded, name: str) -> Format:
    """`name` may also be one of the file's templates, or the text of a Jinja template."""
    if arguments.text("chat_format", name) in FORMATS:
        return FORMATS[name]
    if name == OWN:
        return Format(None)
    if name.startswith("chat_template.") and f"tokenizer.{name}" in state.file.metadata:
        return Format(state.file.metadata[f"tokenizer.{name}"])
    if "{{" in name or "{%" in name:
        return Format(name)
    raise UnsupportedError(
        f"The chat_format {name!r:.60} is not known. Leave it out to use the model's own template, "
        f"or pass a Jinja template's text, or one of: {', '.join(FORMATS)}."
    )
