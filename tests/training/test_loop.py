import errno
import json
import shutil
import struct

import numpy as np
import pytest
from etils import epath
from tensorboardX.proto.event_pb2 import Event

from feature_extraction.common.torch_file import read_torch_file
from hidc_tce_jax import InputError, evaluate_run, train_and_evaluate
from hidc_tce_jax.training.runner import Runner

from ..support import (
    AWKWARD_NAME,
    NATURAL_METADATA,
    contents,
    read_log,
    toy_config,
    write_benchmark,
    write_t7,
    write_toy_benchmark,
)

# At this rate the validation score goes up and down, so the best epoch is not the last.
TWO_SEEDS = {"num_seeds": 2, "train.epochs": 12, "optimizer.learning_rate": 0.03}


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    return workdir, train_and_evaluate(toy_config(toy, changes=TWO_SEEDS), workdir)


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / AWKWARD_NAME)


def test_a_run_is_evaluated_without_its_data_and_after_a_move(tmp_path):
    root = write_toy_benchmark(tmp_path / "data")
    train_and_evaluate(toy_config(root, changes={"train.epochs": 40}), tmp_path / "run")
    shutil.rmtree(root)
    results = evaluate_run((tmp_path / "run").rename(tmp_path / "moved"))
    assert results["hidc"]["closed"] > 80
    assert results["standard"]["auc"] > 40
    assert results["validation_bias"]["hm"] > 40
    sizes = {"seen": 15, "unseen": 5, "closed_world": 20, "listed": 25, "open_world": 30}
    assert results["candidate_sets"] == sizes


def test_each_seed_keeps_its_best_epoch_and_that_epochs_bias(trained):
    workdir, results = trained
    assert results["split"] == "val"
    for seed in results["seeds"]:
        scores = [r["val"]["standard.auc"] for r in read_log(workdir) if r["seed"] == seed["seed"]]
        assert len(scores) == 12
        assert seed["epoch"] == np.argmax(scores) + 1
        assert seed["standard"]["auc"] == pytest.approx(max(scores))
        assert seed["validation_bias"]["hm"] == pytest.approx(seed["exact"]["best_hm"])
        open_world = seed["open_world"]
        assert open_world["validation_bias"]["hm"] == pytest.approx(open_world["exact"]["best_hm"])
    assert min(seed["epoch"] for seed in results["seeds"]) < 12
    both = [seed["standard"]["auc"] for seed in results["seeds"]]
    assert results["standard"]["auc"] == pytest.approx(np.mean(both))
    assert results["std"]["standard"]["auc"] == pytest.approx(np.std(both, ddof=1))


def test_test_labels_change_nothing_in_training(trained, toy, tmp_path):
    root = shutil.copytree(toy, tmp_path / "data")
    records = read_torch_file(epath.Path(root / NATURAL_METADATA))
    tested = [record for record in records if record["set"] == "test"]
    for record, image in zip(tested, [record["image"] for record in reversed(tested)], strict=True):
        record["image"] = image
    write_t7(root / NATURAL_METADATA, records)
    results = train_and_evaluate(toy_config(root, changes=TWO_SEEDS), tmp_path / "run")
    assert results["fingerprint"] != trained[1]["fingerprint"]
    assert results | {"fingerprint": ""} == trained[1] | {"fingerprint": ""}
    assert (
        evaluate_run(tmp_path / "run")["exact"]["auc"]
        < evaluate_run(trained[0])["exact"]["auc"] / 2
    )


@pytest.mark.parametrize("place", ["checkpoint", "log"])
def test_a_full_disk_stops_training_and_loses_nothing(copy, toy, monkeypatch, place):
    def refuse_late_epochs(self, event):
        if event.step > epochs:
            raise OSError(errno.ENOSPC, "The disk is full")

    config = json.loads((copy / "run.json").read_text())["config"]
    epochs = config["train"]["epochs"]
    config["train"]["epochs"] += 1
    before = contents(copy / "checkpoints")
    with monkeypatch.context() as full:
        usage = shutil.disk_usage(copy)._replace(free=1000)
        full.setattr("shutil.disk_usage", lambda _: usage)
        if place == "log":
            full.setattr(
                "tensorboardX.event_file_writer.EventsWriter.write_event", refuse_late_epochs
            )
        with pytest.raises(OSError, match="is full"):
            train_and_evaluate(config, copy)
    assert contents(copy / "checkpoints") == before
    assert train_and_evaluate(config, copy)["epochs"] == epochs + 1


