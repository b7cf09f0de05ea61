"""Times DyT in ONNX Runtime, with one thread and with two, and prints the results as JSON.

python benchmarks/onnx_runtime.py operators
python benchmarks/onnx_runtime.py model ORIGINAL CONVERTED
"""

import itertools
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from report import ONNX_DEPTH as DEPTH
from torch import Tensor

import dyt
import dyt.onnx
from dyt.bench.peers import onnx_options
from dyt.bench.results import Row, as_json, compare, using_threads
from dyt.common.timing import Job

THREADS = (1, 2)
ROUNDS = 25
SHAPES = ((1, 384), (16, 384), (128, 384), (197, 768), (2048, 768), (1024, 4096))
BATCHES = ((1, 16), (1, 128), (8, 128))
FORM = {"domain": "dyt", "squash": "tanh", "channels_first": 0}
# The runtime's own fusion of a norm with the additions before it is not always a gain. So a norm
# is timed with that and without, and the faster counts.
UNFUSED_NORM = "norm, additions apart"
SPEEDUPS = {"standard": ("fused", ["standard"]), "norm": ("fused", ["norm", UNFUSED_NORM])}


def open_session(model: bytes | Path, kind: str, optimised: Path | None = None) -> Any:
    options = onnx_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3
    options.optimized_model_filepath = str(optimised or "")
    options.register_custom_ops_library(dyt.onnx.library_path())
    disabled = ["SkipLayerNormFusion"] if kind == UNFUSED_NORM else []
    return onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], disabled_optimizers=disabled
    )


def job_of(session: Any, inputs: dict[str, Tensor]) -> Job:
    """A run, on inputs and outputs that are bound beforehand."""
    arrays = {port.name: inputs[port.name].numpy() for port in session.get_inputs()}
    results = session.run(None, arrays)
    binding = session.io_binding()
    for name, array in arrays.items():
        binding.bind_cpu_input(name, array)
    for port, array in zip(session.get_outputs(), results, strict=True):
        binding.bind_ortvalue_output(port.name, onnxruntime.OrtValue.ortvalue_from_numpy(array))

    def job(_: object = arrays) -> object:  # The binding does not keep the inputs alive.
        session.run_with_iobinding(binding)
        return results

    return job


def layer(kind: str, adds: bool, x: str, y: str) -> list[Any]:
    """With `adds`, a bias and a residual come first, as after each of BERT's sublayers."""
    node = helper.make_node
    alpha, weight, bias, x_bias = (f"{y}.{name}" for name in ("alpha", "weight", "bias", "x_bias"))
    own = [x, alpha, weight, bias, "absent"]
    if kind == "fused" and adds:
        return [node("AddDyT", [*own, "residual", x_bias], [y, f"{y}.sum"], **FORM)]
    if kind == "fused":
        return [node("DyT", own, [y], **FORM)]
    if kind == "norm" and adds:
        operands = [x, "residual", weight, bias, x_bias]
        return [node("SkipLayerNormalization", operands, [y], domain="com.microsoft")]
    steps = [["Add", x_bias], ["Add", "residual"]] if adds else []
    if kind == "standard":
        steps += [["Mul", alpha], ["Tanh"], ["Mul", weight], ["Add", bias]]
    else:
        steps += [["LayerNormalization", weight, bias]]
    values = [x, *(f"{y}.{i}" for i in range(1, len(steps))), y]
    return [node(op, [values[i], *rest], [values[i + 1]]) for i, (op, *rest) in enumerate(steps)]


def chain(kind: str, adds: bool, shape: tuple[int, ...]) -> bytes:
    def port(name: str) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    torch.manual_seed(0)
    constants = {"absent": torch.zeros(0)}
    for depth in range(1, DEPTH + 1):
        constants[f"x{depth}.alpha"] = torch.tensor(0.5)
        constants |= {f"x{depth}.{n}": torch.randn(shape[-1]) for n in ("weight", "bias", "x_bias")}
    graph = helper.make_graph(
        [node for i in range(DEPTH) for node in layer(kind, adds, f"x{i}", f"x{i + 1}")],
        kind,
        [port("x0"), port("residual")] if adds else [port("x0")],
        [port(f"x{DEPTH}")],
        [numpy_helper.from_array(values.numpy(), name) for name, values in constants.items()],
    )
    opsets = [helper.make_opsetid(*pair) for pair in (("", 20), ("dyt", 1), ("com.microsoft", 1))]
    return bytes(helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString())


def operator_jobs(adds: bool, shape: tuple[int, ...]) -> dict[str, Job]:
    inputs = {name: torch.randn(shape) for name in ("x0", "residual")}
    kinds = ["fused", "standard", "norm", *[UNFUSED_NORM] * adds]
    return {kind: job_of(open_session(chain(kind, adds, shape), kind), inputs) for kind in kinds}


def operator_rows() -> Iterator[Row]:
    for suite, adds in (("DyT", False), ("AddDyT", True)):
        for (rows, width), threads in itertools.product(SHAPES, THREADS):
            with using_threads(threads):
                jobs = operator_jobs(adds, (1, rows, width))
                yield compare(suite, f"{rows} x {width}", torch.float32, jobs, SPEEDUPS, ROUNDS)


def tokens(batch: int, length: int) -> dict[str, Tensor]:
    ids = torch.randint(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": ids.sign(), "token_type_ids": 0 * ids}


def model_results(original: str, converted: str, folder: Path) -> dict[str, Any]:
    student = dyt.from_pretrained(converted)
    models = {"norm": transformers.AutoModel.from_pretrained(original)}
    models |= {"standard": student, "fused": student}
    files = {kind: folder / f"{kind}.onnx" for kind in models}
    for kind, model in models.items():
        dyt.onnx.export(model, tokens(2, 16), files[kind], fused=kind == "fused")
    files[UNFUSED_NORM] = files["norm"]
    nodes = {}
    for kind, file in files.items():
        open_session(file, kind, folder / "optimised.onnx")
        graph = onnx.load(folder / "optimised.onnx").graph
        nodes[kind] = dict(sorted(Counter(node.op_type for node in graph.node).items()))
    rows = []
    for threads in THREADS:
        with using_threads(threads):
            sessions = {kind: open_session(file, kind) for kind, file in files.items()}
            for batch, length in BATCHES:
                inputs = tokens(batch, length)
                jobs = {kind: job_of(session, inputs) for kind, session in sessions.items()}
                case = f"{batch} x {length}"
                rows.append(compare("model", case, torch.float32, jobs, SPEEDUPS, ROUNDS))
    return as_json(rows) | {"optimised_nodes": nodes}


def main(arguments: list[str]) -> None:
    match arguments:
        case ["operators"]:
            results = as_json(list(operator_rows()))
        case ["model", original, converted]:
            with tempfile.TemporaryDirectory() as folder:
                results = model_results(original, converted, Path(folder))
        case _:
            sys.exit(__doc__)
    print(json.dumps(results | {"onnxruntime": onnxruntime.__version__}, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
