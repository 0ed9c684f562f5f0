import shutil

import numpy as np
import pytest
from etils import epath

from feature_extraction import InputError
from feature_extraction.common.torch_file import read_torch_file
from hidc_tce_jax.data.labels import rows_of
from hidc_tce_jax.data.readers.pair_lists import read_pairs
from hidc_tce_jax.data.sources import read_labels
from hidc_tce_jax.data.splits.holdout import hold_out
from hidc_tce_jax.settings import DataSettings

from ...support import ATTRIBUTES, NATURAL_METADATA, OBJECTS, write_t7, write_toy_benchmark


@pytest.fixture(autouse=True)
def no_image_checks(monkeypatch):
    monkeypatch.setattr("hidc_tce_jax.data.sources._bad_images", lambda *_: {})


def audited(root, split="auto"):
    return read_labels(DataSettings(root=str(root), split=split), [])


def read_benchmark(root, split):
    return audited(root, split).labels


def counts(labels):
    """For each split: pairs, seen images and unseen images."""
    found = {}
    for name, split in labels.splits.items():
        seen = rows_of(split.labels, labels.splits["train"].pairs) >= 0
        found[name] = (len(split.pairs), seen.sum(), (~seen).sum())
    return found


def with_record(toy, tmp_path, **record):
    root = epath.Path(shutil.copytree(toy, tmp_path / "root"))
    write_t7(root / NATURAL_METADATA, [record, *read_torch_file(root / NATURAL_METADATA)])
    return root


def test_both_splits(toy):
    natural, old = (read_benchmark(epath.Path(toy), split) for split in ("auto", "old"))
    assert counts(natural) == {"train": (15, 360, 0), "val": (20, 60, 50), "test": (20, 60, 50)}
    assert counts(old) == {"train": (15, 480, 0), "test": (10, 0, 100)}
    for split in natural.splits.values():
        for file, (a, o) in zip(split.files, split.labels, strict=True):
            assert file.startswith(f"{ATTRIBUTES[a]}_{OBJECTS[o]}/")


def test_ut_zappos_has_the_published_counts(ut_zappos):
    natural, old = (read_benchmark(epath.Path(ut_zappos), split) for split in ("natural", "old"))
    assert counts(natural) == {
        "train": (83, 22998, 0),
        "val": (30, 877, 2337),
        "test": (36, 1023, 1891),
    }
    assert counts(old) == {"train": (83, 24898, 0), "test": (33, 0, 4228)}


@pytest.mark.parametrize(
    "record",
    [
        {"attr": "NA", "obj": "bag", "set": "train"},
        {"attr": "dry", "obj": "bag", "set": "NA"},
        {"attr": "dry", "obj": "pen", "set": "train"},
    ],
)
def test_records_that_the_field_drops(toy, tmp_path, record):
    labels = read_benchmark(with_record(toy, tmp_path, image="x.png", **record), "natural")
    assert labels.fingerprint() == read_benchmark(epath.Path(toy), "natural").fingerprint()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"attr": "dry", "obj": "bag", "set": "dev"}, "record 1: set is 'dev'"),
        ({"attr": "dry", "obj": "cup", "set": "train"}, "dry cup is not in train_pairs.txt"),
        ({"attr": "dry", "obj": "hat", "set": "val"}, "dry hat is not in val_pairs.txt"),
        ({"attr": "dry", "set": "val"}, "record 1: obj is missing"),
    ],
)
def test_contradictory_records_are_refused(toy, tmp_path, record, message):
    with pytest.raises(InputError, match=message):
        read_benchmark(with_record(toy, tmp_path, image="x.png", **record), "natural")


def test_an_image_in_two_splits_is_named(toy, tmp_path, caplog):
    root = with_record(toy, tmp_path, image="dry_bag/0.png", attr="dry", obj="bag", set="test")
    read_benchmark(root, "natural")
    assert "more than one split (1):\n  dry_bag/0.png: test (row 1), train (row 2)" in caplog.text


def test_a_published_split_keeps_its_faults_and_names_them(toy, tmp_path):
    root = with_record(toy, tmp_path, image="x.png", attr="torn", obj="bag", set="test")
    for part, line in [("train", "dry pen"), ("test", "torn bag")]:
        with open(root / f"compositional-split-natural/{part}_pairs.txt", "a") as file:
            file.write(line)
    found = audited(root)
    assert found.findings.notices == {
        "pairs_without_images": ["dry pen"],
        "labels_absent_from_training": ["attribute torn (1 held out)"],
    }
    assert counts(found.labels)["train"] == (16, 360, 0)
    assert "x.png" in found.labels.splits["test"].files


