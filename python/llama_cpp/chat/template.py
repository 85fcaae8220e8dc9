"""Turns messages into the tokens that a chat model reads, through its Jinja template."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import arguments
from ..errors import TEMPLATE_WAY_OUT, ChatTemplateError
from ..fields import is_utf8
from ..gguf_file import CHAT_TEMPLATE_KEY
from ..lazy import lazy
from ..tokenizer import Vocabulary
from .messages import read_messages, read_variables
from .tools import NO_TOOLS, Tools

if TYPE_CHECKING:
    from .program import Program
    from .syntaxes import Syntax

_Chat = str | Iterable[Mapping[str, Any]]
_LONGEST_EMPTY_THOUGHT = 6  # tokens
_KEY_FOR_TOOLS = f"{CHAT_TEMPLATE_KEY}.tool_use"


class Prompt(NamedTuple):
    tokens: list[int]
    text: str
    syntax: "Syntax"
    invites_calls: bool  # else what looks like a call in the reply is only text

    def n_passing(self, vocabulary: Vocabulary) -> int:
        """The last tokens, if they open a thought or hold an empty one. A history leaves that out."""
        opener = vocabulary.token_id(self.syntax.thought[0]) if self.syntax.thought else None
        ending = self.tokens[-_LONGEST_EMPTY_THOUGHT:]
        return len(ending) - ending.index(opener) if opener is not None and opener in ending else 0


class ChatTemplate:
    """`source`, or else the file's own template. It is compiled on first use, and can fail only then."""

    def __init__(
        self, vocabulary: Vocabulary, metadata: Mapping[str, Any], source: str | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._metadata = metadata
        self._source = source

    def render(self, chat: _Chat, **options: Any) -> str:
        """The prompt as text, in which a message's `<|im_end|>` looks like the template's own."""
        return self.prompt(chat, **options).text

    def tokenize(self, chat: _Chat, **options: Any) -> list[int]:
        """The prompt as ids. Only the template can write a control token."""
        return self.prompt(chat, **options).tokens

    def prompt(
        self,
        chat: _Chat,
        *,
        tools: Tools = NO_TOOLS,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        check_text: Callable[[str], None] = lambda text: None,
    ) -> Prompt:
        values = read_variables(variables)
        messages = read_messages(chat)
        has_own = tools.schemas and self._source is None and _KEY_FOR_TOOLS in self._metadata
        program = self._program_for_tools if has_own else self._program
        marked = program.render(messages, tools, values | {"add_generation_prompt": add_generation_prompt})
        check_text(text := program.marks.remove(marked))
        tokens = self._vocabulary.with_bos(self._vocabulary.encode_parts(program.marks.split(marked)))
        invites_calls = bool(tools.schemas or values.get("builtin_tools") or not program.takes_tools)
        return Prompt(tokens, text, program.syntax, invites_calls)

    def check(self) -> None:
        """Raise now if it is missing or broken."""
        _ = self._program

    @lazy
    def _program(self) -> "Program":
        return self._compile(CHAT_TEMPLATE_KEY)

    @lazy
    def _program_for_tools(self) -> "Program":
        return self._compile(_KEY_FOR_TOOLS)

    def _compile(self, key: str) -> "Program":
        from .program import Program

        return Program(self._read_source(key), self._vocabulary)

    def _read_source(self, key: str) -> str:
        source = self._source
        if source is not None:
            arguments.text("chat_template", source)
        elif key not in self._metadata:
            raise ChatTemplateError(
                f"This model has no chat template, as is usual for a base model. {TEMPLATE_WAY_OUT}"
            )
        else:
            source = self._metadata[key]
            if not isinstance(source, str) or not is_utf8(source):
                raise ChatTemplateError(f"The model's chat template is not UTF-8 text. {TEMPLATE_WAY_OUT}")
        # A name or a path would render as itself, and every message would be dropped.
        if "{{" not in source and "{%" not in source:
            raise ChatTemplateError(f"The chat template {source[:60]!r} holds no Jinja. {TEMPLATE_WAY_OUT}")
        return source.removeprefix("\ufeff")
