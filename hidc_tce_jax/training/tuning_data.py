"""Sets fine-tuning up, and reads its inputs: the frozen blocks' cached output, or the images."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float, Int, Shaped

from feature_extraction.backbones.convolution import with_fast_gradients
from feature_extraction.common.compiling import jit_for_backend
from feature_extraction.common.cores import usable_cores
from feature_extraction.common.errors import InputError, name_some
from feature_extraction.common.folders import is_remote
from feature_extraction.encoder import Encoder, choose_batch_size
from feature_extraction.frozen_blocks import cached_blocks
from feature_extraction.images import decode, decode_random_crop
from feature_extraction.recipes import load_tower, recorded_weights
from feature_extraction.tuning import Arrays
from hidc_tce_jax.data.dataset import Dataset
from hidc_tce_jax.runs.folder import sample_rows
from hidc_tce_jax.scoring.spec import ModelSpec
from hidc_tce_jax.training.optimizer import Optimizer
from hidc_tce_jax.training.tuner import Top, Tuner
from hidc_tce_jax.training.tuning_plan import plan_for

T = TypeVar("T")
_LEAST_BATCH = 32  # For features alone. The top blocks' maps are small, and their weights large.


def read_ahead(count: int, load: Callable[[int], T]) -> Iterator[T]:
    """load(0), load(1) and so on, from Grain's threads."""
    import grain  # It is slow to import, and only fine-tuning needs it.

    threads = min(usable_cores(), 16)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    return iter(grain.MapDataset.range(count).map(load).to_iter_dataset(options))


class TuningData:
    """Of the backbone that made the first of a run's features. Rows count within a split."""

    def __init__(self, run: ModelSpec, dataset: Dataset) -> None:
        settings, (recipe, arrays, _) = run.settings, run.parts[0]
        assert recipe  # `check_finetune` has seen to it.
        tower, steps, poolings = load_tower(recipe, recorded_weights(recipe))
        own, files = settings.finetune, dataset.labels.files()
        if is_remote(dataset.images):
            raise InputError(f"Fine-tuning needs local images. Copy or mount {dataset.images}.")
        if absent := [name for name in files if not (dataset.images / name).exists()]:
            raise InputError(
                f"Fine-tuning needs the images, and {dataset.images} lacks {name_some(absent)}."
            )
        plan, sizes = plan_for(tower, own), Encoder(tower, steps, poolings).sizes
        start = plan.start if own.cache and not own.augment else None
        # In the order of their names, so that every split of these images finds the same cache.
        self._paths = [dataset.images / name for name in sorted(files)]
        place = {name: row for row, name in enumerate(sorted(files))}
        self._places = {
            name: np.array([place[file] for file in split.files])
            for name, split in dataset.labels.splits.items()
        }
        self._features, self._steps = dataset.features, steps
        self._smallest_crop = own.smallest_crop if own.augment else None
        self._sample, self._cache = sample_rows(run.seen_rows(dataset)), None
        if start is not None:
            batch_size = settings.data.extraction_batch_size or None
            self._cache = cached_blocks(recipe, tower, steps, start, self._paths, batch_size)

        graph, frozen = nnx.split(with_fast_gradients(tower))
        columns = tuple((name, sizes[name]) for name in arrays)
        images, rates = len(self._places["train"]), dict(plan.rates)
        self.tuner = Tuner(
            Top(graph, plan, start, steps, poolings, columns, own.micro_batches, own.remat),
            frozen,
            Optimizer.create(dataclasses.replace(settings.optimizer, group_rates=rates), rates),
            jnp.int32(own.frozen_epochs),
            jnp.int32(-(-images // settings.train.batch_size)),
            jnp.float32(own.smooth_decay),
            *map(jnp.asarray, (run.feature_mean, run.feature_scale)),
        )

    def inputs(
        self, split: str, rows: Int[np.ndarray, " n"], draw: Sequence[int] = ()
    ) -> Shaped[np.ndarray, "n ..."]:
        """`draw` seeds the augmentation. Without it there is none."""
        places = self._places[split][rows]
        if self._cache is not None:
            return self._cache(places)
        paths = [self._paths[place] for place in places]
        if not (draw and self._smallest_crop):
            return np.stack([decode(path.read_bytes(), self._steps, str(path)) for path in paths])
        options = self._smallest_crop, np.random.RandomState(draw)
        return np.stack(
            [decode_random_crop(x.read_bytes(), self._steps, str(x), *options) for x in paths]
        )

    def by_split(self, arrays: Arrays) -> dict[str, np.ndarray]:
        """Of the training images, only the sample that a run keeps."""
        rows = dict.fromkeys(self._places) | {"train": self._sample}
        return {split: self.features(arrays, split, own) for split, own in rows.items()}

    def features(
        self, arrays: Arrays, split: str, rows: Int[np.ndarray, " n"] | None = None
    ) -> Float[np.ndarray, "n size"]:
        """As the backbone gives them with these arrays, on this process's first device."""
        wanted = np.arange(len(self._places[split])) if rows is None else rows
        size = choose_batch_size(None, len(wanted), self._steps.crop) // jax.local_device_count()
        size, arrays = max(size, _LEAST_BATCH), jax.device_put(arrays)

        def load(number: int) -> tuple[np.ndarray, np.ndarray]:
            own = wanted[np.arange(number * size, (number + 1) * size) % len(wanted)]
            return self.inputs(split, own), self._features[split][own]

        batches = read_ahead(-(-len(wanted) // size), load)
        parts = [np.asarray(_features(self.tuner, arrays, *batch)) for batch in batches]
        return np.concatenate(parts)[: len(wanted)]


@jit_for_backend(large_products=True)
def _features(tuner: Tuner, arrays: Arrays, inputs: Any, stored: Any) -> Any:
    with jax.default_matmul_precision("highest"):
        return tuner.features(arrays, inputs, stored)
