"""Files from the Hugging Face hub, downloaded once."""

import re

import huggingface_hub
from huggingface_hub.errors import RemoteEntryNotFoundError

from feature_extraction.errors import InputError, first_line

_FILE_ENDINGS = (".safetensors", ".pth", ".pt", ".bin", ".txt", ".vec", ".gz", ".zip", ".npz")


def is_hub_name(name: str) -> bool:
    """Whether `name` reads as owner/model, so that a mistyped path is not sent to the hub."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not name.endswith(_FILE_ENDINGS)


def hub_file(repository: str, filename: str, cure: str, otherwise: str = "") -> str:
    """The local path of a hub file. A cached copy is used as it is, so it never changes unasked.

    `otherwise` is the file to take if the repository has no `filename`.
    """
    try:
        for name in filter(None, (filename, otherwise)):
            if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, name), str):
                return cached
        try:
            return huggingface_hub.hf_hub_download(repository, filename)
        except RemoteEntryNotFoundError:
            if not otherwise:
                raise
        return huggingface_hub.hf_hub_download(repository, otherwise)
    except Exception as error:  # The client lets its HTTP library's own errors through.
        reason = first_line(error.__cause__ or error)
        raise InputError(
            f"Could not download {filename} of {repository} ({reason}).\n{cure}"
        ) from error
