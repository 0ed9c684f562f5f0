"""Opens a `tokenizer.json`, so that it pads and cuts nothing."""

from typing import Any

import tokenizers

from feature_extraction.common.errors import first_line


def open_tokenizer(file: str) -> Any:
    """Versions before 1.0 work too, because Transformers, which many users have, needs one."""
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(file)
    except Exception as error:  # The earlier versions raise no narrower class.
        raise ValueError(first_line(error)) from error
    if not hasattr(tokenizer, "compile"):
        tokenizer.no_padding()
        return tokenizer
    tokenizer.padding = None
    return tokenizer.compile()
