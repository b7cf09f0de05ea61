#!/bin/bash
# Builds dyt for this machine's GPU, tests it there, and times it, with no network.
# `make gpu-check` calls this. Arguments choose steps: build, cases, layer, sanitize, bench.
# `make gpu-trial` adds the step models, which trains and converts a GPT-2 beside the tests. That
# needs the packages of the extra `cli` too.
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

bench() { timeout 210 "$python" benchmarks/gpu/gpu_suite.py "$folder/bench.json"; }

# The text is Python's own library, which every machine that can run this has.
models() {
  local library
  library=$("$python" -c 'import sysconfig; print(sysconfig.get_path("stdlib"))') &&
    cat "$library"/*.py "$library"/{asyncio,email,logging,unittest}/*.py >"$folder/text.txt" &&
    timeout 150 "$python" studies/recipes/real_size.py "$folder/text.txt" "$folder/gpt2" &&
    timeout 120 "$python" -m dyt convert "$folder/gpt2" -o "$folder/gpt2-dyt" --overwrite \
      --data "$folder/text.txt" --device cuda --minutes 0.5
}

[ $# -gt 0 ] || set -- build cases layer sanitize bench
for step in "$@"; do
  if [[ ! $step =~ ^(build|models|cases|layer|sanitize|bench)$ ]]; then
    echo "gpu-check: the steps are build, models, cases, layer, sanitize and bench, not $step" >&2
    exit 2
  fi
done

# Time on a GPU is scarce, so only a failed build ends the run.
failed=()
training=
finish_models() {
  [ -n "$training" ] || return 0
  wait "$training" || failed+=(models)
  training=
  cat "$folder/models.log"
}
for step in "$@"; do
  [ "$step" != bench ] || finish_models # Timing needs the card to itself.
  start=$SECONDS
  echo "== $step"
  case $step in
    build) build ;;
    models)
      models >"$folder/models.log" 2>&1 &
      training=$!
      continue
      ;;
    *) "$step" || failed+=("$step") ;;
  esac
  echo "== $step took $((SECONDS - start)) s"
done
finish_models
if [ ${#failed[@]} -gt 0 ]; then
  echo "gpu-check: failed: ${failed[*]}" >&2
  exit 1
fi
