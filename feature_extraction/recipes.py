"""A recipe says how pixels become features. Stores and runs record it, and it is followed here."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from feature_extraction.backbones.families import FAMILIES, family_of
from feature_extraction.backbones.tower import ImageTower
from feature_extraction.common.errors import InputError, suggest
from feature_extraction.common.hub import repository_of
from feature_extraction.encoder import Encoder
from feature_extraction.images import Preprocessing
from feature_extraction.pooling import POOLINGS
from feature_extraction.tuning import Arrays, with_arrays
from feature_extraction.weights import WeightsFile, find_weights

_VIEWS = ("crop", "whole")
_RESOLUTIONS = range(32, 2049)


@dataclasses.dataclass(frozen=True)
class Options:
    """A user's changes to a backbone's own way. `extract_features` describes them."""

    view: str = ""
    resolution: int = 0
    flip: bool = False
    poolings: tuple[str, ...] = ()
    draft: bool = False

    def __post_init__(self) -> None:
        if self.view and self.view not in _VIEWS:
            raise InputError(f"There is no view {self.view}. {suggest(self.view, _VIEWS)}")
        if self.resolution and self.resolution not in _RESOLUTIONS:
            lowest, highest = _RESOLUTIONS[0], _RESOLUTIONS[-1]
            raise InputError(
                f"The resolution must be from {lowest} to {highest}, not {self.resolution}."
            )
        for name in self.poolings:
            if name not in (known := ["mean", *POOLINGS]):
                raise InputError(f"There is no pooling {name}. {suggest(name, known)}")

    def apply(self, usual: Preprocessing) -> Preprocessing:
        whole = self.view == "whole" if self.view else usual.whole
        crop = self.resolution or usual.crop
        return dataclasses.replace(
            usual,
            resize=crop if whole else round(usual.resize * crop / usual.crop),
            crop=crop,
            whole=whole,
            flip=self.flip,
            draft=self.draft,
            crop_rounds_down=usual.crop_rounds_down and not whole,
        )


def make_recipe(weights: WeightsFile, options: Options | None = None) -> dict[str, Any]:
    """What is off or empty is left out, so that a new option does not change older recipes."""
    options, family = options or Options(), family_of(weights.read(), weights.name)
    network, steps = FAMILIES[family].read_config(weights)
    recipe = {
        "backbone": family,
        "weights": weights.name,
        "weights_sha256": weights.sha256,
        "weights_revision": weights.revision,
        "network": network,
        "preprocessing": {k: v for k, v in vars(options.apply(steps)).items() if v},
        "poolings": [name for name in POOLINGS if name in options.poolings],
    }
    return {key: value for key, value in recipe.items() if value}


def find_recorded(recipe: Mapping[str, Any]) -> WeightsFile:
    """The weights that it names, at its revision if that can be had. They may have changed."""
    if revision := recipe.get("weights_revision"):
        with contextlib.suppress(InputError):  # Another revision may hold the same file.
            return find_weights(f"{repository_of(recipe['weights'])}@{revision}")
    return find_weights(recipe["weights"])


def recorded_weights(recipe: Mapping[str, Any]) -> WeightsFile:
    if (found := find_recorded(recipe)).sha256 != recipe["weights_sha256"]:
        raise InputError(
            f"{found.name} has changed since the features were made. Extract them again."
        )
    return found


def follow_recipe(
    recipe: Mapping[str, Any], weights: WeightsFile, tuned: Arrays | None = None
) -> Encoder:
    """`tuned` has the arrays whose digest the recipe has under that key."""
    assert bool(tuned) == ("tuned" in recipe)
    tower, steps, poolings = load_tower(recipe, weights)
    return Encoder(with_arrays(tower, tuned) if tuned else tower, steps, poolings)


def load_tower(
    recipe: Mapping[str, Any], weights: WeightsFile
) -> tuple[ImageTower, Preprocessing, tuple[str, ...]]:
    """The only way from a recipe to a network, so that new images get what the stored ones got."""
    name, poolings = recipe["backbone"], tuple(recipe.get("poolings", ()))
    known = {*FAMILIES, *POOLINGS, *vars(Preprocessing())}
    if unknown := [n for n in (name, *poolings, *recipe["preprocessing"]) if n not in known]:
        raise InputError(f"This release does not know {unknown[0]}. Upgrade hidc_tce_jax.")
    fields: Any = {
        k: tuple(v) if isinstance(v, list) else v for k, v in recipe["preprocessing"].items()
    }
    steps, network = Preprocessing(**fields), recipe.get("network", {})
    backbone = FAMILIES[name].image_tower(weights.read(), network, steps.crop, weights.name)
    return backbone, steps, poolings


def describe(recipe: Mapping[str, Any]) -> str:
    steps = recipe["preprocessing"]
    parts = [
        recipe["weights"],
        f"sha256 {recipe['weights_sha256'][:8]}",
        f"{'whole' if steps.get('whole') else 'crop'} at {steps['crop']}",
        *["flipped too"] * steps.get("flip", False),
        *["from drafts"] * steps.get("draft", False),
        *recipe.get("poolings", ()),
        *["fine-tuned"] * ("tuned" in recipe),
    ]
    return ", ".join(parts)
