import pytest

from hidc_tce_jax import evaluate_run

from .support import run, train_arguments


@pytest.mark.hub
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
        ("hidc_tce_jax.evaluate runs/x", 1, "Unexpected argument"),
        ("feature_extraction --images=nowhere --output=store", 1, "not a folder of images"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing_behind(tmp_path, arguments, status, message):
    out, log = run(*arguments.split(), status=status, cwd=tmp_path)
    assert not out
    assert message in log
    assert len(log.splitlines()) == 1
    assert not list(tmp_path.iterdir())
