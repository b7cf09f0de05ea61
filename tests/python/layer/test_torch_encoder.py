"""A DyT put by hand into torch.nn's encoder, whose fused path for eval mode assumes LayerNorm."""

import copy
import pickle

import pytest
import torch
from layer_oracle import random_layer
from torch import nn

pytestmark = pytest.mark.filterwarnings(
    "ignore:The PyTorch API of nested", "ignore:enable_nested_tensor is True"
)


def block():
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)


def swapped(layer, names=("norm1", "norm2"), **options):
    for name in names:
        layer._modules[name] = random_layer(8, **options)
    return layer


@pytest.mark.parametrize("names", [["norm1"], ["norm2"], ["norm1", "norm2"]])
@pytest.mark.parametrize("options", [{}, {"eps": 1e-5}, {"elementwise_affine": False}])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@torch.no_grad()
def test_eval_mode_computes_what_training_mode_does(names, options, clone):
    late = nn.TransformerEncoder(block(), 2)
    for layer in late.layers:
        swapped(layer, names, **options)
    early = nn.TransformerEncoder(swapped(block(), names, **options), 2)
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    for model in (late, early, late.layers[0]):
        for mask in (None, padding):
            wanted = model.train()(x, src_key_padding_mask=mask)
            found = clone(model).eval()(x, src_key_padding_mask=mask)
            torch.testing.assert_close(found[~padding], wanted[~padding])


@torch.no_grad()
def test_one_layer_in_both_places_runs_after_its_eps_is_set():
    model, x = swapped(block()), torch.randn(2, 5, 8)
    model.norm2 = model.norm1
    model.norm1.eps = 1e-6
    torch.testing.assert_close(model.train()(x), model.eval()(x))
    assert model.norm1.eps == 1e-6


@pytest.mark.parametrize("names", [["norm1"], ["norm2"], ["norm1", "norm2"]])
@torch.no_grad()
def test_a_compiled_or_exported_block_runs_it_too(names):
    model, x = swapped(block(), names, eps=1e-5), torch.randn(2, 5, 8)
    wanted = model(x)
    torch.compiler.reset()
    compiled = torch.compile(model.eval(), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), wanted)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), wanted)
