"""A recipe says how pixels become features. Stores and runs record it, and it is followed here."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from feature_extraction.backbones.families import FAMILIES, family_of
from feature_extraction.backbones.tower import ImageTower
from feature_extraction.common.errors import InputError, suggest
from feature_extraction.common.hub import cached_hub_file, repository_of
from feature_extraction.encoder import Encoder
from feature_extraction.images import Preprocessing
from feature_extraction.pooling import POOLINGS
from feature_extraction.store import recipe_identity
from feature_extraction.tuning import Arrays, with_arrays
from feature_extraction.weights import WEIGHTS_FILES, WeightsFile, find_weights

_VIEWS = ("crop", "whole")
_PROFILES = ("auto", "apply", "ignore")
_RESOLUTIONS = range(32, 2049)


@dataclasses.dataclass(frozen=True)
class Options:
    """A user's changes to a backbone's own way. `extract_features` describes them."""

    view: str = ""
    resolution: int = 0
    flip: bool = False
    poolings: tuple[str, ...] = ()
    draft: bool = False
    colour_profiles: str = "auto"

    def __post_init__(self) -> None:
        if (profiles := self.colour_profiles) not in _PROFILES:
            raise InputError(
                f"colour_profiles cannot be {profiles}. {suggest(profiles, _PROFILES)}"
            )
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
            srgb=self.colour_profiles != "ignore",
            crop_rounds_down=usual.crop_rounds_down and not whole,
        )


def make_recipe(weights: WeightsFile, options: Options | None = None) -> dict[str, Any]:
    """What is off or empty is left out, so that a new option does not change older recipes."""
    options, family = options or Options(), family_of(tensors := weights.read(), weights.name)
    network, steps = FAMILIES[family].read_config(weights, tensors)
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


def plan_recipe(
    name: str, options: Options, earlier: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], WeightsFile]:
    """Work that goes on from an `earlier` recipe keeps its revision and its way with colours."""
    is_same_name = earlier and earlier["weights"] == name and "weights_revision" in earlier
    weights = find_recorded(earlier) if earlier and is_same_name else find_weights(name)
    if earlier and options.colour_profiles == "auto" and not earlier["preprocessing"].get("srgb"):
        options = dataclasses.replace(options, colour_profiles="ignore")
    return make_recipe(weights, options) | ({"weights": name} if is_same_name else {}), weights


def is_same_network(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Says whether two recipes give the same features for pictures without a colour profile."""
    one, other = ({**r, "preprocessing": r["preprocessing"] | {"srgb": 0}} for r in (first, second))
    return recipe_identity(one) == recipe_identity(other)


def find_recorded(recipe: Mapping[str, Any]) -> WeightsFile:
    """The weights that it names, at its revision if that can be had. They may have changed."""
    if revision := recipe.get("weights_revision"):
        name = f"{repository_of(recipe['weights'])}@{revision}"
        # A commit may have its weights in two forms. One that is at hand is tried first.
        for file in sorted(WEIGHTS_FILES, key=lambda file: not cached_hub_file(name, file)):
            with contextlib.suppress(InputError):  # Another revision may hold the same file.
                if (found := find_weights(name, [file])).sha256 == recipe["weights_sha256"]:
                    return found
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
    steps, network = read_preprocessing(recipe), recipe.get("network", {})
    backbone = FAMILIES[name].image_tower(weights.read(), network, steps.crop, weights.name)
    return backbone, steps, poolings


def read_preprocessing(recipe: Mapping[str, Any]) -> Preprocessing:
    """Refuses a recipe that this release cannot follow."""
    known = {*FAMILIES, *POOLINGS, *vars(Preprocessing())}
    names = recipe["backbone"], *recipe.get("poolings", ()), *recipe["preprocessing"]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"This release does not know {unknown[0]}. Upgrade hidc_tce_jax.")
    fields: Any = {
        k: tuple(v) if isinstance(v, list) else v for k, v in recipe["preprocessing"].items()
    }
    return Preprocessing(**fields)


def describe(recipe: Mapping[str, Any]) -> str:
    preprocessing = recipe["preprocessing"]
    options = {
        "flipped too": preprocessing.get("flip"),
        "from drafts": preprocessing.get("draft"),
        "colour profiles ignored": not preprocessing.get("srgb"),
        **dict.fromkeys(recipe.get("poolings", ()), True),
        "fine-tuned": "tuned" in recipe,
    }
    view = f"{'whole' if preprocessing.get('whole') else 'crop'} at {preprocessing['crop']}"
    parts = [recipe["weights"], f"sha256 {recipe['weights_sha256'][:8]}", view]
    return ", ".join(parts + [name for name, is_on in options.items() if is_on])
