import pytest

from feature_extraction.common.command import split_overrides
from hidc_tce_jax import InputError, load_config
from hidc_tce_jax.methods import check_settings
from hidc_tce_jax.methods.tce import TCESettings
from hidc_tce_jax.presets import make_config
from hidc_tce_jax.runs.identity import default_workdir


def settings(name, overrides=None):
    return check_settings(load_config(f"configs/{name}", overrides).to_dict())


@pytest.mark.parametrize(("preset", "cls_weight"), [("ut_zappos", 1), ("mit_states", 1000)])
def test_tces_printed_settings(preset, cls_weight):
    printed = settings(f"tce.py:{preset},paper")
    weights = {name: printed.model[f"{name}_weight"] for name in ("cls", "tri", "rec", "op", "rvc")}
    assert weights == {"cls": cls_weight, "tri": 1, "rec": 1, "op": 1, "rvc": 0.01}
    assert [printed.model[f"{name}_margin"] for name in ("object", "concept", "rvc")] == [0, 0.5, 5]
    assert printed.model["reconstruction"] == "distance"
    assert printed.optimizer.learning_rate == 1e-4
    assert printed.optimizer.group_rates == {"attribute_embeddings": 1e-5}
    assert not printed.model["every_negative"]
    assert not printed.model["rvc_relative"]
    assert (printed.model["translation_activation"], printed.train.balance) == ("relu", 0)


def test_hidcs_printed_settings():
    printed = settings("hidc.py:ut_zappos_old,paper")
    assert (printed.optimizer.weight_decay, printed.model["embedding_start"]) == (0, "linear")


def test_tces_rebuild_of_hidc():
    ut, mit = (settings(f"hidc.py:{preset},tce_rebuild") for preset in ("ut_zappos", "mit_states"))
    assert (ut.model["cls_weight"], mit.model["cls_weight"]) == (1, 1000)
    assert ut.optimizer.group_rates == {"attribute_embeddings": 5e-6}
    assert mit.optimizer.group_rates == {}
    assert not ut.model["adaptive_margins"]
    assert {value for key, value in ut.model.items() if key.endswith("activation")} == {"relu"}


def test_data_without_a_preset_means_custom():
    assert settings("hidc.py:paper", {"data.root": "mine"}).preset == "custom,paper"


def test_a_local_file_comes_before_the_shipped_one(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/hidc.py").write_text(
        "from hidc_tce_jax import load_config\n"
        "def get_config(preset):\n"
        "    return load_config(f'configs/tce.py:{preset}', {'seed': 9})\n"
    )
    monkeypatch.chdir(tmp_path)
    assert settings("hidc.py:custom").seed == 9


def test_overrides_are_read_as_their_setting_needs():
    argv = "main --config=c.py --config.model.margin=1 --config.data.root 007 --workdir w"
    argv += " --config.data.standardize --noconfig.model.adaptive_margins"
    argv += " --config.data.aliases=[('a.b','c')] --config.optimizer.group_rates.anchor=1e-3"
    rest, overrides = split_overrides(argv.split())
    assert rest == ["main", "--config=c.py", "--workdir", "w"]
    loaded = settings("hidc.py:custom", overrides)
    assert (loaded.model["margin"], loaded.model["adaptive_margins"]) == (1.0, False)
    assert (loaded.data.root, loaded.data.standardize) == ("007", True)
    assert loaded.data.aliases == (("a.b", "c"),)
    assert loaded.optimizer.group_rates == {"anchor": 1e-3}


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("hidcc.py", {}, "no config file configs/hidcc.py. Did you mean configs/hidc.py"),
        ("hidc.py:ut_zapos", {}, "no preset ut_zapos. Did you mean ut_zappos"),
        ("hidc.py:ut_zappos,mit_states", {}, "one data preset"),
        ("hidc.py", {"train.epoch": "3"}, "no setting config.train.epoch. Did you mean epochs"),
        ("hidc.py", {"trian.epochs": "3"}, "no section config.trian. Did you mean train"),
        ("hidc.py", {"train": "3"}, "config.train must be a section"),
        ("hidc.py", {"train.epochs": "2.5"}, "must be a whole number"),
        ("hidc.py", {"train.epochs": "0"}, "must be at least 1"),
        ("hidc.py", {"model.margin": "nan"}, "must be a number"),
        ("hidc.py", {"model.negatives": "hard"}, "Choose from: any, root_frequency, seen"),
        ("hidc.py", {"data.aliases": "leather"}, "must be a list"),
        ("hidc.py", {"method": "hidk"}, "no method 'hidk'"),
    ],
)
def test_mistakes_are_explained(name, overrides, message):
    with pytest.raises(InputError, match=message):
        settings(name, overrides)


def test_the_default_workdir_follows_the_model_and_not_the_epochs():
    plain, longer, other = (
        default_workdir(settings("tce.py", changes))
        for changes in ({}, {"train.epochs": 999}, {"seed": 1})
    )
    assert plain.startswith("runs/tce-demo-")
    assert plain == longer != other


@pytest.mark.parametrize("name", ["compcos.py:{}", "tce.py:{}", "hidc.py:{},tce_rebuild"])
def test_cgqa_takes_the_settings_of_mit_states_but_other_word_vectors(name):
    cgqa, mit, ut = (settings(name.format(p)) for p in ("cgqa", "mit_states", "ut_zappos"))
    assert (cgqa.model, cgqa.optimizer, cgqa.train) == (mit.model, mit.optimizer, mit.train)
    assert cgqa.model != ut.model
    assert (cgqa.data.split, cgqa.data.word_vectors) == (
        "natural",
        settings("tce.py").data.word_vectors,
    )


def test_a_config_may_give_cgqa_settings_of_its_own():
    presets = {"mit_states": {"train.epochs": 3, "seed": 1}, "cgqa": {"train.epochs": 4}}
    config = make_config("cgqa", method="tce", model=TCESettings(), common={}, presets=presets)
    assert (config.train.epochs, config.seed) == (4, 0)
