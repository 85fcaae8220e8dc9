"""The Jinja environment that chat templates are written for, which is the one that transformers sets up."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.utils import Namespace

from .metering import MeteredEnvironment

MAX_TEMPLATE_LENGTH = 1 << 18  # characters; published ones have under 20,000

__all__ = [
    "SecurityError",
    "TemplateSyntaxError",
    "build",
    "literals",
    "parse",
    "rewrite_literals",
    "variables",
    "words",
]


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Holds no underscored names, with which a template could pose as a Python protocol."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __repr__(self) -> str:
        return "<Namespace>"  # its contents change, so no measure of their text would hold

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold the name {name!r}")
        Namespace.__setitem__(self, name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes for HTML, which no model was trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


_environment = MeteredEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
)
_environment.filters["tojson"] = _to_json
_environment.meter_filters()
del _environment.globals["lipsum"]
_environment.globals.update(
    raise_exception=_raise_exception,
    strftime_now=strftime_now,
    namespace=_Namespace,
    # The class itself would hand out its mutating methods.
    dict=lambda *args, **kwargs: dict(*args, **kwargs),
)


def parse(source: str) -> nodes.Template:
    if len(source) > MAX_TEMPLATE_LENGTH:
        raise TemplateError(f"it has {len(source):,} characters, and the limit is {MAX_TEMPLATE_LENGTH:,}")
    return _environment.parse(source)


def literals(tree: nodes.Template) -> list[str]:
    """The template's own text: what stands between its tags, and its string constants."""
    constants = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return constants + [node.data for node in tree.find_all(nodes.TemplateData)]


def variables(tree: nodes.Template) -> frozenset[str]:
    return frozenset(node.name for node in tree.find_all(nodes.Name) if node.ctx == "load")


def words(tree: nodes.Template) -> frozenset[str]:
    """All that the template may use as a message's key: its attributes and its string constants."""
    constants = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    return frozenset(constants | {node.attr for node in tree.find_all(nodes.Getattr)})


def rewrite_literals(tree: nodes.Template, rewrite: Callable[[str], str]) -> None:
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, str):
            constant.value = rewrite(constant.value)
    for text in tree.find_all(nodes.TemplateData):
        text.data = rewrite(text.data)


def build(tree: nodes.Template, constants: Mapping[str, str]) -> Template:
    return _environment.from_string(_environment.metered(tree), globals=dict(constants))
