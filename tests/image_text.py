"""A shop of drawn images, with a random image-text model's features of it."""

import json

import numpy as np
from scipy.special import softmax

from feature_extraction import extract_features, load_features
from feature_extraction.texts import TextEncoder
from feature_extraction.weights import find_weights
from hidc_tce_jax import Model

from .feature_extraction.backbones.backbone_cases import RECORDED, write_model
from .released import draw_shop

CASES = json.loads(RECORDED.read_text())
COLOURS, TYPES = ["red", "green", "blue"], ["hat", "bag", "cup"]


class Made:
    def __init__(self, folder, case="siglip"):
        self.shop, self.weights = (
            draw_shop(folder / "shop"),
            write_model(folder / "m", CASES[case]),
        )
        extract_features(self.shop, folder / "store", weights=self.weights)
        store, self.store = load_features(folder / "store"), folder / "store"
        self.files = [str(self.shop / name) for name in store.files]
        self.units = store.features / np.linalg.norm(store.features, axis=1, keepdims=True)
        self.encode = TextEncoder(find_weights(str(self.weights)))

    def model(self, vocabulary=None, **overrides):
        return Model(
            "zero_shot", {"data.weights": self.weights, **overrides}, vocabulary=vocabulary
        )

    def probabilities(self, *prompts):
        """With a list of prompts for each template."""
        mean = np.mean(list(map(self.encode, prompts)), axis=0)
        mean /= np.linalg.norm(mean, axis=1, keepdims=True)
        return softmax(self.encode.scale * self.units @ mean.T, axis=1)
