"""What only a GPU can show. JAX has it in the commands that these tests start, and not here."""

import json
import pathlib
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def run(module, *flags, folder=None):
    command = [sys.executable, "-m", module, *flags]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_gpu_agrees_with_the_cpu():
    assert "JAX found no GPU" not in run("hidc_tce_jax.check")


def test_every_row_of_the_benchmark_runs(tmp_path):
    checkout = pathlib.Path(pytest.importorskip("benchmarks").__file__).parents[1]
    run("benchmarks.accelerator", "--quick", f"--output={tmp_path}/card.json", folder=checkout)
    report = json.loads((tmp_path / "card.json").read_text())
    assert report["machine"]["platform"] == "gpu"
    if not report["machine"]["why_no_bfloat16"]:
        assert {row["ours"]["status"] for row in report["rows"]} == {"ok"}


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_a_cuda_graph_takes_the_steps_of_eager_pytorch():
    torch = pytest.importorskip("torch", reason="needs the benchmark extra")
    steps = pytest.importorskip("benchmarks.pytorch.steps", reason="needs the checkout")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    torch.manual_seed(0)
    first, second, third, fourth = (torch.randn(rows, 4, device="cuda") for rows in (8, 5, 8, 5))

    def trained(batches, is_graphed):
        weights = torch.ones(4, device="cuda", requires_grad=True)
        step = steps.adam_step(
            lambda batch: (batch @ weights).square().mean(),
            [weights],
            is_graphed=is_graphed,
            lr=0.1,
        )
        for batch in batches:
            step(batch)
        return weights.detach()

    repeats = 1 + steps.WARM_UP_STEPS
    eager = trained([*[first] * repeats, *[second] * repeats, third, fourth], False)
    torch.testing.assert_close(trained([first, second, third, fourth], True), eager)
