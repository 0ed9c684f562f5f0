"""Two real processes on 127.0.0.1, with two devices each."""

import contextlib
import importlib
import signal
import socket
import sys
import types

import numpy as np
import pytest

from feature_extraction import InputError, extract_features, load_features
from feature_extraction.common import hosts
from feature_extraction.common.command import run_command, split_overrides

from ...support import read_log, start, train_arguments, wait_for, write_images
from ...training.test_devices import ABOVE_TESTS, COMMON, CPU, METHOD, assert_same_run, train

NAMES = [f"{number}.png" for number in range(7)]
DONE = 2  # Before the job. Neither processes nor devices share the rest evenly.


@pytest.fixture(scope="module")
def job(toy, random_weights, tmp_path_factory):
    """Runs `_several_commands`, and sends SIGTERM to the second process alone."""
    folder = tmp_path_factory.mktemp("job")
    images = write_images(folder / "images", NAMES)
    extract_features(
        images, folder / "store", weights=random_weights, files=NAMES[:DONE], batch_size=2
    )
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    endless = COMMON | {"train.epochs": 100000, "train.across_devices": "batches"}
    flags = [
        *train_arguments(toy, folder / "run", METHOD, endless)[1:],
        f"--images={images}",
        f"--output={folder / 'store'}",
        f"--weights={random_weights}",
        "--batch_size=1",
        f"--coordinator=127.0.0.1:{port}",
        "--num_processes=2",
    ]
    options = {"cwd": ABOVE_TESTS, "JAX_NUM_CPU_DEVICES": "2", **CPU}
    options |= {"XDG_CACHE_HOME": str(folder / "cache"), "JAX_COMPILATION_CACHE_DIR": None}
    log = folder / "run/metrics.jsonl"
    with contextlib.ExitStack() as stack:
        both = [
            stack.enter_context(start(__name__, *flags, f"--process_id={number}", **options))
            for number in range(2)
        ]
        wait_for(lambda: log.exists() and '{"epoch": 2,' in log.read_text(), both[1])
        both[1].send_signal(signal.SIGTERM)
        outs, errs = zip(*(process.communicate(timeout=120) for process in both), strict=True)
    statuses = [process.returncode for process in both]
    return types.SimpleNamespace(folder=folder, outs=outs, errs=errs, statuses=statuses)


@pytest.mark.slow
def test_a_signal_to_one_stops_both_and_one_process_resumes(job, toy, tmp_path, caplog):
    workdir = job.folder / "run"
    stopped = read_log(workdir)[-1]["epoch"]
    assert job.statuses == [143, 143], job.errs
    assert "on 4 x cpu, split by batches" in job.errs[0]
    for err in job.errs:
        assert f"Stopped after epoch {stopped}." in err
        assert "Traceback" not in err
    caplog.set_level("INFO", "hidc_tce_jax")
    longer = {"train.epochs": stopped + 2, "train.across_devices": "none"}
    assert_same_run(train(toy, workdir, longer), train(toy, tmp_path, longer))
    assert f"Resuming {workdir} after epoch {stopped}," in caplog.text


@pytest.mark.slow
def test_a_job_keeps_no_compiled_programs_that_only_one_host_would_have(job):
    assert not (job.folder / "cache/hidc_tce_jax/compiled").exists()


@pytest.mark.slow
def test_processes_that_differ_all_say_so(job):
    for err in job.errs:
        assert "The processes differ in seed." in err
        assert "config.train.epochs must be at least 1" in err
    assert "Process 1 stopped: config.train.epochs" in job.errs[0]


@pytest.mark.slow
def test_two_processes_resume_a_store_and_extract_what_one_does(job, random_weights, tmp_path):
    store = job.folder / "store"
    assert job.outs[0].startswith(f"{store}\n")
    assert str(store) not in job.outs[1]
    shards = [dict(np.load(path))["files"].tolist() for path in sorted(store.glob("shards/*"))]
    assert shards == [NAMES[:DONE], NAMES[DONE::2], NAMES[DONE + 1 :: 2]]
    extract_features(
        job.folder / "images", tmp_path / "alone", weights=random_weights, batch_size=2
    )
    for array in ("features", "stage2"):
        together, alone = (load_features(path, array=array) for path in (store, tmp_path / "alone"))
        assert (together.files, together.recipe) == (NAMES, alone.recipe)
        np.testing.assert_allclose(together.features, alone.features, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("coordinator", "count", "number", "message"),
    [
        ("", 2, None, "need --coordinator=HOST:PORT"),
        ("", None, 0, "need --coordinator=HOST:PORT"),
        ("127.0.0.1", 2, 0, "must be HOST:PORT or auto, not '127.0.0.1'"),
        ("127.0.0.1:0", 2, 0, "must be HOST:PORT"),
        ("127.0.0.1:65536", 2, 0, "must be HOST:PORT"),
        ("127.0.0.1:1234", None, 0, "needs --num_processes=N"),
        ("127.0.0.1:1234", 2, None, "--process_id from 0 to N - 1"),
        ("127.0.0.1:1234", 2, 2, "--process_id from 0 to N - 1"),
        ("127.0.0.1:1234", 2, -1, "--process_id from 0 to N - 1"),
    ],
)
def test_wrong_flags_are_refused_before_connecting(
    monkeypatch, coordinator, count, number, message
):
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **__: pytest.fail("It connected."))
    with pytest.raises(InputError, match=message):
        hosts.join(coordinator, count, number)


def _several_commands():
    """Starting a job is slow, so this one makes two mistakes, extracts, and then trains."""
    extraction = importlib.import_module("feature_extraction.__main__")
    training = importlib.import_module("hidc_tce_jax.main")
    sys.argv[:], overrides = split_overrides(sys.argv)

    def main():
        for mistake in ({"seed": "1"}, {"train.epochs": "0"}):
            with pytest.raises(InputError) as refusal:
                training.main(overrides | ({} if hosts.everyone().is_first else mistake))
            print(refusal.value, file=sys.stderr)
        extraction.main()
        training.main(overrides)

    run_command(main, across_hosts=True)


if __name__ == "__main__":
    _several_commands()
