#!/bin/bash
# Runs clang-tidy on every C and C++ file of the project. `make lint` calls this.
# It reads the CUDA kernels as the emulator compiles them.
set -euo pipefail
cd "$(dirname "$0")/.."

# Most of a file's time goes into the headers that it includes, so each target is read as one file.
# Under this name, the analyser also looks into the included source files.
build=build/UnifiedSource
cmake -S . -B $build -G Ninja -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
  -DDYT_CUDA=OFF -DDYT_PYTHON=ON -DDYT_TESTS=ON -DDYT_BENCHMARKS=ON \
  -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 \
  -DPython_EXECUTABLE="$(command -v python)" >/dev/null

# No build here has the files that use libtorch.
unified=$build/libtorch.cpp
cat >$unified <<END
#define main train_main
#include "$PWD/examples/libtorch/train.cpp"
#undef main
#include "$PWD/tests/libtorch/module_cases.cpp"
#include "$PWD/benchmarks/interfaces.cpp"
#include "$PWD/bindings/python/node/node.cpp"
END
torch=$(python -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
python=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')

if [ ! -d $build/bindings/onnxruntime/CMakeFiles/dyt_onnxruntime.dir ]; then
  echo "clang-tidy skips bindings/onnxruntime: ONNX Runtime's header was not found"
fi

native=$build/native.cpp
cat >$native <<END
#if !__has_builtin(__builtin_source_location)  // Abseil wants it, and Clang 14 lacks it.
namespace std { struct source_location { unsigned line() const; const char* file_name() const; }; }
#endif
END
for file in "$PWD"/src/{onnx,command}/*.cpp; do echo "#include \"$file\""; done >>$native

# One call of clang-tidy a line, the slowest first. The users of the install are in no build here.
calls() {
  local warnings='-Iinclude -Wall -Wextra' file depth
  local shallow=(--extra-arg={-Xclang,-analyzer-config,-Xclang,mode=shallow})
  echo $unified "${shallow[*]}" -- -std=c++20 "$warnings" -isystem "'$python'" \
    -isystem "'$torch/include'" -isystem "'$torch/include/torch/csrc/api/include'"
  if [ -d build/native/env ]; then
    echo $native "${shallow[*]}" -- -std=c++20 "$warnings" -Isrc -DONNX_ML -DONNX_NAMESPACE=onnx \
      "'-DDYT_VERSION=\"\"'" -isystem\ build/native/env/include{,/onnxruntime/core/session}
  else
    echo "clang-tidy skips dyt-onnx: run make native" >&2
  fi
  python -c 'import json, sys; print(*{e["file"] for e in json.load(sys.stdin)}, sep="\n")' \
    <$build/compile_commands.json | grep -v nanobind | sort -r | while read -r file; do
    depth=${shallow[*]}
    # The deep search is for the numerical code. Elsewhere it spends its time in others' headers.
    [[ $file =~ /(tests|benchmarks|bindings|dyt_export.dir)/ ]] || depth=
    echo "'$file' $depth" -p $build
  done
  for file in examples/{cpp,onnx}/*.cpp; do echo "$file" "${shallow[*]}" -- -std=c++20 "$warnings"; done
  for file in tests/package/*.c; do echo "$file" -- -std=c99 "$warnings"; done
  if [ -d build/ggml ]; then
    for file in {examples,benchmarks}/ggml/*.cpp; do
      echo "$file" "${shallow[*]}" -- -std=c++20 "$warnings" -Iexamples/ggml -isystem build/ggml/include
    done
  else
    echo "clang-tidy skips the example on ggml: run examples/ggml/fetch.sh build/ggml" >&2
  fi
}
calls | xargs -L 1 -P "${CMAKE_BUILD_PARALLEL_LEVEL:-2}" clang-tidy --quiet --checks=-bugprone-suspicious-include
