#!/bin/bash
# usage: fetch.sh PREFIX   Installs ggml, MLX and a JSON library there. Needs micromamba.
# The packages are named one by one, since they would also bring MKL, Vulkan and Python.
set -euo pipefail
[ ! -f "$1/fetched" ] || exit 0
micromamba create --quiet --yes --prefix "$(realpath -m "$1")" --override-channels \
  --channel conda-forge --no-deps 'llama.cpp=9222=cpu*' mlx=0.31.1 nlohmann_json \
  libgcc libgomp libstdcxx libgfortran5 libopenblas 'libblas=*=*openblas' 'liblapack=*=*openblas'
touch "$1/fetched"
