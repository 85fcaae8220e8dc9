"""The body of a rule, as a tree. Nodes compare by identity, and trees may share them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeVar

from . import characters
from .characters import Ranges

_Item = TypeVar("_Item", bound=Hashable)


class Node:
    def __init__(self, items: Iterable["Node"] = ()) -> None:
        self.items = tuple(items)
        self.depth: int = 1 + max((item.depth for item in self.items), default=0)
        self.size: int = 1 + sum(item.size for item in self.items)  # with shared nodes counted each time
        # The parts that may be left out, counted likewise.
        self.n_optional: int = sum(item.n_optional + (item is EMPTY) for item in self.items)
        self.is_regular: bool = all(item.is_regular for item in self.items)  # a regex can say it

    def with_items(self, items: Iterable["Node"]) -> "Node":
        return type(self)(items)


class Series(Node):
    """Its items, one after another."""


class Choice(Node):
    """Any one of its items."""


class Repeat(Node):
    def __init__(self, item: Node, least: int, most: int | None) -> None:
        super().__init__([item])
        self.least, self.most = least, most
        self.n_optional += not least

    def with_items(self, items: Iterable[Node]) -> Node:
        (item,) = items
        return Repeat(item, self.least, self.most)


class Character(Node):
    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self.ranges = ranges


class RuleUse(Node):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.is_regular = name, False


class TokenReference(NamedTuple):
    token: int | str  # an id, or a text such as "<think>"
    negated: bool


class TokenUse(Node):
    def __init__(self, reference: TokenReference) -> None:
        super().__init__()
        self.reference, self.is_regular = reference, False


Rules = dict[str, Node]
EMPTY = Series()


def series(items: Iterable[Node]) -> Node:
    kept = [item for item in items if item is not EMPTY]
    return Series(kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def choice(items: list[Node]) -> Node:
    return items[0] if len(items) == 1 else Choice(items)


def repeat(item: Node, least: int, most: int | None) -> Node:
    if most == 0 or item is EMPTY:
        return EMPTY
    return item if least == most == 1 else Repeat(item, least, most)


@lru_cache(maxsize=4096)
def letter(code: int) -> Character:
    return Character(characters.union([(code, code)]))


def walk(start: _Item, children: Callable[[_Item], Iterable[_Item]]) -> Iterator[tuple[_Item, int]]:
    """All that `start` leads to, once each, with its depth. Children come first, cycles aside."""
    seen = {start}
    path = [(start, iter(children(start)))]
    while path:
        for child in path[-1][1]:
            if child not in seen:
                seen.add(child)
                path.append((child, iter(children(child))))
                break
        else:
            yield path.pop()[0], len(path)


def rules_used(body: Node) -> list[str]:
    parts = walk(body, lambda node: () if node.is_regular else node.items)
    return [node.name for node, _ in parts if isinstance(node, RuleUse)]
