import pytest
from etils import epath

from feature_extraction.common.torch_file import read_torch_file
from hidc_tce_jax import InputError, evaluate_run, train_and_evaluate, write_report

from .support import NATURAL_METADATA, run, toy_config, train_arguments, write_toy_benchmark

METHOD = "visprod_mlp.py:custom"


@pytest.mark.hub
@pytest.mark.slow
def test_the_demo_goes_from_pictures_to_figures_far_above_chance(tmp_path):
    as_a_user = {"cwd": tmp_path, "JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    for method in ("hidc", "tce"):
        table, log = run("hidc_tce_jax.main", f"--config=configs/{method}.py", **as_a_user)
        assert "timm/resnet18.a1_in1k" in table
        assert "chance" in table
        assert ("Extracting" in log) == (method == "hidc")
        (workdir,) = tmp_path.glob(f"runs/{method}-demo-*")
        results = evaluate_run(workdir)
        assert f"{results['standard']['auc']:.2f}" in table
        assert results["standard"]["auc"] > 30 * results["chance"]["standard"]["auc"]
        assert results["hidc"]["closed"] > 3 * results["chance"]["hidc"]["closed"]


def test_training_on_a_benchmark_prints_validation_figures_only(toy, tmp_path):
    table, _ = run(*train_arguments(toy, "a relative run", "hidc.py"), cwd=tmp_path)
    assert "hidc:custom" in table
    assert "val split" in table
    assert "test" not in table
    assert (tmp_path / "a relative run/run.json").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("hidc_tce_jax.main --config=configs/hidc.py:ut_zappos", 1, "--config.data.root=FOLDER"),
        ("hidc_tce_jax.main --config=configs/hidc.py --work_dir=x", 2, "Did you mean: workdir"),
        ("hidc_tce_jax.evaluate runs/x", 1, "Give either --workdir=RUN"),
        ("hidc_tce_jax.retrieve --workdir=run --where=hat photos", 1, "is COLUMN=VALUE"),
        ("feature_extraction --images=nowhere --output=store", 1, "not a folder of images"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing_behind(tmp_path, arguments, status, message):
    out, log = run(*arguments.split(), status=status, cwd=tmp_path)
    assert not out
    assert message in log
    assert len(log.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def table_of(toy, folder, split_of):
    """The toy benchmark as a table. `split_of` takes a record's split, and whether it is seen."""
    records = read_torch_file(epath.Path(toy / NATURAL_METADATA))
    seen = {(r["attr"], r["obj"]) for r in records if r["set"] == "train"}
    rows = [
        (r["image"], r["attr"], r["obj"], split_of(r["set"], (r["attr"], r["obj"]) in seen))
        for r in records
    ]
    (folder / "l.csv").write_text("\n".join(["image,attr,obj,split", *map(",".join, rows)]))
    return {"data.root": folder / "l.csv", "train.epochs": 2}


def test_a_table_that_is_all_train_gets_true_sentences(toy, tmp_path):
    changes = table_of(toy, tmp_path, lambda *_: "train")
    _, log = run(*train_arguments(toy, tmp_path / "run", METHOD, changes))
    assert "no test set, so there are no test figures" in log
    assert "evaluate" not in log
    with pytest.raises(
        InputError, match=r"no test split to score; all its images were for training\."
    ):
        evaluate_run(tmp_path / "run")


def test_the_report_names_the_figure_that_chose_the_epoch(toy, tmp_path):
    changes = table_of(
        toy, tmp_path, lambda s, is_seen: "test" if (s, is_seen) == ("val", True) else s
    )
    train_and_evaluate(toy_config(toy, METHOD, changes), tmp_path / "run")
    write_report(tmp_path / "run", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<td>hidc.h_mean</td>" in page
    assert "<td>standard.auc</td>" not in page
    assert "Validation score" in page


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_is_one_line(toy, tmp_path):
    limit = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))\n"
    (tmp_path / "limited.py").write_text(
        limit + "runpy.run_module('hidc_tce_jax.main', {}, '__main__')"
    )
    changes = {"model.hidden_size": 2000}
    root = write_toy_benchmark(tmp_path / "data", per_pair=(1, 1, 1), size=2)
    arguments = train_arguments(root, "run", "recommended.py:custom", changes)[1:]
    no_caches = {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONDONTWRITEBYTECODE": "1"}
    _, log = run("limited", *arguments, status=1, cwd=tmp_path, **no_caches)
    assert "Could not save a checkpoint" in log.splitlines()[-1]
    assert "File too large. Mend that" in log.splitlines()[-1]
    assert len(log.splitlines()) < 10
