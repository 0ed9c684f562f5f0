"""The launch scripts, against stand-ins that run each "remote" command on this machine."""

import contextlib
import os
import pathlib
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib

import pytest
import yaml

CHECKOUT = pathlib.Path(__file__).parents[1]
pytestmark = [
    pytest.mark.skipif(not (CHECKOUT / "launch").exists(), reason="needs the checkout"),
    pytest.mark.skipif(sys.platform != "linux", reason="the remote side is Linux"),
]

AWKWARD = "a  b 'c' \"d\" $(touch hit) `touch hit` $HOME ${HOME} * ? [a] \\ \\\\ & ! ; #: %j ~"
AWKWARD += "\nTASK\n\té 日本 \u2028\x85\r\n"
CONFIG = "--config=configs/hidc.py:ut_zappos"
ARGUMENTS = [CONFIG, f"--workdir=gs://{AWKWARD}", f"--config.data.root={AWKWARD}", "--config.x="]
SCRIPTS = {
    "run.sh": [],
    "slurm.sh": ["--"],
    "tpu_vm.sh": ["--name=tpu", "--"],
    "skypilot.sh": ["--"],
}
TRAIN, EXTRACT = "hidc_tce_jax.main", "feature_extraction"
# The scripts see only these and the stand-ins, so they cannot reach a real gcloud, sbatch or sky.
TOOLS = """bash cat cksum cp dirname env flock gzip mkdir mktemp nohup rm sed sh sleep tail tar
touch tr true wc xz"""

RECORD = r"""#!/usr/bin/env bash
record() { printf '%s\0' "$@" >"$CALLS/$$-$1"; echo "$$-$1" >>"$CALLS/order"; }
"""
STAND_INS = {
    "python3": """
        if [[ $1 == -c ]]; then exit "${OLD_PYTHON:-0}"; fi
        shift
        if [[ $* == 'pip install --user '* && ! $PIP_BREAK_SYSTEM_PACKAGES ]]; then exit 1; fi
        if [[ $1 == "$HANG" ]]; then trap 'touch "$CALLS/saved"; exit 143' TERM; fi
        record "$@"
        while [[ $1 == "$HANG" && ! -e $CALLS/release ]]; do sleep 0.01; done
        if [[ $1 == "$FAIL" ]]; then exit 7; fi
        if [[ $1 == venv ]]; then
          mkdir -p "$2/bin" && cp "$0" "$2/bin/python" && cp "$0" "$2/bin/pip"
        fi
        echo "output of $1"
    """,
    "uv": """
        record uv "$@"
        if [[ $1 != pip ]]; then OLD_PYTHON='' exec python3 -m venv "${!#}"; fi
        mkdir -p "$5"
        while (($#)) && [[ $1 != --excludes ]]; do shift; done
        if (($#)); then cp "$2" "$REMOTE/excluded"; fi
    """,
    "nvidia-smi": "[[ $HAS_GPU ]]",
    # Like Slurm, runs a copy of the batch script.
    "sbatch": """
        record sbatch "$@"
        while [[ $1 == -* ]]; do shift; done
        cp "$1" "$REMOTE/slurm_script" && shift
        echo $$ >"$REMOTE/batch"
        SLURM_JOB_ID=41 exec "$REMOTE/slurm_script" "$@"
    """,
    "srun": """
        while [[ $1 == -* ]]; do shift; done
        echo $$ >"$REMOTE/step"
        SLURM_NTASKS=${TASKS:-1} exec "$@"
    """,
    "scancel": """record scancel "$@"; kill "$(cat "$REMOTE/step")" """,
    "scontrol": """record scontrol "$@" """,
    "gcloud": """
        record gcloud "$@"
        if [[ $1 == alpha ]]; then shift; elif [[ $* == *--tunnel-through-iap* ]]; then exit 2; fi
        case "$1 $2 $3 $4" in
          'compute tpus tpu-vm scp') cp "$5" "$REMOTE/${6#*:}" ;;
          'compute tpus tpu-vm ssh') cd "$REMOTE" && exec sh -c "${6#--command=}" ;;
          *) exit 2 ;;
        esac
    """,
    "sky": """
        record sky "$@"
        cp "${!#}" "$REMOTE/task.yaml"
        "$REAL_PYTHON" -c 'if True:
            import sys, yaml
            task = yaml.safe_load(open(sys.argv[1] + "/task.yaml", "rb"))
            for part in "setup", "run":
                open(f"{sys.argv[1]}/{part}", "w").write(task[part])
        ' "$REMOTE" || exit
        cd "${3#--workdir=}" && bash "$REMOTE/setup" && exec bash "$REMOTE/run"
    """,
}

