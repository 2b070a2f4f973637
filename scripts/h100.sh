#!/usr/bin/env bash
# Runs benchmarks.speed.h100 with the given arguments and XLA's GPU compiler (600 MB). The compiler
# is installed outside the environment, so that JAX does not search for a GPU in other programs.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$(python -c 'from importlib.metadata import version; print(version("jax"))')
compiler_directory=$PWD/.resources/cuda-$version
if [ ! -d "$compiler_directory" ]; then
  python -m pip install --quiet --no-deps --upgrade --target "$compiler_directory.partial" \
    "jax-cuda13-plugin==$version" "jax-cuda13-pjrt==$version" nvidia-cuda-nvcc nvidia-nvvm
  mv "$compiler_directory.partial" "$compiler_directory"
fi
export PYTHONPATH=$compiler_directory JAX_PLATFORMS=cpu TF_CPP_MIN_LOG_LEVEL=2
export XLA_FLAGS="--xla_gpu_cuda_data_dir=$compiler_directory/nvidia/cu13 --xla_gpu_autotune_level=0"
exec python -m benchmarks.speed.h100 "$@"
