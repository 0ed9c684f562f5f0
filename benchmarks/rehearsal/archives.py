"""Writes a benchmark's archives as they are published, but with drawn pictures."""

import collections
import io
import pathlib
import pickle
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping

import numpy as np
from etils import epath
from jaxtyping import Int
from PIL import Image

from feature_extraction.common.errors import InputError, name_some
from hidc_tce_jax.data.download.downloads import BENCHMARKS
from hidc_tce_jax.data.labels import NamedPair
from hidc_tce_jax.data.readers.benchmark import SPLIT_FILES, read_records
from hidc_tce_jax.data.readers.pair_lists import read_pairs
from hidc_tce_jax.data.readers.text_files import guess_encoding, read_lines, read_unpacked

Record = dict[str, str]
Pairs = Mapping[str, set[NamedPair]]

# Of a seen pair that MIT-States lists for validation or test, about this many images go there.
_HELD_OUT = 0.19
_BLOTCHES = (6, 8, 3)


def write_mit_states(lists: epath.Path, folder: pathlib.Path, side: int) -> None:
    """`lists` has both splits' pair lists, and `files.txt[.xz]` with lines of `attr_obj/name`."""
    pairs = {
        name: {
            part: read_pairs(lists / files.folder / f"{part}_pairs.txt") for part in files.splits
        }
        for name, files in SPLIT_FILES.items()
    }
    names = collections.defaultdict(list)
    content = read_unpacked(_find(lists, "files.txt*"))
    for _, name in read_lines(io.BytesIO(content), guess_encoding(content)):
        names[name.partition("/")[0]].append(name)
    natural, records = pairs["natural"], []
    for attribute, object_ in sorted(set().union(*natural.values())):
        images = names.pop(f"{attribute}_{object_}", [])
        parts = [part for part in natural if (attribute, object_) in natural[part]]
        held_out = parts[1:] * round(_HELD_OUT * len(images))
        records += [
            {"image": image, "attr": attribute, "obj": object_, "set": part}
            for image, part in zip(images, held_out + parts[:1] * len(images), strict=False)
        ]
    if names:
        raise InputError(f"files.txt has folders that are no listed pair: {name_some(names)}.")
    benchmark = BENCHMARKS["mit_states"]
    for split, archive in benchmark.split_archives.items():
        with tarfile.open(folder / archive, "w:gz") as tar:
            for name, content in _split_files(split, pairs[split], records):
                member = tarfile.TarInfo(f"mit-states/{name}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    with zipfile.ZipFile(folder / benchmark.images_archive, "w") as zipped:
        for record in records:
            name = "{attr} {obj}/".format(**record) + record["image"].partition("/")[2]
            zipped.writestr(f"release_dataset/images/{name}", draw(record, side))


def write_cgqa(lists: epath.Path, folder: pathlib.Path, side: int) -> None:
    """`lists` has `metadata*.t7`. A split's pairs are those of its images."""
    records, pairs = [], collections.defaultdict(set)
    for _, image, _, pair, part in read_records(_find(lists, "metadata*.t7"), needs_set=True):
        records.append({"image": image, "attr": pair[0], "obj": pair[1], "set": part})
        pairs[part].add(pair)
    with zipfile.ZipFile(folder / BENCHMARKS["cgqa"].images_archive, "w") as zipped:
        for name, content in _split_files("natural", pairs, records):
            zipped.writestr(f"cgqa/{name}", content)
        for record in records:
            zipped.writestr(f"cgqa/images/{record['image']}", draw(record, side))


def draw(record: Record, side: int) -> bytes:
    """Returns a JPEG that adds up the blotches of its attribute, of its object and of its own."""
    pixels = 128 + sum(_blotches(f"{key} {record[key]}") for key in ("attr", "obj", "image"))
    picture, file = Image.fromarray(np.asarray(pixels, np.uint8)), io.BytesIO()
    picture.resize((side * 4 // 3, side), Image.Resampling.BILINEAR).save(file, "JPEG", quality=90)
    return file.getvalue()


def _blotches(name: str) -> Int[np.ndarray, "rows columns 3"]:
    random = np.random.default_rng([zlib.crc32(name.encode()), zlib.adler32(name.encode())])
    return random.integers(-27, 28, _BLOTCHES) + random.integers(-15, 16, 3)


def _split_files(split: str, pairs: Pairs, records: list[Record]) -> Iterator[tuple[str, bytes]]:
    files = SPLIT_FILES[split]
    for part, listed in pairs.items():
        lines = (f"{attribute} {object_}\n" for attribute, object_ in sorted(listed))
        yield f"{files.folder}/{part}_pairs.txt", "".join(lines).encode()
    if split == "old":
        records = [{k: v for k, v in record.items() if k != "set"} for record in records]
    yield files.metadata, as_t7(records)


def as_t7(records: list[Record]) -> bytes:
    """Returns torch.save's older form: a magic number, a version, the platform, and the object."""
    parts: tuple[object, ...] = 0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}, records, []
    return b"".join(pickle.dumps(part, protocol=2) for part in parts)


def _find(folder: epath.Path, pattern: str) -> epath.Path:
    found = sorted(pathlib.Path(folder).glob(pattern))
    if len(found) != 1:
        raise InputError(f"{folder} must hold one file named {pattern}; it has {len(found)}.")
    return epath.Path(found[0])


if __name__ == "__main__":
    dataset, source, target, pixels = sys.argv[1:]
    pathlib.Path(target).mkdir(exist_ok=True)
    try:
        write = {"mit_states": write_mit_states, "cgqa": write_cgqa}[dataset]
        write(epath.Path(source), pathlib.Path(target), int(pixels))
    except InputError as error:
        sys.exit(f"error: {error}")
