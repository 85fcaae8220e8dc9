"""Adds and removes one line under "Unreleased", and leaves every other byte as it is."""

import re
from pathlib import Path

_SECTION = re.compile(r"^\ufeff?## +\[?unreleased\b.*\n?(?:[ \t]*\r?\n)*", re.IGNORECASE | re.MULTILINE)


def _read(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""


def _write(path: Path, text: str, scratch: Path) -> None:
    partial = scratch / path.name
    partial.write_bytes(text.encode(errors="surrogateescape"))
    partial.replace(path)


def insertion(path: Path, line: str) -> str:
    """The text to add: the line, and a heading if the file lacks one."""
    text = _read(path)
    section = _SECTION.search(text)
    if not section:
        block = f"## Unreleased\n\n{line}\n\n"
    else:
        block = f"{line}\n\n" if text[section.end() :].startswith("#") else f"{line}\n"
    if text[: _place(text)][-1:] not in ("", "\n"):
        block = f"\n{block}"
    return block.replace("\n", "\r\n") if "\r\n" in text else block


def _place(text: str) -> int:
    if section := _SECTION.search(text):
        return section.end()
    release = re.search(r"^## ", text, re.MULTILINE)
    return release.start() if release else len(text)


def _section_end(text: str) -> int:
    release = re.compile(r"^## ", re.MULTILINE).search(text, _place(text))
    return release.start() if release else len(text)


def add(path: Path, block: str, scratch: Path) -> None:
    """Unless it is the newest entry already."""
    text = _read(path)
    if not text.startswith(block.strip().splitlines()[-1], _place(text)):
        _write(path, text[: _place(text)] + block + text[_place(text) :], scratch)


def remove(path: Path, block: str, scratch: Path) -> None:
    """Unless it has been released."""
    text = _read(path)
    if text == block:
        path.unlink()
    elif block in text[: _section_end(text)]:
        _write(path, text.replace(block, "", 1), scratch)