def test_pair_lists_and_metadata_may_differ_in_case(toy, tmp_path, caplog):
    root = epath.Path(shutil.copytree(toy, tmp_path / "root"))
    listed = root / "compositional-split-natural/val_pairs.txt"
    listed.write_text(listed.read_text().upper())
    assert audited(root).labels.fingerprint() == audited(toy).labels.fingerprint()
    assert "'DRY' into 'dry'" in caplog.text


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("images", "{attr}_{obj}/{file}"),
        ("release_dataset/images", "{attr} {obj}/{file}"),
        ("ut-zap50k-images", "Shoes/{obj}/{attr} & Co./{file}"),
        ("", "Shoes/{obj}/{attr} & Co./{file}"),
        ("images", "{attr}-{obj}-{file}"),  # As C-GQA has them.
    ],
)
def test_images_are_found_where_a_download_leaves_them(tmp_path, folder, name):
    root = write_toy_benchmark(tmp_path, per_pair=(1, 1, 1))
    records, trained = read_torch_file(epath.Path(root / NATURAL_METADATA)), []
    for record in records:
        own = name.format(**record, file=record["image"].partition("/")[2])
        (root / folder / own).parent.mkdir(parents=True, exist_ok=True)
        (root / folder / own).touch()
        record |= {"_image": own} if "Shoes" in own else {} if "/" in own else {"image": own}
        trained += [own] * (record["set"] == "train")
    write_t7(root / NATURAL_METADATA, records)
    found = audited(root)
    assert (str(found.images), found.labels.splits["train"].files) == (str(root / folder), trained)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_pair_lists_however_they_were_saved(tmp_path, encoding, newline):
    text = "usé\tsac \n\n  NA \xa0007".replace("\n", newline)
    (tmp_path / "pairs.txt").write_bytes(text.encode(encoding))
    assert read_pairs(epath.Path(tmp_path / "pairs.txt")) == {("usé", "sac"), ("NA", "007")}


@pytest.mark.parametrize(
    "text",
    [
        "faux fur\tankle boots\nwet\tdog\t\n",
        "My pairs;\n;\nAttribute;Object\nfaux  fur ; ankle boots\nwet;dog",
        'attr,obj\n"faux fur", "ankle boots"\nwet, dog\n',
        "n,object,attribute,note\n1,ankle boots,faux fur,\n2,dog,wet,rare\n",
    ],
)
def test_pair_lists_from_a_spreadsheet(tmp_path, text):
    (tmp_path / "pairs.txt").write_text(text)
    assert read_pairs(epath.Path(tmp_path / "pairs.txt")) == {
        ("faux fur", "ankle boots"),
        ("wet", "dog"),
    }


def test_a_bad_line_in_a_pair_list_is_named(tmp_path):
    (tmp_path / "pairs.txt").write_text("wet dog\n\nvery wet dog\n")
    with pytest.raises(InputError, match=r"pairs\.txt, line 3"):
        read_pairs(epath.Path(tmp_path / "pairs.txt"))


@pytest.mark.parametrize("seed", range(5))
def test_holding_out_divides_the_training_images_alone(toy, seed):
    whole = read_benchmark(epath.Path(toy), "old")
    held = hold_out(whole, 0.4, seed)
    train, val = held.splits["train"], held.splits["val"]
    assert held.splits["test"] is whole.splits["test"]
    assert sorted(train.files + val.files) == sorted(whole.splits["train"].files)
    assert [len(np.unique(part)) for part in train.labels.T] == [5, 6]
    assert counts(held)["train"] == (9, 9 * 31, 0)
    assert counts(held)["val"] == (15, 9, 6 * 32)
    assert hold_out(whole, 0.4, seed).fingerprint() == held.fingerprint()
    assert hold_out(whole, 0.4, seed + 1).fingerprint() != held.fingerprint()


def test_holding_out_says_why_it_cannot(toy):
    with pytest.raises(InputError, match=r"Raise data\.holdout"):
        hold_out(read_benchmark(epath.Path(toy), "old"), 0.01, 0)


def test_held_out_pairs_replace_a_natural_validation_set(toy):
    whole = read_benchmark(epath.Path(toy), "natural")
    held = hold_out(whole, 0.2, 0).splits
    assert sorted(held["train"].files + held["val"].files) == sorted(whole.splits["train"].files)
    assert held["test"].files == whole.splits["test"].files


def test_joined_pair_lists_follow_each_header_and_name_what_is_above(tmp_path, caplog):
    (tmp_path / "pairs.txt").write_text("old,car\nattr,obj\nwet,dog\nobject;attribute\nhat;red\n")
    assert read_pairs(epath.Path(tmp_path / "pairs.txt")) == {("wet", "dog"), ("red", "hat")}
    assert "above its header: 'old,car'" in caplog.text
