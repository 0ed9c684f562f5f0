"""Extracts features by the cache, for a run that is given none."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from feature_extraction.cache import FeatureCache, Images
from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import is_remote
from feature_extraction.common.lists import split_names, split_paths
from feature_extraction.recipes import Options, follow_recipe, plan_recipe
from feature_extraction.store import Features, choose_arrays
from feature_extraction.weights import PAPERS_WEIGHTS, WeightsFile
from hidc_tce_jax.data.image_features import Stored
from hidc_tce_jax.settings import DataSettings

Pass = tuple[str, Options]  # Over the images, with these weights.
Recipe = Mapping[str, Any]


def planned_passes(settings: DataSettings) -> list[Pass]:
    """Each of the weights in each view."""
    names = split_paths(settings.weights or settings.default_weights) or (PAPERS_WEIGHTS,)
    sides = settings.resolutions
    if settings.resolution or not sides:
        sides = (settings.resolution,) * len(names)
    if len(names) == 1 and len(set(sides)) == len(sides):
        names *= len(sides)
    if len(sides) != len(names):
        raise InputError(
            f"data.resolutions has {len(sides)} numbers, for {len(names)} weights. Give one for "
            "each, or one for all as data.resolution."
        )
    profiles = settings.colour_profiles
    if profiles == "auto" and settings.split != "auto":
        profiles = "ignore"  # A benchmark's preset reads images as the papers' loader does.
    others = settings.flip, split_names(settings.poolings), settings.draft, profiles
    return [
        (weights, Options(view, side, *others))
        for weights, side in zip(names, sides, strict=True)
        for view in split_names(settings.view) or [""]
    ]


class Extraction:
    """The passes of the data settings. A run that resumes gives its `earlier` recipes."""

    def __init__(self, settings: DataSettings, earlier: Sequence[Recipe | None] = ()) -> None:
        self._settings, self._passes = settings, planned_passes(settings)
        self._earlier = earlier if len(earlier) == len(self._passes) else [None] * len(self._passes)

    @functools.cached_property
    def _planned(self) -> list[tuple[dict[str, Any], WeightsFile]]:
        return [
            plan_recipe(*one, then) for one, then in zip(self._passes, self._earlier, strict=True)
        ]

    @property
    def recipes(self) -> list[dict[str, Any]]:
        return [recipe for recipe, _ in self._planned]

    @functools.cached_property
    def _caches(self) -> list[FeatureCache]:
        return [
            FeatureCache(one[0], functools.partial(follow_recipe, *one)) for one in self._planned
        ]

    def lacks(self, folder: epath.Path, files: Sequence[str]) -> list[str]:
        """Returns the files that the first pass has never decoded."""
        images = Images.of([folder / name for name in files])
        return [files[position] for position in self._caches[0].lacks(images)]

    def run(self, folder: epath.Path, files: list[str]) -> list[Stored]:
        if is_remote(folder):
            raise InputError(f"The images must be in a local folder. Copy or mount {folder}.")
        if not folder.is_dir():
            raise InputError(
                f"There is no folder {folder}. Put the images there, or set data.features."
            )
        arrays = split_names(self._settings.arrays)
        if len(self._passes) > 1 or arrays not in (("features",), ("all",)):
            for recipe, weights in self._planned:  # So a mistake shows before the first long pass.
                choose_arrays(follow_recipe(recipe, weights).sizes, arrays, weights.name)
        images, stores = Images.of([folder / name for name in files]), []
        for recipe, cache in zip(self.recipes, self._caches, strict=True):
            batch_size = self._settings.extraction_batch_size or None
            values, names = cache.get(images, arrays, batch_size=batch_size)
            features = Features(values, files, recipe, names, list(images.digests))
            stores.append(Stored("the cache", features))
        return stores
