"""What "auto" takes from the activations on an example batch."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model_zoo import tokens
from model_zoo_signal import SIGNAL_MODELS
from model_zoo_text import TEXT_MODELS
from torch import nn

import dyt


def block(width=32):
    layer = nn.TransformerEncoderLayer(width, 4, 32, batch_first=True, norm_first=True)
    nn.init.normal_(layer.self_attn.in_proj_weight, std=0.02)
    return layer


def first_row(model, x=None, **options):
    return dyt.plan(model, None if x is None else {"src": x}, **options).rows[0]


@settings(max_examples=10)
@given(st.floats(0.3, 10), st.floats(-2, 2))
def test_alpha_times_the_rms_of_the_input_is_the_same_at_any_scale(scale, offset):
    x = scale * (torch.randn(4, 8, 32, generator=torch.Generator().manual_seed(0)) + offset / 2)
    row = first_row(block(), x)
    assert row.alpha * x.square().mean().sqrt().item() == pytest.approx(0.5, rel=1e-4)
    assert row.weight == 8


@pytest.mark.parametrize("value", [0.0, 1.0, float("nan")])
def test_an_example_that_is_only_a_shape_counts_as_none(value):
    model = block()
    plan = dyt.plan(model, {"src": torch.full((4, 8, 32), value)})
    assert [row.alpha for row in plan] == [row.alpha for row in dyt.plan(model)]


def test_named_recipes_ignore_the_activations():
    assert first_row(block(), 5 * torch.randn(1, 4, 32), recipe="vision").alpha == 0.5


def test_batchnorm_is_measured_as_in_training_and_keeps_its_statistics():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.LayerNorm(8))
    before = copy.deepcopy(model.state_dict())
    plan = dyt.plan(model, {"input": 9 * torch.randn(64, 8)})
    assert plan.rows[1].alpha == pytest.approx(0.25, rel=1e-3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].track_running_stats
    assert dyt.plan(model, {"input": torch.randn(1, 8)}).rows[1].alpha == 0.25


def test_a_norm_with_no_weight_gets_a_constant_gain_and_no_parameter():
    model = TEXT_MODELS["olmo"].build()
    row = dyt.plan(model).rows[-1]
    assert row.gain == pytest.approx(12, rel=0.1)
    assert f"{row.gain:.3g}, constant" in str(dyt.plan(model))
    layer = dyt.convert(model).model.norm
    assert [name for name, _ in layer.named_parameters()] == ["alpha"]
    x = torch.randn(3, layer.normalized_shape[0])
    torch.testing.assert_close(layer(x), row.gain * torch.tanh(row.alpha * x))
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    torch.testing.assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))
    assert layer(x.bfloat16()).dtype == torch.bfloat16


def test_the_named_recipes_add_no_gain():
    specimen = SIGNAL_MODELS["dit"]
    model = dyt.convert(specimen.build(), specimen.inputs, recipe="vision")
    assert not any(key.endswith("gain") for key in model.state_dict())


def test_the_gain_is_stored_and_survives_the_meta_device():
    saved = dyt.convert(TEXT_MODELS["olmo"].build()).eval()
    with torch.device("meta"):
        empty = dyt.convert(TEXT_MODELS["olmo"].build())
    assert empty.to_empty(device="cpu").model.norm.gain == 12

    other = dyt.convert(TEXT_MODELS["olmo"].build()).eval()
    other.model.norm.start_at(0.3, 2)
    other.load_state_dict(saved.state_dict())
    assert torch.equal(other(tokens()).logits, saved(tokens()).logits)
