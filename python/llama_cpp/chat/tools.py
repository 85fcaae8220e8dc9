"""Checks a chat's `tools` and `tool_choice`, which are shaped as OpenAI's."""

from typing import Any, Literal, NamedTuple

from .. import arguments
from ..errors import ArgumentError
from .messages import plain

Schema = dict[str, Any]

_NO_PARAMETERS: Schema = {"type": "object", "properties": {}}


class Tools(NamedTuple):
    definitions: list[dict[str, Any]]  # as a template sees them
    schemas: dict[str, Schema]  # of each one's arguments, by name
    choice: Literal["auto", "none", "required"] = "auto"
    chosen: str | None = None  # the one that is required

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


def _read_tool(given: object, where: str) -> dict[str, Any]:
    tool = plain(given, where) if not callable(given) else None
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
    arguments.text(f"The description of {where}", function.get("description", ""))
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict):
        raise arguments.wrong_type(f"The parameters of {where}", parameters, "a JSON schema, as a dict")
    if parameters.get("type", "object") != "object" or not isinstance(parameters.get("properties", {}), dict):
        raise ArgumentError(
            f"The parameters of {where} must be the schema of an object, with named properties."
        )
    return ({} if "type" in tool else {"type": "function"}) | tool | {"function": function}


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
