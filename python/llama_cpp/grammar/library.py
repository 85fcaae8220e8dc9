"""llguidance, imported on first use, with our limits and with its messages made into errors."""

import re
from types import ModuleType
from typing import TYPE_CHECKING

from ..errors import GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Forcing would narrow a mask to one way of cutting fixed text into tokens, and call back into Python,
# where Ctrl-C becomes a Rust panic.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_LARK_POSITION = re.compile(r"at \d+\(\d+\): |failed to compile JSON schema: ")
_LARK_EXCERPT = re.compile(r"\n\s*\d+ \||\n<")


def load() -> ModuleType:
    try:
        import llguidance
    except ImportError as error:
        raise GrammarError(
            f"Constrained output needs the package llguidance ({error}). "
            "Install it with: pip install 'llama-cpp-native[grammar]'"
        ) from None
    return llguidance


def _limits() -> "LLParserLimits":
    limits: LLParserLimits = load().LLParserLimits(
        # The defaults suit rules over words. Rules over characters take a step for each byte of each token.
        max_items_in_row=100_000,
        step_max_items=50_000_000,
        initial_lexer_fuel=20_000_000,
        step_lexer_fuel=20_000_000,
        # It numbers its symbols in 16 bits, and panics when they run out.
        max_grammar_size=50_000,
        verbose_errors=False,
    )
    return limits


def failure(message: str, what: str = "grammar") -> GrammarError:
    """llguidance's message, without its places in a Lark text that the user never saw."""
    cause = " ".join(_LARK_POSITION.sub("", _LARK_EXCERPT.split(message)[0]).split())
    return GrammarError(f"The {what} cannot be used: {cause[:500].rstrip('.')}.")


def validate(lark: str, what: str) -> None:
    failed, messages = load().LLMatcher.validate_grammar_with_warnings(lark + _OPTIONS, limits=_limits())
    if failed:
        raise failure(messages[0], what)


def start(lark: str, tokenizer: "LLTokenizer") -> "LLMatcher":
    parser: LLMatcher = load().LLMatcher(tokenizer, lark + _OPTIONS, log_level=0, limits=_limits())
    if parser.is_error():
        raise failure(parser.get_error())
    return parser
