"""What the files in configs/ share: the data presets, and how a preset's name becomes a config."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from feature_extraction.common.errors import InputError, suggest
from feature_extraction.common.hub import IMAGE_TEXT_WEIGHTS
from hidc_tce_jax.settings import RunSettings

Changes = Mapping[str, Any]

# For a method that needs a text tower. Its demo, too, has other weights than the rest.
IMAGE_TEXT: Changes = {"data.weights": "", "data.default_weights": IMAGE_TEXT_WEIGHTS}
RECOMMENDED_FEATURES: Changes = {
    "data.default_weights": "microsoft/resnet-18",
    "data.view": "whole",
    "data.arrays": "all",
    "data.standardize": True,
}
# The recommended model's variant `accurate`.
THREE_BACKBONES: Changes = {
    "data.weights": "",
    "data.default_weights": f"microsoft/resnet-18,facebook/dinov2-small,{IMAGE_TEXT_WEIGHTS}",
    "data.resolutions": (128, 140, 128),
    "model.ensemble": True,  # A network for each backbone beats one on the joined features.
}
# CSP's published recipe. CoOp shares it.
SOFT_PROMPTS: Changes = {
    **IMAGE_TEXT,
    "optimizer.learning_rate": 5e-5,
    "optimizer.weight_decay": 1e-5,
    "train.batch_size": 128,
    "train.epochs": 20,
}
# TOMCAT's recipe for UT-Zappos, which is Troika's too.
ADAPTERS: Changes = {
    **IMAGE_TEXT,
    "finetune.rates": "blocks.*.adapters=5e-4",
    "finetune.augment": True,
    "finetune.smallest_crop": 0.8,
    "optimizer.learning_rate": 5e-4,
    "optimizer.weight_decay": 1e-5,
    "optimizer.rate_decay": 0.5,
    "optimizer.rate_decay_epochs": 5,
    "train.batch_size": 128,
}

_ANY_LABEL_VECTORS = "sentence-transformers/all-MiniLM-L6-v2"

# The one-word names under which the field looks UT-Zappos's labels up in GloVe.
_UT_ZAPPOS_ALIASES = (
    ("Boots.Ankle", "boots"),
    ("Boots.Knee.High", "knee-high"),
    ("Boots.Mid-Calf", "midcalf"),
    ("Faux.Fur", "fur"),
    ("Faux.Leather", "leather"),
    ("Full.grain.leather", "leather"),
    ("Hair.Calf", "hair"),
    ("Nubuck", "leather"),
    ("Patent.Leather", "leather"),
    ("Shoes.Boat.Shoes", "shoes"),
    ("Shoes.Clogs.and.Mules", "clogs"),
    ("Shoes.Flats", "flats"),
    ("Shoes.Heels", "heels"),
    ("Shoes.Loafers", "loafers"),
    ("Shoes.Oxfords", "oxfords"),
    ("Shoes.Sneakers.and.Athletic.Shoes", "sneakers"),
)
_NATURAL = {"data.split": "natural", "data.word_vectors": "glove.6B.300d"}
_OLD = {**_NATURAL, "data.split": "old", "train.select_by": "hidc.h_mean"}
_DATA_PRESETS: dict[str, Changes] = {
    "demo": {
        "data.demo": True,
        "data.weights": "timm/resnet18.a1_in1k",
        "data.word_vectors": _ANY_LABEL_VECTORS,
    },
    "custom": {"data.word_vectors": _ANY_LABEL_VECTORS},
    "ut_zappos": {**_NATURAL, "data.aliases": _UT_ZAPPOS_ALIASES},
    "ut_zappos_old": {**_OLD, "data.aliases": _UT_ZAPPOS_ALIASES},
    "mit_states": _NATURAL,
    "mit_states_old": _OLD,
    # A text model has a vector for each of its thousand labels, and GloVe may not.
    "cgqa": {**_NATURAL, "data.word_vectors": _ANY_LABEL_VECTORS},
}
# Where a config says nothing about one of these presets, it takes the changes for the other.
_FALLBACKS = {"cgqa": "mit_states"}


def in_large_steps(changes: Changes) -> dict[str, Changes]:
    """Returns presets for a method whose text tower is nearly all of a step's cost."""
    large = {
        **changes,
        "optimizer.learning_rate": 0.05,
        "optimizer.rate_decay": 0.8,
        "train.batch_size": 2048,
        "train.epochs": 8,
        "train.validate_every": 2,
    }
    small = {**large, "train.batch_size": 512}
    return {name: small if name in ("custom", "demo") else large for name in _DATA_PRESETS}


