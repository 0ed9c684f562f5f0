"""A recipe says how pixels become features. Stores and runs record it, and it is followed here."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from feature_extraction.backbones.convolution import fold_norms
from feature_extraction.backbones.families import FAMILIES, identify, image_tower
from feature_extraction.backbones.tower import ImageTower
from feature_extraction.common.errors import InputError, suggest
from feature_extraction.common.hub import cached_hub_file, repository_of
from feature_extraction.dtypes import DTYPES, check_dtype, fastest_dtype, with_dtype
from feature_extraction.encoder import Encoder
from feature_extraction.images import Preprocessing
from feature_extraction.pooling import POOLINGS, TOKENS
from feature_extraction.store import recipe_identity
from feature_extraction.tuning import Arrays, with_arrays
from feature_extraction.weights import WEIGHTS_FILES, WeightsFile, find_weights

_VIEWS = ("crop", "whole")
_PROFILES = ("auto", "apply", "ignore")
_RESOLUTIONS = range(32, 2049)


@dataclasses.dataclass(frozen=True)
class Options:
    """A user's changes to a backbone's defaults, which `extract_features` describes."""

    view: str = ""
    resolution: int = 0
    flip: bool = False
    poolings: tuple[str, ...] = ()
    draft: bool = False
    colour_profiles: str = "auto"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        for key, known in {"dtype": [*DTYPES, "auto"], "colour_profiles": _PROFILES}.items():
            if (value := getattr(self, key)) not in known:
                raise InputError(f"{key} cannot be {value}. {suggest(str(value), known)}")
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
        """Returns the backbone's usual preprocessing with these changes."""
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
            picks_positions=usual.picks_positions and crop != usual.crop,
        )


def make_recipe(weights: WeightsFile, options: Options | None = None) -> dict[str, Any]:
    """Returns the recipe without what is off or empty, so that new options change no old recipe."""
    options = options or Options()
    family, network, usual = identify(weights)
    recipe = {
        "backbone": family,
        "weights": weights.name,
        "weights_sha256": weights.sha256,
        "weights_revision": weights.revision,
        "network": network,
        "preprocessing": {key: value for key, value in vars(options.apply(usual)).items() if value},
        "poolings": [name for name in POOLINGS if name in options.poolings],
    }
    dtype = fastest_dtype() if options.dtype == "auto" else options.dtype
    return in_dtype({key: value for key, value in recipe.items() if value}, dtype)


def dtype_of(recipe: Mapping[str, Any]) -> str:
    return recipe.get("dtype", "float32")


def in_dtype(recipe: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Returns the recipe with another dtype. One in float32 names none."""
    others = {key: value for key, value in recipe.items() if key != "dtype"}
    return others if dtype == "float32" else others | {"dtype": dtype}


def plan_recipe(
    name: str, options: Options, earlier: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], WeightsFile]:
    """Returns a recipe for the named weights, and their file.

    Work that goes on from an `earlier` recipe keeps its hub revision, its positions, and what
    `auto` chose then.
    """
    if earlier and options.dtype == "auto":
        options = dataclasses.replace(options, dtype=dtype_of(earlier))
    if earlier and options.colour_profiles == "auto" and not earlier["preprocessing"].get("srgb"):
        options = dataclasses.replace(options, colour_profiles="ignore")
    if earlier and earlier["weights"] == name and "weights_revision" in earlier:
        weights = find_recorded(earlier)
        recipe: dict[str, Any] = make_recipe(weights, options) | {"weights": name}
    else:
        recipe = make_recipe(weights := find_weights(name), options)
    if earlier and not earlier["preprocessing"].get("picks_positions"):
        recipe["preprocessing"].pop("picks_positions", None)
    return recipe, weights


def is_same_network(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Says whether two recipes give the same features, but for rounding and colour profiles."""

    def identity(recipe: Mapping[str, Any]) -> str:
        preprocessing = recipe["preprocessing"] | {"srgb": 0}
        return recipe_identity(in_dtype(recipe, "float32") | {"preprocessing": preprocessing})

    return identity(first) == identity(second)


def find_recorded(recipe: Mapping[str, Any]) -> WeightsFile:
    """Returns the recipe's weights, at its revision if that can be had. They may have changed."""
    if revision := recipe.get("weights_revision"):
        name = f"{repository_of(recipe['weights'])}@{revision}"
        # A commit may have its weights in two forms. One that is at hand is tried first.
        for file in sorted(WEIGHTS_FILES, key=lambda file: not cached_hub_file(name, file)):
            with contextlib.suppress(InputError):  # Another revision may hold the same file.
                weights = find_weights(name, [file])
                if weights.sha256 == recipe["weights_sha256"]:
                    return weights
    return find_weights(recipe["weights"])


def recorded_weights(recipe: Mapping[str, Any]) -> WeightsFile:
    """Returns the recipe's weights, and refuses them if they have changed."""
    weights = find_recorded(recipe)
    if weights.sha256 != recipe["weights_sha256"]:
        raise InputError(
            f"{weights.name} has changed since the features were made. Extract them again."
        )
    return weights


def follow_recipe(
    recipe: Mapping[str, Any], weights: WeightsFile, tuned: Arrays | None = None
) -> Encoder:
    """Returns the recipe's encoder. A fine-tuned recipe needs the `tuned` arrays too."""
    assert bool(tuned) == ("tuned" in recipe)
    check_dtype(dtype := dtype_of(recipe))
    tower, preprocessing, poolings = load_tower(recipe, weights)
    tower = with_dtype(with_arrays(tower, fold_norms(tuned)) if tuned else tower, dtype)
    return Encoder(tower, preprocessing, poolings)


def load_tower(
    recipe: Mapping[str, Any], weights: WeightsFile
) -> tuple[ImageTower, Preprocessing, tuple[str, ...]]:
    """Returns the recipe's network in float32, its preprocessing and its poolings."""
    preprocessing = read_preprocessing(recipe)
    tower = image_tower(recipe["backbone"], weights, recipe.get("network", {}), preprocessing)
    return tower, preprocessing, tuple(recipe.get("poolings", ()))


def read_preprocessing(recipe: Mapping[str, Any]) -> Preprocessing:
    """Returns the recipe's preprocessing, and refuses a recipe that this release cannot follow."""
    known = {*FAMILIES, *DTYPES, *POOLINGS, TOKENS, *vars(Preprocessing())}
    names = [recipe["backbone"], dtype_of(recipe), *recipe.get("poolings", ())]
    names += recipe["preprocessing"]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"This release does not know {unknown[0]}. Upgrade hidc_tce_jax.")
    fields: Any = {
        k: tuple(v) if isinstance(v, list) else v for k, v in recipe["preprocessing"].items()
    }
    return Preprocessing(**fields)


def describe(recipe: Mapping[str, Any]) -> str:
    """Returns the recipe's weights and options in a few words, for a message."""
    preprocessing = recipe["preprocessing"]
    options = {
        "flipped too": preprocessing.get("flip"),
        "from drafts": preprocessing.get("draft"),
        "with picked positions": preprocessing.get("picks_positions"),
        "colour profiles ignored": not preprocessing.get("srgb"),
        **dict.fromkeys(recipe.get("poolings", ()), True),
        "fine-tuned": "tuned" in recipe,
        f"in {dtype_of(recipe)}": "dtype" in recipe,
    }
    view = f"{'whole' if preprocessing.get('whole') else 'crop'} at {preprocessing['crop']}"
    phrases = [recipe["weights"], f"sha256 {recipe['weights_sha256'][:8]}", view]
    return ", ".join(phrases + [name for name, is_on in options.items() if is_on])
