"""The network that made a run's features. Each part is loaded when first needed, and then kept."""

import functools
import logging
from typing import Any

from feature_extraction.encoder import Encoder
from feature_extraction.errors import InputError
from feature_extraction.hub import is_hub_name
from feature_extraction.recipes import follow_recipe, make_recipe, name_weights
from feature_extraction.weights import Weights, find_weights
from hidc_tce_jax.training.trained import Trained

_LOG = logging.getLogger(__name__)


class Backbone:
    def __init__(self, trained: Trained, weights: str) -> None:
        """`weights` is empty unless the user names them."""
        run = trained.run
        self._folder, self._recorded, self._given = trained.folder, run.recipe, weights
        self._size = len(run.feature_mean)
        # The name of the weights; empty if neither the run nor the user gives one.
        self.name = weights or (run.recipe["weights"] if run.recipe else run.settings.data.weights)

    @functools.cached_property
    def weights(self) -> Weights:
        if not self.name:
            raise InputError(
                f"{self._folder} was trained on a features file that does not record its weights. "
                "Name the weights that made it with --weights."
            )
        try:
            found = find_weights(self.name)
        except InputError as error:
            if self._given or is_hub_name(self.name):
                raise
            raise InputError(
                f"{self._folder} needs the weights file {self.name}, which is gone. "
                "Name a copy with --weights."
            ) from error
        if self._recorded and found.sha256 != self._recorded["weights_sha256"]:
            raise InputError(
                f"{self._folder} was trained with other weights ({name_weights(self._recorded)}) "
                f"than these ({name_weights(make_recipe(found))}). Name a copy with --weights."
            )
        return found

    @functools.cached_property
    def recipe(self) -> dict[str, Any]:
        if self._recorded:
            return self._recorded
        recipe = make_recipe(self.weights)
        _LOG.warning(
            "The run does not record its weights. If its features were not made with %s and the "
            "default preprocessing, the results mean nothing.",
            recipe["weights"],
        )
        return recipe

    @functools.cached_property
    def encoder(self) -> Encoder:
        encoder = follow_recipe(self.recipe, self.weights)
        self.check_width(self.weights.name, encoder.sizes["features"])
        return encoder

    def check_width(self, source: str, size: int) -> None:
        if size != self._size:
            raise InputError(
                f"{source} gives {size} features an image, but {self._folder} was trained on "
                f"{self._size}. Use the backbone that made the training features."
            )
