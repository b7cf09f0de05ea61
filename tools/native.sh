#!/bin/bash
# Builds dyt-onnx, with libraries from conda-forge in build/native/env. `make native` calls this.
# It needs a C++20 compiler, and micromamba, mamba or conda.
#
# usage: native.sh [FOLDER [CMAKE_ARGUMENT...]]
set -euo pipefail
cd "$(dirname "$0")/.."

env=$PWD/build/native/env
packages=('onnxruntime-cpp=1.24.2=*cpu' libonnx=1.22 openblas=0.3 fmt=12 xtensor=0.25 cli11=2
  nlohmann_json=3 libgd=2 libexif=0.6 cmake ninja)

if [ "$(cat "$env/packages.txt" 2>/dev/null)" != "${packages[*]}" ]; then
  manager=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "make native needs micromamba, mamba or conda, to fetch ONNX Runtime and libonnx" >&2
    exit 1
  }
  rm -rf "$env"
  "$manager" create --quiet --yes --prefix "$env" --override-channels --channel conda-forge \
    "${packages[@]}"
  echo "${packages[*]}" >"$env/packages.txt"
fi

build=${1:-build/native}
"$env/bin/cmake" -S . -B "$build" -G Ninja -DCMAKE_MAKE_PROGRAM="$env/bin/ninja" \
  -DCMAKE_PREFIX_PATH="$env" -DDYT_NATIVE=ON -DDYT_CUDA=OFF -DDYT_ONNXRUNTIME=OFF "${@:2}"
"$env/bin/cmake" --build "$build" --target dyt-onnx
