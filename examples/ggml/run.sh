#!/bin/bash
# usage: run.sh FOLDER TOKEN_ID... [OPTION...]   Builds the example under build/, and runs it.
# Needs Linux, CMake, a C++ compiler and micromamba. DYT_PREFIX may name an installed dyt.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
build=$(realpath -m "$here/../../build")
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
{
  "$here/fetch.sh" "$build/ggml"
  if [ -z "${DYT_PREFIX:-}" ]; then
    DYT_PREFIX=$build/ggml-dyt/installed
    cmake -S "$here/../.." -B "$build/ggml-dyt" -DDYT_CUDA=OFF -DBUILD_SHARED_LIBS=ON
    cmake --build "$build/ggml-dyt" --target dyt
    cmake --install "$build/ggml-dyt" --component library --prefix "$DYT_PREFIX"
  fi
  cmake -S "$here" -B "$build/ggml-example" -U dyt_DIR -DCMAKE_PREFIX_PATH="$DYT_PREFIX;$build/ggml" \
    -DCMAKE_BUILD_TYPE="${CMAKE_BUILD_TYPE:-Release}"
  cmake --build "$build/ggml-example"
} >&2
exec "$build/ggml-example/generate" "$@"
