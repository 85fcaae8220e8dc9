"""`Grammar`, under llama-cpp-python's names."""

import os
from pathlib import Path
from typing import Self

from .errors import GrammarError
from .grammar import Grammar
from .grammar.base import JsonSchema
from .safe_files import explained, path_text

__all__ = ["JSON_GBNF", "LlamaGrammar"]

JSON_GBNF = r"""
root    ::= object
object  ::= "{" gap (member (gap "," gap member)* gap)? "}"
member  ::= string gap ":" gap value
array   ::= "[" gap (value (gap "," gap value)* gap)? "]"
value   ::= object | array | string | number | "true" | "false" | "null"
string  ::= "\"" ([^"\\\x00-\x1F] | "\\" escape)* "\""
escape  ::= ["\\/bfnrt] | "u" [0-9a-fA-F]{4}
number  ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
gap     ::= [ \t\n]{0,20}
"""


class LlamaGrammar(Grammar):
    """`verbose` changes nothing."""

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> Self:
        return cls.from_gbnf(grammar)

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> Self:
        path = Path(path_text(file, "file"))
        with explained("read", path):
            data = path.read_bytes()
        try:
            return cls.from_gbnf(data.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise GrammarError(f"'{path}' is not UTF-8 text, so it holds no grammar.") from None

    @classmethod
    def from_json_schema(cls, json_schema: JsonSchema, verbose: bool = True) -> Self:
        return super().from_json_schema(json_schema)
