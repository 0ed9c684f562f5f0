"""Opens a `tokenizer.json`, so that it pads and cuts nothing."""

import functools
import os
from concurrent.futures import Future
from typing import Any

import tokenizers

from feature_extraction.common.background import in_background
from feature_extraction.common.errors import first_line


def open_tokenizer(file: str) -> Any:
    """Returns the tokenizer. The library may be older than 1.0, as Transformers requires."""
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(file)
    except Exception as error:  # The earlier versions raise no narrower class.
        raise ValueError(first_line(error)) from error
    if not hasattr(tokenizer, "compile"):
        tokenizer.no_padding()
        return tokenizer
    tokenizer.padding = None
    return tokenizer.compile()


def start_tokenizer(file: str) -> Future[Any]:
    """Starts to open the tokenizer in a thread, and only once. SigLIP 2's takes two seconds."""
    return _started(file, os.stat(file).st_ctime_ns)


@functools.lru_cache(maxsize=1)
def _started(file: str, change_time: int) -> Future[Any]:
    return in_background(open_tokenizer, file)
