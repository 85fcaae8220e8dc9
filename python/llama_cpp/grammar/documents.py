"""A JSON schema as plain data, and what its references point to. Nothing is ever fetched."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urljoin

from .. import arguments
from ..errors import GrammarError, LlamaError
from . import limits


def from_pydantic(value: Any) -> Any:
    """The schema of a pydantic model class or `TypeAdapter`. Any other value comes back as it is."""
    is_class = isinstance(value, type)
    write = getattr(value, "model_json_schema" if is_class else "json_schema", None)
    if not callable(write):
        return value
    try:
        return write()
    except Exception as error:
        owner = f"The class {value.__name__}" if is_class else f"The {type(value).__name__}"
        raise GrammarError(f"{owner} has no JSON schema: {error}") from error


def _text(schema: Any) -> str:
    if isinstance(schema, str):
        return schema.removeprefix("\ufeff")
    schema = from_pydantic(schema)
    if not isinstance(schema, Mapping | bool):
        raise arguments.wrong_type(
            "The schema", schema, "a dict, JSON text, a pydantic model class or a TypeAdapter"
        )
    chunks, length = [], 0
    for chunk in json.JSONEncoder(ensure_ascii=False, default=_as_dict).iterencode(schema):
        chunks.append(chunk)
        if (length := length + len(chunk)) > limits.MAX_LENGTH:
            raise GrammarError(f"The schema is longer than the limit of {limits.MAX_LENGTH:,} characters.")
    return "".join(chunks)


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _too_deep() -> GrammarError:
    return GrammarError(f"The schema nests deeper than the limit of {limits.MAX_SCHEMA_NESTING} levels.")


class Document:
    def __init__(self, schema: Any) -> None:
        self._bases: dict[int, str] = {}
        self._named: dict[str, Any] = {}
        try:
            text = _text(schema)
            limits.check("The schema's length", len(text), limits.MAX_LENGTH)
            self.root = self._named[""] = json.loads(text)
            self._index(self.root, "", 0)
        except RecursionError:
            raise _too_deep() from None
        except (TypeError, ValueError) as error:
            if isinstance(error, LlamaError):
                raise
            raise GrammarError(f"The schema is not valid JSON: {error}.") from None
        draft = str(self.root.get("$schema", "")) if isinstance(self.root, dict) else ""
        self.ignores_beside_ref = "draft-0" in draft
        self.lacks_prefix_items = "draft-0" in draft or "2019-09" in draft

    def target(self, schema: dict[str, Any]) -> Any:
        """What the `$ref` of this part of the document points to."""
        reference = schema["$ref"]
        if not isinstance(reference, str):
            raise GrammarError(f"The schema has a '$ref' that is not a string: {reference!r:.60}.")
        address, _, fragment = reference.partition("#")
        try:
            address = urljoin(self._bases[id(schema)], address)
            if address not in self._named:
                raise GrammarError(
                    f"The schema's '$ref' to '{reference}' leads out of it, and nothing is fetched. "
                    "Copy that schema into '$defs'."
                )
            if fragment and not fragment.startswith("/"):
                return self._named[f"{address}#{fragment}"]
            found = self._named[address]
            for step in unquote(fragment).split("/")[1:]:
                found = found[
                    int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")
                ]
        except GrammarError:
            raise
        except (LookupError, TypeError, ValueError):
            raise GrammarError(f"The schema's '$ref' to '{reference}' points to nothing.") from None
        return found

    def _index(self, value: Any, base: str, depth: int) -> None:
        if depth > limits.MAX_SCHEMA_NESTING:
            raise _too_deep()
        if isinstance(value, dict):
            if isinstance(name := value.get("$id", value.get("id") if not depth else None), str):
                address, _, anchor = name.partition("#")
                base = urljoin(base, address)
                self._named.setdefault(f"{base}#{anchor}" if anchor else base, value)
            if isinstance(anchor := value.get("$anchor", ""), str) and anchor:
                self._named.setdefault(f"{base}#{anchor}", value)
            self._bases[id(value)] = base
        for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self._index(part, base, depth + 1)
