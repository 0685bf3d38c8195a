#!/usr/bin/env bash
# A one-node job that survives preemption, its time limit and a lost node. It needs no root.
#
#   sbatch slurm-job.sh s3://team/run7 --keep-last 3 --config ~/ckptfs.toml -- python train.py --output-dir '{}/llama'
#
# The options before -- go to `ckptfs run`, and may be left out. {} stands for the mount. The job should
# save and exit when it gets SIGTERM; one that just dies resumes from its last whole checkpoint.
#
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning before the time limit. Allow for one save and its upload, and keep it well below --time.
#SBATCH --signal=B:USR1@600
set -euo pipefail

usage() {
    echo "usage: sbatch slurm-job.sh REMOTE [OPTION... --] COMMAND..." >&2
    exit 2
}
[ $# -ge 2 ] || usage
options=(--remote "$1")
shift
if [[ $1 == -* ]]; then
    while [ $# -gt 0 ] && [ "$1" != -- ]; do
        options+=("$1")
        shift
    done
    [ $# -ge 2 ] || usage
    shift
fi

# The node's own disk. The path is the same in every attempt, since frameworks record it in checkpoints.
top=${LOCAL_SCRATCH:-/tmp}/ckptfs-$(id -u)-$SLURM_JOB_ID
mkdir -p "$top"
if [ -L "$top" ] || [ ! -O "$top" ]; then
    echo "slurm-job.sh: $top is not this user's own directory. Set LOCAL_SCRATCH to another place." >&2
    exit 2
fi
mount=$top/mount

options+=(--store "$top/store")
if [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ]; then
    options+=(--must-exist)
fi

out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# Slurm sends TERM to the step itself. If this shell ended on it, the last uploads would be cut short.
trap : TERM

# As a step, since the warning of a preemption goes only to steps.
srun --cpus-per-task="${SLURM_CPUS_ON_NODE:-1}" ckptfs run "$mount" "${options[@]}" -- "${@//'{}'/"$mount"}" &
step=$!
while true; do
    status=0
    wait "$step" || status=$?
    kill -0 "$step" 2>/dev/null || break # Else a signal ended the wait.
done

# Give the disk back. Whatever is not durable stays.
ckptfs evict --store "$top/store" >/dev/null || true

# Slurm takes a preempted job that ends within its grace time for finished, and does not requeue it.
preempted_at=$(SLURM_TIME_FORMAT=standard squeue --noheader --jobs="$SLURM_JOB_ID" --Format=PreemptTime) || true
if $out_of_time || [[ $preempted_at == [0-9]* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
