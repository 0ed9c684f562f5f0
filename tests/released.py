"""What a program can rely on, gathered from whichever release is importable.

`samples/release-1.json` and `samples/run-3-images` are this module's output at 21c9cca. Never
write them again; a later release's go beside them.
"""

import json

import numpy as np
from PIL import Image

import hidc_tce_jax

PAIRS = [(a, o) for a in ("red", "green", "blue") for o in ("hat", "bag", "cup")]
# As the changelog gives them.
EARLIER_RECOMMENDED = {
    "model.input_dropout": 0.0,
    "optimizer.kind": "adam",
    "optimizer.weight_decay": 0.0,
    "train.fewest_steps": 0,
    "train.keep": "best",
}


def keys(value, prefix=""):
    """The dotted keys of nested JSON, with `[]` for a list's items."""
    if isinstance(value, list):
        return sorted({key for item in value for key in keys(item, prefix + "[].")})
    if not isinstance(value, dict):
        return [prefix.rstrip(".")]
    return sorted(key for name, item in value.items() for key in keys(item, f"{prefix}{name}."))


def draw_shop(folder):
    """A table of drawn images, in which a colour fills the top and a kind the bottom."""
    random = np.random.RandomState(0)
    colours = {word: random.randint(0, 256, 3) for pair in PAIRS for word in pair}
    rows = [(f"{a}_{o}_{n}.png", a, o) for a, o in PAIRS for n in range(6)]
    folder.mkdir(parents=True)
    for name, *words in rows:
        halves = np.repeat([colours[word] + 12 * random.randn(3) for word in words], 32, axis=0)
        Image.fromarray(halves.reshape(8, 8, 3).clip(0, 255).astype(np.uint8)).save(folder / name)
    (folder / "labels.csv").write_text("\n".join(["image,attribute,object", *map(",".join, rows)]))
    return folder


def shop_config(weights):
    changes = {"data.root": "shop/labels.csv", "data.weights": weights, "data.resolution": 32}
    changes |= {"data.arrays": "stage1", "model.hidden_size": 4, "num_seeds": 2}
    changes |= {"train.epochs": 12, "train.batch_size": 8, "optimizer.learning_rate": 0.05}
    return hidc_tce_jax.load_config("configs/recommended.py:custom", changes | EARLIER_RECOMMENDED)


def earlier_flags(folder):
    """What the changelog says to pass for the answers of a stored model's own release."""
    manifest = json.loads(next(folder.glob("*.json")).read_text())
    share = {} if manifest.get("new_words") else {"unseen_share": manifest["unseen_share"]}
    return {"candidates": "listed", **share}


def without_verdicts(recorded):
    """The earlier thresholds did not keep their promise, so what they accepted is not kept."""
    if isinstance(recorded, dict):
        return {k: without_verdicts(v) for k, v in recorded.items() if k != "accepted"}
    return list(map(without_verdicts, recorded)) if isinstance(recorded, list) else recorded


def program(workdir, weights):
    """A user's script, in a folder that has `shop`."""
    model = hidc_tce_jax.load_model(workdir, weights=weights)
    files = ["shop/red_hat_0.png", "shop/blue_cup_1.png"]
    results = hidc_tce_jax.evaluate_run(workdir)
    # The changelog's flags for the earlier answers.
    earlier = {"candidates": "listed", "bias": results["seeds"][model.seed]["bias"]}
    return {
        "words": [list(model.attributes), list(model.objects), model.seed],
        "predict": model.predict(files, top_k=3, **earlier),
        "predict all": model.predict(files[0], top_k=2, candidates="all", bias=1.5),
        "retrieve": model.retrieve(
            "shop", attribute="red", object="cup", top_k=3, candidates="listed"
        ),
        "evaluate": results["validation_bias"],
    }


def config_keys(method):
    return keys(hidc_tce_jax.load_config(f"configs/{method}.py").to_dict())
