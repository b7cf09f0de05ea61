"""Times each form of the layer through each interface, on one thread, and prints JSON.

python benchmarks/interfaces.py PREFIX   # where the C++ library is installed
"""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderSAME
from onnx import TensorProto, helper, numpy_helper
from onnx_runtime import FORM, job_of, open_session
from report import ONNX_DEPTH as DEPTH
from torch import Tensor, nn
from torch.utils import cpp_extension

import dyt
from dyt.bench.results import Row, as_json, compare, using_threads
from dyt.common.timing import Job

ROUNDS = 15
FORMS = ("scalar alpha", "per channel", "per example")
SHAPES = ((2, 1, 640), (4, 300, 640))
# Each interface is compared with LayerNorm in the same runtime. C has none, and gets libtorch's.
PEERS = {
    "module": "PyTorch's norm",
    "function": "PyTorch's norm",
    "adopted": "PyTorch's norm",
    "libtorch": "libtorch's norm",
    "ONNX Runtime": "ONNX Runtime's norm",
    "C": "libtorch's norm",
}


class Theirs(nn.Module):
    def __init__(self, alpha: Tensor, shift: Tensor | None) -> None:
        super().__init__()
        self.alpha, self.shift = nn.Parameter(alpha), None if shift is None else nn.Parameter(shift)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        u = self.alpha * x if self.shift is None else self.alpha * x + self.shift
        return weight * torch.tanh(u) + bias


def in_a_row(call: Callable[..., Tensor], x: Tensor, *rest: Any, **options: Any) -> Job:
    def job() -> Tensor:
        y = x
        for _ in range(DEPTH):
            y = call(y, *rest, **options)
        return y

    return job


def in_onnx_runtime(steps: list[list[str]], x: Tensor, **constants: Tensor) -> Job:
    """A layer is a list of steps: an operator, and the constants that it takes after its input."""
    nodes = [
        helper.make_node(op, [f"x{i}", *rest], [f"x{i + 1}"], **(FORM if op == "DyT" else {}))
        for i, (op, *rest) in enumerate(steps * DEPTH)
    ]
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)]
        for name in ("x0", f"x{len(nodes)}")
    ]
    values = [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in constants.items()]
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("dyt", 1)]
    graph = helper.make_graph(nodes, "layers", ports[0], ports[1], values)
    model = helper.make_model(graph, ir_version=9, opset_imports=opsets)
    return job_of(open_session(model.SerializeToString(), ""), {"x0": x})


def jobs_for(form: str, shape: tuple[int, int, int]) -> dict[str, Job]:
    x, width, in_cpp = torch.randn(shape), shape[-1], torch.ops.dyt_interfaces
    per_channel, per_example = form == "per channel", form == "per example"
    layer = dyt.DyT(width, per_channel=per_channel, init_shift=0.1 if per_channel else None)
    alpha, shift = layer.alpha.detach(), None if layer.shift is None else layer.shift.detach()
    weight, bias = torch.randn(shape[0], 1, 2 * width).chunk(2, dim=-1)
    if not per_example:
        weight, bias = weight[0, 0].clone(), bias[0, 0].clone()
        layer.load_state_dict({"weight": weight, "bias": bias}, strict=False)
    dyt.adopt(adopted := Theirs(alpha, shift))
    norm = nn.LayerNorm(width, elementwise_affine=not per_example)
    constants = {"a": alpha, "w": weight, "b": bias, "one": torch.ones(width)}
    constants["s"] = torch.zeros(0) if shift is None else shift
    modulated = [["LayerNormalization", "one"], ["Mul", "w"], ["Add", "b"]]
    jobs = {} if per_example else {"module": in_a_row(layer, x)}
    return jobs | {
        "function": in_a_row(dyt.functional.dyt, x, alpha, weight, bias, shift=shift),
        "adopted": in_a_row(adopted, x, weight, bias),
        "libtorch": partial(in_cpp.libtorch, x, alpha, weight, bias, shift, DEPTH),
        "C": partial(in_cpp.c, x, alpha, weight, bias, shift, DEPTH),
        "ONNX Runtime": in_onnx_runtime([["DyT", "a", "w", "b", "s"]], x, **constants),
        "PyTorch's norm": in_a_row(
            (lambda y: torch.addcmul(bias, norm(y), weight)) if per_example else norm, x
        ),
        "libtorch's norm": partial(in_cpp.norm, x, weight, bias, DEPTH),
        "ONNX Runtime's norm": in_onnx_runtime(
            modulated if per_example else [["LayerNormalization", "w", "b"]], x, **constants
        ),
    }


def layer_rows() -> Iterator[Row]:
    speedups = {name: (name, [peer]) for name, peer in PEERS.items()}
    for form in FORMS:
        for shape in SHAPES:
            jobs = jobs_for(form, shape)
            results: list[Any] = [jobs[name]() for name in PEERS if name in jobs]
            for y in results:
                y = torch.from_numpy(y[0]) if isinstance(y, list) else y
                torch.testing.assert_close(y, results[0], rtol=1e-3, atol=1e-3)
            case = " x ".join(map(str, shape))
            yield compare(form, case, torch.float32, jobs, speedups, ROUNDS)


def autoencoder_row() -> Row:
    """Diffusers' autoencoder with its own DyT, on 3 seconds of sound. The weights are random."""
    models = {name: AutoencoderSAME().eval() for name in ("own", "adopted")}
    sound = torch.randn(1, 2, 1 << 17)
    dyt.adopt(models["adopted"], sound)
    jobs: dict[str, Job] = {name: partial(model, sound) for name, model in models.items()}
    speedups = {"own": ("adopted", ["own"])}
    return compare("autoencoder", "SAME", torch.float32, jobs, speedups, ROUNDS)


@torch.no_grad()
def main(prefix: Path) -> None:
    (library,) = prefix.glob("lib*/libdyt.a")
    (build := Path("build/bench-interfaces")).mkdir(parents=True, exist_ok=True)
    cpp_extension.load(
        "dyt_interfaces",
        [str(Path(__file__).with_suffix(".cpp"))],
        extra_cflags=["-O2", "-std=c++20", "-fopenmp"],
        extra_ldflags=[str(library.resolve())],
        extra_include_paths=[str(prefix.resolve() / "include")],
        build_directory=str(build),
        is_python_module=False,
    )
    with using_threads(1):
        print(json.dumps(as_json([*layer_rows(), autoencoder_row()]), indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
