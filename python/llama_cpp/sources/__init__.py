"""From a model source (a GGUF, a folder or a hub id, the last two with `:TYPE`) to a GGUF on disk."""

import errno
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import ArgumentError, ArgumentTypeError, ModelFileError, ModelNotFoundError, UnsupportedError
from ..gguf_names import all_parts, is_gguf_name, is_part
from ..quantizing.file_types import check_type
from ..safe_files import check_output, explained, path_text

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_REVISION = re.compile(r"(?!/)(?!.*\.\.)[^\s\0]+")
_MAX_LINKS = 40  # as in Linux


class _Source(NamedTuple):
    place: Path | str  # a path that exists, or a hub id
    wanted: str | None = None


def resolve(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    default_type: str | None = None,
) -> Path:
    """The path of the source's GGUF, downloaded and converted first if need be.

    `default_type` stands in for the `:TYPE` that a folder or hub id lacks.
    """
    cache = check_options(revision, token, cache_dir)
    place, wanted = _parse(source)
    if isinstance(place, str) or place.is_dir():
        from . import choice

        wanted = wanted or default_type
        if isinstance(place, str):
            from .hub import Repository

            return choice.open_repository(Repository(place, revision, token, cache), wanted, bool(revision))
        place = choice.open_folder(place, wanted, cache)
    elif place.suffix == ".safetensors":
        raise ModelFileError(
            f"'{place}' holds weights alone. Give its folder, '{place.parent}', as the model."
        )
    with explained("read", place):
        return _beside_its_parts(place)


def local_gguf(path: Path) -> Path:
    """As `resolve`, where nothing but a GGUF file will do."""
    if not _exists(path):
        raise ModelNotFoundError(f"The file '{path}' does not exist.")
    with explained("read", path):
        if path.is_dir() or path.suffix == ".safetensors":
            raise ModelFileError(
                f"'{path}' is not a GGUF file. 'llama-cpp convert' makes one of safetensors."
            )
        return _beside_its_parts(path)


def convert_source(
    source: str | os.PathLike[str],
    output: Path,
    type_name: str | None = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> None:
    """Convert a folder or a hub repository of safetensors. The type may also come as the source's `:TYPE`."""
    from ..convert import DEFAULT_TYPE, convert
    from .choice import fetch_checkpoint
    from .hub import Repository

    cache = check_options(revision, token, cache_dir)
    place, wanted = _parse(source)
    types = {check_type(name) for name in (type_name, wanted) if name is not None} or {DEFAULT_TYPE}
    if len(types) > 1:
        raise ArgumentError(f"The source asks for {wanted}, but the type is {type_name}. Give one of them.")
    check_output(output)
    if isinstance(place, str):
        folder = fetch_checkpoint(Repository(place, revision, token, cache), progress=progress)
        convert(folder, output, types.pop(), progress=progress, name=place.partition("/")[2])
    elif place.is_dir():
        convert(place, output, types.pop(), progress=progress)
    else:
        raise UnsupportedError(
            f"'{place}' is a file. Only a folder or repository of safetensors is converted."
        )


def check_options(revision: object, token: object, cache_dir: object) -> Path | None:
    if not isinstance(revision, str | None):
        raise ArgumentTypeError(f"revision must be a string, not {type(revision).__name__}.")
    if revision is not None and not _REVISION.fullmatch(revision):
        raise ArgumentError(f"revision must name a branch, a tag or a commit, not {revision!r}.")
    if not isinstance(token, str | bool | None):
        raise ArgumentTypeError(f"token must be a string, not {type(token).__name__}.")
    # The HTTP library's own complaint would show the token.
    if isinstance(token, str) and not re.fullmatch("[!-~]*", token):
        raise ArgumentError("token must be printable ASCII without spaces or line ends.")
    return None if cache_dir is None else Path(path_text(cache_dir, "cache_dir"))


def _exists(path: Path) -> bool:
    with explained("read", path):
        try:
            if path.is_symlink() and not path.exists():
                raise ModelNotFoundError(f"'{path}' is a link to '{path.readlink()}', which does not exist.")
            return path.exists()
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            return False


def _parse(source: object) -> _Source:
    text = path_text(source, "The model source")
    if _exists(Path(text)):
        return _Source(Path(text))
    head, _, wanted = text.rpartition(":")
    if not head:
        head, wanted = text, ""
    elif _exists(Path(head)):
        if not Path(head).is_dir():
            raise ArgumentError(
                f"'{head}' is a file, so it takes no ':{wanted}'. That is for a folder or hub id."
            )
        return _Source(Path(head), wanted or None)
    if is_gguf_name(head) and not wanted:
        raise ModelNotFoundError(f"The file '{head}' does not exist.")
    if not _HUB_ID.fullmatch(head):
        raise ModelNotFoundError(f"'{text}' is neither a file, a folder nor a hub id of the form owner/name.")
    return _Source(head, wanted or None)


def _beside_its_parts(path: Path) -> Path:
    """The name under which a split model's other parts are found, among the links that lead to the file.

    It may be any of them: a user's link has a name of its own, and the hub cache's files have hashes.
    """
    chain = [path]
    while chain[-1].is_symlink() and len(chain) <= _MAX_LINKS:
        chain.append(chain[-1].parent / chain[-1].readlink())
    parts = [link for link in chain if is_part(link.name)]
    whole = (link for link in parts if all(link.with_name(name).exists() for name in all_parts(link.name)))
    return next(whole, parts[0] if parts else path)
