"""Rules as the gem writes them: a flat list of elements for each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import arguments, constants
from ..constants import GrammarElementType
from ..errors import ArgumentTypeError, GrammarError
from . import characters, limits, nodes
from .nodes import Character, Node, Rules, RuleUse

_END = constants.LLAMA_GRETYPE_END
_CHAR = constants.LLAMA_GRETYPE_CHAR
_CHAR_NOT = constants.LLAMA_GRETYPE_CHAR_NOT
_CHAR_ALT = constants.LLAMA_GRETYPE_CHAR_ALT
_RANGE_UPPER = constants.LLAMA_GRETYPE_CHAR_RNG_UPPER


@dataclass
class GrammarElement:
    """One step of a rule. `value` is a code point, or the index of a rule."""

    type: GrammarElementType | int | str = _END
    value: int = 0

    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "type":
                value = arguments.member(name, value, GrammarElementType)
            elif name == "value":
                value = arguments.integer(name, value, 0, 2**32 - 1)
            else:
                raise ArgumentTypeError(arguments.unknown_name(name, "GrammarElement", ["type", "value"]))
            super().__setattr__(name, value)


def read(rules: Iterable[Iterable[GrammarElement]]) -> Rules:
    """The rules, each named by its index."""
    lists = [_listed(f"rules[{i}]", rule) for i, rule in enumerate(_listed("rules", rules))]
    if not lists:
        raise GrammarError("The grammar has no rules.")
    limits.check("The grammar's number of rules", len(lists), limits.MAX_RULES)
    limits.check("The grammar's number of elements", sum(map(len, lists)), limits.MAX_LENGTH)
    return {str(i): _body(f"rules[{i}]", rule, len(lists)) for i, rule in enumerate(lists)}


def _listed(name: str, items: Iterable[Any]) -> list[Any]:
    if not arguments.is_sequence(items):
        raise arguments.wrong_type(name, items, "a list (for GBNF text, use Grammar.from_gbnf)")
    return list(items)


def _body(name: str, elements: list[GrammarElement], n_rules: int) -> Node:
    for i, element in enumerate(elements):
        if not isinstance(element, GrammarElement):
            raise arguments.wrong_type(f"{name}[{i}]", element, "a GrammarElement")
    options: list[list[Node]] = [[]]
    at = 0
    while at < len(elements) and elements[at].type != _END:
        element = elements[at]
        if element.type in (_CHAR, _CHAR_NOT):
            node, at = _character(name, elements, at)
            options[-1].append(node)
            continue
        match element.type:
            case constants.LLAMA_GRETYPE_ALT:
                options.append([])
            case constants.LLAMA_GRETYPE_CHAR_ANY:
                options[-1].append(Character(characters.ANY))
            case constants.LLAMA_GRETYPE_RULE_REF if element.value < n_rules:
                options[-1].append(RuleUse(str(element.value)))
            case constants.LLAMA_GRETYPE_RULE_REF:
                raise GrammarError(f"{name}[{at}] uses rule {element.value}, but the last is {n_rules - 1}.")
            case _:
                kind = GrammarElementType(int(element.type)).name
                raise GrammarError(f"{name}[{at}] is an {kind}, but no character comes just before it.")
        at += 1
    if any(element.type != _END for element in elements[at:]):
        raise GrammarError(f"{name} goes on after its LLAMA_GRETYPE_END, at index {at}.")
    return nodes.choice([nodes.series(items) for items in options])


def _character(name: str, elements: list[GrammarElement], start: int) -> tuple[Node, int]:
    """The class that opens at `start`, and the index after it."""
    ranges, at = [], start
    while at == start or (at < len(elements) and elements[at].type == _CHAR_ALT):
        has_upper = at + 1 < len(elements) and elements[at + 1].type == _RANGE_UPPER
        low, high = elements[at].value, elements[at + has_upper].value
        if not low <= high <= characters.LAST:
            raise GrammarError(f"{name}[{at}] gives U+{low:04X} to U+{high:04X}, which are no characters.")
        ranges.append((low, high))
        at += 1 + has_upper
    members = (characters.without if elements[start].type == _CHAR_NOT else characters.union)(ranges)
    if not members:
        raise GrammarError(f"{name}[{start}] matches no character.")
    return Character(members), at
