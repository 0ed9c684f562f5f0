"""Files from the Hugging Face hub, downloaded once.

The hub's cache is shared, and any program that uses a model moves its `main`. So the revision that
a name first stood for is kept here, and the name keeps that meaning.
"""

import contextlib
import pathlib
import re

import huggingface_hub
from etils import epath
from huggingface_hub import constants

from feature_extraction.common.errors import InputError, first_line
from feature_extraction.common.folders import cache_folder, write_whole

_FILE_ENDINGS = (".safetensors", ".pth", ".pt", ".bin", ".txt", ".vec", ".gz", ".zip", ".npz")
IMAGE_TEXT_WEIGHTS = "google/siglip2-base-patch16-224"
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?")


def is_hub_name(name: str) -> bool:
    """Whether it reads as owner/model[@revision]. A mistyped path must not go to the hub."""
    return bool(_NAME.fullmatch(name)) and not name.endswith(_FILE_ENDINGS)


def repository_of(name: str) -> str:
    return name.partition("@")[0]


def revision_of(file: str) -> str:
    """The commit that a result of `hub_file` comes from."""
    return pathlib.Path(file).parent.name


def hub_file(name: str, filename: str, hint: str, otherwise: str = "") -> str:
    """The local path of a file of owner/model or owner/model@revision.

    `otherwise` is the file to take if the model has no `filename`.
    """
    repository, _, revision = name.partition("@")
    wanted = list(filter(None, (filename, otherwise)))
    try:
        path = _cached(repository, revision, wanted) or _download(repository, revision, wanted)
    except Exception as error:  # The client lets its HTTP library's own errors through.
        reason = first_line(error.__cause__ or error)
        raise InputError(f"Could not download {filename} of {name} ({reason}).\n{hint}") from error
    if not revision and _kept_revision(repository) != revision_of(path):
        with contextlib.suppress(OSError):  # Without a cache, there is only the hub's own.
            _record(repository).parent.mkdir(parents=True, exist_ok=True)
            write_whole(_record(repository), revision_of(path).encode())
    return path


def cached_hub_file(name: str, filename: str) -> str | None:
    """What `hub_file` would give without a download."""
    repository, _, revision = name.partition("@")
    return _cached(repository, revision, [filename]) if is_hub_name(name) else None


def _record(repository: str) -> epath.Path:
    return cache_folder() / "revisions" / repository


def _kept_revision(repository: str) -> str:
    with contextlib.suppress(OSError):
        return _record(repository).read_text()
    return ""


def _cached(repository: str, revision: str, filenames: list[str]) -> str | None:
    """A branch or a tag is never taken from the cache unasked, because it may have moved."""
    folder = pathlib.Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    newest = sorted(
        folder.glob("snapshots/*"), key=lambda snapshot: snapshot.stat().st_mtime, reverse=True
    )
    commits = [snapshot.name for snapshot in newest]
    usable = [revision] * (revision in commits)
    if not revision:
        main = [reference.read_text() for reference in folder.glob("refs/main")]
        usable = [*filter(None, [_kept_revision(repository)]), *main, *commits]
    paths = (folder / "snapshots" / commit / name for commit in usable for name in filenames)
    # The client's own function for this takes longer to import than a photo does to name.
    return next((str(path) for path in paths if path.is_file()), None)


def _download(repository: str, revision: str, filenames: list[str]) -> str:
    from huggingface_hub.errors import RemoteEntryNotFoundError  # It imports the HTTP library.

    *first, last = filenames
    for filename in first:
        with contextlib.suppress(RemoteEntryNotFoundError):
            return huggingface_hub.hf_hub_download(repository, filename, revision=revision or None)
    return huggingface_hub.hf_hub_download(repository, last, revision=revision or None)
