"""Turns messages into the tokens that a chat model reads, through its Jinja template."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .. import arguments
from ..errors import ChatTemplateError
from ..lazy import lazy
from ..tokenizer import Vocabulary
from .marks import Marks
from .messages import read_messages, read_variables

if TYPE_CHECKING:
    import jinja2

_Chat = str | Iterable[Mapping[str, Any]]
_TOKEN_ROLES = ("bos", "eos", "unk", "pad", "sep", "cls")
_WAY_OUT = "Pass a Jinja template's text as Model(..., chat_template=)."


class ChatTemplate:
    """`source`, or else the file's own template. It is compiled on first use, and can fail only then."""

    def __init__(
        self, vocabulary: Vocabulary, metadata: Mapping[str, Any], source: str | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._metadata = metadata
        self._source = source

    def render(
        self, chat: _Chat, *, add_generation_prompt: bool = True, variables: Mapping[str, Any] | None = None
    ) -> str:
        """The prompt as text, in which a message's `<|im_end|>` looks like the template's own."""
        text, marks = self._render_marked(chat, add_generation_prompt, variables)
        return marks.remove(text)

    def tokenize(
        self, chat: _Chat, *, add_generation_prompt: bool = True, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The prompt as ids. Only the template can write a control token."""
        text, marks = self._render_marked(chat, add_generation_prompt, variables)
        return self._vocabulary.with_bos(self._vocabulary.encode_parts(marks.split(text)))

    def _render_marked(
        self, chat: _Chat, add_generation_prompt: bool, variables: Mapping[str, Any] | None
    ) -> tuple[str, Marks]:
        values = {"tools": None, "documents": None, **read_variables(variables)}
        messages = read_messages(chat)
        template, marks = self._compiled
        try:
            text = template.render(values, messages=messages, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = marks.remove(str(error)) or type(error).__name__
            raise ChatTemplateError(f"The chat template failed on these messages: {reason}") from error
        return text, marks

    @lazy
    def _compiled(self) -> "tuple[jinja2.Template, Marks]":
        from . import sandbox

        source = self._read_source()
        vocabulary = self._vocabulary
        controls = vocabulary.control_tokens
        ids = {f"{role}_token": getattr(vocabulary, role) for role in _TOKEN_ROLES}
        tokens = {name: vocabulary.text(token) for name, token in ids.items() if token >= 0}
        try:
            tree = sandbox.parse(source)
            marks = Marks(controls, sandbox.literals(tree))
            sandbox.rewrite_literals(tree, marks.add)
            return sandbox.build(tree, {name: marks.add(text) for name, text in tokens.items()}), marks
        except Exception as error:  # Jinja passes on what Python's own compiler raises.
            line = f" at line {error.lineno}" if isinstance(error, sandbox.TemplateSyntaxError) else ""
            reason = str(error).rstrip(". ") or type(error).__name__
            raise ChatTemplateError(f"The chat template is broken{line}: {reason}. {_WAY_OUT}") from error

    def _read_source(self) -> str:
        source = self._source
        if source is not None:
            arguments.text("chat_template", source)
        elif "tokenizer.chat_template" not in self._metadata:
            raise ChatTemplateError(
                f"This model has no chat template, as is usual for a base model. {_WAY_OUT}"
            )
        else:
            source = self._metadata["tokenizer.chat_template"]
            if not isinstance(source, str) or any("\ud800" <= letter <= "\udfff" for letter in set(source)):
                raise ChatTemplateError(f"The model's chat template is not UTF-8 text. {_WAY_OUT}")
        # A name or a path would render as itself, and every message would be dropped.
        if "{{" not in source and "{%" not in source:
            raise ChatTemplateError(f"The chat template {source!r:.60} holds no Jinja. {_WAY_OUT}")
        return source.removeprefix("\ufeff")
