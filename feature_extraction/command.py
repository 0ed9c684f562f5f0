"""What all commands share: logs on standard error, and mistakes without a traceback."""

import io
import logging
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from absl import app, flags
from absl import logging as absl_logging

from feature_extraction.errors import InputError


def run_command(main: Callable[[], None]) -> NoReturn:
    """Parses the flags, calls `main` and exits."""

    def parse(argv: list[str]) -> list[str]:
        stray = flags.FLAGS(argv)[1:]
        if stray:
            raise InputError(f"Unexpected argument {stray[0]!r}. Write flags as --name=value.")
        return argv[:1]

    def start(_: list[str]) -> None:
        _log_plainly()
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a letter.
        main()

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


def _log_plainly() -> None:
    # absl turns on INFO for every library, and Orbax alone writes pages of it.
    if not flags.FLAGS["verbosity"].present:
        absl_logging.set_verbosity(absl_logging.WARNING)
    handler = logging.StreamHandler(sys.stderr)
    for package in ("feature_extraction", "hidc_tce_jax"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.propagate = False
    # The hub client's logger has a handler of its own, so its warnings would come twice.
    logging.getLogger("huggingface_hub").propagate = False
