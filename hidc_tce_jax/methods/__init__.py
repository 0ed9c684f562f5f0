"""The methods, one module each, found by the module's name."""

import dataclasses
import importlib
import pkgutil
from typing import Any

from feature_extraction.common.errors import InputError, suggest
from hidc_tce_jax.methods._new_words import with_new_words
from hidc_tce_jax.methods.contract import Method, Task
from hidc_tce_jax.settings import RunSettings, parse_settings


def method_names() -> list[str]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return [name for name in names if name != "contract" and not name.startswith("_")]


def method_of(settings: RunSettings, task: Task | None = None) -> tuple[type[Method], Any]:
    """Returns the run's method for this task, and its `model` section as that method's settings."""
    kind = find_method(settings.method)
    chosen = kind.for_columns if task and task.columns else kind
    assert chosen  # The audit gives other methods nothing but pairs.
    chosen = with_new_words(chosen) if task and task.new_words else chosen
    return chosen, parse_settings(kind.Settings, settings.model, "config.model")


def find_method(name: str) -> type[Method]:
    """Returns the `Method` in the module `name`, which is one of this package or a dotted path."""
    shipped = method_names()
    if name not in shipped and ("." not in name or name.startswith(".")):
        raise InputError(f"There is no method {name!r}. {suggest(name, shipped)}")
    try:
        module = importlib.import_module(f"{__name__}.{name}" if name in shipped else name)
    except ModuleNotFoundError as error:
        raise InputError(f"The method {name} cannot be imported: {error}.") from error
    methods = [
        item
        for item in vars(module).values()
        if isinstance(item, type)
        and issubclass(item, Method)
        and item.__module__ == module.__name__
    ]
    if len(methods) != 1:
        raise InputError(f"{name} must define one subclass of Method; it defines {len(methods)}.")
    return methods[0]


def check_settings(config: Any) -> RunSettings:
    """Checks every key of a config or nested dict, the method's too, and fills in the defaults."""
    settings = parse_settings(RunSettings, config if isinstance(config, dict) else config.to_dict())
    _, model = method_of(settings)
    return dataclasses.replace(settings, model=dataclasses.asdict(model))
