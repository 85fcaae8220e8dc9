"""What a snapshot's headers offer, and how two snapshots differ."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from .snapshot import Snapshot, differing, listed

_COMMENT_OR_DIRECTIVE = re.compile(r"/\*.*?\*/|//[^\n]*|^[ \t]*#[^\n]*", re.DOTALL | re.MULTILINE)
_FUNCTION = re.compile(r"([\w\s*]*?)\b(ggml_\w+)\s*\((?!\s*\*)(.*)\)\s*", re.DOTALL)
_STRUCT = re.compile(r"\bstruct\s+(ggml_\w+)\s*\{([^{}]*)\}")

_TYPEDEF = re.compile(r"\btypedef\s+(?!struct|enum)([^;{}]*?)\b(ggml_\w+)\s*;")
_DEFINE = re.compile(r"^#\s*define[ \t]+(GGML_\w+)[ \t]+([^\r\n/]*[^\s/])", re.MULTILINE)


class Change(NamedTuple):
    added: list[str]
    removed: list[str]
    changed: list[str]

    @classmethod
    def between(cls, old: Mapping[str, object], new: Mapping[str, object]) -> "Change":
        names = differing(old, new)
        return cls(
            [name for name in names if name not in old],
            [name for name in names if name not in new],
            [name for name in names if name in old and name in new],
        )


def _surface(snapshot: Snapshot) -> dict[str, dict[str, object]]:
    """For each kind of public name, what each one is declared as."""
    headers = [snapshot.text(name) for name in snapshot.files if re.fullmatch(r"include/.*\.h", name)]
    code = _COMMENT_OR_DIRECTIVE.sub(" ", "\n".join(headers))
    functions: dict[str, object] = {}
    ops: dict[str, object] = {}
    for statement in re.split(r"[;{}]", code):
        if match := _FUNCTION.fullmatch(statement):
            result, name, parameters = match.groups()
            kinds = re.sub(r"(?<=[\w*])(\s+|(?<=\*))\w+\s*(?=,|$)", "", parameters)  # without the names
            signature = re.findall(r"\w+|\S", f"{result}({kinds})")
            # An op is a function that adds a tensor to a graph.
            (ops if signature[-3:] == ["ggml_id", "*", ")"] else functions)[name] = signature
    constants: dict[str, object] = dict(_DEFINE.findall("\n".join(headers)))
    for body in re.findall(r"\benum\b[^{};]*\{([^{}]*)\}", code):
        base, step = "0", -1
        for name, value in re.findall(r"(\w+)\s*(?:=([^,]*))?", body):
            base, step = (value.strip(), 0) if value else (base, step + 1)
            constants[name] = base, step
    formats = {name: constants.pop(name) for name in list(constants) if name.startswith("GGML_TYPE_")}
    formats.pop("GGML_TYPE_COUNT", None)
    types = [*_STRUCT.findall(code), *((name, kind) for kind, name in _TYPEDEF.findall(code))]
    return {
        "functions": functions,
        "ops": ops,
        "formats": {name.removeprefix("GGML_TYPE_"): value for name, value in formats.items()},
        "types": {name: parts.split() for name, parts in types},
        "constants": constants,
    }


def public_changes(old: Snapshot, new: Snapshot) -> dict[str, Change]:
    before, after = _surface(old), _surface(new)
    return {kind: Change.between(before[kind], after[kind]) for kind in before}


def breaks(old: Snapshot, new: Snapshot, client_code: str) -> list[str]:
    """The names that the client uses, and that the new headers lack or declare otherwise."""
    used = set(re.findall(r"\w+", client_code))
    return [
        name
        for kind, change in public_changes(old, new).items()
        for name in change.removed + change.changed
        if (f"GGML_TYPE_{name}" if kind == "formats" else name) in used
    ]


def report(old: Snapshot, new: Snapshot) -> str:
    lines = [f"{old} -> {new}"]
    for kind, change in {"files": Change.between(old.files, new.files), **public_changes(old, new)}.items():
        lines.append(f"{kind.capitalize()}:" + ("" if any(change) else " the same"))
        lines += [f"  {sign} {name}" for sign, names in zip("+-~", change, strict=True) for name in names]
    return "\n".join(lines)


def changelog_line(old: Snapshot, new: Snapshot) -> str:
    sentences = [
        f"{verb.capitalize()} {kind}: {listed([f'`{name}`' for name in names], most=30)}."
        for kind, change in public_changes(old, new).items()
        for verb, names in change._asdict().items()
        if names
    ]
    details = " ".join(sentences) or "Its interface is the same."
    return f"- Move the engine from {old.version} to {new.version}. {details}"
