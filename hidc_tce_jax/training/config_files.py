"""Loads a config file, and applies `--config.key=value` arguments to it."""

import ast
import contextlib
import dataclasses
import os
import pathlib
import re
import runpy
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from feature_extraction.common.errors import InputError, suggest
from feature_extraction.common.folders import as_path
from hidc_tce_jax.formats import RUN_FORMAT
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.presets import apply_changes, locate
from hidc_tce_jax.settings import RunSettings

_PACKAGE = pathlib.Path(__file__).parents[1]


def load_config(
    name: str, overrides: Mapping[str, Any] | None = None, *, has_data: bool = False
) -> ConfigDict:
    """Loads `FILE[:PRESET]` and sets dotted keys, such as `{"train.epochs": 10}`.

    `configs/hidc.py` means that file where it exists, else the shipped copy; `hidc` is always that
    copy. `RUN/run.json` gives a run's own settings, whatever has become of its preset since.
    If it `has_data`, or is given some, the default preset is `custom`, and else the demo.
    Text is converted as on the command line.

    Example:
        >>> config = load_config("hidc:ut_zappos", {"train.epochs": 1})
        >>> config.method, config.train.epochs
        ('hidc', 1)
    """
    overrides = overrides or {}
    if pathlib.PurePath(name).name == RUN_FORMAT.manifest:
        return _as_config(RUN_FORMAT.read(as_path(name).parent)["config"], overrides)
    return override(_from_file(name, has_data or names_data(overrides)), overrides)


def names_data(overrides: Mapping[str, Any]) -> bool:
    return bool(overrides.get("data.root") or overrides.get("data.features"))


def settings_of(config: Any, overrides: Mapping[str, Any]) -> RunSettings:
    """Returns the settings for one's own data, from a config's name or from a loaded config."""
    if isinstance(config, str | os.PathLike):
        return check_settings(load_config(os.fspath(config), overrides, has_data=True))
    return check_settings(_as_config(config, overrides))


def _as_config(config: Any, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy that has every key, with the overrides applied."""
    return override(ConfigDict(dataclasses.asdict(check_settings(config))), overrides)


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets dotted keys in `config`, and returns it. Text is converted as on the command line."""
    apply_changes(config, {key: _convert(config, key, value) for key, value in overrides.items()})
    return config


def _from_file(name: str, has_data: bool) -> ConfigDict:
    if short := re.fullmatch(r"(\w+)(?::([\w, ]*))?", name):
        path, preset = _find(short[1]), short[2] or ""
    else:
        stem, colon, preset = name.partition(".py:")
        path = _find(stem + ".py" if colon else name)
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise InputError(f"{path} is not a config: it defines no get_config().")
    config = get_config(preset) if preset else get_config()
    if has_data and config.get("data.demo") and "demo" not in preset.split(","):
        config = get_config(f"custom,{preset}".rstrip(","))
    return config


def parse_values(config: ConfigDict, key: str, text: str) -> list[Any]:
    """Returns a sweep's values for one key, from a Python list or from text with commas."""
    if text.lstrip().startswith("["):
        with contextlib.suppress(ValueError, SyntaxError):
            return list(ast.literal_eval(text.strip()))
    parts = [part.strip() for part in text.split(",")]
    return [_convert(config, key, part) for part in parts if part]


def _find(name: str) -> pathlib.Path:
    path = pathlib.Path(name).expanduser()
    if path.is_file():
        return path
    # A wheel carries the configs inside the package; a checkout has them beside it.
    shipped = _PACKAGE / "shipped_configs"
    folder = shipped if shipped.is_dir() else _PACKAGE.parent / "configs"
    form = "{0.stem}" if name.isidentifier() else "configs/{0.name}"
    known = {form.format(file): file for file in folder.glob("*.py")}
    if path.as_posix() not in known:
        raise InputError(f"There is no config file {name}. {suggest(name, known)}")
    return known[path.as_posix()]


def _convert(config: ConfigDict, key: str, value: Any) -> Any:
    """Reads text as a Python literal, unless the setting itself is text."""
    section, name = locate(config, key)
    if not isinstance(value, str):
        return value
    if isinstance(section.get(name), str):
        return str(value)
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    except (ValueError, SyntaxError):
        return value