def word_rates(rate: float) -> Changes:
    """Five of UT-Zappos's attributes share a GloVe vector, and only a high rate parts them."""
    return {f"optimizer.group_rates.{kind}_embeddings": rate for kind in ("attribute", "object")}


def for_mit_states(changes: Changes) -> dict[str, Changes]:
    return {"mit_states": changes, "mit_states_old": changes}


def for_own_data(changes: Changes) -> dict[str, Changes]:
    """Returns the presets `custom` and `demo`. The demo is so small that it needs small batches."""
    custom = {"data.standardize": True, **changes}
    return {"custom": custom, "demo": {**custom, "train.batch_size": 64}}


def make_config(
    names: str,
    *,
    method: str,
    model: Any,
    common: Changes,
    presets: Mapping[str, Changes] | None = None,
    tuned: Mapping[str, Changes] | None = None,
    variants: Mapping[str, Changes | Callable[[str], Changes]] | None = None,
) -> ConfigDict:
    """Returns the config for `names`: a data preset, then any variants, joined by commas.

    Args:
        names: Such as "ut_zappos,table2_row3". Without a data preset it is the demo.
        method: A module of `hidc_tce_jax.methods`, or the dotted path of a module.
        model: The method's default settings, a dataclass.
        common: Changes for every preset, by dotted key.
        presets: Further changes for each data preset.
        tuned: Changes that a search found for each data preset. The variant `paper` omits them.
        variants: Named changes that apply last, in the order given. One that depends on the data
            is a function of the data preset's name, which for `cgqa` is "mit_states".
    """
    presets, tuned, variants = presets or {}, tuned or {}, {"paper": {}, **(variants or {})}
    chosen = [name.strip() for name in names.split(",") if name.strip()]
    for name in chosen:
        if name not in _DATA_PRESETS and name not in variants:
            raise InputError(
                f"There is no preset {name}. {suggest(name, [*_DATA_PRESETS, *variants])}"
            )
    preset, *others = [name for name in chosen if name in _DATA_PRESETS] or ["demo"]
    if others:
        raise InputError(f"Choose one data preset, not both {preset} and {others[0]}.")
    chosen = [name for name in chosen if name != preset]
    defaults = RunSettings(method, ",".join([preset, *chosen]), model=dataclasses.asdict(model))
    config = ConfigDict(dataclasses.asdict(defaults))
    fallback = _FALLBACKS.get(preset, preset)
    for changes in (_DATA_PRESETS[preset], common):
        apply_changes(config, changes)
    for by_preset in [presets] if "paper" in chosen else [presets, tuned]:
        apply_changes(config, by_preset.get(preset, by_preset.get(fallback, {})))
    for name in chosen:
        variant = variants[name]
        apply_changes(config, variant(fallback) if callable(variant) else variant)
    return config


def apply_changes(config: ConfigDict, changes: Changes) -> None:
    """Sets dotted keys. Values are checked later, all in one place, by `parse_settings`."""
    for key, value in changes.items():
        section, name = locate(config, key)
        with section.ignore_type(), section.unlocked():
            section[name] = value


def locate(config: ConfigDict, key: str) -> tuple[ConfigDict, str]:
    """Returns the section that holds a dotted key, and the key's last part."""
    *parents, name = key.split(".")
    section, path = config, "config"
    for part in parents:
        if not isinstance(section.get(part), ConfigDict):
            sections = [known for known, value in section.items() if isinstance(value, ConfigDict)]
            hint = suggest(part, sections) if sections else ""
            raise InputError(f"There is no section {path}.{part}. {hint}".strip())
        section, path = section[part], f"{path}.{part}"
    return section, name
