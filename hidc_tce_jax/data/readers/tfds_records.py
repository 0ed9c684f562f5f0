"""Reads a prepared TFDS data set's records without TensorFlow, leaving the images encoded."""

import dataclasses
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError, first_line


class Shard(NamedTuple):
    path: epath.Path
    split: str
    start: int  # The index of its first example in the split.
    length: int


@dataclasses.dataclass(frozen=True)
class Prepared:
    folder: epath.Path
    file_format: str
    shards: list[Shard]
    images: list[str]
    # These features can be labels. Each has its class names, if there are any.
    labels: dict[str, list[str]]
    metadata: dict[str, Any]

    def read(self, shard: Shard, image: str) -> Iterator[tuple[bytes, dict[str, str]]]:
        """Yields each example's encoded image, and its labels as text."""
        from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

        count = 0
        try:
            for record in _READERS[self.file_format](shard.path):
                values = Example.FromString(record).features.feature
                labels = {key: _as_text(values[key], names) for key, names in self.labels.items()}
                yield b"".join(values[image].bytes_list.value), labels
                count += 1
        except ImportError as error:
            raise InputError(
                f"{shard.path} needs {error.name}, which is not installed here. "
                "Prepare the data set with file_format='tfrecord'."
            ) from error
        except Exception as error:  # Each format's library raises its own kinds.
            raise InputError(
                f"{shard.path} cannot be read: {first_line(error)}. Copy or prepare it again."
            ) from error
        if count != shard.length:
            hint = "Copy or prepare it again."
            if self.file_format == "parquet" and count >= 100:
                hint = "TFDS 4.9.10 loses examples when it writes Parquet: use another file_format."
            raise InputError(
                f"{shard.path} cannot be read: it has {count} of {shard.length} examples. {hint}"
            )


def open_prepared(folder: epath.Path) -> Prepared:
    import tensorflow_datasets as tfds

    try:
        info = tfds.builder_from_directory(os.fspath(folder)).info
        features = dict(_flatten(info.features))
        shards = []
        for split in info.splits.values():
            start = 0
            for path, length in zip(split.filepaths, split.shard_lengths, strict=True):
                shards.append(Shard(folder / path.name, split.name, start, length))
                start += length
        metadata = dict(info.metadata or {})
    except Exception as error:
        raise InputError(
            f"{folder} is not a TFDS data set that can be opened: {first_line(error)}."
        ) from error
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in _READERS:
        raise InputError(
            f"{folder} is in the {file_format} format. Prepare it with file_format='tfrecord'."
        )
    images, labels = [], {}
    for key, feature in features.items():
        if isinstance(feature, tfds.features.Image):
            images.append(key)
        elif isinstance(feature, tfds.features.ClassLabel):
            labels[key] = feature.names
        elif isinstance(feature, tfds.features.Tensor) and _is_integer_or_text(feature):
            labels[key] = []
    return Prepared(folder, file_format, shards, images, labels, metadata)


def _flatten(features: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each feature under its name in a record, such as `shoe/material` for a nested one."""
    import tensorflow_datasets as tfds

    for name, feature in features.items():
        if isinstance(feature, tfds.features.FeaturesDict):
            yield from _flatten(feature, f"{prefix}{name}/")
        else:
            yield prefix + name, feature


def _is_integer_or_text(tensor: Any) -> bool:
    return tensor.shape == () and np.dtype(tensor.np_dtype).kind in "biuOSU"


def _as_text(value: Any, names: list[str]) -> str:
    if not value.int64_list.value:
        return b"".join(value.bytes_list.value).decode(errors="replace")
    number = value.int64_list.value[0]
    if not names:
        return str(number)
    return names[number] if number >= 0 else ""  # TFDS marks an unlabelled example with -1.


def _read_tfrecord(path: epath.Path) -> Iterator[bytes]:
    """Yields the records. Each is stored as its length and its bytes, both with a checksum."""
    with path.open("rb") as file:

        def read_checked(size: int) -> bytes:
            content, checksum = file.read(size), file.read(4)
            if len(checksum) < 4:
                raise EOFError("it is cut short")
            if checksum != _masked_checksum(content):
                raise ValueError("a checksum is wrong")
            return content

        size = path.stat().length
        while file.tell() < size:
            yield read_checked(int.from_bytes(read_checked(8), "little"))


def _masked_checksum(content: bytes) -> bytes:
    import google_crc32c

    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _read_parquet(path: epath.Path) -> Iterator[bytes]:
    from pyarrow import parquet

    with path.open("rb") as file, parquet.ParquetFile(file) as table:
        for group in range(table.num_row_groups):
            yield from table.read_row_group(group)["data"].to_pylist()


def _read_array_record(path: epath.Path) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(os.fspath(path))
    try:
        for _ in range(reader.num_records()):
            yield reader.read()
    finally:
        reader.close()


_READERS: dict[str, Callable[[epath.Path], Iterator[bytes]]] = {
    "tfrecord": _read_tfrecord,
    "parquet": _read_parquet,
    "array_record": _read_array_record,
}
