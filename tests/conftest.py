import atexit
import functools
import gc
import importlib.metadata
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import threading

import pytest
from jaxtyping import install_import_hook

# These must be set before the package is imported; commands that the tests start inherit them.
# The workers of pytest-xdist inherit these variables, so the user's own place is noted first.
os.environ.setdefault("HIDC_TCE_USER_CACHE", os.environ.get("XDG_CACHE_HOME") or "~/.cache")
_USER_CACHE = pathlib.Path(os.environ["HIDC_TCE_USER_CACHE"]).expanduser()
os.environ.setdefault("HF_HOME", str(_USER_CACHE / "huggingface"))
# Each of the tests' processes would take most of a GPU. Tests marked `gpu` start their own.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# The tests' programs are tiny, so compiling them is most of the work.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# XLA's older CPU code generator needs half the time, and a sixth less again if it does not split a
# program among threads. A version without these flags would abort.
_HAS_OLDER = importlib.metadata.version("jaxlib").startswith("0.10.")
if _HAS_OLDER and os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] == "1":
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
gc.set_threshold(50_000)  # Tracing makes many objects, and few cycles.
# For the fixtures that outlast one test, and so its private cache.
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="cache-")
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="compiled-")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
# A background job ignores Ctrl-C, and the commands that the tests start would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
# Should a test of gs:// paths miss its emulator, it finds a closed local port, and no sign-in.
os.environ |= {
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "FSSPEC_GS": '{"token": "anon"}',
    "FSSPEC_GCS": '{"token": "anon"}',
    "NO_GCE_CHECK": "true",
    **{f"GCE_METADATA_{part}": "127.0.0.1:9" for part in ("HOST", "IP", "ROOT")},
}
# In the wheel the tests are inside the package, and the hook would hide that a fixture yields.
if not __name__.startswith("hidc_tce_jax."):
    # Only where there are shapes: the check would slow the readers' row-by-row code many times.
    _ROOT = pathlib.Path(__file__).parents[1]
    install_import_hook(
        [
            ".".join(path.relative_to(_ROOT).with_suffix("").parts)
            for package in ("hidc_tce_jax", "feature_extraction")
            for path in (_ROOT / package).rglob("*.py")
            if b"from jaxtyping import" in path.read_bytes()
        ],
        "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))",
    )


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Run the slow end-to-end tests too.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow", default=False):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_configure(config):
    # Here and not in pyproject.toml, so that they hold for an installed package too.
    config.addinivalue_line("markers", "hub: downloads a model from the Hugging Face hub")
    config.addinivalue_line("markers", "gpu: is skipped without a GPU; its commands get the GPU")
    config.addinivalue_line("markers", "slow: an end-to-end test that runs only with --slow")
    config.addinivalue_line("filterwarnings", "error")
    # One library's use of another's deprecated names is not ours to mend.
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:(orbax|flax|optax).*")
    # Two workers may write and read one cache entry at once; JAX then compiles it again.
    config.addinivalue_line("filterwarnings", "ignore:Error .* persistent compilation cache")


@pytest.fixture(autouse=True)
def private_cache(request, tmp_path, monkeypatch):
    """Only the tests that are marked `hub` see the hub, or what the user has from it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("HIDC_TCE_CACHE_GIGABYTES", raising=False)
    if not request.node.get_closest_marker("hub"):
        for name, value in {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": True}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
            monkeypatch.setenv(name, str(value))


@functools.cache
def _has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    probe = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    return subprocess.run(probe, capture_output=True).returncode == 0


@pytest.fixture(autouse=True)
def gpu_for_commands(request, monkeypatch):
    """The processes that a test marked `gpu` starts have the GPU, and compile as a user's do."""
    if not request.node.get_closest_marker("gpu"):
        return
    importlib.import_module("jax").devices()  # So that this process stays as the others need it.
    for name in ("JAX_PLATFORMS", "JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Tests may run side by side.
    if not _has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def usual_folds():
    """Each fold compiles a model, so only the tests of cross-fitting ask for any."""
    from hidc_tce_jax.training import workflow

    usual, workflow._USUAL_FOLDS = workflow._USUAL_FOLDS, 0
    return usual


@pytest.fixture(autouse=True)
def few_memory_maps():
    """Each compiled kernel maps memory, and XLA crashes at Linux's limit of 65,530 maps."""
    yield
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        import jax

        jax.clear_caches()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    import huggingface_hub

    from .hub import Hub

    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=endpoint)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def reference_data():
    if not os.environ.get("HIDC_TCE_REFERENCE_DATA"):
        pytest.skip("HIDC_TCE_REFERENCE_DATA is not set")
    return pathlib.Path(os.environ["HIDC_TCE_REFERENCE_DATA"]).resolve()


@pytest.fixture(scope="session")
def ut_zappos(reference_data):
    from filelock import FileLock

    into = _USER_CACHE / "czsl-data"
    into.mkdir(parents=True, exist_ok=True)
    with FileLock(into / ".lock"):
        printed = subprocess.check_output(["bash", reference_data / "unpack", into], text=True)
    return pathlib.Path(printed.strip())


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    from .support import write_toy_benchmark

    return write_toy_benchmark(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def random_weights(tmp_path_factory):
    from safetensors.numpy import save_file

    from hidc_tce_jax.checking.inputs import random_resnet18

    path = tmp_path_factory.mktemp("weights") / "random.safetensors"
    save_file(random_resnet18(seed=0), path)
    return path