# Importing SkyPilot needs dozens of packages, so this loads the schema without the package's own
# start-up code. The two modules that are replaced only list values for fields that the task lacks.
VALIDATE = """
import sys, types, unittest.mock, yaml

sky = sys.modules["sky"] = types.ModuleType("sky")
sky.__path__, sky.__version__ = [sys.argv[1]], "0"
for name in "sky.skylet.autostop_lib", "sky.server":
    sys.modules[name] = unittest.mock.MagicMock()
from sky.utils import schemas, validator

check = validator.get_schema_validator()(schemas.get_task_schema())
with open(sys.argv[2], "rb") as file:
    task = yaml.safe_load(file)
check.validate(task)
assert not check.is_valid({**task, "misspelt": 1})
assert not check.is_valid({**task, "run": ["a list"]})
"""


class Site:
    """A copy of the scripts at an awkward path, and the record of what they called."""

    def __init__(self, folder, tools):
        self.folder = folder
        self.checkout = folder / "it's a $(touch hit) é *"
        shutil.copytree(CHECKOUT / "launch", self.checkout / "launch")
        for name in ("benchmarks", "configs", "feature_extraction", "hidc_tce_jax", "tests"):
            (self.checkout / name).mkdir()
        for name in ("pyproject.toml", "requirements.lock", "README.md", "LICENSE"):
            (self.checkout / name).touch()
        self.variables = {"PATH": str(tools), "REAL_PYTHON": sys.executable, "LC_ALL": "C.UTF-8"}
        for name in ("CALLS", "REMOTE", "HOME", "TMPDIR"):
            (folder / name).mkdir()
            self.variables[name] = str(folder / name)
        self.remote = folder / "REMOTE"

    @contextlib.contextmanager
    def start(self, script, *arguments, **variables):
        process = subprocess.Popen(
            [self.checkout / "launch" / script, *arguments],
            cwd=self.folder,
            env={**self.variables, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        with process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self, script, *arguments, status=0, **variables):
        with self.start(script, *arguments, **variables) as process:
            out, err = process.communicate(timeout=60)
        assert process.returncode == status, err
        assert not list(self.folder.rglob("hit"))
        return out.decode(), err.decode()

    def calls(self, name=None):
        """The arguments of each call of this module or program; or, without one, the names."""
        order = self.folder / "CALLS/order"
        files = [order.with_name(n) for n in order.read_text().split()] if order.exists() else []
        calls = [file.read_bytes().decode().split("\0")[:-1] for file in files]
        return [call[1:] for call in calls if call[0] == name] if name else [c[0] for c in calls]

    def wait_for(self, name):
        deadline = time.monotonic() + 60
        while name not in self.calls():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def has_saved(self):
        return (self.folder / "CALLS/saved").exists()


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    for name in TOOLS.split():
        (folder / name).symlink_to(shutil.which(name))
    for name, code in STAND_INS.items():
        (folder / name).write_text(RECORD + code)
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture
def site(tmp_path, tools):
    return Site(tmp_path, tools)


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shellcheck_finds_nothing():
    scripts = [path.relative_to(CHECKOUT) for path in CHECKOUT.glob("launch/*.sh")]
    result = subprocess.run(["shellcheck", *scripts], cwd=CHECKOUT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("pasted", [False, True], ids=["run", "dry run pasted"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_arguments_reach_python_unchanged(site, script, pasted):
    arguments = [*SCRIPTS[script], *ARGUMENTS, f"--store={AWKWARD}"]
    if pasted:
        before = set(site.folder.rglob("*"))
        commands, _ = site.run(script, "--dry_run", *arguments)
        assert set(site.folder.rglob("*")) == before
        site.run(shutil.which("sh"), "-ec", commands)
    else:
        site.run(script, *arguments, LC_ALL="C" if script == "run.sh" else "C.UTF-8")
    assert site.calls()[-4:] == ["venv", "pip", EXTRACT, TRAIN]
    assert site.calls(EXTRACT) == [[f"--images={AWKWARD}/images", f"--output={AWKWARD}"]]
    assert site.calls(TRAIN) == [[*ARGUMENTS, f"--config.data.features={AWKWARD}"]]
    assert not list((site.folder / "TMPDIR").iterdir())


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_and_a_misplaced_dry_run_start_nothing(site, script):
    assert f"launch/{script} " in site.run(script, "--help")[0]
    commands, _ = site.run(script, *SCRIPTS[script], *ARGUMENTS, "--dry-run")
    assert "dry-run" not in commands
    assert not site.calls()


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_status_of_training_is_passed_on(site, script):
    site.run(script, *SCRIPTS[script], *ARGUMENTS, FAIL=TRAIN, status=7)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run.sh", "Name a config"),
        ("run.sh --config=c --workdir 'a b'", "Unexpected argument 'a b'"),
        ("run.sh --config=c --device=gpu", "cpu, cuda, cuda12, cuda13 or tpu"),
        ("run.sh --config=c --store", "--store=VALUE"),
        ("run.sh --config=c --store=s", "--store needs"),
        ("run.sh --config=c --store=s --config.data.root=gs://b", "local folder"),
        ("run.sh --config=c --store=s --config.data.root=r --config.data.features=f", "not both"),
        ("run.sh --config=c --python=absent --dry_run", "absent is not Python 3.11 to 3.13"),
        ("slurm.sh --config=c", "Put -- before"),
        ("slurm.sh -- --config=c --store=s", "--store needs"),
        ("tpu_vm.sh -- --config=c", "--name=TPU"),
        ("tpu_vm.sh --name=t --config=c", "Put -- before"),
        ("tpu_vm.sh --name=t --pod -- --config=c", "A pod needs a --workdir"),
        ("skypilot.sh -- --config=c", "outlives the machine"),
        ("skypilot.sh --copy=data -- --config=c", "--copy=PATH=SOURCE"),
        ("skypilot.sh '--copy=a=b\nrun: c' -- --config=c", "control characters"),
        ("pack_check.sh", "Name the archive"),
        ("pack_check.sh absent/a.tar.xz", "no folder for absent/a.tar.xz"),
        ("pack_check.sh --has=absent a.tar.xz", "The list absent cannot be read"),
        ("pack_check.sh --megabytes=6.5 a.tar.xz", "a whole number"),
    ],
)
def test_a_mistake_is_one_line_and_starts_nothing(site, command, message):
    _, error = site.run(*shlex.split(command), status=2)
    assert error.startswith("error: ")
    assert message in error
    assert error.count("\n") == 1
    assert not site.calls()


@pytest.mark.parametrize(
    ("flags", "has_gpu", "extras"),
    [
        ([], "", ""),
        ([], "1", "[cuda]"),
        (["--device=cpu"], "1", ""),
        (["--device=cuda13"], "", "[cuda13]"),
        (["--device=tpu"], "", "[tpu]"),
    ],
)
def test_extras_follow_the_device(site, flags, has_gpu, extras):
    site.run("run.sh", "--install_only", *flags, HAS_GPU=has_gpu)
    assert site.calls() == ["venv", "pip"]
    lock = f"{site.checkout}/requirements.lock"
    assert site.calls("pip")[0][-3:] == [f"{site.checkout}{extras}", "--constraint", lock]


def test_extraction_gets_the_options_that_training_would_have_used(site):
    options = ["view=whole", "resolution=96", "flip", "poolings=std"]
    flags = [f"--config.data.{own}" for own in (*options, "extraction_batch_size=8", "root=r")]
    site.run("run.sh", CONFIG, *flags, "--store=s")
    assert site.calls(EXTRACT)[0][2:] == [*(f"--{own}" for own in options), "--batch_size=8"]


def test_extraction_gets_the_weights_and_the_hosts(site):
    hosts = ["--coordinator=h:1", "--num_processes=2", "--process_id=1"]
    data = ["--config.data.root=r", "--config.data.weights=w", "--store=s"]
    site.run("run.sh", CONFIG, *data, *hosts)
    assert site.calls(EXTRACT) == [["--images=r/images", "--output=s", "--weights=w", *hosts]]
    assert site.calls(TRAIN) == [[CONFIG, *data[:2], *hosts, "--config.data.features=s"]]


@pytest.mark.parametrize("changed", ["pyproject.toml", "requirements.lock"])
def test_the_install_is_repeated_only_after_a_failure_or_a_change(site, changed):
    site.run("run.sh", CONFIG, "--venv=~/env", FAIL="pip", status=7)
    site.run("run.sh", CONFIG, "--venv=~/env")
    site.run("run.sh", CONFIG, "--venv=~/env")
    (site.checkout / changed).write_text("changed")
    site.run("run.sh", CONFIG, "--venv=~/env")
    assert site.calls() == ["venv", "pip", "pip", TRAIN, TRAIN, "pip", TRAIN]
    assert site.calls("venv") == [[str(site.folder / "HOME/env")]]


def test_uv_supplies_a_python_where_the_system_has_none(site):
    site.run("run.sh", CONFIG, OLD_PYTHON="1")
    assert site.calls() == ["uv", "venv", "pip", TRAIN]


def test_tasks_that_share_a_folder_install_once(site):
    with contextlib.ExitStack() as stack:
        tasks = [stack.enter_context(site.start("run.sh", CONFIG, HANG="pip")) for _ in range(3)]
        site.wait_for("pip")
        time.sleep(0.1)
        (site.folder / "CALLS/release").touch()
        assert [task.wait(60) for task in tasks] == [0, 0, 0]
    assert site.calls() == ["venv", "pip", TRAIN, TRAIN, TRAIN]


@pytest.mark.parametrize("stage", ["pip", EXTRACT, TRAIN])
def test_sigterm_reaches_python_and_the_same_command_goes_on(site, stage):
    command = ["run.sh", *ARGUMENTS, "--store=s"]
    with site.start(*command, HANG=stage) as process:
        site.wait_for(stage)
        process.terminate()
        assert process.wait(60) == 143
        assert site.has_saved()
    assert site.calls()[-1] == stage
    site.run(*command)
    assert site.calls()[-2:] == [EXTRACT, TRAIN]
    assert len(site.calls("pip")) == (2 if stage == "pip" else 1)


def test_slurm_joins_several_tasks_and_lets_options_override(site):
    site.run("slurm.sh", "--job-name=my job", "--", CONFIG, TASKS="2")
    (submitted,) = site.calls("sbatch")
    assert submitted.index("--job-name=hidc_tce_jax") < submitted.index("--job-name=my job")
    assert site.calls(TRAIN) == [["--coordinator=auto", CONFIG]]


@pytest.mark.parametrize(("restarts", "requeued"), [("0", [["requeue", "41"]]), ("20", [])])
def test_slurm_saves_and_requeues_before_the_time_limit(site, restarts, requeued):
    with site.start("slurm.sh", "--", CONFIG, HANG=TRAIN, SLURM_RESTART_COUNT=restarts) as job:
        site.wait_for(TRAIN)
        os.kill(int((site.remote / "batch").read_text()), signal.SIGUSR1)
        assert job.wait(60) == 143
        assert site.has_saved()
    assert site.calls("scancel") == [["--signal=TERM", "41"]]
    assert site.calls("scontrol") == requeued


def test_a_cancelled_slurm_job_saves_and_is_not_requeued(site):
    with site.start("slurm.sh", "--", CONFIG, HANG=TRAIN) as job:
        site.wait_for(TRAIN)
        for name in ("batch", "step"):
            os.kill(int((site.remote / name).read_text()), signal.SIGTERM)
        assert job.wait(60) == 143
        assert site.has_saved()
    assert not site.calls("scontrol")


def test_a_pod_gets_everything_that_the_install_reads(site):
    setup = f"printf %s {shlex.quote(AWKWARD)} >made"
    options = ["--name=tpu", "--pod", "--zone=z", f"--setup={setup}"]
    out, _ = site.run("tpu_vm.sh", *options, "--", *ARGUMENTS)
    assert f"output of {TRAIN}" in out
    assert [call[-2:] for call in site.calls("gcloud")] == [["--worker=all", "--zone=z"]] * 2
    assert site.calls("pip")[0][-3].endswith("[tpu]")
    assert site.calls(TRAIN) == [["--coordinator=auto", *ARGUMENTS]]
    assert (site.remote / "made").read_bytes().decode() == AWKWARD
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    read = [*wheel["packages"], *wheel["force-include"], *project["project"]["license-files"]]
    for name in [*read, project["project"]["readme"], "requirements.lock"]:
        assert (site.remote / "hidc_tce_jax_checkout" / name).exists()


def test_a_tpu_vm_without_a_public_address_is_reached_through_a_tunnel(site):
    site.run("tpu_vm.sh", "--name=tpu", "--tunnel-through-iap", "--", CONFIG)
    assert site.calls(TRAIN) == [[CONFIG]]


def test_slurm_is_asked_for_cores_in_every_example_or_there_is_a_warning(site):
    assert "Add --cpus-per-task" in site.run("slurm.sh", "--", CONFIG)[1]
    assert "warning" not in site.run("slurm.sh", "-c", "8", "--", CONFIG, "--dry_run")[1]
    texts = (CHECKOUT / name for name in ("docs/training.md", "launch/slurm.sh"))
    lines = [line for text in texts for line in text.read_text().splitlines()]
    examples = [line for line in lines if "--gpus-per-node" in line]
    assert len(examples) >= 4
    assert all("--cpus-per-task" in line for line in examples)


def test_the_tpu_examples_setup_gets_past_a_pip_that_guards_the_system(site):
    page = (CHECKOUT / "docs/training.md").read_text()
    (setup,) = re.findall(r"--setup='(.*uv);", page)
    site.run("tpu_vm.sh", "--name=tpu", f"--setup={setup}", "--", CONFIG, OLD_PYTHON="1")
    assert site.calls() == ["gcloud", "gcloud", "pip", "uv", "venv", "pip", TRAIN]


def test_a_tpu_vm_holds_one_run_until_it_is_stopped(site):
    command = ["tpu_vm.sh", "--name=tpu", "--", CONFIG]
    with site.start(*command, HANG=TRAIN) as first:
        site.wait_for(TRAIN)
        assert "A run is going on" in site.run(*command, status=1)[1]
        site.run("tpu_vm.sh", "--name=tpu", "--stop")
        assert site.has_saved()
        assert first.wait(60) == 143
    assert "Nothing is running" in site.run("tpu_vm.sh", "--name=tpu", "--stop")[0]
    site.run(*command)
    assert site.calls(TRAIN) == [[CONFIG]] * 2


@pytest.mark.parametrize("script", ["tpu_vm.sh", "skypilot.sh"])
def test_a_failed_setup_starts_nothing(site, script):
    site.run(script, "--setup=false\ntrue", *SCRIPTS[script], *ARGUMENTS, status=1)
    assert "pip" not in site.calls()


def test_skypilot_joins_several_nodes(site):
    nodes = {"NUM_NODES": "2", "NODE_RANK": "1", "NODE_IPS": "first\nsecond"}
    setup = f'printf %s {shlex.quote(AWKWARD)} >"$REMOTE/made"'
    options = ["--num-nodes=2", f"--setup={setup}"]
    variables = {f"SKYPILOT_{name}": value for name, value in nodes.items()}
    site.run("skypilot.sh", *options, "--", *ARGUMENTS, **variables)
    (launched,) = site.calls("sky")
    assert launched[:-1] == ["jobs", "launch", f"--workdir={site.checkout}", "--num-nodes=2"]
    hosts = ["--coordinator=first:8476", "--num_processes=2", "--process_id=1"]
    assert site.calls(TRAIN) == [[*hosts, *ARGUMENTS]]
    assert (site.remote / "made").read_bytes().decode() == AWKWARD


def test_skypilot_copies_keep_their_names_and_a_local_workdir_gets_a_warning(site):
    copies = {"/data": "gs://bucket/a=b", "/it's: #é": "~/my 'data' & \\ *"}
    options = [f"--copy={path}={source}" for path, source in copies.items()]
    _, log = site.run("skypilot.sh", *options, "--", CONFIG, "--workdir=run")
    assert "lost with the machine" in log
    assert yaml.safe_load((site.remote / "task.yaml").read_bytes())["file_mounts"] == copies


@pytest.mark.parametrize(
    "listing",
    [
        "# A comment, too\nPillow==11.0\nflax==0.1\norbax_checkpoint==0.1\n-e .\ntorch @ file:///t\n",
        "pillow, flax, orbax-checkpoint,\r\ntorch.",
    ],
    ids=["pip freeze", "names"],
)
def test_a_pack_leaves_out_what_the_machine_has_unless_its_version_matters(site, listing):
    site.run("pack_check.sh", "check.tar.xz")
    usual = set((site.remote / "excluded").read_text().split())
    (site.folder / "has.txt").write_text(listing)
    site.run("pack_check.sh", "--has=has.txt", "check.tar.xz")
    assert set((site.remote / "excluded").read_text().split()) - usual == {"pillow", "torch"}


def test_a_pack_runs_the_benchmark_even_after_a_failed_check(site):
    (site.checkout / "benchmarks/timing.py").touch()
    site.run("pack_check.sh", "check.tar.xz")
    site.run(shutil.which("tar"), "-xf", "check.tar.xz")
    assert (site.folder / "hidc_tce_check/benchmarks/timing.py").exists()
    site.run(site.folder / "hidc_tce_check/run", "--quick", FAIL="hidc_tce_jax.check", status=7)
    assert site.calls()[-2:] == ["hidc_tce_jax.check", "benchmarks.accelerator"]
    assert site.calls("benchmarks.accelerator") == [["--quick"]]


def test_a_pack_that_is_too_large_is_not_written(site):
    (site.checkout / "benchmarks/noise").write_bytes(random.Random(0).randbytes(1_100_000))
    _, error = site.run("pack_check.sh", "--megabytes=1", "check.tar.xz", status=2)
    assert "2 MB, over the limit of 1" in error
    assert not (site.folder / "check.tar.xz").exists()


def test_the_task_fits_skypilots_schema(site):
    folder = os.environ.get("HIDC_TCE_SKYPILOT")
    if not folder:
        pytest.skip("HIDC_TCE_SKYPILOT is not set")
    folder = pathlib.Path(folder).resolve()
    site.run("skypilot.sh", "--copy=/data=gs://bucket/data", "--setup=true", "--", *ARGUMENTS)
    command = [sys.executable, "-c", VALIDATE, folder / "sky", site.remote / "task.yaml"]
    variables = {"PYTHONPATH": str(folder), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    result = subprocess.run(command, env=site.variables | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
