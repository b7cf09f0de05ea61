#!/bin/bash
# Measures everything in docs/measurements/speed.md into benchmarks/results, and rewrites the pages'
# tables. `make bench` calls this. Arguments choose parts: layer, interfaces, core, models, engines.
set -euo pipefail
cd "$(dirname "$0")/.."
results=benchmarks/results
mkdir -p $results
export TORCH_HOME=$PWD/build/torch  # so that the node in C++ serves only these runs

# usage: save NAME COMMAND...   A run that fails leaves the old results.
save() {
  "${@:2}" >"build/$1.json"
  mv "build/$1.json" "$results/$1.json"
}

build_node() { dyt info | grep "node.*C++" >/dev/null || dyt build-node; }

layer() {
  build_node
  save layer dyt bench --full --threads 1 --threads 2 --json
  save avx2 python benchmarks/avx2.py
}

interfaces() {
  cmake --install build/venv --component library --prefix build/bench-interfaces/dyt >/dev/null
  save interfaces python benchmarks/interfaces.py build/bench-interfaces/dyt
}

core() {
  for highway in ON OFF; do
    cmake -S . -B build/bench-$highway -G Ninja -DDYT_BENCHMARKS=ON -DDYT_CUDA=OFF -DDYT_HIGHWAY=$highway
    cmake --build build/bench-$highway --target core_benchmark
  done
  save core python benchmarks/core.py build/bench-{ON,OFF}/benchmarks/core_benchmark
}

# malloc keeps what it has: page faults on fresh gradients would hide a difference of 2%.
model() {
  MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=$((1 << 40)) save "$1" dyt bench --rounds 151 --json --model "${@:2}"
}

models() {
  build_node
  model convnext convnext-tiny
  model vit google/vit-base-patch16-224
  model llama llama-7b-blocks --dtype bfloat16
  model decoding HuggingFaceTB/SmolLM2-135M-Instruct --mode decoding
}

# usage: FOLDERS="CONVERTED ORIGINAL..." benchmarks/run.sh engines   Needs micromamba.
engines() {
  examples/ggml/run.sh 2>/dev/null || true  # With no arguments it builds, and prints its usage.
  local dyt=$PWD/build/ggml-dyt/installed
  cmake -S benchmarks/ggml -B build/bench-ggml -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$dyt;$PWD/build/ggml"
  cmake --build build/bench-ggml --target ggml_benchmark
  save ggml python benchmarks/engines.py ggml build/bench-ggml/ggml_benchmark ${FOLDERS:-}
  save int8 python benchmarks/engines.py int8 "$(find "$dyt" -name libdyt.so)"
}

[ $# -gt 0 ] || set -- layer interfaces core models
for part in "$@"; do "$part"; done
python benchmarks/report.py
