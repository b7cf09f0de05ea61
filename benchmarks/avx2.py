"""Times the layer beside the norms with both held to AVX2, on the shapes that fit the cache."""

import json
import os

# PyTorch and Inductor read this once, on import.
os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
# Inductor's cache ignores it, and a loop written for 16 lanes would skip half of each row.
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("build/inductor-avx2")

import torch

from dyt._core.layer import backends, set_backend
from dyt.bench import layers
from dyt.bench.results import as_json, using_threads

SHAPES = ((197, 768), (2048, 768))


def main() -> None:
    set_backend(next(name for name in backends() if name.endswith("avx2")))
    with using_threads(1):
        rows = [
            layers.against_norms(shape, dtype, train=train, full=True)
            for train in (False, True)
            for dtype in layers.DTYPES
            for shape in SHAPES
        ]
        rows += [
            layers.against_adaln(shape, torch.float32, train=train, full=True)
            for train in (False, True)
            for shape in layers.MODULATED[:2]
        ]
    print(json.dumps(as_json(rows), indent=1))


if __name__ == "__main__":
    main()
