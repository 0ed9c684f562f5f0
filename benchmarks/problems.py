"""Made-up data with the benchmarks' sizes. Speed does not depend on the values."""

import dataclasses
import pathlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from benchmarks.rehearsal.archives import as_t7
from hidc_tce_jax.methods.contract import Task

FEATURE_SIZE, WORD_SIZE = 512, 300


class Size(NamedTuple):
    attributes: int
    objects: int
    seen_pairs: int
    listed_pairs: int
    images: int


# The natural splits' training sets.
SIZES = {
    "ut_zappos": Size(16, 12, 83, 116, 22998),
    "mit_states": Size(115, 245, 1262, 1962, 30338),
    "c_gqa": Size(413, 674, 5592, 7555, 26920),
}
TEST_IMAGES = {"ut_zappos": 2914, "mit_states": 12995, "c_gqa": 5000}


@dataclasses.dataclass(frozen=True)
class Problem:
    task: Task
    features: Float[np.ndarray, "images size"]
    seen_rows: Int[np.ndarray, " images"]


def make_problem(size: Size) -> Problem:
    random = np.random.default_rng(0)
    every = np.indices((size.attributes, size.objects), np.int32).reshape(2, -1).T
    # A diagonal comes first, so that every attribute and object is seen.
    steps = np.arange(max(size.attributes, size.objects))
    diagonal = steps % size.attributes * size.objects + steps % size.objects
    rest = random.permutation(np.setdiff1d(np.arange(len(every)), diagonal))
    listed = every[np.concatenate([diagonal, rest])[: size.listed_pairs]]
    words = 0.3 * random.standard_normal((size.attributes + size.objects, WORD_SIZE), np.float32)
    task = Task(
        size.attributes,
        size.objects,
        FEATURE_SIZE,
        listed[: size.seen_pairs],
        words[: size.attributes],
        words[size.attributes :],
        listed_pairs=listed,
        attribute_names=(),
    )
    features = random.standard_normal((size.images, FEATURE_SIZE), np.float32)
    return Problem(task, features, random.integers(0, size.seen_pairs, size.images, np.int32))


def write_benchmark(folder: pathlib.Path, size: Size, val: int, test: int) -> dict[str, str]:
    """Writes a benchmark with that many held-out images, and returns its config keys.

    The images are only listed, under the names that `draw_pictures` gives.
    """
    task, random = make_problem(size._replace(images=0)).task, np.random.default_rng(1)
    seen = task.seen_pairs
    unseen = np.array_split(task.listed_pairs[len(seen) :], 2)
    parts = {"train": (size.images, seen[:0]), "val": (val, unseen[0]), "test": (test, unseen[1])}
    records: list[dict[str, str]] = []
    (folder / "compositional-split-natural").mkdir(parents=True)
    for part, (images, unseen_here) in parts.items():
        pairs = np.concatenate([unseen_here, seen])
        listing = "".join(f"a{a} o{o}\n" for a, o in pairs)
        (folder / f"compositional-split-natural/{part}_pairs.txt").write_text(listing)
        labels = pairs[np.linspace(0, len(pairs) - 1, images, dtype=int)]
        records += [
            {"image": f"{row:06d}.jpg", "attr": f"a{a}", "obj": f"o{o}", "set": part}
            for row, (a, o) in enumerate(labels, start=len(records))
        ]
    (folder / "metadata_compositional-split-natural.t7").write_bytes(as_t7(records))
    features = random.standard_normal((len(records), FEATURE_SIZE), np.float32)
    np.savez(folder / "features.npz", features=features, files=[r["image"] for r in records])
    words = [
        f"{kind}{number} {' '.join(map(str, vector))}\n"
        for kind, vectors in (("a", task.attribute_vectors), ("o", task.object_vectors))
        for number, vector in enumerate(vectors)
    ]
    (folder / "words.txt").write_text("".join(words))
    return {
        "data.root": str(folder),
        "data.features": str(folder / "features.npz"),
        "data.word_vectors": str(folder / "words.txt"),
    }
