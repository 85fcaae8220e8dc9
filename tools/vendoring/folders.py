"""Tells the engine's files in a folder from what builds and editors leave among them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from .snapshot import MANIFEST, Snapshot

_STRAY = re.compile(r"\.git|\.DS_Store|__pycache__|\.cache|.*\.sw.|.*~|\.#.*|#.*#")


def walk(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Each file or link, and whether it is a stray. A stray folder comes as one."""
    for path in sorted(folder.iterdir()):
        is_build = os.path.exists(path / "CMakeCache.txt") and not (path / "CMakeLists.txt").exists()  # noqa: PTH110
        is_stray = is_build or bool(_STRAY.fullmatch(path.name))
        if path.is_dir() and not path.is_symlink() and not is_stray:
            yield from walk(path)
        else:
            yield path, is_stray


def _walk_own(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Our own tree is trusted, so what a snapshot may not hold is only a stray here."""
    for path, is_stray in walk(folder) if folder.exists() else ():
        yield path, is_stray or path.is_symlink() or not path.is_file() or path == folder / MANIFEST


def read_own(folder: Path) -> Snapshot:
    paths = [path for path, is_stray in _walk_own(folder) if not is_stray]
    return Snapshot(f"'{folder}'", {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})


def move_strays(source: Path, target: Path) -> None:
    for path, is_stray in list(_walk_own(source)):
        place = target / path.relative_to(source)
        if is_stray and not os.path.lexists(place):
            place.parent.mkdir(parents=True, exist_ok=True)
            path.rename(place)
