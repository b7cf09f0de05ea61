"""Times DyT in ONNX Runtime, with one thread and with two, and prints the results as JSON.

python benchmarks/onnx_runtime.py operators
python benchmarks/onnx_runtime.py model ORIGINAL CONVERTED
python benchmarks/onnx_runtime.py table RESULTS.json...
"""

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
from report import ratio, table, time
from torch import Tensor

import dyt
import dyt.onnx
from dyt.bench.results import Row, as_json, compare, using_threads
from dyt.bench.timing import Job

THREADS = (1, 2)
SHAPES = ((1, 384), (16, 384), (128, 384), (197, 768), (2048, 768), (1024, 4096))
BATCHES = ((1, 16), (1, 128), (8, 128))
# Layers in a row in one graph, as in MiniLM, so that the cost of starting a run is shared.
DEPTH = 12
FORM = {"domain": "dyt", "squash": "tanh", "channels_first": 0}


def open_session(model: bytes | Path, optimised: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(optimised or "")
    # Its workers would spin on through the other jobs' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.register_custom_ops_library(dyt.onnx.library_path())
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def job_of(session: Any, inputs: dict[str, Tensor]) -> Job:
    """A run, on inputs and outputs that are bound beforehand."""
    arrays = {port.name: inputs[port.name].numpy() for port in session.get_inputs()}
    results = session.run(None, arrays)
    binding = session.io_binding()
    for name, array in arrays.items():
        binding.bind_cpu_input(name, array)
    for port, array in zip(session.get_outputs(), results, strict=True):
        binding.bind_ortvalue_output(port.name, onnxruntime.OrtValue.ortvalue_from_numpy(array))

    def job() -> object:
        session.run_with_iobinding(binding)
        return arrays, results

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
    if kind == "norm":
        return [node("LayerNormalization", [x, weight, bias], [y])]
    steps = [("Add", x_bias), ("Add", "residual")] if adds else []
    steps += [("Mul", alpha), ("Tanh",), ("Mul", weight), ("Add", bias)]  # type: ignore[list-item]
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


def operator_rows() -> Iterator[Row]:
    speedups = {"standard": ("fused", ["standard"]), "norm": ("fused", ["norm"])}
    for suite, adds in (("DyT", False), ("AddDyT", True)):
        for rows, width in SHAPES:
            inputs = {name: torch.randn(1, rows, width) for name in ("x0", "residual")}
            for threads in THREADS:
                with using_threads(threads):
                    jobs = {
                        kind: job_of(open_session(chain(kind, adds, (1, rows, width))), inputs)
                        for kind in ("fused", "standard", "norm")
                    }
                    yield compare(suite, f"{rows} x {width}", torch.float32, jobs, speedups, 15)


def tokens(batch: int, length: int) -> dict[str, Tensor]:
    ids = torch.randint(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": ids.sign(), "token_type_ids": 0 * ids}


def model_results(original: str, converted: str, folder: Path) -> dict[str, Any]:
    student = dyt.from_pretrained(converted)
    models = {"norm": transformers.AutoModel.from_pretrained(original)}
    models |= {"standard": student, "fused": student}
    nodes = {}
    for kind, model in models.items():
        dyt.onnx.export(model, tokens(2, 16), folder / f"{kind}.onnx", fused=kind == "fused")
        open_session(folder / f"{kind}.onnx", folder / "optimised.onnx")
        graph = onnx.load(folder / "optimised.onnx").graph
        nodes[kind] = dict(sorted(Counter(node.op_type for node in graph.node).items()))
    speedups = {"standard": ("fused", ["standard"]), "norm": ("fused", ["norm"])}
    rows = []
    for threads in THREADS:
        with using_threads(threads):
            sessions = {kind: open_session(folder / f"{kind}.onnx") for kind in models}
            for batch, length in BATCHES:
                inputs = tokens(batch, length)
                jobs = {kind: job_of(session, inputs) for kind, session in sessions.items()}
                case = f"{batch} x {length}"
                rows.append(compare("model", case, torch.float32, jobs, speedups, 41))
    return as_json(rows) | {"optimised_nodes": nodes}


def markdown(rows: list[dict[str, Any]]) -> Iterator[str]:
    for suite in dict.fromkeys(row["suite"] for row in rows):
        unit, per = ("ms", 1000) if suite == "model" else ("µs", DEPTH)
        yield table(
            [suite, "threads", f"fused, {unit}", "over standard operators", "over the norm"],
            [
                [
                    *(row["case"], row["threads"], time(row["microseconds"]["fused"], per)),
                    *(ratio(row["speedups"][peer]) for peer in ("standard", "norm")),
                ]
                for row in rows
                if row["suite"] == suite
            ],
        )


def main(arguments: list[str]) -> None:
    match arguments:
        case ["operators"]:
            results = as_json(list(operator_rows()))
        case ["model", original, converted]:
            with tempfile.TemporaryDirectory() as folder:
                results = model_results(original, converted, Path(folder))
        case ["table", *files]:
            rows = [row for file in files for row in json.loads(Path(file).read_bytes())["rows"]]
            return print("\n\n".join(markdown(rows)))
        case _:
            sys.exit(__doc__)
    print(json.dumps(results | {"onnxruntime": onnxruntime.__version__}, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
