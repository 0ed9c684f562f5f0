#!/usr/bin/env bash
# The batch script that slurm.sh submits. Slurm runs a copy of it from another folder, so its
# arguments are the path of run.sh and then run.sh's own.

# Ends a job whose time limit is too short for it ever to get further.
most_restarts=20

# Only a task knows for certain how many there are.
# shellcheck disable=SC2016
task='if ((SLURM_NTASKS > 1)); then set -- --coordinator=auto "$@"; fi; exec bash "$0" "$@"'

# Some releases of srun do not inherit this from sbatch.
if [[ $SLURM_CPUS_PER_TASK ]]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi

# srun would answer SIGTERM by killing its tasks, so the signal goes to them through scancel.
trap 'interrupted=1 out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# On a cancellation or preemption the tasks get their own SIGTERM. Give them time to save.
trap 'interrupted=1' TERM

out_of_time='' interrupted=1
srun --kill-on-bad-exit=0 bash -c "$task" "$@" &
while [[ $interrupted ]]; do
  interrupted=''
  wait $!
  status=$?
done

if [[ $out_of_time ]] && ((status == 143)); then
  if ((${SLURM_RESTART_COUNT:-0} < most_restarts)); then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "error: Not finished after $most_restarts restarts. Submit it again to resume." >&2
  fi
fi
exit "$status"
