"""What the names of GGUF files say: the parts of a split model, and which model a TYPE means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from .errors import ArgumentError

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_MAX_LISTED = 40
_PART = re.compile(r"(?P<stem>.*)-[0-9]{5}(?P<rest>-of-(?P<count>[0-9]{5})\.gguf)", re.IGNORECASE | re.DOTALL)
_FORMAT_START = re.compile(r"([IT]?Q|B?F|(MX|NV)?FP)[0-9]", re.IGNORECASE)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_part(name: str) -> bool:
    return _PART.fullmatch(name) is not None


def all_parts(name: str) -> list[str]:
    """The names of all the files of the model that `name` belongs to, in order."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    return [f"{part['stem']}-{n:05}{part['rest']}" for n in range(1, int(part["count"]) + 1)] or [name]


def part_names(name: str, count: int) -> list[str]:
    """The names of the parts of a model that would be called `name` if it were whole."""
    return all_parts(f"{_stem(name) if is_gguf_name(name) else name}-00001-of-{count:05}.gguf")


def _stem(name: str) -> str:
    part = _PART.fullmatch(name)
    return part["stem"] if part else name[: -len(".gguf")]


def find_models(names: Iterable[str]) -> list[str]:
    """One file for each model among `names`. Vision projectors and hidden files are no models."""
    models: dict[tuple[str, str | None], str] = {}
    for name in sorted(filter(is_gguf_name, names)):
        base = PurePosixPath(name).name.lower()
        if "mmproj" not in base and not base.startswith("."):
            part = _PART.fullmatch(name)
            models.setdefault((_stem(name), part["count"] if part else None), name)
    return list(models.values())


def choose_model(models: list[str], wanted: str | None, where: str) -> str | None:
    """The one of `models` that `wanted`, a tag or a file's name, picks; `None` if it picks none."""
    if wanted is None:
        searches = [*(_with_tag(models, tag) for tag in DEFAULT_TAGS), models]
    else:
        searches = [
            [model for model in models if wanted in all_parts(model)],
            [model for model in models if wanted.lower() in _names_of(model)],
            _with_tag(models, wanted),
        ]
    matches = next(filter(None, searches), [])
    if len(matches) > 1:
        problem = "holds several models" if wanted is None else f"holds several models that match {wanted!r}"
        raise ArgumentError(
            f"'{where}' {problem}: {listed(matches)}. Name one, as in '{where}:{matches[0]}'."
        )
    return matches[0] if matches else None


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more


def _names_of(model: str) -> set[str]:
    paths = [name.lower() for name in (*all_parts(model), _stem(model), f"{_stem(model)}.gguf")]
    return {*paths, *(PurePosixPath(path).name for path in paths)}


def _with_tag(models: list[str], tag: str) -> list[str]:
    # `_` joins the parts of a tag, so Q4_K is not in Q4_K_M. It may still come before a format's name.
    before = r"[-./ _]" if _FORMAT_START.match(tag) else r"[-./ ]"
    pattern = re.compile(rf"(^|{before}){re.escape(tag)}($|[-./ ])", re.IGNORECASE)
    return [model for model in models if pattern.search(_stem(model))]


def usual_names(repo_name: str, wanted: str | None) -> list[str]:
    """How publishers name the file for a tag, for a hub that will not list its files."""
    base = re.sub(r"[-_.]?gguf$", "", repo_name, flags=re.IGNORECASE)
    tags = DEFAULT_TAGS if wanted is None else (wanted.upper(),)
    names = [f"{base}{mark}{tag}.gguf" for tag in tags for mark in "-."]
    return list(dict.fromkeys(spelling for name in names for spelling in (name, name.lower())))
