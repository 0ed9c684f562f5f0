"""Settings that hold several names, with commas between them."""

import os
from collections.abc import Sequence

from feature_extraction.common.folders import as_path, is_remote


def split_names(names: str | Sequence[str]) -> tuple[str, ...]:
    parts = names.split(",") if isinstance(names, str) else names
    return tuple(dict.fromkeys(part.strip() for part in parts if part.strip()))


def split_paths(paths: str) -> tuple[str, ...]:
    """Splits at commas, except those that are part of an existing path."""
    pieces, joined = paths.split(","), []
    while pieces:
        ends = range(len(pieces), 1, -1)
        end = next((end for end in ends if _exists(",".join(pieces[:end]))), 1)
        joined.append(",".join(pieces[:end]))
        del pieces[:end]
    return tuple(path if _exists(path) else path.strip() for path in joined if path.strip())


def _exists(path: str) -> bool:
    if not is_remote(path):
        return os.path.exists(os.path.expanduser(path))
    is_one_url = path.count("://") == 1 and path.startswith("gs://")
    return "," in path and is_one_url and as_path(path).exists()
