"""What is installed: the wheel, used from outside the checkout, and the versions beside it."""

import importlib.metadata
import os
import pathlib
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .support import run, train_arguments

CHECKOUT = pathlib.Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not (CHECKOUT / "pyproject.toml").exists(), reason="no checkout")


def project():
    return tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


def test_no_release_upstream_enters_the_libraries_that_break_together():
    ranges = {each.name: each.specifier for each in map(Requirement, project()["dependencies"])}
    for name in ("jax", "flax", "optax", "orbax-checkpoint"):
        assert {bound.operator for bound in ranges[name]} & {"<=", "=="}, name


def test_each_cuda_extra_brings_its_own_plugin_alone():
    extras = project()["optional-dependencies"]

    def plugins(extra):
        wanted = map(Requirement, importlib.metadata.requires("jax"))
        names = {each.name for each in wanted if each.marker and each.marker.evaluate(extra)}
        return names - {"jaxlib"}

    for name, version in (("cuda", 12), ("cuda12", 12), ("cuda13", 13)):
        (extra,) = Requirement(*extras[name]).extras
        assert plugins({"extra": extra}) == {f"jax-cuda{version}-plugin"}


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_the_lock_pins_every_dependency_within_its_range_and_names_no_address(python):
    text = (CHECKOUT / "requirements.lock").read_text()
    assert "://" not in text
    machine = {"python_version": python, "python_full_version": f"{python}.0"}
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    pins = [pin for pin in pins if not pin.marker or pin.marker.evaluate(machine)]
    locked = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}
    assert locked["jax-cuda12-plugin"] == locked["jax-cuda13-plugin"] == locked["jaxlib"]
    for wanted in map(Requirement, project()["dependencies"]):
        assert locked[canonicalize_name(wanted.name)] in wanted.specifier, "Run .ci/lock."


@pytest.mark.slow
def test_the_wheel_trains_with_its_own_copy_of_the_configs(toy, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    packages = {path.name for path in (tmp_path / "site").iterdir() if path.suffix != ".dist-info"}
    assert packages == {"hidc_tce_jax", "feature_extraction"}
    assert (tmp_path / "site/hidc_tce_jax/tests/samples/run-1-tce/run.json").exists()
    templates = "hidc_tce_jax/reporting/page/templates"
    assert set(os.listdir(tmp_path / "site" / templates)) == set(os.listdir(CHECKOUT / templates))
    (entry_points,) = (tmp_path / "site").glob("*.dist-info/entry_points.txt")
    assert "hidc-tce = hidc_tce_jax.cli:main" in entry_points.read_text()
    table, _ = run(*train_arguments(toy, "run"), cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert "hidc:custom" in table
