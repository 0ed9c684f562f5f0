"""Time and peak memory to score 12,995 images against 28,175 pairs, as in MIT-States's open world.

python benchmarks/open_world_scoring.py METHOD

The model has its `mit_states` preset. Its weights and the features are random.
"""

import resource
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

from hidc_tce_jax import load_config
from hidc_tce_jax.data.labels import Vocabulary
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.methods.contract import Task
from hidc_tce_jax.training.models import Model
from hidc_tce_jax.training.run_folder import check_settings

ATTRIBUTES, OBJECTS, IMAGES, FEATURES, WORD_SIZE = 115, 245, 12995, 512, 300


def main(method: str) -> None:
    random = np.random.default_rng(0)
    vocabulary = Vocabulary(tuple(map(str, range(ATTRIBUTES))), tuple(map(str, range(OBJECTS))))
    listed = random.permutation(vocabulary.all_pairs())[:1962]
    seen, val, test = np.split(listed, [1262, 1562])
    words = 0.3 * random.standard_normal((ATTRIBUTES + OBJECTS, WORD_SIZE), np.float32)
    task = Task(
        ATTRIBUTES, OBJECTS, FEATURES, seen, words[:ATTRIBUTES], words[ATTRIBUTES:], listed, ()
    )
    model = Model.create(check_settings(load_config(f"configs/{method}.py:mit_states")), task)
    weights = jax.jit(model.initial_weights)(jax.random.key(0))
    if method == "analogous_attr":  # As after training: every stored sample is used.
        weights.buffers.update(known=jnp.ones(len(seen)), sweeps=jnp.int32(100))
    splits = {"train": seen, "val": val, "test": test}
    candidates = Candidates.for_split(vocabulary, splits, "test", open_world=True)
    features, labels = random.random((IMAGES, FEATURES), np.float32), random.choice(seen, IMAGES)

    start = time.perf_counter()
    model.summarise(weights, features, labels, candidates, 1)
    seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{method}: {seconds:.0f} s, {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
