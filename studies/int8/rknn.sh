#!/bin/bash
# Runs rknn_simulator.py in an environment of its own: rknn-toolkit2 pins an older torch.
# The first call sets that up in $RKNN_ENV or build/rknn. It takes 5 GB, Python 3.11 and libGL.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
env=${RKNN_ENV:-$here/../../build/rknn}
unset PYTHONPATH

if ! "$env/bin/python" -c 'import rknn' 2>/dev/null; then
  python3.11 -m venv "$env"
  "$env/bin/python" -m pip install --quiet rknn-toolkit2==2.5.0 'setuptools<81'
fi
exec "$env/bin/python" "$here/rknn_simulator.py" "$@"
