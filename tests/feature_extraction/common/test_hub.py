import hashlib
import json

import huggingface_hub
import pytest

from feature_extraction import InputError
from feature_extraction.recipes import Options, make_recipe, plan_recipe, recorded_weights
from feature_extraction.store import recipe_identity
from feature_extraction.weights import find_weights

from ..backbones.backbone_cases import RECORDED, split_into_shards, write_model

MODEL = "owner/model"


def files(version):
    return {"model.safetensors": version.encode(), "config.json": json.dumps(version).encode()}


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_a_name_means_main_whatever_other_programs_have_cached(hub):
    experiment = hub.commit(files("experiment"))
    hub.commits["experiment"] = hub.commits["main"]
    huggingface_hub.hf_hub_download(MODEL, "model.safetensors", revision="experiment")
    for version in ("first", "second"):
        commit = hub.commit(files(version))
        weights = find_weights(MODEL)
        assert (weights.path.read_text(), weights.read_beside("config.json")) == (version, version)
        assert weights.revision == commit
    assert find_weights(f"{MODEL}@experiment").revision == experiment
    with pytest.raises(InputError, match="of owner/model@v9"):
        find_weights(f"{MODEL}@v9")


def test_offline_another_snapshot_stands_in_with_a_notice(hub, go_offline, caplog):
    first = hub.commit(files("first"))
    find_weights(MODEL)
    second = hub.commit(files("second"))
    huggingface_hub.hf_hub_download(MODEL, "config.json")
    go_offline()
    assert find_weights(MODEL).path.read_text() == "first"
    assert f"is taken from the cache: model.safetensors of commit {first}" in caplog.text
    with pytest.raises(InputError, match="Could not download"):
        find_weights(f"{MODEL}@{second}")


def test_weights_in_two_forms_have_one_digest_and_an_earlier_recipe_finds_its_own(hub):
    commit = hub.commit({"model.safetensors": b"safe", "pytorch_model.bin": b"pickled"})
    huggingface_hub.hf_hub_download(MODEL, "pytorch_model.bin")
    for name in (MODEL, f"{MODEL}@{commit}"):
        assert find_weights(name).sha256 == hashlib.sha256(b"safe").hexdigest()
    digest = hashlib.sha256(b"pickled").hexdigest()
    recipe = {"weights": MODEL, "weights_revision": commit, "weights_sha256": digest}
    assert recorded_weights(recipe).path.read_bytes() == b"pickled"


def test_a_model_with_only_the_older_form_needs_no_hub_the_second_time(hub, go_offline, caplog):
    hub.commit({"pytorch_model.bin": b"pickled"})
    first = find_weights(MODEL)
    assert first.beside("config.json") is None
    go_offline()
    assert find_weights(MODEL) == first
    assert first.beside("config.json") is None
    assert not caplog.text


@pytest.mark.parametrize("status", [401, 403])  # Not logged in; the licence is not accepted.
def test_a_gated_model_asks_for_its_licence_and_a_login(hub, status):
    hub.refusal = status, "GatedRepo"
    with pytest.raises(InputError, match=r"^owner/model is gated\. Accept its licence .* log in"):
        find_weights(f"{MODEL}@v1")


def test_a_model_that_the_hub_does_not_show_may_be_private(hub):
    hub.refusal = 401, "RepoNotFound"
    with pytest.raises(InputError, match=r"If the model is private, log in .* Check the name"):
        find_weights(MODEL)


def test_shards_are_fetched_once_and_then_need_no_login_and_no_hub(
    hub, go_offline, tmp_path, caplog
):
    folder = write_model(tmp_path / "saved", json.loads(RECORDED.read_text())["vit"])
    hub.commit({path.name: path.read_bytes() for path in split_into_shards(folder).iterdir()})
    recipe = make_recipe(first := find_weights(MODEL))
    hub.refusal = 401, "GatedRepo"
    assert find_weights(MODEL) == first
    go_offline()
    assert find_weights(MODEL) == first
    assert recorded_weights(recipe).shards == first.shards
    assert len(hub.downloads) == len(list(folder.iterdir()))
    assert "is taken from the cache" not in caplog.text
    first.shards["model-00003-of-00003.safetensors"].unlink()
    with pytest.raises(InputError, match="Could not download model-00003-of-00003"):
        find_weights(MODEL)


def test_work_that_goes_on_keeps_its_revision_when_main_moves(hub, random_weights):
    hub.commit({"model.safetensors": random_weights.read_bytes()})
    earlier, _ = plan_recipe(MODEL, Options())
    hub.commit(files("second"))
    assert plan_recipe(MODEL, Options(), earlier)[0] == earlier


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("has_older", [True, False])
def test_transformers_5_nests_the_preprocessing(hub, tmp_path, is_local, has_older):
    folder = write_model(tmp_path / "saved", json.loads(RECORDED.read_text())["vit"])
    nested = {
        "size": {"height": 384, "width": 384},
        "rescale_factor": 1 / 127.5,
        "image_mean": [1] * 3,
    }
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": nested}))
    if not has_older:
        (folder / "preprocessor_config.json").unlink()
    hub.commit({path.name: path.read_bytes() for path in folder.iterdir()})
    preprocessing = make_recipe(find_weights(str(folder) if is_local else MODEL))["preprocessing"]
    assert preprocessing["crop"] == 384
    assert (preprocessing["mean"], preprocessing["std"]) == ((0.5,) * 3, (0.25,) * 3)


def test_a_recipe_records_the_revision_and_gives_every_resnet_the_papers_steps(hub, random_weights):
    timm = {"pretrained_cfg": {"interpolation": "bicubic", "crop_pct": 0.95}}
    commit = hub.commit(
        {"model.safetensors": random_weights.read_bytes(), "config.json": json.dumps(timm).encode()}
    )
    recipe = make_recipe(find_weights("timm/resnet18.a1_in1k"))
    assert recipe["weights_revision"] == commit
    preprocessing = recipe["preprocessing"]
    assert preprocessing["interpolation"] == "bilinear"
    assert (preprocessing["resize"], preprocessing["crop"]) == (256, 224)
    assert recipe_identity(recipe) == recipe_identity(
        make_recipe(find_weights(str(random_weights)))
    )
