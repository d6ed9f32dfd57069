#!/bin/bash
# sbatch examples/slurm/train.sbatch python train.py --epochs 3
#
# Slurm starts one task for each rank. For GPUs, add `--gpus-per-node` with the number of tasks on a
# node, so that every task sees all of its node's, and `hvd.local_rank()` is the index of its own.
#SBATCH --job-name=horovod
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00

set -euo pipefail

# With these two, the ranks need neither MPI nor a shared home in order to meet. A build with no
# Gloo, such as a manylinux_2_28 wheel, needs MPI between nodes: add --mpi=pmix to srun.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
HOROVOD_SECRET_KEY=$(head -c 32 /dev/urandom | base64)
export MASTER_ADDR HOROVOD_SECRET_KEY
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}

srun --export=ALL --kill-on-bad-exit "$@"