def test_tensorboard_has_each_epoch_once_after_a_resume(copy, toy):
    train_and_evaluate(toy_config(toy, changes=TWO_SEEDS | {"train.epochs": 14}), copy)
    (events,) = (copy / "tensorboard/seed_1").iterdir()
    content, losses = events.read_bytes(), []
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        losses += [
            (event.step, v.simple_value) for v in event.summary.value if v.tag == "train/loss"
        ]
    assert losses == [(r["epoch"], r["train"]["loss"]) for r in read_log(copy) if r["seed"] == 1]
    assert len(losses) == 14


def test_the_data_may_move_between_runs(copy, toy, tmp_path):
    moved = shutil.copytree(toy, tmp_path / "moved")
    config = toy_config(moved, changes=TWO_SEEDS | {"train.epochs": 13})
    assert train_and_evaluate(config, copy)["epochs"] == 13


def test_fewer_epochs_than_are_done_change_nothing(trained, copy, toy):
    before = contents(copy)
    config = toy_config(toy, changes=TWO_SEEDS | {"train.epochs": 3})
    assert train_and_evaluate(config, copy) == trained[1]
    assert contents(copy) == before


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("tce.py:custom", {}, "method was hidc, is tce"),
        ("hidc.py:custom", {"model.margin": 0.1}, r"model\.margin was .*, is 0\.1"),
        ("hidc.py:custom", {"seed": 5}, "seed was 0, is 5"),
        ("hidc.py:custom", {"data.split": "old"}, "other data: the labels"),
    ],
)
def test_another_model_in_a_used_workdir_is_refused(copy, toy, name, changes, message):
    before = contents(copy)
    with pytest.raises(InputError, match=message):
        train_and_evaluate(toy_config(toy, name, TWO_SEEDS | changes), copy)
    assert contents(copy) == before


def test_other_features_under_the_same_name_are_refused(copy, toy, tmp_path):
    root, before = shutil.copytree(toy, tmp_path / "data"), contents(copy)
    with np.load(toy / "features.npz") as saved:
        np.savez(root / "features.npz", features=saved["features"] * 2, files=saved["files"])
    with pytest.raises(InputError, match="the features differ"):
        train_and_evaluate(toy_config(root, changes=TWO_SEEDS), copy)
    assert contents(copy) == before


def test_a_folder_of_other_files_is_refused(toy, tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(InputError, match="holds other files"):
        train_and_evaluate(toy_config(toy), tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        evaluate_run(tmp_path / "mistyped")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"optimizer.group_rates.anchors": 0.1},
            "names no part of this model. Did you mean anchor",
        ),
        ({"train.select_by": "auc"}, "select_by is auc"),
    ],
)
def test_a_mistake_leaves_the_workdir_free(toy, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train_and_evaluate(toy_config(toy, changes=changes), tmp_path)
    assert not contents(tmp_path)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_epoch(
    trained, toy, tmp_path, monkeypatch
):
    advance = Runner.advance

    def spoil_the_fourth(self):
        if self.epoch == 3:
            data = self.pipeline.data
            self.pipeline.data = data._replace(features=data.features.at[5].set(np.nan))
        return advance(self)

    config = toy_config(toy, changes=TWO_SEEDS)
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "advance", spoil_the_fourth)
        with pytest.raises(
            InputError, match=r"loss became non-finite in epoch 4\. Epoch 3 is kept"
        ):
            train_and_evaluate(config, tmp_path)
    assert evaluate_run(tmp_path)["epochs"] == 3
    assert train_and_evaluate(config, tmp_path) == trained[1]


