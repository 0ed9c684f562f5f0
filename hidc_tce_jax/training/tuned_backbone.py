"""The host's side of fine-tuning: it reads the backbone's inputs, and gets its features."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from feature_extraction.backbones.convolution import with_fast_gradients
from feature_extraction.backbones.resnet import ResNet
from feature_extraction.backbones.resnet_weights import unfolded_arrays
from feature_extraction.cache import Images
from feature_extraction.canvases import CanvasReader
from feature_extraction.common.compilation import jit_for_backend
from feature_extraction.common.cores import usable_memory
from feature_extraction.common.errors import InputError, name_some
from feature_extraction.common.folders import is_remote
from feature_extraction.decoding import absent_from, decoded_pixels, paths_in
from feature_extraction.dtypes import fastest_dtype
from feature_extraction.encoder import Encoder, choose_batch_size
from feature_extraction.frozen_blocks import cached_blocks
from feature_extraction.pooling import TOKEN_ARRAY, TOKENS
from feature_extraction.recipes import dtype_of, in_dtype, read_preprocessing, recorded_weights
from feature_extraction.tuning import Arrays, digest_of
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.runs.folder import sample_rows
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.scoring.tokens import on_disk
from hidc_tce_jax.settings import DataSettings
from hidc_tce_jax.training.backbone_inputs import BATCHES_AHEAD, BackboneInputs, Reader, prefetch
from hidc_tce_jax.training.devices import has_accelerator, room_for_features
from hidc_tce_jax.training.finetune_plan import block_to_cache, trainable_paths
from hidc_tce_jax.training.input_cache import InputCache
from hidc_tce_jax.training.trainable_blocks import TrainableBlocks

_LEAST_BATCH = 32  # Without gradients. The top blocks' maps are small, and their weights large.
_HOST_MEMORY_DIVISOR = 4  # Inputs are held if they take at most a quarter of the host's memory.


class TunedBackbone:
    """The backbone that made the first of a run's features, with the images of every split."""

    def __init__(self, spec: ModelSpec, inputs: InputCache) -> None:
        dataset = inputs.dataset(spec.settings)
        finetune, (recipe, outputs, _) = spec.settings.finetune, spec.sources[0]
        assert recipe  # `check_finetune` has refused features without one.
        # The files are sorted, so that every split of these images finds the same cache.
        files = sorted(dataset.labels.files())
        _require_images(dataset, files)
        self._stored, self._sample = dataset.features, sample_rows(spec, dataset)

        tower, preprocessing = inputs.image_tower(recipe), read_preprocessing(recipe)
        paths, poolings = trainable_paths(tower, finetune), tuple(recipe.get("poolings", ()))
        if spec.token_size:
            poolings, outputs = (*poolings, TOKENS), (*outputs, TOKEN_ARRAY)
        dtype = _tuning_dtype(spec.settings.data, dtype_of(recipe))
        first_block = block_to_cache(paths, finetune)
        widths = Encoder(tower, preprocessing, poolings).sizes
        graph, pretrained = nnx.split(with_fast_gradients(tower))
        unfolded = None
        if finetune.batch_norm and isinstance(tower, ResNet):
            unfolded = unfolded_arrays(tower, recorded_weights(recipe).read())
        self.blocks = TrainableBlocks(
            graph,
            pretrained,
            unfolded,
            paths,
            first_block,
            preprocessing,
            poolings,
            tuple((name, widths[name]) for name in outputs),
            finetune,
            dtype,
            spec.feature_mean,
            spec.feature_scale,
        )

        splits = dataset.labels.splits
        paths_of = {name: paths_in(dataset.images, split.files) for name, split in splits.items()}
        # Training's inputs and validation's are used in every epoch, so each has its share.
        room_for_one = usable_memory() // _HOST_MEMORY_DIVISOR // len(files)
        if first_block is not None:
            images = Images.of([dataset.images / name for name in files])
            batch_size = spec.settings.data.extraction_batch_size or None
            read = cached_blocks(in_dtype(recipe, dtype), tower, first_block, images, batch_size)
            if not has_accelerator():  # A CPU's step takes far longer than reading the cache.
                room_for_one = 0

        def reader(split: str) -> Reader:
            if first_block is None:
                return functools.partial(decoded_pixels, paths_of[split], preprocessing)
            positions = np.searchsorted(files, splits[split].files)
            return lambda batches: (read(positions[rows]) for rows in batches)

        self._inputs = {
            name: BackboneInputs(
                reader(name), len(x), room_for_one * len(x) if name == "val" else 0
            )
            for name, x in paths_of.items()
        }
        read_train, count = reader("train"), len(paths_of["train"])
        if finetune.augment:
            read_train = CanvasReader(paths_of["train"], preprocessing, finetune.smallest_crop)
        # Most of the device's memory is left to the step. The inputs pass through the host's.
        device_room = min(room_for_features(spec.settings) // 3, usable_memory() // 2)
        self.training_inputs = BackboneInputs(read_train, count, room_for_one * count, device_room)
        self._validated: dict[str, np.ndarray] = {}  # The latest validation's features, by digest.

    def features(self, arrays: Arrays, split: str) -> Float[np.ndarray, "images size"]:
        """Returns a split's features under these arrays; of training, only the run's sample."""
        rows = self._sample if split == "train" else np.arange(len(self._stored[split]))
        blocks = self._feature_blocks(jax.device_put(arrays), split, rows)
        features = on_disk(blocks) if TOKENS in self.blocks.poolings else np.concatenate([*blocks])
        return features[: len(rows)]

    def _feature_blocks(self, arrays: Arrays, split: str, rows: np.ndarray) -> Iterator[np.ndarray]:
        size = choose_batch_size(None, len(rows), self.blocks.preprocessing.crop)
        # They are computed on this process's first device alone.
        size = max(size // jax.local_device_count(), _LEAST_BATCH)
        batches = list(np.resize(rows, (math.ceil(len(rows) / size), size)))
        stored = (self._stored[split][batch] for batch in batches)
        pairs = zip(self._inputs[split].batches(batches), stored, strict=True)
        queue: collections.deque[Array] = collections.deque()
        for batch in prefetch(map(jax.device_put, pairs)):
            queue.append(_features(self.blocks, arrays, *batch))
            if len(queue) > BATCHES_AHEAD:  # The device has work queued, but only a few batches.
                yield np.asarray(queue.popleft())
        yield from map(np.asarray, queue)

    def validation_features(self, runs: Sequence[Arrays]) -> list[Float[np.ndarray, "images size"]]:
        features = [self.features(arrays, "val") for arrays in runs]
        self._validated = dict(zip(map(digest_of, runs), features, strict=True))
        return features

    def features_by_split(self, arrays: Arrays) -> dict[str, np.ndarray]:
        validated = self._validated.get(digest_of(arrays))
        known = {} if validated is None else {"val": validated}
        return {x: known[x] if x in known else self.features(arrays, x) for x in self._stored}


def _tuning_dtype(data: DataSettings, features_dtype: str) -> str:
    """Returns the blocks' dtype. Under `auto`, a run that extracted in float32 stays with that."""
    if data.dtype != "auto":
        return data.dtype
    return fastest_dtype() if data.features or features_dtype == "bfloat16" else "float32"


def _require_images(dataset: Dataset, files: Sequence[str]) -> None:
    if is_remote(dataset.images):
        raise InputError(f"Fine-tuning needs local images. Copy or mount {dataset.images}.")
    if absent := absent_from(dataset.images, files):
        raise InputError(
            f"Fine-tuning needs the images, and {dataset.images} lacks {name_some(absent)}."
        )


@jit_for_backend(large_products=True)
def _features(blocks: TrainableBlocks, arrays: Arrays, inputs: Any, stored: Any) -> Any:
    with jax.default_matmul_precision("highest"):
        return blocks.features(arrays, inputs, stored)[0]
