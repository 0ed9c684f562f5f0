"""Real processes and real signals."""

import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from hidc_tce_jax.runs import checkpoints

from ..support import read_log, run, start, train_arguments, wait_for

pytestmark = pytest.mark.slow

EPOCHS = 30
CPU = {"JAX_PLATFORMS": "cpu"}


def command(toy, workdir, **changes):
    changes = {"num_seeds": 2, "train.epochs": EPOCHS, **changes}
    return train_arguments(toy, workdir, "tce.py:custom", changes)


def has_logged(workdir, epoch):
    path = workdir / "metrics.jsonl"
    return lambda: path.exists() and f'{{"epoch": {epoch},' in path.read_text()


def outcome(workdir):
    """The log, and the bytes of every saved array."""
    (folder,) = (workdir / "checkpoints").iterdir()
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
        arrays = {item: reader.restore(folder / item) for item in ("latest", "best")}
    saved = jax.tree.map(lambda array: np.asarray(array).tobytes(), arrays)
    return folder.name, read_log(workdir), (folder / "choices/metadata").read_text(), saved


@pytest.fixture(scope="module")
def unbroken(toy, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    run(*command(toy, workdir), **CPU)
    return outcome(workdir)


@pytest.mark.parametrize(
    ("number", "status", "seconds"),
    [
        (signal.SIGTERM, 143, 1000),
        (signal.SIGINT, 130, 1000),
        (signal.SIGKILL, -9, 1000),  # The log is ahead of the checkpoint.
        (signal.SIGKILL, -9, 0),  # In the middle of a save.
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(toy, tmp_path, unbroken, number, status, seconds):
    endless = {"train.epochs": 100000, "train.checkpoint_seconds": seconds}
    with start(*command(toy, tmp_path, **endless), **CPU) as process:
        wait_for(has_logged(tmp_path, 5), process)
        if not seconds:
            wait_for(lambda: any(tmp_path.glob("checkpoints/*tmp*")), process)
        process.send_signal(number)
        _, log = process.communicate(timeout=120)
    assert process.returncode == status, log
    if number == signal.SIGKILL:
        with (tmp_path / "metrics.jsonl").open("a") as file:
            file.write('{"epoch": 9, "se')
    else:
        assert checkpoints.latest_epoch(epath.Path(tmp_path)) == read_log(tmp_path)[-1]["epoch"]
    _, log = run(*command(toy, tmp_path), **CPU)
    assert "Resuming" in log
    assert outcome(tmp_path) == unbroken


def test_a_run_may_be_lengthened_on_another_number_of_devices(toy, tmp_path, unbroken):
    run(*command(toy, tmp_path, **{"train.epochs": 7}), JAX_NUM_CPU_DEVICES="4", **CPU)
    run(*command(toy, tmp_path), **CPU)
    assert outcome(tmp_path) == unbroken


def test_a_second_process_is_refused_while_evaluation_may_look(toy, tmp_path):
    arguments = command(toy, tmp_path, **{"train.epochs": 100000})
    with start(*arguments, **CPU) as first:
        try:
            wait_for(has_logged(tmp_path, 2), first)
            _, log = run(*arguments, status=1, **CPU)
            table, _ = run("hidc_tce_jax.evaluate", f"--workdir={tmp_path}", **CPU)
            assert first.poll() is None
        finally:
            first.kill()
    assert "Another process is writing" in log
    assert "test split" in table
