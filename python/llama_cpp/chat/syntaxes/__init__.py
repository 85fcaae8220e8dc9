"""The ways in which chat models write thoughts and tool calls, one in each file."""

from collections.abc import Collection

from .base import Situation, Syntax
from .deepseek import DeepSeek
from .gemma import Gemma
from .harmony import Harmony
from .hermes import Hermes
from .llama import Llama
from .mistral import Mistral
from .qwen_xml import QwenXml

__all__ = ["Situation", "Syntax", "recognise"]

# A syntax comes before any whose signs its templates have too.
_SYNTAXES = (Harmony, Gemma, DeepSeek, Mistral, QwenXml, Hermes, Llama)


def recognise(text: str, words: Collection[str]) -> Syntax:
    """The syntax of a template, from its own `text` and the names that it looks up."""
    for syntax in _SYNTAXES:
        if all(sign in text for sign in syntax.signs) and not any(
            sign in text for sign in syntax.false_signs
        ):
            return syntax(text, words)
    return Syntax(text, words)
