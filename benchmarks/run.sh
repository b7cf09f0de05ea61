#!/bin/bash
# Measures everything in docs/measurements/speed.md into benchmarks/results, and rewrites the pages'
# tables. `make bench` calls this. Arguments choose parts: layer, core, models, engines.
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

layer() {
  dyt info | grep -q "node.*C++" || dyt build-node
  save layer dyt bench --full --threads 1 --threads 2 --json
  save avx2 python benchmarks/avx2.py
}

core() {
  for highway in ON OFF; do
    cmake -S . -B build/bench-$highway -G Ninja -DDYT_BENCHMARKS=ON -DDYT_CUDA=OFF -DDYT_HIGHWAY=$highway
    cmake --build build/bench-$highway --target core_benchmark
  done
  save core python benchmarks/core.py build/bench-{ON,OFF}/benchmarks/core_benchmark
}

models() {
  save llama dyt bench --model llama-7b-blocks --dtype bfloat16 --json
  save decoding dyt bench --model HuggingFaceTB/SmolLM2-135M-Instruct --mode decoding --json
  save vit dyt bench --model google/vit-base-patch16-224 --json
  save convnext dyt bench --model convnext-tiny --json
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

[ $# -gt 0 ] || set -- layer core models
for part in "$@"; do "$part"; done
python benchmarks/report.py
