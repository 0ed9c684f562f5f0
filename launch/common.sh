# shellcheck shell=bash disable=SC2034
# What the launch scripts share. They keep to bash 3.2, which macOS ships: there `set -u` rejects
# an empty array, so they do without it.
set -eo pipefail

checkout=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
dry_run=''

die() {
  printf 'error: %s\n' "$*" >&2
  exit 2
}

# Prints the calling script's opening comment.
show_help() {
  sed -n '1d; /^#/!q; s/^# \{0,1\}//p' "$0"
  exit 0
}

need() {
  [[ $dry_run ]] || command -v "$1" >/dev/null || die "$1 is not on PATH. $2"
}

# Prints the arguments so that any POSIX shell reads them back as the same words.
quote() {
  local LC_ALL=C word line='' plain='^[A-Za-z0-9_./,:@%+-][A-Za-z0-9_./,:@%+=-]*$'
  for word; do
    if [[ $word =~ $plain ]]; then
      line+=" $word"
      continue
    fi
    line+=" '"
    while [[ $word == *\'* ]]; do
      line+="${word%%\'*}'\\''"
      word=${word#*\'}
    done
    line+="$word'"
  done
  printf '%s\n' "${line# }"
}

# Runs a command, or prints it in a dry run.
perform() {
  if [[ $dry_run ]]; then quote "$@"; else "$@"; fi
}

# Names a folder for temporary files, makes it, and has it removed on exit.
make_scratch() {
  scratch=$(mktemp -u "${TMPDIR:-/tmp}/hidc_tce_jax.XXXXXXXX")
  perform mkdir -m 700 "$scratch"
  trap 'perform rm -r "$scratch"' EXIT
}

# Checks and sorts run.sh's arguments. The wrappers call this too, so that a mistake shows before
# anything is queued or paid for, and then pass on `run_arguments`.
read_run_arguments() {
  local argument value config=''
  device='' venv='' python='' store='' install_only='' root='' features='' workdir=''
  run_arguments=() train_flags=() extract_flags=()
  for argument; do
    value=${argument#*=}
    case $argument in
      -h | --help) show_help ;;
      --dry_run | --dry-run) dry_run=1 && continue ;;
      --install_only) install_only=1 ;;
      --device=cpu | --device=cuda | --device=cuda1[23] | --device=tpu) device=$value ;;
      --device=*) die "--device is cpu, cuda, cuda12, cuda13 or tpu, not $(quote "$value")." ;;
      --venv=*) venv=$value ;;
      --python=*) python=$value ;;
      --store=*) store=$value ;;
      --device | --venv | --python | --store) die "Write $argument=VALUE." ;;
      --?*) train_flags+=("$argument") ;;
      *) die "Unexpected argument $(quote "$argument"). Write flags as --name=value." ;;
    esac
    case $argument in
      --config=*) config=$value ;;
      --workdir=*) workdir=$value ;;
      --config.data.root=*) root=$value ;;
      --config.data.features=*) features=$value ;;
      --config.data.weights=?* | --config.data.view=* | --config.data.resolution=* | \
        --config.data.poolings=* | --config.data.flip | --config.data.flip=*)
        extract_flags+=("--${argument#--config.data.}")
        ;;
      --config.data.extraction_batch_size=[1-9]*) extract_flags+=("--batch_size=$value") ;;
      --coordinator=* | --num_processes=* | --process_id=*) extract_flags+=("$argument") ;;
    esac
    run_arguments+=("$argument")
  done
  [[ $config || $install_only ]] || die "Name a config, such as --config=configs/hidc.py (see --help)."
  if [[ $store ]]; then
    [[ $root ]] || die "--store needs --config.data.root=FOLDER, whose images fill it."
    [[ $root != *://* ]] || die "Images must be in a local folder. Copy $(quote "$root") first."
    [[ ! $features ]] || die "Give --store to extract features or --config.data.features, not both."
  fi
}
