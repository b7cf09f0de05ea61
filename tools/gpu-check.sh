#!/bin/bash
# Builds dyt for this machine's GPU, tests it there, and times it, with no network.
# `make gpu-check` calls this. Arguments choose steps: build, cases, layer, sanitize, bench.
#
# It needs nvcc, compute-sanitizer, CMake, ninja, and a Python (PYTHON chooses it) with PyTorch,
# Triton, greenlet, pytest, nanobind and apache-tvm-ffi. To bring packages along, put their wheels in
# wheels/, or in the folder that WHEELS names. Liger-Kernel is timed if it is there:
#   pip download --no-deps --only-binary=:all: -d wheels apache-tvm-ffi greenlet liger-kernel
# The largest cases skip without 13 GB free, and a small card gets a LLaMA of fewer blocks.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
folder=$PWD/build/gpu
site=$folder/site
cases=$folder/tests/cuda/cuda_card
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

architecture() {
  "$python" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit("gpu-check: PyTorch sees no GPU; `make test` runs the kernels on the emulator")
print("%d%d" % torch.cuda.get_device_capability())'
}

build() {
  local number=${DYT_CUDA_ARCHITECTURES:-} wheel
  [ -n "$number" ] || number=$(architecture)
  rm -rf "$site"
  mkdir -p "$site"
  for wheel in "${WHEELS:-wheels}"/*.whl; do
    [ ! -e "$wheel" ] || "$python" -m zipfile -e "$wheel" "$site"
  done
  cmake -S . -B "$folder" -G Ninja -DDYT_CUDA=ON -DDYT_CUDA_ARCHITECTURES="$number" \
    -DDYT_CUDA_TESTS=ON -DDYT_PYTHON=ON -DPython_EXECUTABLE="$(command -v "$python")"
  cmake --build "$folder" --target _core cuda_card
  cp -r python/dyt "$site"
  rm -f "$site"/dyt/*.so
  cmake --install "$folder" --component python --prefix "$site"
}

cases() { timeout 40 "$cases"; }

layer() {
  timeout 80 "$python" -m pytest -q -p no:cacheprovider \
    tests/cuda/python/test_{layer,first_use,card,models}.py
}

# One case asks for a device that does not exist, so errors of the API are not counted.
sanitize() {
  local tool status=0
  for tool in memcheck racecheck initcheck synccheck; do
    timeout 40 compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
      "$cases" --small || status=1
  done
  return $status
}

bench() { timeout 210 "$python" -m dyt.bench.gpu "$folder/bench.json"; }

[ $# -gt 0 ] || set -- build cases layer sanitize bench
for step in "$@"; do
  if [ "$step" = architecture ] || ! declare -F "$step" >/dev/null; then
    echo "gpu-check: the steps are build, cases, layer, sanitize and bench, not $step" >&2
    exit 2
  fi
done

# Time on a GPU is scarce, so only a failed build ends the run.
failed=()
for step in "$@"; do
  start=$SECONDS
  echo "== $step"
  if [ "$step" = build ]; then build; else "$step" || failed+=("$step"); fi
  echo "== $step took $((SECONDS - start)) s"
done
if [ ${#failed[@]} -gt 0 ]; then
  echo "gpu-check: failed: ${failed[*]}" >&2
  exit 1
fi
