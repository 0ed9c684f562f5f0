"""Loads a config file, and applies `--config.key=value` arguments to it."""

import ast
import contextlib
import dataclasses
import logging
import pathlib
import runpy
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from feature_extraction.errors import InputError, suggest
from feature_extraction.folders import as_path
from hidc_tce_jax.presets import apply_changes, locate
from hidc_tce_jax.training.run_folder import RUN_FORMAT, check_settings

_LOG = logging.getLogger(__name__)
_PACKAGE = pathlib.Path(__file__).parent


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads `FILE[:PRESET]` and sets dotted keys, such as `{"train.epochs": 10}`.

    `configs/hidc.py` means that file where it exists, else the copy shipped with the package.
    Given data and no data preset, the preset is `custom`. Text is converted as on the command line.
    `RUN/run.json` gives a run's own settings, whatever has become of its preset since.
    """
    overrides = overrides or {}
    if pathlib.PurePath(name).name == RUN_FORMAT.manifest:
        saved = check_settings(RUN_FORMAT.read(as_path(name).parent)["config"])
        config = ConfigDict(dataclasses.asdict(saved))
    else:
        config = _from_file(name, overrides)
    apply_changes(config, {key: _convert(config, key, value) for key, value in overrides.items()})
    return config


def _from_file(name: str, overrides: Mapping[str, Any]) -> ConfigDict:
    stem, colon, preset = name.partition(".py:")
    path = _find(stem + ".py" if colon else name)
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise InputError(f"{path} is not a config: it defines no get_config().")
    config = get_config(preset) if preset else get_config()
    has_data = overrides.get("data.root") or overrides.get("data.features")
    if has_data and config.get("data.demo") and "demo" not in preset.split(","):
        _LOG.info("Data was given without a preset, so the preset is custom.")
        config = get_config(f"custom,{preset}".rstrip(","))
    return config


def split_overrides(argv: Sequence[str], flag: str = "config") -> tuple[list[str], dict[str, str]]:
    """Separates `--config.key=value`, `--config.key value` and `--[no]config.key` from the rest."""
    rest, overrides = [], {}
    waiting = list(argv)
    while waiting:
        argument = waiting.pop(0)
        if argument.startswith(f"--no{flag}."):
            overrides[argument.removeprefix(f"--no{flag}.")] = "False"
        elif argument.startswith(f"--{flag}."):
            key, equals, value = argument.removeprefix(f"--{flag}.").partition("=")
            if not equals:
                value = waiting.pop(0) if waiting and not waiting[0].startswith("--") else "True"
            overrides[key] = value
        else:
            rest.append(argument)
    return rest, overrides


def parse_values(config: ConfigDict, key: str, text: str) -> list[Any]:
    """A sweep's values for one key: a Python list, or single values between commas."""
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
    known = {f"configs/{file.name}": file for file in folder.glob("*.py")}
    if path.as_posix() not in known:
        raise InputError(f"There is no config file {name}. {suggest(name, known)}")
    return known[path.as_posix()]


def _convert(config: ConfigDict, key: str, value: Any) -> Any:
    """Text stays text where the setting is text; elsewhere it is read as a Python literal."""
    section, name = locate(config, key)
    if not isinstance(value, str) or isinstance(section.get(name), str):
        return value
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    except (ValueError, SyntaxError):
        return value
