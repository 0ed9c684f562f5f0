import json
import re
import subprocess
import sys

import pytest

from hidc_tce_jax.cli import COMMANDS

from .released import draw_shop
from .support import run


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_the_commands_flags_and_an_example_without_importing_jax(command):
    call = [sys.executable, "-X", "importtime", "-m", "hidc_tce_jax.cli", command, "--help"]
    done = subprocess.run(call, capture_output=True, text=True, check=True)
    (example,) = re.findall(rf"^Example: hidc-tce {command}\b(.*)", done.stdout, re.MULTILINE)
    listed = re.findall(r"^  --(\w+)", done.stdout, re.MULTILINE)
    assert set(re.findall(r"--(\w+)=", example)) <= set(listed)
    assert "verbosity" not in listed
    assert not re.search(r"\| +(jax|flax|orbax|PIL)$", done.stderr, re.MULTILINE)


def test_the_commands_are_listed_and_a_wrong_one_is_corrected():
    assert re.findall(r"^  (\w+)  ", run("hidc_tce_jax.cli")[0], re.MULTILINE) == list(COMMANDS)
    assert "Did you mean predict?" in run("hidc_tce_jax.cli", "predcit", status=2)[1]
    assert "Name the data," in run("hidc_tce_jax.cli", "train", status=1)[1]
    twice = ["train", "a.csv", "--config.data.root=b.csv"]
    assert "once, not as a.csv and as b.csv" in run("hidc_tce_jax.cli", *twice, status=1)[1]


def test_a_label_that_the_locale_cannot_print_is_escaped(tmp_path):
    table = draw_shop(tmp_path / "shop") / "labels.csv"
    table.write_text(table.read_text().replace(",red,", ",crème,"), encoding="utf-8")
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": None}
    assert r"cr\xe8me" in run("hidc_tce_jax.dataset", table, **plain)[0]


@pytest.mark.slow
def test_the_common_job_is_short(tmp_path, random_weights):
    def command(*arguments):
        return run("hidc_tce_jax.cli", *arguments, cwd=tmp_path / "shop")[0]

    draw_shop(tmp_path / "shop")
    quick = [f"--config.data.weights={random_weights}", "--config.data.resolution=32"]
    assert "54 images" in command("dataset", "labels.csv")
    assert "recommended:custom" in command("train", "labels.csv", "--workdir=../run", *quick)
    assert "red + hat" in command("predict", "--workdir=../run", "--top_k=9", "red_hat_0.png")
    hits = json.loads(command("search", "--workdir=../run", "--query=red hat", "--json", "."))
    assert "red_hat" in hits[0]["image"]
    assert (
        command(
            "extract",
            "--images=.",
            "--output=../store",
            f"--weights={random_weights}",
            "--resolution=32",
        )
        == "../store\n"
    )
