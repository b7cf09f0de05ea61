#!/bin/bash
# Runs clang-tidy on every C and C++ file of the project. `make lint` calls this.
# It reads the CUDA kernels as the emulator compiles them.
set -euo pipefail
cd "$(dirname "$0")/.."

cmake -S . -B build/tidy -G Ninja -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
  -DDYT_CUDA=OFF -DDYT_PYTHON=ON -DDYT_TESTS=ON -DDYT_BENCHMARKS=ON \
  -DPython_EXECUTABLE="$(command -v python)" >/dev/null

# Nearly all the time of a file that uses libtorch goes into torch's headers, so the two are read as
# one. Under this name, the analyser also looks into the files that it includes.
unified=build/tidy/UnifiedSource-libtorch.cpp
cat >$unified <<END
#define main train_main
#include "$PWD/examples/libtorch/train.cpp"  // NOLINT(bugprone-suspicious-include)
#undef main
#include "$PWD/tests/libtorch/module_cases.cpp"  // NOLINT(bugprone-suspicious-include)
END
torch=$(python -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')

skipped=(-path 'tests/libtorch/*' -o -path 'benchmarks/ggml/*')
if ! grep -q 'bindings/onnxruntime/.*\.cpp' build/tidy/compile_commands.json; then
  echo "clang-tidy skips bindings/onnxruntime: ONNX Runtime's header was not found"
  skipped+=(-o -path 'bindings/onnxruntime/*')
fi

# One call of clang-tidy a line, the slowest first. The users of the install are in no build here.
calls() {
  local warnings='-Iinclude -Wall -Wextra'
  echo $unified "--header-filter='include/dyt/|/libtorch/'" -- -std=c++20 "$warnings" \
    -isystem "'$torch/include'" -isystem "'$torch/include/torch/csrc/api/include'" \
    -Xclang -analyzer-config -Xclang mode=shallow
  find src bindings tests benchmarks -name '*.cpp' -not \( "${skipped[@]}" \) \
    -printf '%p -p build/tidy\n'
  echo examples/cpp/example.cpp -- -std=c++20 "$warnings"
  for file in tests/package/*.c; do echo "$file" -- -std=c99 "$warnings"; done
  if [ -d build/ggml ]; then
    for file in {examples,benchmarks}/ggml/*.cpp; do
      echo "$file" -- -std=c++20 "$warnings" -Iexamples/ggml -isystem build/ggml/include
    done
  else
    echo "clang-tidy skips the example on ggml: run examples/ggml/fetch.sh build/ggml" >&2
  fi
}
calls | xargs -L 1 -P "${CMAKE_BUILD_PARALLEL_LEVEL:-2}" clang-tidy --quiet
