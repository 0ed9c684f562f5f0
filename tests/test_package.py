"""The wheel, used from outside the checkout."""

import pathlib
import subprocess
import sys
import zipfile

import pytest

from .support import run, train_arguments

CHECKOUT = pathlib.Path(__file__).parents[1]


@pytest.mark.skipif(not (CHECKOUT / "pyproject.toml").exists(), reason="needs the checkout")
def test_the_wheel_trains_with_its_own_copy_of_the_configs(toy, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    packages = {path.name for path in (tmp_path / "site").iterdir() if path.suffix != ".dist-info"}
    assert packages == {"hidc_tce_jax", "feature_extraction"}
    assert (tmp_path / "site/hidc_tce_jax/tests/samples/run-1-tce/run.json").exists()
    assert len(list((tmp_path / "site/hidc_tce_jax/reporting/templates").iterdir())) == 3
    table, _ = run(*train_arguments(toy, "run"), cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert "hidc:custom" in table
