"""Keeps what opening a finished run gave, so the next command need not restore and calibrate."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from feature_extraction.common.errors import InputError
from feature_extraction.common.folders import cache_folder, is_remote, read_arrays, write_arrays
from feature_extraction.walking import folder_state
from hidc_tce_jax.runs.folder import REFIT, read_run
from hidc_tce_jax.scoring.calibration import Calibration, World
from hidc_tce_jax.scoring.column_calibration import ColumnCalibration
from hidc_tce_jax.scoring.fitted import BestEpoch, Fitted
from hidc_tce_jax.scoring.scorer import Scorer, by_name, from_names
from hidc_tce_jax.scoring.sides import Sides

_MOST_KEPT = 8


class Opened(NamedTuple):
    fitted: Fitted
    calibration: Calibration
    is_refit: bool
    is_finished: bool = True


def remembered(folder: epath.Path, choices: object, open_run: Callable[[], Opened]) -> Opened:
    """`open_run()`, which must depend only on the folder and the `choices`."""
    if is_remote(folder):
        return open_run()
    key = hashlib.sha256(os.fsencode(folder) + repr(choices).encode()).hexdigest()[:16]
    path, state = cache_folder() / "runs" / f"{key}.npz", _state(folder)

    @functools.cache
    def whole() -> Calibration:
        if _state(folder) != state:
            raise InputError(f"{folder} has changed since it was opened. Run the command again.")
        return open_run().calibration

    with contextlib.suppress(InputError, OSError):
        about = json.loads(read_arrays(path, ["about"])["about"].item())
        if about["state"] == state:
            return _restored(folder, about, read_arrays(path, about["arrays"]), whole)
    opened = open_run()
    if opened.is_finished and opened.fitted.spec.unseen_share:
        with contextlib.suppress(OSError):
            _keep(path, state, opened)
    return opened


def _state(folder: epath.Path) -> str:
    """Also of this package, since another release may calibrate otherwise."""
    sources = folder / "checkpoints", folder / "data", folder / REFIT
    times = [os.stat(path).st_ctime_ns for path in (__file__, folder / "run.json")]
    return f"{folder_state(*sources)} {times}"


def _keep(path: epath.Path, state: str, opened: Opened) -> None:
    fitted, calibration = opened.fitted, opened.calibration
    parts = {"listed": calibration.world("listed"), "columns": calibration.columns()}
    arrays = by_name(fitted.weights) | by_name(parts | {"tuned": fitted.tuned})
    about = {
        "state": state,
        "arrays": list(arrays),
        "best": dataclasses.astuple(fitted.best),
        "is_refit": opened.is_refit,
        "temperature": calibration.temperature,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_arrays(path, arrays | {"about": json.dumps(about)})
    for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MOST_KEPT]:
        old.unlink()


def _restored(
    folder: epath.Path,
    about: dict[str, Any],
    arrays: dict[str, np.ndarray],
    whole: Callable[[], Calibration],
) -> Opened:
    """Only what a plain answer needs is kept. The rest comes from the `whole` run, if asked for."""

    def part(name: str) -> dict[str, Any]:
        return {k.removeprefix(name): v for k, v in arrays.items() if k.startswith(name)}

    spec = read_run(folder / REFIT if about["is_refit"] else folder)
    scorer = Scorer.create(spec.settings, spec.task)
    weights = jax.device_put(from_names(scorer.abstract_weights(), arrays))
    fitted = Fitted(spec, scorer, weights, BestEpoch(*about["best"]))
    listed, columns = None, ColumnCalibration(**own) if (own := part("columns.")) else None
    if own := part("listed."):
        sides = Sides(**part("listed.sides."))
        listed = World(own["even_bias"].item(), sides, own["labels"], own["is_seen"])
    calibration = Calibration(
        about["temperature"],
        world=lambda name: listed if name == "listed" else whole().world(name),
        prior=lambda: whole().prior(),
        familiarity=lambda: whole().familiarity(),
        columns=lambda: columns,
        text_mix=lambda texts: whole().text_mix(texts),
    )
    tuned = part("tuned.")
    return Opened(fitted.with_tuned(tuned) if tuned else fitted, calibration, about["is_refit"])
