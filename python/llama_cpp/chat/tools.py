"""Checks a chat's `tools` and `tool_choice`, which are shaped as OpenAI's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from .. import arguments
from ..errors import ArgumentError, GrammarError
from .messages import plain

Schema = dict[str, Any]

_NO_PARAMETERS: Schema = {"type": "object", "properties": {}}
# Keys, of OpenAI's tools and of others, that say nothing of the arguments.
_KEYS = "function description return returns response output_schema outputSchema annotations cache_control"
_NOT_PARAMETERS = frozenset(_KEYS.split())


class Tools(NamedTuple):
    definitions: list[dict[str, Any]]  # as a template sees them
    schemas: dict[str, Schema]  # of each one's arguments, by name
    choice: Literal["auto", "none", "required"] = "auto"
    chosen: str | None = None  # the one that is required
    is_single: bool = False  # whether a reply that must call does so only once

    def filled(self) -> list[dict[str, Any]]:
        """The definitions with the keys that OpenAI lets a caller leave out."""
        return [
            tool | {"function": _filled(tool["function"], self.schemas[tool["function"]["name"]])}
            for tool in self.definitions
        ]


NO_TOOLS = Tools([], {})


def read_tools(tools: object, choice: object) -> Tools:
    if tools is not None and not arguments.is_sequence(tools):
        raise arguments.wrong_type("tools", tools, "a list of function definitions")
    given: Any = () if tools is None else tools
    definitions = [_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(given)]
    schemas: dict[str, Schema] = {}
    for function in (tool["function"] for tool in definitions):
        if function["name"] in schemas:
            raise ArgumentError(f"Two tools have the name {function['name']!r}.")
        schemas[function["name"]] = function.get("parameters") or _NO_PARAMETERS

    choice = plain("auto" if choice is None else choice, "tool_choice")
    if choice in ("auto", "none"):
        return Tools(definitions, schemas, "auto" if choice == "auto" else "none")
    name = None if choice == "required" else _chosen_name(choice)
    if not schemas:
        raise ArgumentError("tool_choice asks for a call, but there are no tools.")
    if name is not None and name not in schemas:
        raise ArgumentError(f"tool_choice names {name!r}, but the tools are {', '.join(map(repr, schemas))}.")
    return Tools(definitions, schemas, "required", name)


@contextmanager
def naming(tool: object) -> Iterator[None]:
    """Say whose schema a `GrammarError` is about."""
    try:
        yield
    except GrammarError as error:
        raise GrammarError(f"In the tool {arguments.shown(tool)}: {error}") from error


def _with_schema(tool: object) -> object:
    """The tool or its function, with a schema in place of a pydantic class."""
    from ..grammar.documents import from_pydantic

    if not isinstance(tool, Mapping):
        return tool
    if isinstance(function := tool.get("function"), Mapping):
        return {**tool, "function": _with_schema(function)}
    with naming(tool.get("name")):
        schema = from_pydantic(tool.get("parameters"))
    if schema is tool.get("parameters"):
        return tool
    if "$ref" in schema:  # a recursive class, whose properties a template would not find
        schema = schema["$defs"][schema["$ref"].rpartition("/")[2]] | {"$defs": schema["$defs"]}
    return {**tool, "parameters": schema}


def _read_tool(given: object, where: str) -> dict[str, Any]:
    tool = plain(_with_schema(given), where) if not callable(given) else None
    if not isinstance(tool, dict):
        raise arguments.wrong_type(where, given, "a dict such as {'type': 'function', 'function': {...}}")
    if tool.get("type", "function") != "function":
        raise ArgumentError(f"{where} has the type {tool['type']!r:.40}, but only 'function' is supported.")
    if "function" not in tool:
        tool = {"function": {key: value for key, value in tool.items() if key != "type"}}
    function = tool["function"]
    if not isinstance(function, dict):
        raise arguments.wrong_type(f"{where}['function']", function, "a dict")
    function = {key: value for key, value in function.items() if value is not None}
    if not arguments.text(f"The name of {where}", function.get("name")).strip():
        raise ArgumentError(f"The name of {where} is empty.")
    where = f"the tool {function['name']!r}"
    arguments.text(f"The description of {where}", function.get("description", ""))
    if "parameters" not in function:
        _refuse_stray_schema(tool | function, where)
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict):
        raise arguments.wrong_type(
            f"The parameters of {where}", parameters, "a JSON schema, as a dict, or a pydantic model class"
        )
    if parameters.get("type", "object") != "object" or not isinstance(parameters.get("properties", {}), dict):
        raise ArgumentError(
            f"The parameters of {where} must be the schema of an object, with named properties."
        )
    return ({} if "type" in tool else {"type": "function"}) | tool | {"function": function}


def _refuse_stray_schema(fields: dict[str, Any], where: str) -> None:
    """A tool whose schema is under another key would pass for one that takes no arguments."""
    for key, value in fields.items():
        is_data = isinstance(value, dict | list) or (isinstance(value, str) and value.startswith('{"'))
        if value and is_data and key not in _NOT_PARAMETERS:
            raise ArgumentError(
                f"The key {key!r:.40} of {where} is not read. The schema of its arguments goes beside its "
                "name, under 'parameters'. If it takes none, put {} there."
            )


def _chosen_name(choice: object) -> str:
    if isinstance(choice, dict) and choice.get("type", "function") == "function":
        function = choice.get("function", choice)
        if isinstance(function, dict) and isinstance(name := function.get("name"), str):
            return name
    raise ArgumentError(
        "tool_choice must be 'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}, "
        f"not {choice!r:.80}."
    )


def _filled(function: dict[str, Any], schema: Schema) -> dict[str, Any]:
    return function | {"description": function.get("description", ""), "parameters": _NO_PARAMETERS | schema}
