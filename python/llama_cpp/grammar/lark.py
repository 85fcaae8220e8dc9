"""Writes rules in llguidance's Lark, where a name in capitals is a lexeme."""

from itertools import groupby
from typing import NamedTuple

from ..errors import GrammarError
from ..tokenizer import Vocabulary
from . import characters, lexemes, limits, nodes
from .nodes import Character, Choice, Node, Repeat, Rules, RuleUse, TokenReference, TokenUse
from .simplify import simplified


class Lark(NamedTuple):
    """A grammar's text, which lacks a rule `token_i` for each reference until it meets a vocabulary."""

    text: str
    references: tuple[TokenReference, ...] = ()

    def without_vocabulary(self) -> str:
        return self.text + "".join(f"\ntoken_{i}: <[{i}]>" for i in range(len(self.references)))

    def for_vocabulary(self, vocabulary: Vocabulary) -> str:
        if not self.references:
            return self.text
        # llguidance follows only the first set that holds a token, so ours must not overlap.
        ids = [_token_id(reference.token, vocabulary) for reference in self.references]
        named = sorted(set(ids))
        lines = [self.text, *(f"id_{token}: <[{token}]>" for token in named)]
        others = characters.gaps([(t, t) for t in {*named, *vocabulary.eog}], vocabulary.n_vocab - 1)
        lines.append(f"id_other: <[{','.join(f'{low}-{high}' for low, high in others)}]>")
        for i, (reference, token) in enumerate(zip(self.references, ids, strict=True)):
            rest = ["other", *(t for t in named if t != token and t not in vocabulary.eog)]
            lines.append(
                f"token_{i}: " + " | ".join(f"id_{t}" for t in (rest if reference.negated else [token]))
            )
        return "\n".join(lines)


def _token_id(token: int | str, vocabulary: Vocabulary) -> int:
    if isinstance(token, int):
        if token >= vocabulary.n_vocab:
            raise GrammarError(
                f"The grammar names the token <[{token}]>, but the model's last is {vocabulary.n_vocab - 1}."
            )
        return token
    if (found := vocabulary.token_id(token)) is None:
        raise GrammarError(f"The grammar names the token {token}, which the model does not have.")
    return found


def from_rules(rules: Rules, root: str) -> Lark:
    rules = simplified(rules, root)
    chosen = lexemes.choose(rules, rules[root])
    numbers: dict[Node, int] = {}
    references: dict[TokenReference, int] = {}

    def parts(node: Node) -> list[Node]:
        return [resolved(part) for part in node.items]

    def resolved(node: Node) -> Node:
        while isinstance(node, RuleUse):
            node = rules[node.name]
        return node

    def children(use: tuple[Node, bool]) -> list[tuple[Node, bool]]:
        node, in_lexeme = use
        return [(p, in_lexeme or p in chosen) for p in parts(node) if not _is_leaf(p)]

    def name(node: Node, in_lexeme: bool) -> str:
        if isinstance(node, Character):
            return f"/{characters.as_regex(node.ranges)}/"
        if isinstance(node, TokenUse):
            return f"token_{references.setdefault(node.reference, len(references))}"
        if _is_leaf(node):
            return '""'
        return f"{'N' if in_lexeme or node in chosen else 'n'}{numbers.setdefault(node, len(numbers))}"

    top = resolved(rules[root])
    lines = [f"start: {name(top, False)}"]
    for (node, in_lexeme), depth in () if _is_leaf(top) else nodes.walk((top, top in chosen), children):
        if depth > limits.MAX_CHAIN:
            raise GrammarError(
                f"The grammar has a chain of over {limits.MAX_CHAIN:,} rules and groups that each use "
                "the next, which is the limit."
            )
        body = _body(node, [name(part, in_lexeme) for part in parts(node)], in_lexeme)
        lines.append(f"{name(node, in_lexeme)}: {body}")
    limits.check("The grammar's number of token references", len(references), limits.MAX_TOKEN_REFERENCES)
    return Lark("\n".join(lines), tuple(references))


def _is_leaf(node: Node) -> bool:
    return isinstance(node, Character | TokenUse) or (node.is_regular and not node.items)


def _body(node: Node, names: list[str], in_lexeme: bool) -> str:
    if isinstance(node, Choice):
        return " | ".join(names)
    if isinstance(node, Repeat):
        return f"{names[0]}{{{node.least},{'' if node.most is None else node.most}}}"
    if not in_lexeme:
        return " ".join(names)
    # One regex for a run of characters compiles faster than one for each.
    runs = groupby(names, lambda text: text.startswith("/"))
    return " ".join(
        f"/{''.join(text[1:-1] for text in run)}/" if is_regex else " ".join(run) for is_regex, run in runs
    )
