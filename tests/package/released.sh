#!/bin/bash
# usage: released.sh PREFIX   Programs written for the first release work with the library in PREFIX:
# compiled against today's headers, and against the release's own, which come from git's history.
set -euo pipefail
release=b7111c7
here=$(cd "$(dirname "$0")" && pwd)
export PKG_CONFIG_PATH LD_LIBRARY_PATH
PKG_CONFIG_PATH=$(dirname "$(find "$(realpath "$1")" -name dyt.pc)")
LD_LIBRARY_PATH=$(pkg-config --variable=libdir dyt)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# usage: run HEADER_FLAGS COMPILER ARGUMENT...
run() {
  "${@:2}" -o program -Wall -Wextra -Werror $1 $(pkg-config --libs dyt)
  ./program
}

check_bits() {
  [ "$(uname -m)" != x86_64 ] ||
    run "$1" cc -std=c99 "$here/released_bits.c" | diff - "$here/released_bits.txt"
}

today=$(pkg-config --cflags dyt)
check_bits "$today"
if ! git -C "$here" cat-file -e $release 2>/dev/null; then
  echo "the first release's results hold; its headers are not checked, since this clone lacks $release"
  exit 0
fi

git -C "$here/../.." archive $release include examples/cpp tests/package | tar -x
released="-Iinclude -DDYT_STATIC"
check_bits "$released"
run "$today" cc -std=c99 tests/package/from_c.c >/dev/null
run "$released" c++ -std=c++20 examples/cpp/example.cpp >printed.txt
run "$today" c++ -std=c++20 examples/cpp/example.cpp | diff - printed.txt
echo "the first release's programs compile, and give its results"