def test_a_rate_that_is_far_too_high_is_reported(toy, tmp_path):
    with pytest.raises(InputError, match="non-finite in epoch 1"):
        train_and_evaluate(toy_config(toy, changes={"optimizer.learning_rate": 1e30}), tmp_path)
    with pytest.raises(InputError, match="no checkpoint yet"):
        evaluate_run(tmp_path)


@pytest.mark.slow
def test_the_old_split_keeps_its_last_epoch_unless_pairs_are_held_out(toy, tmp_path):
    assert train_and_evaluate(toy_config(toy, "hidc.py:ut_zappos_old"), tmp_path / "whole") is None
    results = evaluate_run(tmp_path / "whole")
    assert (results["seeds"][0]["epoch"], results["seeds"][0]["bias"]) == (4, None)
    assert results["standard"]["auc"] is None
    assert results["hidc"]["h_mean"] > results["chance"]["hidc"]["h_mean"]
    with pytest.raises(InputError, match="has no val split"):
        evaluate_run(tmp_path / "whole", split="val")

    config = toy_config(toy, "hidc.py:ut_zappos_old", {"data.holdout": 0.2})
    assert train_and_evaluate(config, tmp_path / "held")["images"] == {"seen": 12, "unseen": 96}
    assert evaluate_run(tmp_path / "held")["candidate_sets"]["unseen"] == 10


def test_standardising_uses_the_training_images_alone(toy, tmp_path):
    train_and_evaluate(toy_config(toy, changes={"data.standardize": True}), tmp_path)
    with np.load(toy / "features.npz") as saved, np.load(tmp_path / "data/inputs.npz") as kept:
        records = read_torch_file(epath.Path(toy / NATURAL_METADATA))
        train = saved["features"][[record["set"] == "train" for record in records]]
        np.testing.assert_allclose(kept["feature_mean"], train.mean(axis=0), atol=1e-5)
        np.testing.assert_allclose(kept["feature_scale"], train.std(axis=0), atol=1e-5)


def test_a_newer_format_and_a_damaged_checkpoint_are_explained(copy):
    (best,) = copy.glob("checkpoints/*/best")
    shutil.rmtree(best)
    with pytest.raises(InputError, match=r"checkpoint .* cannot be read"):
        evaluate_run(copy)
    manifest = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        evaluate_run(copy)


@pytest.mark.parametrize("preset", ["hidc.py:mit_states_old", "tce.py:mit_states"])
@pytest.mark.slow
def test_mit_states_presets_train_over_the_real_pair_lists(reference_data, tmp_path, preset):
    lists = reference_data / "mit-states/compositional-split-natural"
    train, val, test = (
        {tuple(line.split()) for line in (lists / f"{part}_pairs.txt").read_text().splitlines()}
        for part in ("train", "val", "test")
    )
    pairs = map(sorted, (train, val - train, test - train))
    root = write_benchmark(tmp_path / "data", *pairs, per_pair=(4, 1, 2), size=64)
    changes = {"data.word_vectors": reference_data / "glove/mit-states.300d.txt", "model.size": 64}
    train_and_evaluate(
        toy_config(root, preset, changes | {"train.epochs": 15, "train.validate_every": 5}),
        tmp_path / "run",
    )
    results = evaluate_run(tmp_path / "run")
    assert results["candidate_sets"]["listed"] == 1962
    assert results["candidate_sets"]["open_world"] == 28175
    assert results["hidc"]["closed"] > 20 * results["chance"]["hidc"]["closed"]


@pytest.mark.parametrize(
    ("margin", "weight", "warns"), [(1e6, 1.0, True), (1e6, 0.0, False), (0.0, 1.0, False)]
)
def test_a_weighted_loss_that_was_always_zero_is_named(
    margin, weight, warns, toy, tmp_path, caplog
):
    changes = {"model.rvc_margin": margin, "model.rvc_weight": weight, "train.epochs": 2}
    train_and_evaluate(toy_config(toy, "tce.py:custom", changes), tmp_path)
    warnings = [record.message for record in caplog.records if "was zero" in record.message]
    assert len(warnings) == warns
    assert all("config.model.rvc_weight is 1.0, but loss.rvc" in text for text in warnings)
