"""llguidance, imported on first use, with our limits and with its messages made into errors."""

import json
import re
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

from .. import forking
from ..errors import GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Forcing would narrow a mask to one way of cutting fixed text into tokens, and call back into Python,
# where Ctrl-C becomes a Rust panic.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_LARK_POSITION = re.compile(r"at \d+\(\d+\): |failed to compile JSON schema: ")
_LARK_EXCERPT = re.compile(r"\n\s*\d+ \||\n<")
_TOO_MUCH_WORK = re.compile("fuel exhausted|too many expressions")
_LARGE_STEP = re.compile(r'"multipleOf": (\d{4,}[.\d]*)')

# Compiling recurses through the rules, a line each, with 3 KB of stack for one. Some threads have only 1 MB.
_FEW_RULES = 200
_LARGE_STACK = 32 << 20
_stack_size_lock = threading.Lock()

_Result = TypeVar("_Result")


@forking.in_child
def _renew_lock() -> None:
    global _stack_size_lock
    _stack_size_lock = threading.Lock()


def _with_stack_for(lark: str, work: Callable[[], _Result]) -> _Result:
    if lark.count("\n") < _FEW_RULES:
        return work()
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_LARGE_STACK)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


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
        initial_lexer_fuel=4_000_000,
        step_lexer_fuel=4_000_000,
        # It numbers its symbols in 16 bits, and panics when they run out.
        max_grammar_size=50_000,
        verbose_errors=False,
    )
    return limits


def as_read(number: float) -> float:
    """What llguidance takes a number of a schema for. With 16 digits or more, the last may be off."""
    text = load().LLMatcher.grammar_from_json_schema(json.dumps({"const": number}), overrides={})
    read: float = json.loads(text)["grammars"][0]["json_schema"]["const"]
    return read


def failure(message: str, lark: str, what: str = "grammar") -> GrammarError:
    """llguidance's message, without its places in a Lark text that the user never saw."""
    cause = " ".join(_LARK_POSITION.sub("", _LARK_EXCERPT.split(message)[0]).split())
    if cause.startswith("NoExtension"):
        cause = "no token of the model continues the text in a way that can end"
    cause = cause[:500].rstrip(".")
    if _TOO_MUCH_WORK.search(cause) and (steps := _LARGE_STEP.findall(lark)):
        cause += f". The work grows with 'multipleOf', here {max(steps, key=float)}. Count in larger units"
    return GrammarError(f"The {what} cannot be used: {cause}.")


def validate(lark: str, what: str) -> None:
    failed, messages = _with_stack_for(
        lark, lambda: load().LLMatcher.validate_grammar_with_warnings(lark + _OPTIONS, limits=_limits())
    )
    if failed:
        raise failure(messages[0], lark, what)


def start(lark: str, tokenizer: "LLTokenizer") -> "LLMatcher":
    parser: LLMatcher = _with_stack_for(
        lark, lambda: load().LLMatcher(tokenizer, lark + _OPTIONS, log_level=0, limits=_limits())
    )
    if parser.is_error():
        raise failure(parser.get_error(), lark)
    return parser
