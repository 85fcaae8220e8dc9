"""Chooses the parts of a grammar that llguidance's lexer may match, which is far faster than its parser.

The lexer runs all the lexemes that may come next, goes on while any of them can, and never steps back. So
it loses a text only if lexeme A ends there, and a lexeme B that began at the same place can take the
character after A. We look for such pairs, and break each B into its parts, until there are none. Single
characters are always safe. Every estimate below errs toward finding a pair.
"""

from collections import defaultdict
from collections.abc import Iterable

from . import limits, nodes
from .nodes import Character, Choice, Node, Repeat, Rules, RuleUse, Series, TokenUse

# A set of characters is a bit for each of ASCII. The rest share one, as the lexer decides on a first byte.
_NOT_ASCII = 128
_TOKEN = 1 << 129
_EDGE_OF_TEXT = 1 << 130
_NOTHING = 1 << 131  # among a node's first or last characters: it may be empty

# Past this much work, all is left to the parser, which is as right and only slower.
_MAX_STEPS = 1_500_000
_MAX_LEXEME_SIZE = 200_000
_MAX_SOLE_LEXEME_SIZE = 2_000_000


class _TooLong(Exception):
    pass


def _parts(node: Node, rules: Rules) -> tuple[Node, ...]:
    return (rules[node.name],) if isinstance(node, RuleUse) else node.items


def choose(rules: Rules, root: Node) -> set[Node]:
    """The nodes that are lexemes wherever a rule uses them. Characters always are."""
    if _may_be_lexeme(root, _MAX_SOLE_LEXEME_SIZE):
        return {root}
    try:
        return _Search(rules, root).run()
    except _TooLong:
        return set()


def _may_be_lexeme(node: Node, max_size: int) -> bool:
    return node.is_regular and node.size <= max_size and node.n_optional <= limits.MAX_OPTIONAL


def _bits(node: Character) -> int:
    bits = 0
    for low, high in node.ranges:
        bits |= (2 << min(high, _NOT_ASCII)) - (1 << min(low, _NOT_ASCII))
    return bits


def _then(near: int, far: int) -> int:
    """The first characters of two things in a row."""
    return near & ~_NOTHING | far if near & _NOTHING else near


