#!/usr/bin/env bash
# One task for each GPU. Submit with: sbatch examples/slurm.sh run.yaml output=/shared/runs/a
#SBATCH --job-name=sapwood
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the limit, every rank is told to save and stop. Allow more if a step and a save take longer.
#SBATCH --signal=USR1@600

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=29500

srun sapwood train "$@"
status=$?

# 128 + SIGUSR1: the run has saved a checkpoint, and the same command goes on from it.
if [ "$status" -eq 138 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
