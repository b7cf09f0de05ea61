"""Times layers and models before and after dyt.fold, for docs/measurements/engines.md.

Usage: python benchmarks/fold_gain.py {layer,models,onnx} [RESULTS.json]
"""

import argparse
import copy
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import dyt
from dyt.bench.models import build, example_inputs
from dyt.bench.peers import onnx_options
from dyt.bench.results import Row, as_json, compare
from dyt.common.files import write_json
from dyt.common.timing import Job

ROUNDS = 31
SHAPES = ((1, 768), (197, 768), (2048, 768))
_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
_SMOL = {"hidden_size": 576, "num_attention_heads": 9, "intermediate_size": 1536}
# A model type of transformers, and what differs from its defaults.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "ViT-S": ("vit", _SMALL),
    "GPT-2, 6 blocks": ("gpt2", {"n_layer": 6}),
    "LLaMA, 30 blocks": ("llama", _SMOL | {"num_hidden_layers": 30, "num_key_value_heads": 3}),
}
# The control is a copy that was not folded: it shows what other memory alone does to the time.
_SPEEDUPS = {"folded": ("folded", ["before"]), "control": ("control", ["before"])}


def in_pytorch(module: nn.Module, x: Tensor) -> Job:
    return partial(module, x)


def in_onnx_runtime(module: nn.Module, x: Tensor) -> Job:
    """Exported to standard operators."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torch.onnx.export(module.eval(), (x,), path, input_names=["x"], verbose=False)
        session = onnxruntime.InferenceSession(path, onnx_options())
    return partial(session.run, None, {"x": x.numpy()})


RUNTIMES = {"PyTorch": in_pytorch, "ONNX Runtime": in_onnx_runtime}


def as_if_calibrated(model: nn.Module) -> nn.Module:
    """A weight and a bias in each DyT, with values that no exporter can drop."""
    for layer in model.modules():
        if isinstance(layer, dyt.DyT):
            layer.weight = nn.Parameter(torch.rand(layer.normalized_shape) + 0.5)
            layer.bias = nn.Parameter(0.1 * torch.randn(layer.normalized_shape))
    return model.eval()


def race(runtime: str, case: str, before: nn.Module, folded: nn.Module, x: Tensor) -> Row:
    variants = {"before": before, "control": copy.deepcopy(before), "folded": folded}
    jobs = {name: RUNTIMES[runtime](module, x) for name, module in variants.items()}
    return compare(runtime, case, torch.float32, jobs, _SPEEDUPS, ROUNDS)


def layer() -> Iterator[Row]:
    for runtime in RUNTIMES:
        for rows, width in SHAPES:
            pair = as_if_calibrated(dyt.DyT(width)), dyt.DyT(width, elementwise_affine=False)
            yield race(runtime, f"layer, {rows} x {width}", *pair, torch.randn(rows, width))


def whole(runtime: str, name: str, tokens: int | None = None) -> Row:
    from transformers import AutoConfig

    model_type, options = MODELS[name]
    model = build(AutoConfig.for_model(model_type, use_cache=False, **options), torch.float32)
    (x,) = example_inputs(model).values()
    before = as_if_calibrated(dyt.convert(model))
    case = name if tokens is None else f"{name}, length {tokens}"
    return race(runtime, case, before, dyt.fold(copy.deepcopy(before)), x[:, :tokens])


def models() -> Iterator[Row]:
    yield whole("PyTorch", "ViT-S")
    yield whole("PyTorch", "GPT-2, 6 blocks", 128)
    yield whole("PyTorch", "LLaMA, 30 blocks", 128)
    yield whole("PyTorch", "LLaMA, 30 blocks", 1)


def onnx() -> Iterator[Row]:
    yield whole("ONNX Runtime", "ViT-S")


def main() -> None:
    parts = {part.__name__: part for part in (layer, models, onnx)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("results", type=Path, nargs="?")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        rows = list(parts[arguments.part]())
    print(*(row.table() for row in rows), sep="\n\n")
    if arguments.results:
        write_json(arguments.results, as_json(rows))


if __name__ == "__main__":
    main()
