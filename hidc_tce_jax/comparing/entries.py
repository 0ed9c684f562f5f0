"""Reads the list of configs that `compare` is given, and gives each its name and its settings."""

import collections
import dataclasses
import os
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from feature_extraction.common.errors import InputError, shown
from feature_extraction.common.lists import split_paths
from hidc_tce_jax.formats import RUN_FORMAT
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.settings import RunSettings
from hidc_tce_jax.training.config_files import load_config

ByOwner = dict[str | None, dict[str, Any]]

_SECTIONS = [field.name for field in dataclasses.fields(RunSettings)]
_LONGEST_NAME = 60


def read_entries(lists: Sequence[str]) -> dict[str, str]:
    """Returns each config by its name, from lists like `hidc:ut_zappos,paper,ours=mine.py`."""
    entries: list[list[str]] = []
    for text in lists:
        for index, piece in enumerate(split_paths(text)):
            if index and re.search(r":[\w,]+$", entries[-1][1]) and _is_variant(piece):
                entries[-1][1] += f",{piece}"
            elif not os.path.exists(piece) and (named := re.fullmatch(r"([^/=]*)=(.+)", piece)):
                entries.append([named[1].strip(), named[2].strip()])
            else:
                entries.append(["", piece])
    if not entries:
        raise InputError("Name the configs, as in --configs=hidc,tce,recommended,linear.")
    names = [name or _default_name(config) for name, config in entries]
    counts = collections.Counter(name.casefold() for name in names)
    for name, (_, config) in zip(names, entries, strict=True):
        if counts[name.casefold()] > 1:
            raise InputError(f"Two configs are called {name}. Name one, as in other={config}.")
        is_folder_name = name.isprintable() and name[:1] not in "." and len(name) <= _LONGEST_NAME
        if not is_folder_name or name.partition(".")[0] in _SECTIONS:
            raise InputError(
                f"A config cannot be called {shown(name)}. A name has up to {_LONGEST_NAME} "
                f"characters, no dot at its start, and is no key of a config. Write NAME={config}."
            )
    return {name: config for name, (_, config) in zip(names, entries, strict=True)}


def _is_variant(word: str) -> bool:
    """Says whether what follows a preset's comma is a word that names no config."""
    if not word.isidentifier():
        return False
    try:
        load_config(word)
    except InputError:
        return True
    return False


def _default_name(config: str) -> str:
    path = pathlib.PurePath(config)
    if path.name == RUN_FORMAT.manifest:
        return os.path.basename(os.path.abspath(path.parent))
    stem, _, presets = path.name.partition(":")
    return "-".join([stem.removesuffix(".py"), *re.findall(r"\w+", presets)])


def overrides_by_owner(entries: Mapping[str, str], overrides: Mapping[str, Any]) -> ByOwner:
    """Returns each config's own, such as `tce.train.epochs`, and under None those for all."""
    own: ByOwner = collections.defaultdict(dict)
    for key, value in overrides.items():
        owner = max((x for x in entries if key.startswith(f"{x}.")), key=len, default=None)
        own[owner][key.removeprefix(f"{owner}.") if owner else key] = value
    return own


def settings_by_name(entries: Mapping[str, str], own: ByOwner) -> dict[str, RunSettings]:
    """Loads every config, so that a mistake shows before any is trained."""
    settings = {}
    for name, config in entries.items():
        try:
            settings[name] = check_settings(load_config(config, own[None] | own[name]))
        except InputError as error:
            lacked = [key for key in own[None] if f"no setting config.{key}." in str(error)]
            hint = f" For one config alone, write --config.NAME.{lacked[0]}." if lacked else ""
            raise InputError(f"{name}: {error}{hint}") from error
    return settings
