"""Checks this machine's GPUs or TPUs against its CPU, and times them. It needs no network or data.

Example: hidc-tce check
"""

import logging
import sys
import time

from feature_extraction.common.command import run_command


def main() -> None:
    import jax

    from hidc_tce_jax.checking import machine
    from hidc_tce_jax.checking.cases import all_cases
    from hidc_tce_jax.checking.comparison import run_cases

    began = time.monotonic()
    print(machine.describe())
    if jax.default_backend() == "cpu":
        print("JAX found no GPU or TPU. For one, install the extra cuda or tpu.")
    print(f"\n{'':<32}{'':<9}{'difference':<12}{'limit':<8}speed", flush=True)
    results = []
    for case, result, difference, note in run_cases(all_cases()):
        measured = "" if difference is None else f"{difference:.1e}"
        row = f"{case.name:<32}{result:<9}{measured:<12}{case.tolerance:<8.0e}{note}"
        print(row.rstrip(), flush=True)
        results.append(result)
    counts = (f"{results.count(kind)} {kind}" for kind in dict.fromkeys(results))
    print(f"\n{', '.join(counts)}, in {time.monotonic() - began:.0f} s.")
    if "FAILED" in results:
        sys.exit(1)


def _quietly() -> None:
    from feature_extraction.common.progress import hide_progress

    hide_progress()
    for package in ("hidc_tce_jax", "feature_extraction"):
        logging.getLogger(package).setLevel(logging.WARNING)
    main()


if __name__ == "__main__":
    run_command(_quietly)
