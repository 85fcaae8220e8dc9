"""Opens a folder or a hub repository: picks one of its GGUFs, or converts its safetensors."""

import logging
from collections.abc import Collection
from pathlib import Path

from ..convert import DEFAULT_TYPE, files
from ..errors import ADAPTER_WAY_OUT, DownloadError, ModelNotFoundError, UnsupportedError
from ..gguf_names import all_parts, choose_model, find_models, is_gguf_name, listed, usual_names
from ..quantizing.file_types import TYPE_NAMES, check_type, is_type_name
from ..safe_files import explained
from .cache import Bookmark, Opened, converted, folder_store, repository_store
from .hub import RECHECK_SECONDS, HubUnreachableError, Listing, Repository

logger = logging.getLogger(__name__)

_CHECKPOINT_NAMES = (*files.SMALL_FILES, files.WEIGHTS)


def open_folder(folder: Path, wanted: str | None, cache_dir: Path | None) -> Path:
    with explained("read", folder):
        names = [path.name for path in folder.iterdir()]
        if wanted in names and not is_gguf_name(wanted) and (folder / wanted).is_file():
            return folder / wanted  # a GGUF needs no extension
        # Large models are published with a subfolder for each type. Beside safetensors, one is another model.
        if not files.has_weights(names):
            names += [path.relative_to(folder).as_posix() for path in folder.glob("[!.]*/*.[gG][gG][uU][fF]")]
        names = [name for name in names if not (is_gguf_name(name) and (folder / name).is_dir())]
    if chosen := _choose_gguf(names, wanted, str(folder)):
        return folder / chosen
    store = folder_store(folder, cache_dir)
    return converted(folder, check_type(wanted or DEFAULT_TYPE), store, folder.resolve().name)


def open_repository(repository: Repository, wanted: str | None, follow_branch: bool) -> Path:
    """A source that was opened before needs no network, unless `follow_branch` asks what is new."""
    is_file_name = wanted is not None and is_gguf_name(wanted)
    bookmark = Bookmark(
        repository.cache, repository.revision, wanted if is_file_name else wanted and wanted.upper()
    )
    if known := bookmark.read():
        if repository.is_pinned or not follow_branch:
            return known.path
        repository.timeout = RECHECK_SECONDS
    try:
        listing = _list_for(repository, wanted)
    except HubUnreachableError as error:
        logger.info("Using the cached '%s', as the hub cannot be reached: %s", repository.id, error.__cause__)
        return known.path if known else _open_cached(repository, wanted, error)
    if known and known.commit == listing.commit:
        return known.path
    path = _open_listed(repository, listing, wanted)
    bookmark.write(Opened(listing.commit, path))
    return path


def fetch_checkpoint(repository: Repository, *, progress: bool) -> Path:
    """A folder with all that a conversion reads."""
    try:
        listing = repository.listing(_CHECKPOINT_NAMES)
    except HubUnreachableError:
        cached = repository.cached_listing()
        if cached is None or not _is_whole_checkpoint(repository, cached):
            raise
        return repository.snapshot(cached.commit)
    _require_weights(listing.names, repository.id, "safetensors to convert")
    return _download_checkpoint(repository, listing, progress=progress)


def _choose_gguf(names: Collection[str], wanted: str | None, where: str) -> str | None:
    """The GGUF to open, or `None` if there are safetensors to convert instead."""
    models = find_models(names)
    if chosen := choose_model(models, wanted, where):
        return chosen
    can_convert = files.has_weights(names)
    if models and not (can_convert and is_type_name(str(wanted))):
        also = f" Its safetensors convert to {', '.join(TYPE_NAMES)}." if can_convert else ""
        raise ModelNotFoundError(
            f"'{where}' has no model that matches {wanted!r}. It has: {listed(models)}.{also}"
        )
    _require_weights(names, where, "GGUF model and no safetensors")
    return None


def _require_weights(names: Collection[str], where: str, what: str) -> None:
    if files.has_weights(names):
        return
    if files.ADAPTER_CONFIG in names or files.ADAPTER_WEIGHTS in names:
        raise ModelNotFoundError(f"'{where}' holds a PEFT adapter, not a model. {ADAPTER_WAY_OUT}")
    if others := sorted(name for name in names if name.endswith(".safetensors")):
        raise ModelNotFoundError(
            f"'{where}' has {listed(others)}, but neither {files.WEIGHTS} nor {files.WEIGHTS_INDEX}."
        )
    if any(name.endswith((".bin", ".pt", ".pth")) for name in names) and files.CONFIG in names:
        raise UnsupportedError(
            f"'{where}' has its weights only as PyTorch pickles, which can run code and are not read. "
            "Use a safetensors or GGUF copy of the model."
        )
    raise ModelNotFoundError(f"'{where}' has no {what}.")


def _list_for(repository: Repository, wanted: str | None) -> Listing:
    if wanted is not None and is_gguf_name(wanted):
        found = repository.probe([wanted]) if _is_plain_path(wanted) else None
        return found or repository.listing([])  # the name may be in another case, or in a subfolder
    name = repository.id.partition("/")[2]
    guesses = usual_names(name, wanted) if "gguf" in name.lower() and _is_plain_path(wanted or name) else []
    return repository.listing([*guesses, *_CHECKPOINT_NAMES])


def _is_plain_path(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/"))


def _open_listed(repository: Repository, listing: Listing, wanted: str | None) -> Path:
    if chosen := _choose_gguf(listing.names, wanted, repository.id):
        parts = all_parts(chosen)
        if listing.is_complete and (missing := sorted(set(parts) - set(listing.names))):
            raise ModelNotFoundError(f"'{repository.id}' lacks a part of the model: {listed(missing)}.")
        repository.download(parts, listing.commit, progress=True)
        return repository.snapshot(listing.commit) / parts[0]
    type_name = check_type(wanted or DEFAULT_TYPE)
    _download_checkpoint(repository, listing, progress=True)
    return _converted(repository, listing.commit, type_name)


def _converted(repository: Repository, commit: str, type_name: str) -> Path:
    store = repository_store(repository.cache, commit)
    return converted(repository.snapshot(commit), type_name, store, repository.id.partition("/")[2])


def _download_checkpoint(repository: Repository, listing: Listing, *, progress: bool) -> Path:
    from ..convert.config import read_config

    folder = repository.snapshot(listing.commit)
    repository.download([files.CONFIG], listing.commit, progress=False)
    read_config(folder)
    # The weights come last, so that a cache that has them has the rest.
    repository.download(filter(files.is_small_file, listing.names), listing.commit, progress=False)
    weights = [files.WEIGHTS] if files.WEIGHTS in listing.names else files.weight_files(folder)
    repository.download(weights, listing.commit, progress=progress)
    return folder


def _is_whole_checkpoint(repository: Repository, cached: Listing) -> bool:
    return set(cached.names) >= {files.CONFIG, *files.weight_files(repository.snapshot(cached.commit))}


def _open_cached(repository: Repository, wanted: str | None, unreachable: DownloadError) -> Path:
    """Make do with what is downloaded. The hub may offer a better choice, so this leaves no bookmark."""
    if cached := repository.cached_listing():
        if chosen := choose_model(find_models(cached.names), wanted, repository.id):
            if set(cached.names) >= set(all_parts(chosen)):
                return repository.snapshot(cached.commit) / chosen
        elif _is_whole_checkpoint(repository, cached):
            return _converted(repository, cached.commit, check_type(wanted or DEFAULT_TYPE))
    raise unreachable
