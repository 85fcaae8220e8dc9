"""What we keep beside the hub's own cache: conversions, and which file each hub source led to."""

import hashlib
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from .. import convert
from ..convert.files import input_files
from ..errors import FileAccessError
from ..gguf_names import all_parts
from ..safe_files import explained, locked, replacing

logger = logging.getLogger(__name__)

_FOLDER_NAME = "llama_cpp"


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def folder_store(folder: Path, cache_dir: Path | None) -> Path:
    """Where the conversions of a local folder go."""
    if cache_dir is None:
        from huggingface_hub import constants

        cache_dir = Path(constants.HF_ASSETS_CACHE)
    return cache_dir / _FOLDER_NAME / _digest(os.fspath(folder.resolve()))


def repository_store(repo_cache: Path, commit: str) -> Path:
    """Where the conversions of one commit of a repository go."""
    return repo_cache / _FOLDER_NAME / commit


def converted(folder: Path, type_name: str, store: Path, name: str) -> Path:
    """The conversion of `folder` as it is now. `store` holds conversions of this folder alone."""
    with explained("read", folder):
        # The change time gives away an edit that kept the size and restored the modification time.
        stats = [(path.name, path.stat()) for path in input_files(folder)]
    state = _digest(convert.VERSION, [(file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats])
    path = store / f"{state}-{type_name}.gguf"
    with explained("write", store):
        if path.is_file():
            return path
        store.mkdir(parents=True, exist_ok=True)
        with locked(store / ".lock"):
            if not path.is_file():  # another process may have made it while we waited
                for stale in store.glob(f"*-{type_name}.gguf"):
                    stale.unlink()
                convert.convert(folder, path, type_name, progress=True, name=name)
    return path


@dataclass(frozen=True)
class Opened:
    commit: str
    path: Path


class Bookmark:
    """The file that a hub source last led to.

    The cached files alone cannot tell, as the choice among a repository's models needs all their names.
    """

    def __init__(self, repo_cache: Path, revision: str, wanted: str | None) -> None:
        self._repo_cache = repo_cache
        self._path = (
            repo_cache / _FOLDER_NAME / "opened" / f"{_digest(convert.VERSION, revision, wanted)}.json"
        )

    def read(self) -> Opened | None:
        """`None` unless every file of the model is still there."""
        try:
            record = json.loads(self._path.read_bytes())
            path = self._repo_cache / record["path"]
            is_whole = all(path.with_name(part).is_file() for part in all_parts(path.name))
            return Opened(record["commit"], path) if is_whole else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def write(self, opened: Opened) -> None:
        record = {"commit": opened.commit, "path": opened.path.relative_to(self._repo_cache).as_posix()}
        try:
            with explained("write", self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as partial:
                partial.write_text(json.dumps(record), encoding="utf-8")
        except FileAccessError as error:  # a shared cache may be read-only, and the model is still good
            logger.info("%s The next load will ask the hub again.", error)
