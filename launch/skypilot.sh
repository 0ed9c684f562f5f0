#!/usr/bin/env bash
# Starts launch/run.sh as a SkyPilot managed job, which resumes on a new machine after a preemption.
#
# launch/skypilot.sh [OPTIONS] [SKY OPTIONS] -- --workdir=gs://BUCKET/RUN [ARGUMENTS OF run.sh]
#
#   --copy=PATH=SOURCE  copy a local folder or a bucket's to PATH on each machine; may be repeated
#   --setup=COMMAND     shell code that each machine runs before the install
#   --dry_run           print the task and the commands, and run none
#
# Other options, such as --gpus=L4:1, --use-spot and --num-nodes=2, go to `sky jobs launch`.
# Paths in run.sh's arguments are the machine's, and relative ones start at its copy of the checkout.

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

# Quotes for bash in one line of ASCII, which YAML has no way to alter.
quote_in_ascii() (
  export LC_ALL=C
  printf ' %q' "$@"
)

yaml_text() {
  local mark="'"
  printf "'%s'" "${1//$mark/$mark$mark}"
}

setup='' mounts='' options=()
while [[ $# -gt 0 && $1 != -- ]]; do
  value=${1#*=}
  case $1 in
    -h | --help) show_help ;;
    --dry_run | --dry-run) dry_run=1 ;;
    --setup=*) setup=$value ;;
    --copy=*[[:cntrl:]]*) die "The paths of --copy cannot hold control characters." ;;
    --copy=?*=?*) mounts+=$'\n'"  $(yaml_text "${value%%=*}"): $(yaml_text "${value#*=}")" ;;
    --copy | --copy=*) die "Write --copy=PATH=SOURCE." ;;
    *) options+=("$1") ;;
  esac
  shift
done
shift || die "Put -- before the arguments of run.sh (see --help)."
read_run_arguments "$@"
[[ $workdir ]] || die "Give a --workdir that outlives the machine, such as gs://BUCKET/RUN."
if [[ $workdir != *://* ]]; then
  echo "warning: The run is lost with the machine, unless --workdir is on a lasting volume." >&2
fi
need sky "Install SkyPilot."

arguments=$(quote_in_ascii "${run_arguments[@]}")
task="name: hidc-tce-jax${mounts:+
file_mounts:$mounts}
setup: |
  set -e${setup:+
  bash -ec$(quote_in_ascii "$setup")}
  bash launch/run.sh --install_only$arguments
run: |
  hosts=()
  if ((SKYPILOT_NUM_NODES > 1)); then
    read -r first _ <<<\"\$SKYPILOT_NODE_IPS\"
    hosts=(--coordinator=\"\$first:8476\" --num_processes=\"\$SKYPILOT_NUM_NODES\")
    hosts+=(--process_id=\"\$SKYPILOT_NODE_RANK\")
  fi
  exec bash launch/run.sh \"\${hosts[@]}\"$arguments"

make_scratch
if [[ $dry_run ]]; then
  printf "cat >%s <<'TASK'\n%s\nTASK\n" "$(quote "$scratch/task.yaml")" "$task"
else
  printf '%s\n' "$task" >"$scratch/task.yaml"
fi
perform sky jobs launch "--workdir=$checkout" "${options[@]}" "$scratch/task.yaml"
