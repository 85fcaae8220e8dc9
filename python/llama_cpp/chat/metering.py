"""Makes Jinja report to the current budget all that a template does."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import nodes, pass_environment, pass_eval_context
from jinja2.filters import make_attrgetter, sync_do_join, sync_do_sum
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from .budget import current


def _settled(values: tuple[Any, ...]) -> list[Any]:
    """A lazy list must have a length before `join` can be measured."""
    return [list(value) if isinstance(value, Iterator) else value for value in values]


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    n_hidden = hasattr(function, "jinja_pass_arg")  # Jinja then passes its context or environment first

    @functools.wraps(function)
    def metered(*args: Any, **keywords: Any) -> Any:
        given = _settled(args) if name == "join" else list(args)
        named = sorted(keywords, key=lambda key: key not in ("old", "d"))  # as if they came by position
        current.get().before(name, [*given[n_hidden:], *map(keywords.get, named)])
        return current.get().made(function(*given, **keywords))

    return metered


@pass_eval_context
def _join(context: nodes.EvalContext, value: Any, d: str = "", attribute: str | int | None = None) -> str:
    if attribute is not None:
        value = current.get().each_of(map(make_attrgetter(context.environment, attribute), value))
    return sync_do_join(context, value, d)


@pass_environment
def _sum(environment: Any, iterable: Any, attribute: str | int | None = None, start: Any = 0) -> Any:
    """Adding lists takes quadratic time, so each step reports."""
    if isinstance(start, int | float):
        return sync_do_sum(environment, iterable, attribute, start)
    for item in iterable if attribute is None else map(make_attrgetter(environment, attribute), iterable):
        start = current.get().made(start + item)
    return start


class _Metering(NodeTransformer):
    """Adds hooks where Jinja has none."""

    def _through(self, hook: str, node: nodes.Node) -> nodes.Expr:
        return nodes.Filter(node, hook, [], [], None, None, lineno=node.lineno)

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("metering.each", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [self._through("metering.written", each) for each in node.nodes]
        elif isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple | nodes.Getitem):
            is_value = getattr(node, "ctx", "load") == "load"
            if isinstance(node, nodes.Concat):  # its parts, before they are joined
                parts = self._through("metering.made", nodes.List(node.nodes, lineno=node.lineno))
                return self._through("join", parts)
            if is_value and (not isinstance(node, nodes.Getitem) or isinstance(node.arg, nodes.Slice)):
                return self._through("metering.made", node)
        return node


class MeteredEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def meter_filters(self) -> None:
        """Call once all filters are there. Without a budget they fail, so none runs at compile time."""
        self.filters |= {"join": _join, "sum": _sum}
        self.filters = {name: _metered_filter(name, each) for name, each in self.filters.items()} | {
            "metering.each": lambda items: current.get().each_of(items),
            "metering.made": lambda value: current.get().made(value),
            "metering.written": lambda value: current.get().written(value),
        }

    def metered(self, tree: nodes.Template) -> nodes.Template:
        _Metering().visit(tree)
        tree.set_environment(self)
        return tree

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        current.get().before(operator, [left, right])
        return current.get().made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        name = getattr(method, "__name__", "")
        given = _settled(args) if name == "join" else list(args)
        subject = [method.__self__] if hasattr(method, "__self__") else []
        named = [value for key, value in keywords.items() if key not in ("_loop_vars", "_block_vars")]
        if operands := [*subject, *given, *named]:
            current.get().before(str(name), operands)
        return current.get().made(super().call(context, function, *given, **keywords))
