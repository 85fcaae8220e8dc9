"""The files of `Llama.from_pretrained`, which are named by patterns."""

import os
import shutil
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from .. import arguments, sources
from ..errors import ArgumentError
from ..gguf_names import all_parts, find_models, is_gguf_name, listed, usual_names
from ..safe_files import explained, path_text, replacing
from ..sources.hub import HubUnreachableError, Listing, Repository
from .opening import NoSuchModelError


def fetch(
    repo_id: str,
    filename: str | None,
    additional_files: Sequence[str] | None,
    local_dir: str | os.PathLike[str] | None,
    cache_dir: str | os.PathLike[str] | None,
    revision: str | None,
    token: str | None,
) -> Path:
    """The model's path. Its parts come with it, whether or not `additional_files` names them."""
    cache = sources.check_options(revision, token, cache_dir)
    repository = Repository(arguments.text("repo_id", repo_id), revision, token, cache)
    folder = None if local_dir is None else Path(path_text(local_dir, "local_dir"))
    if filename is not None and set(arguments.text("filename", filename)) & set("*?["):
        listing = _listing(repository, filename)
        filename = _only(find_models(_matches(listing, filename)), filename, repo_id, listing)
    source = repo_id if filename is None else f"{repo_id}:{filename}"
    path = sources.resolve(source, revision=revision, token=token, cache_dir=cache_dir)
    files = [path.with_name(name) for name in all_parts(path.name)]
    for pattern in additional_files or ():
        listing = _listing(repository, arguments.text("A name in additional_files", pattern))
        name = _only(_matches(listing, pattern), pattern, repo_id, listing)
        repository.download([name], listing.commit, progress=True)
        files.append(repository.snapshot(listing.commit) / name)
    if folder is None:
        return path
    return next(iter([_copy(file, folder / _name_in(repository, file)) for file in files]))


def _listing(repository: Repository, pattern: str) -> Listing:
    tag = pattern.removesuffix("gguf").strip("*.-_")
    guesses = usual_names(repository.id.partition("/")[2], tag or None) if "*" in pattern else [pattern]
    try:
        return repository.listing(name for name in guesses if not set(name) & set("*?["))
    except HubUnreachableError:
        cached = repository.cached_listing()
        if cached is None or not _matches(cached, pattern):
            raise
        return cached


def _matches(listing: Listing, pattern: str) -> list[str]:
    exact = [name for name in listing.names if fnmatchcase(name, pattern)]
    return exact or [name for name in listing.names if fnmatchcase(name.lower(), pattern.lower())]


def _only(matches: list[str], pattern: str, repo_id: str, listing: Listing) -> str:
    if not matches:
        names = sorted(filter(is_gguf_name, listing.names)) or sorted(listing.names)
        raise NoSuchModelError(f"No file of '{repo_id}' matches {pattern!r}. It has: {listed(names)}.")
    if len(matches) > 1:
        raise ArgumentError(f"Several files of '{repo_id}' match {pattern!r}: {listed(matches)}. Name one.")
    return matches[0]


def _name_in(repository: Repository, file: Path) -> Path:
    snapshots = repository.snapshot("")
    return Path(*file.relative_to(snapshots).parts[1:] if file.is_relative_to(snapshots) else [file.name])


def _copy(source: Path, target: Path) -> Path:
    with explained("write", target):
        status = source.stat()
        if target.exists():
            found = target.stat()
            if found.st_size == status.st_size and found.st_mtime >= status.st_mtime:
                return target
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial:
            shutil.copyfile(source, partial)
    return target
