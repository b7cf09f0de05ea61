#!/bin/sh
# usage: wide_accesses.sh FOLDER
# Reads the PTX that nvcc kept there. Half of the layer's kernels are wide. Each of those must load
# and store 16 bytes at a time, as often as its source does, and no kernel may use an atomic.
set -eu
for ptx in "$1"/*.ptx; do
  awk '
    function finish() {
      if (name ~ /6Narrow/) narrow++
      if (name !~ /4Wide/) return
      wide++
      if (loads != 4 || stores != (name ~ /8backward/ ? 1 : 2)) {
        print name " has " loads " wide loads and " stores " wide stores"
        failed = 1
      }
    }
    /\.entry/ { finish(); name = $0; loads = stores = 0 }
    /ld\.global[.a-z]*\.(v4\.[a-z]32|v2\.[a-z]64)/ { loads++ }
    /st\.global[.a-z]*\.(v4\.[a-z]32|v2\.[a-z]64)/ { stores++ }
    /[ \t](atom|red)\./ { print name " has an atomic"; failed = 1 }
    END {
      finish()
      print FILENAME ": " wide " wide kernels and " narrow " narrow ones"
      exit failed || wide == 0 || wide != narrow
    }' "$ptx"
done
