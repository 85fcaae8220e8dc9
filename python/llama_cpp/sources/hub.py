"""A repository on the hub: its files' names, their download, and its failures in our words."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path

from ..errors import DownloadError, LlamaError, ModelNotFoundError
from ..safe_files import explained, locked, replacing

# How long a cached model waits to hear whether its branch has moved.
RECHECK_SECONDS = 3.0
_COMMIT = re.compile("[0-9a-f]{40}")
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class HubUnreachableError(DownloadError):
    """The hub gave no answer about the repository, so a cached copy may stand in."""


@dataclass(frozen=True)
class Listing:
    commit: str
    names: list[str]
    is_complete: bool = True  # false if the hub would not list, and `names` are those that we asked for


class Repository:
    """The client library is slow to import, so only the methods that use the network import it."""

    def __init__(self, repo_id: str, revision: str | None, token: str | bool | None, cache_dir: Path | None):
        from huggingface_hub import constants

        self.id, self.revision, self._token = repo_id, revision or "main", None if token == "" else token
        self.timeout: float = constants.HF_HUB_ETAG_TIMEOUT
        self._cache_dir = (cache_dir or Path(constants.HF_HUB_CACHE)).resolve()
        self.cache = self._cache_dir / f"models--{repo_id.replace('/', '--')}"
        self._ref = self.cache / "refs" / self.revision

    @property
    def is_pinned(self) -> bool:
        return _COMMIT.fullmatch(self.revision) is not None

    def snapshot(self, commit: str) -> Path:
        return self.cache / "snapshots" / commit

    def _cached_commit(self) -> str | None:
        try:
            return self.revision if self.is_pinned else self._ref.read_text().strip()
        except (OSError, ValueError):
            return None

    def cached_listing(self) -> Listing | None:
        """The files of this revision that any program has downloaded."""
        if (commit := self._cached_commit()) is None:
            return None
        try:
            folder = self.snapshot(commit)
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        except (OSError, ValueError):
            return None
        return Listing(commit, names) if names else None

    def listing(self, usual_names: Iterable[str]) -> Listing:
        """All the files; or from a mirror that will not list them, those of `usual_names` that it has."""
        from huggingface_hub import HfApi, errors

        with self._explained():
            try:
                info = HfApi().model_info(
                    self.id, revision=self.revision, timeout=self.timeout, token=self._token
                )
                if not info.sha or info.siblings is None:
                    raise ValueError("its answer has no list of files")
                return Listing(info.sha, [file.rfilename for file in info.siblings])
            except (errors.RevisionNotFoundError, errors.HFValidationError):
                raise
            except (errors.HfHubHTTPError, ValueError, LookupError, TypeError):  # the others: not its JSON
                if found := self.probe(usual_names):
                    return found
                raise

    def probe(self, names: Iterable[str]) -> Listing | None:
        """Those of `names` that the repository has, asked for one by one."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        found, commit = [], None
        with self._explained():
            for name in names:
                url = hf_hub_url(self.id, name, revision=self.revision)
                try:
                    commit = get_hf_file_metadata(url, token=self._token, timeout=self.timeout).commit_hash
                    found.append(name)
                except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
                    raise
                except errors.HfHubHTTPError as error:
                    if _status(error) not in _REFUSALS:
                        raise
        return Listing(commit, found, is_complete=False) if commit else None

    def download(self, names: Iterable[str], commit: str, *, progress: bool) -> None:
        """Bring the files into `snapshot(commit)`, wherever the branch points by now."""
        self._remove_leftovers()
        for name in names:
            path = self.snapshot(commit) / name
            with self._explained(name), _progress_bars(progress):
                if path.is_file():
                    continue
                self._fetch(name, commit)
                if not path.is_file():
                    raise DownloadError(f"'{self.id}' changed while it was being downloaded. Try again.")
                self._note_branch(commit)

    def _fetch(self, name: str, commit: str) -> None:
        from huggingface_hub import hf_hub_download

        fetch = partial(hf_hub_download, self.id, name, token=self._token, cache_dir=self._cache_dir)
        try:
            fetch(revision=commit)
        except Exception as error:
            if self.is_pinned or _status(_answer(error)) not in _REFUSALS:
                raise
            fetch(revision=self.revision)  # some mirrors know branches alone

    def _note_branch(self, commit: str) -> None:
        """The client does this only for a download by branch, and offline use needs it."""
        if not self.is_pinned and self._cached_commit() != commit:
            self._ref.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._ref) as ref:
                ref.write_text(commit)

    def _remove_leftovers(self) -> None:
        """The client gives each attempt a new temporary file, which stays if its process is killed."""
        for leftover in self.cache.glob("blobs/*.*.incomplete"):
            lock = self._cache_dir / ".locks" / self.cache.name / f"{leftover.name.partition('.')[0]}.lock"
            with suppress(OSError), locked(lock, wait=False):  # a live download holds this lock
                leftover.unlink()

    @contextmanager
    def _explained(self, name: str | None = None) -> Iterator[None]:
        try:
            yield
        except LlamaError:
            raise
        except Exception as error:  # the client's HTTP library, and so its errors, differ between versions
            if type(error).__module__ == "builtins" and getattr(error, "errno", None) and name:
                with explained("write", self.snapshot("").parent):
                    raise
            raise self._translate(error, name) from error

    def _translate(self, error: BaseException, name: str | None) -> LlamaError:
        from huggingface_hub import constants, errors

        error = _answer(error)
        status = _status(error)
        sign_in = "pass token=..., set HF_TOKEN or run 'hf auth login'"
        if isinstance(error, errors.GatedRepoError):
            return DownloadError(
                f"'{self.id}' is gated. Ask for access at {constants.ENDPOINT}/{self.id}, and then {sign_in}."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return ModelNotFoundError(f"'{self.id}' has no revision {self.revision!r}.")
        # Without the hub's error code, a refusal does not tell a wrong revision from a wrong repository.
        if self.revision != "main" and not name and status in _REFUSALS and not _has_error_code(error):
            return (ModelNotFoundError if status == HTTPStatus.NOT_FOUND else DownloadError)(
                f"{constants.ENDPOINT} gives no model for revision {self.revision!r} of '{self.id}' "
                f"({_reason(error)}). Check the revision, then the name. If it is private, {sign_in}. "
                f"If it has a GGUF, name it: '{self.id}:FILE.gguf'."
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return ModelNotFoundError(
                f"'{self.id}' is neither a local path nor a repository on the hub. "
                f"If it is private, {sign_in}."
            )
        if status == HTTPStatus.UNAUTHORIZED:
            return DownloadError(
                f"The hub did not accept the token for '{self.id}'. With a valid one, {sign_in}."
            )
        if name and status == HTTPStatus.NOT_FOUND:
            return ModelNotFoundError(f"'{self.id}' lacks the file '{name}' at revision {self.revision!r}.")
        if name:
            return DownloadError(f"Could not download '{name}' from '{self.id}': {_reason(error)}.")
        if status in _REFUSALS:
            return (ModelNotFoundError if status == HTTPStatus.NOT_FOUND else DownloadError)(
                f"'{self.id}' is not a local path, and {constants.ENDPOINT} neither lists it "
                f"({_reason(error)}) nor serves a model by a usual name. "
                f"If it has a GGUF, name it: '{self.id}:FILE.gguf'."
            )
        return HubUnreachableError(
            f"'{self.id}' is not a local path, the model is not in the cache at '{self._cache_dir}', and "
            f"{constants.ENDPOINT} could not be reached: {_reason(error)}."
        )


def _answer(error: BaseException) -> BaseException:
    """The client reports some of the hub's answers as a file that is missing from the cache."""
    from huggingface_hub import errors

    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _has_error_code(error: BaseException) -> bool:
    return "X-Error-Code" in getattr(getattr(error, "response", None), "headers", ())


def _reason(error: BaseException) -> str:
    if status := _status(error):
        return f"HTTP {status}"
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if shown or are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()
