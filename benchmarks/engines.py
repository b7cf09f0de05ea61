"""Times dyt inside ggml, and its int8 kernel, and prints the results as JSON.

python benchmarks/engines.py ggml PROGRAM [CONVERTED ORIGINAL]...
python benchmarks/engines.py int8 LIBDYT_SO
"""

import ctypes
import functools
import itertools
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx_runtime import job_of, open_session

from dyt.bench.results import Row, as_json, compare, using_threads
from dyt.common.timing import Job, quartiles, speedup

ROUNDS = 31
THREADS = (1, 2)
SHAPES = tuple(itertools.product((1, 32, 512), (576, 4096)))
INT8_SHAPES = ((128, 384), (1500, 384), (32768, 4096))  # The last fits no cache.


def race(program: str, suite: str, case: str, threads: int, *arguments: object) -> Row:
    words = [program, *map(str, (ROUNDS, threads, suite, *arguments))]
    lines = subprocess.check_output(words, text=True).splitlines()
    ours, theirs = zip(*([1e6 * float(x) for x in line.split()] for line in lines), strict=True)
    times = {"dyt": quartiles(ours), "norm": quartiles(theirs)}
    return Row(suite, case, "float32", threads, times, {"norm": speedup(theirs, ours)})


def ggml_rows(program: str, folders: Sequence[str]) -> Iterator[Row]:
    for threads in THREADS:
        for rows, width in SHAPES:
            yield race(program, "layer", f"{rows} x {width}", threads, rows, width)
        for converted, original in zip(folders[::2], folders[1::2], strict=True):
            yield race(program, "token", Path(converted).name, threads, converted, original)


def through_layer_norm(x: torch.Tensor) -> Job:
    """What static quantisation leaves of a norm in ONNX Runtime."""
    width, node = x.shape[-1], helper.make_node
    constants = {"scale": np.float32(0.05), "zero": np.int8(0)}
    constants |= dict.fromkeys(("weight", "bias"), np.ones(width, np.float32))  # type: ignore[arg-type]
    graph = helper.make_graph(
        [
            node("DequantizeLinear", ["x", "scale", "zero"], ["real"]),
            node("LayerNormalization", ["real", "weight", "bias"], ["normed"]),
            node("QuantizeLinear", ["normed", "scale", "zero"], ["y"]),
        ],
        "norm",
        *([helper.make_tensor_value_info(name, TensorProto.INT8, x.shape)] for name in "xy"),
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
    return job_of(open_session(model.SerializeToString(), "norm"), {"x": x})


def int8_rows(library: str) -> Iterator[Row]:
    forward = ctypes.CDLL(library).dyt_int8_forward
    forward.argtypes = [ctypes.c_void_p, ctypes.c_int64, *[ctypes.c_void_p] * 3]
    table = torch.randperm(256).to(torch.int8)
    for shape in INT8_SHAPES:
        x = torch.randint(-128, 128, shape, dtype=torch.int8)
        y, count = torch.zeros_like(x), x.numel()
        with using_threads(1):
            jobs: dict[str, Job] = {
                "dyt": functools.partial(
                    forward, table.data_ptr(), count, x.data_ptr(), y.data_ptr(), None
                ),
                "memcpy": functools.partial(ctypes.memmove, y.data_ptr(), x.data_ptr(), count),
                "norm": through_layer_norm(x),
            }
            assert jobs["dyt"]() == 0
            assert torch.equal(y[0], table[x[0].long()])
            speedups = {peer: ("dyt", [peer]) for peer in ("memcpy", "norm")}
            yield compare("int8", "{} x {}".format(*shape), torch.int8, jobs, speedups, ROUNDS)


def main(arguments: list[str]) -> None:
    match arguments:
        case ["ggml", program, *folders]:
            rows = ggml_rows(program, folders)
        case ["int8", library]:
            rows = int8_rows(library)
        case _:
            sys.exit(__doc__)
    print(json.dumps(as_json(list(rows)), indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
