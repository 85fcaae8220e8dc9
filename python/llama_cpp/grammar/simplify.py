"""Rewrites rules, with their language kept, so that as much of them as can be is regular."""

from collections import Counter, defaultdict
from itertools import groupby

from ..errors import GrammarError
from . import nodes
from .nodes import EMPTY, Choice, Node, Repeat, Rules, RuleUse, Series

# These bound the recursion over a tree, here and in llguidance.
_MAX_TAIL_DEPTH = 16
_MAX_INLINED_DEPTH = 64


def simplified(rules: Rules, root: str) -> Rules:
    """The rules that `root` needs. Each longest stretch of a body that is regular is one node."""
    rules = {name: rules[name] for name in _needed(rules, root)}
    _refuse_endless(rules)
    n_uses = Counter(used for body in rules.values() for used in nodes.rules_used(body))
    for name in rules:
        # A parser's work at each character grows with the depth of a tail recursion, but not in a loop.
        again, leave = _split_tail(rules[name], name, rules, n_uses, _MAX_TAIL_DEPTH)
        if again and leave:
            loop = nodes.series([nodes.repeat(again, 0, None), leave])
            if loop.depth <= _MAX_INLINED_DEPTH:
                rules[name] = loop
    done: Rules = {}
    for name in _needed(rules, root):
        done[name] = _inlined(rules[name], done, {})
    return done


def _needed(rules: Rules, root: str) -> list[str]:
    return [name for name, _ in nodes.walk(root, lambda name: nodes.rules_used(rules[name]))]


def _refuse_endless(rules: Rules) -> None:
    """A rule that no text completes would lead the model into a dead end."""
    users = defaultdict(list)
    n_missing: dict[Node, int] = {}

    def parts(node: Node) -> tuple[Node, ...]:
        if isinstance(node, RuleUse):
            return (rules[node.name],)
        return () if node.is_regular else node.items

    for node, _ in nodes.walk(Node(rules.values()), parts):
        for part in parts(node):
            users[part].append(node)
        if isinstance(node, Repeat) and not node.least:
            n_missing[node] = 0
        else:
            n_missing[node] = min(1, len(parts(node))) if isinstance(node, Choice) else len(parts(node))
    ending = [node for node, count in n_missing.items() if not count]
    for node in ending:
        for user in users[node]:
            n_missing[user] -= 1
            if not n_missing[user]:
                ending.append(user)
    for name, body in rules.items():
        if n_missing.get(body, 0) > 0:
            raise GrammarError(f"The rule '{name}' can never end: each of its alternatives recurses forever.")


def _split_tail(
    node: Node, name: str, rules: Rules, n_uses: Counter[str], depth: int
) -> tuple[Node | None, Node | None]:
    """`(again, leave)`, such that `node` is `again name | leave`. None matches nothing."""

    def split(part: Node) -> tuple[Node | None, Node | None]:
        return _split_tail(part, name, rules, n_uses, depth - 1)

    again = leave = None
    if node.is_regular or not depth:
        return None, node
    if isinstance(node, RuleUse) and node.name == name:
        return EMPTY, None
    if isinstance(node, RuleUse) and n_uses[node.name] == 1:
        again, leave = split(rules[node.name])
    elif isinstance(node, Series):
        again, leave = (tail and nodes.series([*node.items[:-1], tail]) for tail in split(node.items[-1]))
    elif isinstance(node, Choice) or (isinstance(node, Repeat) and node.most == 1):
        halves = [split(item) for item in (node.items if isinstance(node, Choice) else (*node.items, EMPTY))]
        kept = ([option for option in options if option] for options in zip(*halves, strict=True))
        again, leave = (nodes.choice(options) if options else None for options in kept)
    return (again, leave) if again else (None, node)


def _inlined(node: Node, done: Rules, copies: dict[Node, Node]) -> Node:
    if isinstance(node, RuleUse):
        body = done.get(node.name)
        return body if body and body.is_regular and body.depth <= _MAX_INLINED_DEPTH else node
    if node.is_regular or not node.items:
        return node
    if node not in copies:
        items = [_inlined(item, done, copies) for item in node.items]
        if isinstance(node, Choice):
            items.sort(key=lambda item: item.is_regular)
        if not all(item.is_regular for item in items):
            runs = [(regular, list(run)) for regular, run in groupby(items, lambda item: item.is_regular)]
            items = [
                item
                for regular, run in runs
                for item in ([node.with_items(run)] if regular and len(run) > 1 else run)
            ]
        copies[node] = node.with_items(items)
    return copies[node]