class _Search:
    def __init__(self, rules: Rules, root: Node) -> None:
        self._rules, self._root = rules, root
        self._n_steps = 0
        self._nodes = [node for node, _ in nodes.walk(root, lambda node: _parts(node, rules))]
        self._bits = {node: _bits(node) for node in self._nodes if isinstance(node, Character)}
        self._broken = {node for node in self._nodes if not _may_be_lexeme(node, _MAX_LEXEME_SIZE)}

    def run(self) -> set[Node]:
        first, last = self._edges(1), self._edges(-1)
        while True:
            after, before = self._neighbours(first, 1), self._neighbours(last, -1)
            lexemes = [node for node in after if node not in self._broken]
            overrunning = self._overrunning(lexemes, before, after)
            if not overrunning:
                return set(lexemes)
            self._broken |= overrunning

    def _spend(self, n_steps: int) -> None:
        self._n_steps += n_steps
        if self._n_steps > _MAX_STEPS:
            raise _TooLong

    def _edges(self, direction: int) -> dict[Node, int]:
        """The characters that each node may begin with, or with -1, end with."""
        edges = dict.fromkeys(self._nodes, 0) | self._bits
        pending = [node for node in self._nodes if node not in self._bits]
        changed = True
        while changed:
            changed = False
            for node in pending:
                self._spend(1 + len(node.items) // 8)
                found = _NOTHING if isinstance(node, Series) else _TOKEN if isinstance(node, TokenUse) else 0
                for part in _parts(node, self._rules)[::direction]:
                    found = _then(found, edges[part]) if isinstance(node, Series) else found | edges[part]
                if isinstance(node, Repeat) and not node.least:
                    found |= _NOTHING
                changed |= found != edges[node]
                edges[node] = found
            pending = [node for node in pending if not node.is_regular]
        return edges

    def _neighbours(self, edges: dict[Node, int], direction: int) -> dict[Node, int]:
        """The characters that may come just after each node that the parser sees, or with -1, before it."""
        neighbours = {self._root: _EDGE_OF_TEXT}
        pending = {self._root: None}
        while pending:
            node, _ = pending.popitem()
            self._spend(1 + len(node.items))
            beyond = neighbours[node]
            if isinstance(node, Repeat) and node.most != 1:
                beyond |= edges[node] & ~_NOTHING
            for part in _parts(node, self._rules)[::-direction]:
                if beyond & ~neighbours.get(part, 0):
                    neighbours[part] = neighbours.get(part, 0) | beyond
                    if part in self._broken:
                        pending[part] = None
                if isinstance(node, Series):
                    beyond = _then(edges[part], beyond)
        return neighbours

    def _overrunning(self, lexemes: list[Node], before: dict[Node, int], after: dict[Node, int]) -> set[Node]:
        """Runs all the lexemes together over every text, and gives each B."""
        self._spend(sum(lexeme.size for lexeme in lexemes))
        automaton = _Automaton(self._bits)
        start = automaton.reach(automaton.add(lexeme) for lexeme in lexemes)
        found: set[Node] = set()

        def successors(states: frozenset[int]) -> list[frozenset[int]]:
            targets: dict[int, list[int]] = defaultdict(list)
            for state in states:
                if automaton.takes[state]:
                    targets[automaton.takes[state]] += automaton.targets[state]
            reached = []
            for group in _distinguished(targets):
                reached.append(automaton.reach(t for bits in targets if bits & group for t in targets[bits]))
                self._spend(len(targets) // 4 + len(reached[-1]))
            return reached

        # No lexeme ends before it has taken a character, so the walk sets out from a state of its own.
        origin = start | {automaton.idle}
        for states, _ in nodes.walk(origin, successors):
            if states is origin:
                continue
            ended = {automaton.owners[state] for state in states if not automaton.takes[state]}
            for ahead, behind in {(after[lexeme], before[lexeme]) for lexeme in ended}:
                self._spend(len(states) // 4)
                for state in states:
                    if automaton.takes[state] & ahead and before[automaton.owners[state]] & behind:
                        found.add(automaton.owners[state])
        return found


def _distinguished(sets: Iterable[int]) -> list[int]:
    """Groups of the characters of `sets`, such that no set holds only part of a group."""
    groups: list[int] = []
    for bits in sets:
        rest = bits & ~sum(groups)
        groups = [part for group in groups for part in (group & bits, group & ~bits) if part]
        groups += [rest] if rest else []
    return groups


class _Automaton:
    """Matches at least what its lexemes match: a count above one is taken as any number."""

    def __init__(self, bits: dict[Character, int]) -> None:
        self._bits = bits
        self._owner = Node()
        # A state takes a character, or passes on to its targets, or has neither and ends its lexeme.
        self.takes: list[int] = []
        self.targets: list[list[int]] = []
        self.owners: list[Node] = []
        self.idle = self._state(0, [])

    def add(self, lexeme: Node) -> int:
        self._owner = lexeme
        return self._entry(lexeme, self._state(0, []))

    def reach(self, states: Iterable[int]) -> frozenset[int]:
        """The states that take a character or end a lexeme, from these on."""
        pending = list(states)
        seen = set(pending)
        for state in pending:
            if not self.takes[state]:
                fresh = [target for target in self.targets[state] if target not in seen]
                seen.update(fresh)
                pending += fresh
        return frozenset(state for state in seen if self.takes[state] or not self.targets[state])

    def _state(self, takes: int, targets: list[int]) -> int:
        self.takes.append(takes)
        self.targets.append(targets)
        self.owners.append(self._owner)
        return len(self.takes) - 1

    def _entry(self, node: Node, then: int) -> int:
        if isinstance(node, Character):
            return self._state(self._bits[node], [then])
        if isinstance(node, Choice):
            return self._state(0, [self._entry(item, then) for item in node.items])
        if isinstance(node, Repeat):
            fork = self._state(0, [then])
            entry = self._entry(node.items[0], then if node.most == 1 else fork)
            self.targets[fork].append(entry)
            return entry if node.least else fork
        for item in reversed(node.items):
            then = self._entry(item, then)
        return then
