"""One compiled chat template, and what it takes to show it messages and tools."""

from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import TEMPLATE_WAY_OUT, ChatTemplateError
from ..lazy import lazy
from ..tokenizer import Vocabulary
from . import budget, fitting, sandbox, syntaxes
from .fitting import Message
from .marks import Marks
from .tools import Tools, read_tools

_TOKEN_ROLES = ("bos", "eos", "unk", "pad", "sep", "cls")


class _CallShape(NamedTuple):
    """How a template wants a message that has calls."""

    arguments_are_text: bool
    content_is_none: bool


class Program:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        controls = vocabulary.control_tokens
        ids = {f"{role}_token": getattr(vocabulary, role) for role in _TOKEN_ROLES}
        tokens = {name: vocabulary.text(token) for name, token in ids.items() if token >= 0}
        try:
            tree = sandbox.parse(source)
            literals = sandbox.literals(tree)
            self._words = sandbox.words(tree)
            self.takes_tools = "tools" in sandbox.variables(tree)
            self.marks = Marks(controls, literals)
            sandbox.rewrite_literals(tree, self.marks.add)
            self._template = sandbox.build(
                tree, {name: self.marks.add(text) for name, text in tokens.items()}
            )
        except Exception as error:  # Jinja passes on what Python's own compiler raises.
            line = f" at line {error.lineno}" if isinstance(error, sandbox.TemplateSyntaxError) else ""
            reason = str(error).rstrip(". ") or type(error).__name__
            raise ChatTemplateError(
                f"The chat template is broken{line}: {reason}. {TEMPLATE_WAY_OUT}"
            ) from error
        self.syntax = syntaxes.recognise("\0".join(literals), self._words)

    def render(self, messages: list[Message], tools: Tools, values: dict[str, Any]) -> str:
        """The prompt, with marks on the template's own control tokens."""
        if not self.takes_tools:
            self._require_described(tools, messages)
        fitted = []
        for index, message in enumerate(messages):
            fitting.fit_thoughts(message, self._words)
            for call in fitting.calls_of(message):
                where = f"The arguments in messages[{index}]"
                fitting.fit_call(call, self._words, as_text=self._call_shape.arguments_are_text, where=where)
            if fitting.calls_of(message) and self._call_shape.content_is_none:
                if message["content"]:
                    fitted.append({"role": message["role"], "content": message["content"]})
                message["content"] = None
            fitted.append(message)
        return self._run(self.syntax.fit(fitted), tools, values)

    def _run(self, messages: list[Message], tools: Tools, values: dict[str, Any]) -> str:
        values = {"tools": tools.definitions or None, "documents": None, **values, "messages": messages}
        try:
            return self._render(values)
        except Exception as error:  # A template is a program, and can raise anything.
            if (
                not isinstance(error, sandbox.SecurityError)
                and self.takes_tools
                and values["tools"] is (tools.definitions or None)
            ):
                # Some need what a caller may leave out: a description, parameters, or any tools at all.
                with suppress(Exception):
                    return self._render(values | {"tools": tools.filled()})
            reason = self.marks.remove(str(error)) or type(error).__name__
            raise ChatTemplateError(f"The chat template failed on these messages: {reason}") from error

    def _render(self, values: dict[str, Any]) -> str:
        with budget.limited(values):
            return self._template.render(values)

    def _require_described(self, tools: Tools, messages: list[Message]) -> None:
        if tools.schemas and not self.syntax.has_calls:
            raise ChatTemplateError(f"The chat template has no place for tools. {TEMPLATE_WAY_OUT}")
        described = "\n".join(message["content"] for message in messages if message["role"] == "system")
        for name in tools.schemas:
            if name not in described:
                raise ChatTemplateError(
                    f"The chat template has calls but no place for tools, so the model would not know of "
                    f"{name!r}. Describe each tool, with its name, in the system message."
                )

    @lazy
    def _call_shape(self) -> _CallShape:
        """The first in which the template shows a call's arguments, and not as Python prints a dict."""
        tools = read_tools([{"name": "f"}], None)
        for shape in (_CallShape(is_text, is_none) for is_none in (False, True) for is_text in (False, True)):
            function = {
                "name": "f",
                "arguments": '{"probe": 1}' if shape.arguments_are_text else {"probe": 1},
            }
            call = {"id": "a" * 9, "type": "function", "function": function, **function}
            messages: list[Message] = [
                {"role": "user", "content": "Call it."},
                {"role": "assistant", "content": None if shape.content_is_none else "", "tool_calls": [call]},
            ]
            with suppress(ChatTemplateError):
                text = self._run(messages, tools, {"add_generation_prompt": False})
                if "probe" in text and "{'probe'" not in text:
                    return shape
        return _CallShape(False, False)
