#!/usr/bin/env bash
# Installs this checkout with the versions in requirements.lock, extracts features and trains.
# Run the same command again to resume.
#
# launch/run.sh [OPTIONS] --config=configs/hidc.py:ut_zappos --config.data.root=ROOT [FLAGS]
#
#   --store=STORE   extract ROOT/images into STORE, and train on it
#   --device=KIND   cpu, cuda (12), cuda13 or tpu; default: cuda if nvidia-smi lists a GPU, else cpu
#   --venv=DIR      the environment to make or reuse; default: .venv-launch* in the checkout
#   --python=FILE   the Python that makes it; default: 3.11 to 3.13 from PATH, else from uv
#   --install_only  stop after the install
#   --dry_run       print the commands and run none
#
# Every other flag goes to hidc_tce_jax.main. Extraction also gets the flags of several hosts, and
# --config.data.weights, view, resolution, flip, poolings and extraction_batch_size.

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
read_run_arguments "$@"

# Like `perform`, but passes on a signal that reaches only this shell, and then goes no further.
step() {
  if [[ $dry_run ]]; then
    quote "$@"
    return
  fi
  trap 'kill $! 2>/dev/null || true; wait; exit 143' TERM
  trap 'kill $! 2>/dev/null || true; wait; exit 130' INT
  local status=0
  "$@" &
  wait $! || status=$?
  trap - TERM INT
  return "$status"
}

is_suitable() {
  local check='import ensurepip, sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))'
  "$1" -c "$check" 2>/dev/null
}

make_environment() {
  local candidate
  if [[ $python ]]; then
    is_suitable "$python" || die "$(quote "$python") is not Python 3.11 to 3.13 with venv and pip."
    step "$python" -m venv "$venv"
    return
  fi
  for candidate in python3 python3.13 python3.12 python3.11; do
    if is_suitable "$candidate"; then
      step "$candidate" -m venv "$venv"
      return
    fi
  done
  # Cloud images often have an older Python. uv downloads one, and SkyPilot's machines have uv.
  candidate=$(PATH=$PATH:$HOME/.local/bin command -v uv) ||
    die "Found neither Python 3.11 to 3.13 with venv, nor uv. Install one, or give --python=FILE."
  step "$candidate" venv --seed --allow-existing --python=3.12 "$venv"
}

is_installed() {
  [[ -x $venv/bin/python && $(cat "$venv/.installed" 2>/dev/null) == "$stamp" ]]
}

install() {
  [[ -x $venv/bin/python && -x $venv/bin/pip ]] || make_environment
  # Editable, so that a change of code needs no second install under the feet of running jobs.
  step "$venv/bin/python" -m pip install --quiet --editable "$requirement" \
    --constraint "$checkout/requirements.lock"
}

if [[ ! $device ]] && nvidia-smi -L >/dev/null 2>&1; then device=cuda; fi
extra=${device#cpu}
requirement=$checkout${extra:+[$extra]}
stamp="$requirement $(cat "$checkout/pyproject.toml" "$checkout/requirements.lock" | cksum)"

# A shell leaves `~` alone after `--flag=`.
if [[ $venv == \~/* ]]; then venv=$HOME${venv#\~}; fi
if [[ $python == \~/* ]]; then python=$HOME${python#\~}; fi
venv=${venv:-$checkout/.venv-launch${extra:+-$extra}}
if [[ $venv != /* ]]; then venv=$PWD/$venv; fi

if is_installed; then
  :
elif [[ $dry_run ]]; then
  install
else
  mkdir -p "$venv"
  {
    # Tasks that share the folder take turns. The system frees the lock however its holder ends.
    if command -v flock >/dev/null; then
      step flock 9 || die "Cannot lock $(quote "$venv"). Give a --venv on another file system."
    fi
    if ! is_installed; then
      printf 'Installing into %s\n' "$venv" >&2
      rm -f "$venv/.installed"
      install
      printf '%s\n' "$stamp" >"$venv/.installed"
    fi
  } 9>>"$venv/.install.lock"
fi
if [[ $install_only ]]; then exit 0; fi

if [[ $store ]]; then
  step "$venv/bin/python" -m feature_extraction "--images=$root/images" "--output=$store" \
    "${extract_flags[@]}"
  train_flags+=("--config.data.features=$store")
fi

train=("$venv/bin/python" -m hidc_tce_jax.main "${train_flags[@]}")
# Python takes this shell's place, so that it gets each SIGTERM exactly once.
if [[ $dry_run ]]; then quote "${train[@]}"; else exec "${train[@]}"; fi
