"""The benchmark of `make gpu-check`: python benchmarks/gpu/gpu_suite.py RESULTS.json"""

import sys
from collections.abc import Sequence
from pathlib import Path

import gpu_layers
import gpu_llama
import torch

from dyt.bench.results import Row, as_json
from dyt.common.files import write_json
from dyt.ops.first_use import trusted


def run(device: torch.device, results: Path) -> None:
    """Times everything. The file is saved after each comparison, in case the run is cut short."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    print(f"Times measured on {card or 'the CPU'}.")
    rows: list[Row] = []
    write_json(results, as_json(rows) | {"gpu": card})
    for suite in (gpu_layers, gpu_llama):
        for comparison in suite.comparisons(device):
            rows.append(comparison())
            print(f"\n{rows[-1].table()}")
            write_json(results, as_json(rows) | {"gpu": card})


def main(arguments: Sequence[str]) -> None:
    if len(arguments) != 1:
        sys.exit("usage: python benchmarks/gpu/gpu_suite.py RESULTS.json")
    if not torch.cuda.is_available():
        sys.exit("dyt: PyTorch sees no GPU; `dyt bench` times the CPU")
    x = torch.empty(0, dtype=gpu_layers.DTYPE, device="cuda")
    if not trusted(x, "tanh"):
        sys.exit(
            "dyt: the CUDA kernels are not in use, so there is nothing to time; see `dyt info`"
        )
    run(x.device, Path(arguments[0]))


if __name__ == "__main__":
    main(sys.argv[1:])
