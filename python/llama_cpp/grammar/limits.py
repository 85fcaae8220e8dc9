"""The largest grammars that are taken. They also keep llguidance's recursion within a thread's stack."""

from ..errors import GrammarError

MAX_LENGTH = 1_000_000  # characters of a GBNF text, a regex or a schema, or elements of a grammar
MAX_RULES = 10_000
MAX_NESTING = 32  # groups within groups
MAX_REPEAT = 100_000
MAX_OPTIONAL = 2_000  # parts of one regex that may be left out; a row of them takes quadratic time
MAX_CHAIN = 5_000  # rules and groups, each used by the one before
MAX_TOKEN_REFERENCES = 256

MAX_SCHEMA_NESTING = 64
MAX_SUBSCHEMAS = 10_000
MAX_PROPERTIES = 1_000
MAX_COUNTED_PROPERTIES = 64  # optional ones, where minProperties or maxProperties counts them
MAX_OPTIONS = 1_000  # of one oneOf
MAX_ITEMS = 4_000


def check(what: str, found: int, most: int) -> None:
    if found > most:
        raise GrammarError(f"{what} is {found:,}, but the limit is {most:,}.")
