"""Runs each case here and in a second process on the CPU, and compares their answers."""

import logging
import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Literal, NamedTuple

import jax
import numpy as np
from etils import epath

from feature_extraction.common.errors import first_line
from feature_extraction.common.progress import hide_progress
from hidc_tce_jax.checking.cases import Case, Outcome
from hidc_tce_jax.checking.inputs import write_images

_LOG = logging.getLogger(__name__)


class Verdict(NamedTuple):
    case: Case
    result: Literal["ok", "FAILED", "skipped"]
    difference: float | None = None
    note: str = ""


def run_cases(cases: Sequence[Case]) -> Iterator[Verdict]:
    # A process has one kind of device by default, and the library's choices follow that kind.
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, context, initializer=_use_one_cpu) as cpu,
    ):
        folder = epath.Path(scratch)
        write_images(folder)
        expected: dict[object, Outcome] = {}
        for case in cases:
            if case.skipped:
                yield Verdict(case, "skipped", note=case.skipped)
                continue
            try:
                # The two take turns, so that neither slows the other's timing.
                if case.reference not in expected:
                    expected[case.reference] = cpu.submit(case.reference, folder).result()
                outcome = case.run(folder)
                difference = largest_difference(outcome, expected[case.reference])
            except Exception as error:  # The other cases show how far a fault goes.
                _LOG.exception("%s failed:", case.name)
                yield Verdict(case, "FAILED", note=first_line(error))
            else:
                is_near = difference <= case.tolerance
                yield Verdict(case, "ok" if is_near else "FAILED", difference, outcome.speed)


def largest_difference(outcome: Outcome, expected: Outcome) -> float:
    """Returns the largest norm of a seed's or an image's error, relative to its answer's norm."""
    relative_errors = []
    for name, values in outcome.answers.items():
        wanted = expected.answers[name][: len(values)].reshape(len(values), -1)
        errors = np.linalg.norm(values.reshape(wanted.shape) - wanted, axis=1)
        # Scores may share a large offset, which ranks nothing.
        offset = wanted.mean(axis=1, keepdims=True) if name == "scores" else 0
        relative_errors.append(errors / np.linalg.norm(wanted - offset, axis=1))
    return float(np.concatenate(relative_errors).max())


def _use_one_cpu() -> None:
    hide_progress()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
