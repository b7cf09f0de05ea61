"""A model with a carried scale exports, with no reduction left if its input is token ids."""

import functools

import carrier_models
import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx_sessions import operators, run, session
from torch import nn
from trained_models import command

import dyt
import dyt.onnx

pytestmark = pytest.mark.filterwarnings("ignore")


def inputs(family, batch, length):
    (found,) = carrier_models.batches(family, 1, seed=1, length=length)
    return {name: x[:batch] for name, x in found.items()}


def export(model, family, path):
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    dyt.onnx.export(model, inputs(family, 2, 8), path)
    return path


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("carried")
    return functools.cache(
        lambda family: export(carrier_models.converted(family), family, folder / f"{family}.onnx")
    )


def error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def error_of_file(path, model, batch):
    return error(run(session(path, fused=False), batch)[0], carrier_models.outputs(model, batch))


def reductions(path):
    return [name for name in operators(path) if "Reduce" in name or "Normalization" in name]


@pytest.mark.parametrize("family", ["gpt2", "llama", "vit", "bert"])
def test_the_file_matches_at_other_sizes(file_of, family):
    path, model = file_of(family), carrier_models.converted(family)
    assert error_of_file(path, model, inputs(family, 5, 19)) < 1e-3
    # Patches have no table to look their sigma up in.
    assert bool(reductions(path)) == (family == "vit")


def test_the_command_exports_a_carried_llama(tmp_path):
    model, path = carrier_models.converted("llama"), tmp_path / "m.onnx"
    model.save_pretrained(tmp_path / "llama")
    result = command("export", tmp_path / "llama", "-o", path)
    assert result.exit_code == 0, result.stderr
    batch = inputs("llama", 5, 19)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    assert error_of_file(path, model, batch) < 1e-3
    assert not reductions(path)


def test_the_file_measures_sigma_if_a_token_row_was_edited(tmp_path):
    model, batch = carrier_models.converted("gpt2"), inputs("gpt2", 5, 19)
    token = 0  # The example lacks it, so the export's own check cannot notice.
    model.get_input_embeddings().weight.data[token] *= 3
    batch["input_ids"][:, ::2] = token
    before = carrier_models.outputs(model, unedited := inputs("gpt2", 2, 8))
    path = export(model, "gpt2", tmp_path / "m.onnx")
    assert torch.equal(carrier_models.outputs(model, unedited), before)
    assert reductions(path)
    # PyTorch measures only the edited tokens, and a lookup in two tables is not exact.
    assert error_of_file(path, model, batch) < 5e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_only_a_tanh_with_a_large_shift_becomes_a_sigmoid(tmp_path, dtype):
    layers = [dyt.DyT(4, init_shift=shift) for shift in (None, 0.5, 1.5)]
    model = nn.Sequential(*layers, dyt.DyT(4, init_shift=1.5, squash="erf")).to(dtype)
    before = [(parameter, parameter.clone()) for parameter in model.parameters()]
    dyt.onnx.export(model, {"input": torch.randn(2, 4, dtype=dtype)}, path := tmp_path / "m.onnx")
    squashes = [name for name in operators(path) if name in ("Tanh", "Sigmoid", "Erf")]
    assert squashes == ["Tanh", "Tanh", "Sigmoid", "Erf"]
    assert model[2].squash == "tanh"
    for parameter, (same, values) in zip(model.parameters(), before, strict=True):
        assert parameter is same
        assert torch.equal(parameter, values)


def run_rounding_to_float16(path, batch):
    """Each node computes in float32, from inputs that were rounded to float16."""

    def rounded(x):
        if getattr(x, "dtype", None) != np.float32:
            return x
        largest = np.finfo(np.float16).max  # A converter saturates the masks' constants.
        return x.clip(-largest, largest).astype(np.float16).astype(np.float32)

    model = onnx.load(path)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    values = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    values |= {name: x.numpy() for name, x in batch.items()}
    for node in model.graph.node:
        given = {name: rounded(values[name]) for name in node.input if name}
        results = ReferenceEvaluator(node, opsets=opsets).run(None, given)
        values |= zip(node.output, results, strict=True)
    return torch.from_numpy(rounded(values[model.graph.output[0].name]))


@pytest.mark.parametrize("family", ["gpt2", "vit"])
def test_rounding_after_each_operator_costs_under_three_times_pytorchs_float16(file_of, family):
    model, batch = carrier_models.converted(family), inputs(family, 8, 19)
    exact = carrier_models.outputs(model, batch)
    halves = {name: x.half() if x.is_floating_point() else x for name, x in batch.items()}
    in_pytorch = error(carrier_models.outputs(model.half(), halves), exact)
    # PyTorch rounds a DyT once. GPT-2's file has 2.5 times its error, and 5 times with a tanh.
    assert error(run_rounding_to_float16(file_of(family), batch), exact) < 3 * in_pytorch
