"""Images in, feature store out. The names in `__all__` are the public interface."""

from etils import epy

# Each name is imported when it is first used, since JAX takes a second.
with epy.lazy_api_imports(globals()):
    from feature_extraction.common.errors import InputError
    from feature_extraction.extract import extract_features
    from feature_extraction.feature_files import load_features
    from feature_extraction.store import Features

__all__ = ["Features", "InputError", "extract_features", "load_features"]
