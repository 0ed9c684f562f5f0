"""What commands share: help, plain logs, and mistakes without a traceback.

JAX takes a second to import, so this module and each command import it only after the flags.
"""

import atexit
import functools
import gc
import io
import logging
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

from absl import app, flags
from absl import logging as absl_logging

from feature_extraction.common.errors import InputError, first_line

AcceleratorUse = Literal["exclusive", "shared", "none"]

_PACKAGES = ("feature_extraction", "hidc_tce_jax")


def run_command(
    main: Callable[..., None],
    *,
    across_hosts: bool = False,
    takes_arguments: bool = False,
    accelerator: AcceleratorUse = "exclusive",
    early: Callable[[], None] = lambda: None,
) -> NoReturn:
    """Parses the flags, calls `main` and exits.

    Args:
        main: The command.
        across_hosts: Adds the flags with which processes join a job.
        takes_arguments: Gives `main` the list of arguments that are not flags.
        accelerator: Unless it is "exclusive", the command can run beside a training run.
        early: Is called before JAX is imported.
    """
    if across_hosts:
        _define_job_flags()

    def parse(argv: list[str]) -> list[str]:
        if {"-h", "-help", "--help"} & set(argv):
            print(_help())
            sys.exit(0)
        stray = flags.FLAGS(argv)[1:]
        if stray and not takes_arguments:
            raise InputError(f"Unexpected argument {stray[0]!r}. Write flags as --name=value.")
        return argv[:1] + stray

    def start(argv: list[str]) -> None:
        _log_plainly()
        out = sys.stdout
        if isinstance(out, io.TextIOWrapper) and (
            out.errors == "strict" or out.encoding == "ascii"
        ):
            out.reconfigure(errors="backslashreplace")  # The locale may lack a letter.
        # Imports and tracing make many objects and few cycles, and an exit need not look for any.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        early()
        command = functools.partial(main, argv[1:]) if takes_arguments else main
        _on_devices(command, accelerator, across_hosts)

    try:
        app.run(start, flags_parser=parse)
    except flags.Error as error:
        print(f"error: {error} (see --help)", file=sys.stderr)
        sys.exit(2)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to go on.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _define_job_flags() -> None:
    in_main: dict[str, Any] = {"module_name": sys.argv[0]}  # --help lists that module's flags.
    flags.DEFINE_string(
        "coordinator",
        "",
        "For several processes: the first one's HOST:PORT, or auto on a TPU pod or in Slurm.",
        **in_main,
    )
    flags.DEFINE_integer("num_processes", None, "How many processes the job has.", **in_main)
    flags.DEFINE_integer("process_id", None, "This one's number, from 0.", **in_main)


def _help() -> str:
    command = sys.modules["__main__"]
    lines = []
    for flag in flags.FLAGS.get_flags_for_module(command):
        default = "" if flag.default in (None, "", [], False) else f" Default: {flag.default}."
        name = f"  --{flag.name} "
        lines += textwrap.wrap(
            flag.help + default, 100, initial_indent=name.ljust(22), subsequent_indent=" " * 22
        )
    return "\n".join([str(command.__doc__).strip(), *(["\nFlags:", *lines] if lines else [])])


def _on_devices(main: Callable[[], None], accelerator: AcceleratorUse, across_hosts: bool) -> None:
    import jax

    from feature_extraction.common import accelerators, compilation, hosts

    accelerators.take_devices(accelerator)
    if across_hosts:
        hosts.join(flags.FLAGS.coordinator, flags.FLAGS.num_processes, flags.FLAGS.process_id)
        if not hosts.everyone().is_first:
            for package in _PACKAGES:
                logging.getLogger(package).setLevel(logging.WARNING)
    # Only a job's first process writes to the cache. Where the hosts do not share it, the others
    # would later compile alone, and on GPUs wait for ever for the first one's tuning.
    if accelerator != "none" and not (across_hosts and flags.FLAGS.coordinator):
        compilation.keep_compiled_programs()
    try:
        main()
    except jax.errors.JaxRuntimeError as error:
        if not accelerators.is_out_of_memory(error):
            raise
        raise InputError(
            f"The device's memory is full ({first_line(error)}). Stop its other jobs, or use the "
            "CPU with JAX_PLATFORMS=cpu."
        ) from error


def one_argument(arguments: Sequence[str], flag: str, what: str) -> str:
    """Returns a value that may be given bare or by a flag, or "" if it is not given."""
    given = [*arguments, *filter(None, [flag])]
    if len(given) > 1:
        raise InputError(
            f"Name {what} once, not as {' and as '.join(given)}. Write flags as --name=value."
        )
    return "".join(given)


class NextArgument(str):
    """The argument after `--config.key` and a space. After a switch, it may be no value of it."""


def split_overrides(argv: Sequence[str], flag: str = "config") -> tuple[list[str], dict[str, str]]:
    """Separates `--config.key=value`, `--config.key value` and `--[no]config.key` from the rest."""
    rest, overrides = [], {}
    waiting = list(argv)
    while waiting:
        argument = waiting.pop(0)
        if argument.startswith(f"--no{flag}."):
            overrides[argument.removeprefix(f"--no{flag}.")] = "False"
        elif argument.startswith(f"--{flag}."):
            key, equals, value = argument.removeprefix(f"--{flag}.").partition("=")
            if not equals:
                has_next = waiting and not waiting[0].startswith("--")
                value = NextArgument(waiting.pop(0)) if has_next else "True"
            overrides[key] = value
        else:
            rest.append(argument)
    return rest, overrides


def _log_plainly() -> None:
    # absl turns on INFO for every library, and Orbax alone writes pages of it.
    if not flags.FLAGS["verbosity"].present:
        absl_logging.set_verbosity(absl_logging.WARNING)
    handler = logging.StreamHandler(sys.stderr)
    for package in _PACKAGES:
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.propagate = False
    # The hub client's logger has a handler of its own, so its warnings would come twice.
    logging.getLogger("huggingface_hub").propagate = False
