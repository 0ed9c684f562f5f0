"""tensorflow-datasets builders for MIT-States, UT-Zappos and C-GQA. A config is a split.

Importing this imports TFDS, and registers `mit_states`, `ut_zappos` and `cgqa` with it.
"""

import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from etils import epath
from tensorflow_datasets.core.writer import ExampleWriter

from feature_extraction.common.errors import InputError, name_some
from hidc_tce_jax.data.download.archives import stays_inside
from hidc_tce_jax.data.download.downloads import BENCHMARKS, Sources, gather
from hidc_tce_jax.data.labels import PAIR_COLUMNS
from hidc_tce_jax.data.listing import Listing, Row
from hidc_tce_jax.data.readers.benchmark import read_benchmark, read_records
from hidc_tce_jax.data.readers.tfds import BENCHMARK_KEY

_LOG = logging.getLogger(__name__)
_SHARD_SIZE = 1024
# Copies of UT-Zappos lack a file or two. More than this fraction means the wrong archive.
_MOST_MISSING = 0.01


class _ListWriter(ExampleWriter):
    """Hands TFDS a list. Of an iterator, 4.9.10's Parquet writer skips most examples after 100."""

    def write(self, path: Any, examples: Any) -> Any:
        return super().write(path, list(examples))


class _Builder(tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Writes shard by shard, in the metadata's order. TFDS's shuffler would hold a gigabyte."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, sources: Sources | None = None, **options: Any) -> None:
        self._sources = sources or Sources()
        # TFRecord needs TensorFlow to write, and ArrayRecord is not installed on macOS.
        super().__init__(**{"file_format": "parquet", **options})

    def _info(self) -> Any:
        features = {
            "image": tfds.features.Image(),
            "image/filename": tfds.features.Text(),
            "attribute": tfds.features.ClassLabel(),
            "object": tfds.features.ClassLabel(),
            "record": np.int64,
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            metadata=tfds.core.MetadataDict(),
        )

    def _example_writer(self) -> _ListWriter:
        return _ListWriter(self.info.file_format)

    def _download_and_prepare(self, dl_manager: Any, download_config: Any = None) -> None:
        # TFDS's own downloader keeps a web page as if it were the archive.
        downloads = epath.Path(dl_manager.download_dir)
        with tempfile.TemporaryDirectory(dir=self.data_dir) as unpacked:
            self._folder = epath.Path(unpacked)
            gather(self.name, self.builder_config.name, self._sources, downloads, self._folder)
            super()._download_and_prepare(dl_manager, download_config)

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable]]:
        try:
            listing = read_benchmark(self._folder, self.builder_config.name)
        except InputError as error:
            reason = str(error).replace(f"{self._folder}{os.sep}", "")
            raise InputError(f"In {self.name}'s archives, {reason}") from error
        assert listing.pairs is not None
        files, missing = self._find_files(listing)
        every_pair = set().union(*listing.pairs.values())
        for index, feature in enumerate(PAIR_COLUMNS):
            self.info.features[feature].names = sorted({pair[index] for pair in every_pair})
        self.info.metadata[BENCHMARK_KEY] = {
            "name": self.builder_config.name,
            "pairs": {split: sorted(listed) for split, listed in listing.pairs.items()},
            "rows_without_image": [
                {"image": row.image, **_labels(row), "split": row.split, "number": row.number}
                for row in missing
            ],
        }
        shards: dict[str, list[Callable]] = {}
        for split in listing.pairs:
            in_split = [(row, path) for row, path in files.items() if row.split == split]
            shards["validation" if split == "val" else split] = [
                functools.partial(_examples, in_split[start : start + _SHARD_SIZE])
                for start in range(0, len(in_split), _SHARD_SIZE)
            ]
        return shards

    def _find_files(self, listing: Listing) -> tuple[dict[Row, epath.Path], list[Row]]:
        """Returns the rows that have a file, and the others, named as in the field's layout."""
        records = read_records(listing.source, needs_set=False)
        names = {record.number: record.image for record in records}
        files, missing = {}, []
        for row in listing.rows:
            renamed = row._replace(image=names[row.number])
            if not (stays_inside(row.image) and stays_inside(renamed.image)):
                raise InputError(
                    f"{listing.source.name}, record {row.number}: the image's path leaves its "
                    "folder. Give another copy of the split as --split_archive."
                )
            if os.path.isfile(listing.images / row.image):
                files[renamed] = listing.images / row.image
            else:
                missing.append(renamed)
        if missing:
            total, examples = len(listing.rows), name_some((row.image for row in missing), 3)
            lack = f"The archive lacks {len(missing)} of {self.name}'s {total} images: {examples}."
            if len(missing) > _MOST_MISSING * total:
                raise InputError(f"{lack} Give a whole copy as --images_archive.")
            _LOG.warning("%s", lack)
        return files, missing


def _labels(row: Row) -> dict[str, str]:
    return dict(zip(PAIR_COLUMNS, row.labels, strict=True))


def _examples(files: list[tuple[Row, epath.Path]]) -> Iterator[tuple[int, dict[str, Any]]]:
    for row, path in files:
        labels = {**_labels(row), "record": row.number}
        yield row.number, {"image": path, "image/filename": row.image, **labels}


def _configs(name: str) -> list[Any]:
    return [tfds.core.BuilderConfig(name=split) for split in BENCHMARKS[name].split_archives]


class MitStates(_Builder):
    """MIT-States: objects and scenes in many states, with its compositional splits."""

    BUILDER_CONFIGS = _configs("mit_states")


class UtZappos(_Builder):
    """UT-Zappos: shoes by material and type, with its compositional splits."""

    BUILDER_CONFIGS = _configs("ut_zappos")


class Cgqa(_Builder):
    """C-GQA: objects cropped from GQA's photos, each with an attribute."""

    BUILDER_CONFIGS = _configs("cgqa")


BUILDERS = {builder.name: builder for builder in (MitStates, UtZappos, Cgqa)}
