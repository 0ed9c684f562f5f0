"""Files from the Hugging Face hub. Its client resolves the names, and keeps what it downloads."""

import contextlib
import logging
import pathlib
import re
from collections.abc import Sequence

import huggingface_hub

from feature_extraction.common.errors import InputError, first_line

_LOG = logging.getLogger(__name__)
_WEIGHTS_ENDINGS = (".safetensors", ".pth", ".pt", ".bin", ".json")
_FILE_ENDINGS = (*_WEIGHTS_ENDINGS, ".txt", ".vec", ".gz", ".zip", ".npz")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
IMAGE_TEXT_WEIGHTS = "google/siglip2-base-patch16-224"
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


class NoSuchFileError(InputError):
    """The hub has the model, and the model lacks the file."""


def is_hub_name(name: str) -> bool:
    """Says whether it reads as owner/model[@revision]. A mistyped path must not go to the hub."""
    return bool(_NAME.fullmatch(name)) and not name.endswith(_FILE_ENDINGS)


def repository_of(name: str) -> str:
    return name.partition("@")[0]


def revision_of(file: str) -> str:
    """Returns the commit that a result of `hub_file` comes from."""
    return pathlib.Path(file).parent.name


def hub_file(name: str, filenames: Sequence[str], hint: str) -> str:
    """Returns the local path of the first of the files that owner/model[@revision] has."""
    from huggingface_hub import errors  # It imports the HTTP library.

    repository, _, revision = name.partition("@")
    for filename in filenames:
        if _COMMIT.fullmatch(revision) and _is_known_absent(name, filename):
            continue
        try:
            return huggingface_hub.hf_hub_download(repository, filename, revision=revision or None)
        except errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:  # The client lets its HTTP library's own errors through.
            if filename != filenames[-1] and _is_known_absent(name, filename):
                continue
            if isinstance(error, errors.GatedRepoError):
                raise InputError(
                    f"{repository} is gated. Accept its licence on its page of the Hugging Face "
                    f"hub, and then {_LOG_IN}."
                ) from error
            if isinstance(error, errors.RepositoryNotFoundError):
                hint = f"If the model is private, {_LOG_IN}. {hint}"
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            if is_offline and (path := _nearest_cached_file(name, filenames)):
                return path
            reason = first_line(error.__cause__ or error)
            message = f"Could not download {filename} of {name} ({reason}).\n{hint}"
            raise InputError(message) from error
    raise NoSuchFileError(f"{name} has no {' or '.join(filenames)}.\n{hint}")


def cached_hub_file(name: str, filename: str) -> str | None:
    """Returns the file that the name last stood for, without asking the hub."""
    path = _look_up(name, filename) if is_hub_name(name) else None
    return path if isinstance(path, str) else None


def _is_known_absent(name: str, filename: str) -> bool:
    return _look_up(name, filename) is huggingface_hub._CACHED_NO_EXIST


def _look_up(name: str, filename: str) -> object:
    repository, _, revision = name.partition("@")
    return huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision or None)


def _nearest_cached_file(name: str, filenames: Sequence[str]) -> str | None:
    """Returns the nearest cached file when the hub is out of reach, and says which that is."""
    repository, _, wanted = name.partition("@")
    snapshots = []
    with contextlib.suppress(huggingface_hub.errors.CacheNotFound, OSError):
        cached = huggingface_hub.scan_cache_dir().repos
        snapshots = [s for repo in cached if repo.repo_id == repository for s in repo.revisions]
    # A commit that no branch names is most likely an earlier main.
    snapshots.sort(key=lambda s: ("main" not in s.refs, bool(s.refs), -s.last_modified))
    for snapshot in snapshots:
        if wanted not in ("", snapshot.commit_hash, *snapshot.refs):
            continue
        for path in (snapshot.snapshot_path / filename for filename in filenames):
            if path.is_file():
                _LOG.warning(
                    "The hub cannot be reached, so %s is taken from the cache: %s of commit %s. "
                    "Online, the name may mean another file.",
                    *(name, path.name, " ".join([snapshot.commit_hash, *sorted(snapshot.refs)])),
                )
                return str(path)
    return None
