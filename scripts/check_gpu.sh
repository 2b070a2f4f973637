#!/usr/bin/env bash
# check_gpu.sh [--cpu] [MODEL ...]: runs the checks that need a GPU, with timeouts that total under
# ten minutes. They need no network or external data. Run it in an environment with vidsift[dev,cuda]
# and a CUDA build of PyTorch, on a host with at least 12 cores. Results go to benchmarks/out/.
# --cpu runs everything on the CPU, with a tiny pretraining. That tests only this script.
set -uo pipefail
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false HF_HUB_OFFLINE=1  # Several processes share the GPU.
pretraining_flags=()
if [ "${1:-}" = --cpu ]; then
  shift
  export JAX_PLATFORMS=cpu CUDA_VISIBLE_DEVICES=
  pretraining_flags=(--videos 16 --model span)
else
  python -c 'import jax, torch, sys
sys.exit(None if jax.default_backend() == "gpu" and torch.cuda.is_available() else
         "JAX and PyTorch must both detect a GPU")' || exit
fi
models=("$@")
cases=("$@")
if [ $# = 0 ]; then
  models=(simbase detr span attend e_mn e_vqa e_sa e_ss tower)
  cases=(simbase detr span attend e_mn e_vqa e_sa e_ss ratio_test)
fi
output_directory=benchmarks/out
mkdir -p $output_directory
: > $output_directory/check_gpu.txt

run_check() {  # NAME TIMEOUT_SECONDS COMMAND...
  timeout --kill-after=3 "$2" "${@:3}" > "$output_directory/$1.txt" 2>&1
  case $? in 0) status=ok ;; 124 | 137) status="FAILED (timeout)" ;; *) status=FAILED ;; esac
  echo "$status: $1, in $output_directory/$1.txt" | tee -a $output_directory/check_gpu.txt
}

# Without the XLA flag, the order of a GPU's atomic additions is nondeterministic.
run_check resume 150 env XLA_FLAGS=--xla_gpu_deterministic_ops=true JAX_DEFAULT_MATMUL_PRECISION=bfloat16 \
  python -m pytest -q "tests/integration/test_preemption_and_multihost.py::test_run_killed_during_checkpoint_resumes_bit_identically[moments:recorrect-train]" &
for model in "${models[@]}"; do
  run_check "agreement_$model" 150 python -m benchmarks.accuracy.agreement "$model" &
done
wait

# These processes compile concurrently, and are then timed one at a time.
for case in "${cases[@]}"; do
  run_check "ratio_$case" 280 python -m benchmarks --check --out "$output_directory/$case" "$case" &
done
wait

run_check pretraining 160 python -m benchmarks.speed.pretraining "${pretraining_flags[@]}"
grep -h target $output_directory/ratio_*.txt
tail -n 4 $output_directory/pretraining.txt
! grep -q FAILED $output_directory/check_gpu.txt
