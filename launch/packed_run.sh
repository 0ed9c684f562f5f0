#!/usr/bin/env bash
# This is `run` in the archive of pack_check.sh. Without an argument it runs the check, and then
# the benchmark. PYTHON names another interpreter than python3.

folder=$(CDPATH='' cd "$(dirname "$0")" && pwd)
export PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
python=${PYTHON:-python3}

case $1 in
  check) exec "$python" -m hidc_tce_jax.check "${@:2}" ;;
  benchmark) exec "$python" -m benchmarks.accelerator "${@:2}" ;;
  '' | --*)
    # A failed check does not stop the benchmark, which gets the flags.
    status=0
    "$python" -m hidc_tce_jax.check || status=$?
    "$python" -m benchmarks.accelerator "$@" || status=$?
    exit "$status"
    ;;
  *)
    echo "Usage: $0 [check | benchmark] [FLAGS]" >&2
    exit 2
    ;;
esac
