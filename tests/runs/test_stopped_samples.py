"""Fine-tuned runs that each version stopped within an epoch. Never change a sample; add a new one.

A sample was stopped after step 8 of its third and last epoch. Its JSON has what its own version
gave: scores and an answer of the stopped run, and the losses and scores of an unbroken one.
"""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from hidc_tce_jax import Model, evaluate_run, load_config, train_and_evaluate
from hidc_tce_jax.formats import RUN_FORMAT
from hidc_tce_jax.runs.run import Run

from ..feature_extraction.backbones.backbone_cases import write_model
from ..image_text import CASES
from ..released import PAIRS, draw_shop
from ..support import SAMPLES, contents, read_log

FIRST_TUNED_VERSION = 5


def write_inputs(folder):
    """Returns the config keys of a shop and a backbone. Bitmaps are the same bytes everywhere."""
    shop, rows = draw_shop(folder / "shop"), ["image,attribute,object,split"]
    for a, o in PAIRS:
        unseen = {("red", "cup"): ["val"] * 6, ("blue", "hat"): ["test"] * 6}
        for number, split in enumerate(unseen.get((a, o), ["train"] * 4 + ["val", "test"])):
            name = f"{a}_{o}_{number}"
            with Image.open(shop / f"{name}.png") as image:
                image.save(shop / f"{name}.bmp")
            rows.append(f"{name}.bmp,{a},{o},{split}")
    (shop / "labels.csv").write_text("\n".join(rows))
    weights = write_model(folder / "m", CASES["siglip"])
    return {"data.root": str(shop / "labels.csv"), "data.weights": str(weights)}


def scores(workdir):
    """Returns the first seed's uncalibrated scores for two test images."""
    run = Run.open(workdir)
    return next(
        run.seeds[0].score_chunks(run.held_out("test", 0).features[:2], run.spec.pairs["train"])
    )


@pytest.mark.slow
@pytest.mark.parametrize("version", range(FIRST_TUNED_VERSION, RUN_FORMAT.version + 1))
def test_a_run_that_stopped_within_a_tuned_epoch_answers_and_goes_on(version, tmp_path, caplog):
    workdir = shutil.copytree(SAMPLES / f"run-{version}-stopped", tmp_path / "run")
    expected = json.loads((SAMPLES / f"run-{version}-stopped.json").read_text())
    keys, before = write_inputs(tmp_path), contents(workdir)
    np.testing.assert_allclose(scores(workdir), expected["stopped_scores"], atol=1e-4)
    assert evaluate_run(workdir)["epochs"] == 2
    model = Model.load(workdir, weights=keys["data.weights"])
    (answer,) = model.predict(tmp_path / "shop/red_hat_5.bmp", candidates="listed", bias=0)
    assert [answer["predictions"][0][k] for k in ("attribute", "object")] == expected["answer"]
    assert contents(workdir) == before

    if version < 7:  # A kill may leave a newer checkpoint beside one with an old, larger number.
        shutil.copytree(SAMPLES / "run-7-stopped/checkpoints/36", workdir / "checkpoints/42")
    caplog.set_level("INFO", "hidc_tce_jax")
    train_and_evaluate(load_config(f"{workdir}/run.json", keys), workdir)
    assert "after step 8 of epoch 3" in caplog.text
    assert [path.name for path in (workdir / "checkpoints").iterdir()] == ["42"]
    losses = [record["train"]["loss"] for record in read_log(workdir)]
    assert losses == pytest.approx(expected["losses"], rel=1e-3)
    np.testing.assert_allclose(scores(workdir), expected["final_scores"], atol=2e-3)
