"""Evaluates a run from its folder alone."""

from typing import Any

import jax.numpy as jnp

from feature_extraction.errors import InputError
from feature_extraction.folders import PathLike, as_path
from hidc_tce_jax.evaluation.candidates import Candidates
from hidc_tce_jax.evaluation.curves import best_bias
from hidc_tce_jax.evaluation.protocols import closed_world_protocols, open_world_protocols
from hidc_tce_jax.evaluation.results import check_top_k, make_results
from hidc_tce_jax.training import checkpoints
from hidc_tce_jax.training.epoch import Trainer
from hidc_tce_jax.training.models import Model, of_seed
from hidc_tce_jax.training.run_folder import read_held_out, read_run


def evaluate_run(workdir: PathLike, *, split: str = "test", top_k: int = 1) -> dict[str, Any]:
    """Every protocol's figures, in percent, for each seed's best epoch and as their mean.

    Args:
        workdir: A run folder. It is only read, and may still be training.
        split: "test" or "val".
        top_k: An image is right if its pair is among this many.
    """
    folder = as_path(workdir)
    run = read_run(folder)
    held_out = [name for name in ("val", "test") if name in run.pairs]
    if split not in held_out:
        raise InputError(
            f"{folder} has no {split} split to score; it has {' and '.join(held_out)}."
        )
    check_top_k(top_k, len(run.vocabulary.attributes) * len(run.vocabulary.objects))
    model = Model.create(run.settings, run.task)
    outline = Trainer.create(model, run.settings).outline(jnp.array(run.settings.seeds))
    checkpoint = checkpoints.restore(folder, outline)
    inputs = {
        name: (
            *read_held_out(folder, run, name),
            Candidates.for_split(run.vocabulary, run.pairs, name, open_world=True),
        )
        for name in held_out
        if name in (split, "val")
    }

    figures, about = [], []
    for position, choice in enumerate(checkpoint.choices):
        weights = of_seed(checkpoint.best, position)
        summary = model.summarise(weights, *inputs[split], top_k)
        open_bias = None
        if "val" in inputs:
            is_scored = (split, top_k) == ("val", 1)
            validation = summary if is_scored else model.summarise(weights, *inputs["val"], 1)
            open_bias = best_bias(validation, "open_world")
        figures.append(
            closed_world_protocols(summary, choice.bias) | open_world_protocols(summary, open_bias)
        )
        biases = {"bias": choice.bias, "open_world_bias": open_bias}
        about.append({"seed": choice.seed, "epoch": choice.epoch, **biases})
    return {
        "method": run.settings.method,
        "preset": run.settings.preset,
        "weights": run.recipe["weights"] if run.recipe else None,
        "split": split,
        "epochs": checkpoint.epoch,
        **make_results(summary, figures, about),
    }
