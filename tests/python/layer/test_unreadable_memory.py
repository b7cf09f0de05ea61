"""Tensors whose memory does not hold their values: negative views, and released storage."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dyt.functional import add_dyt, dyt

SHAPES = {"x": (3, 4), "residual": (3, 4), "alpha": (1,), "weight": (4,), "bias": (4,)}
SHAPES |= {"shift": (1,), "dy": (3, 4)}


def arguments(offset=0):
    def draw(shape):
        return torch.randn(offset + torch.Size(shape).numel())[offset:].view(shape)

    return {name: draw(shape).requires_grad_(name != "dy") for name, shape in SHAPES.items()}


def fused(x, residual, dy, **parameters):
    return add_dyt(x, residual, **parameters)[0]


def alone(x, residual, dy, **parameters):
    return dyt(x, **parameters) + residual


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("call", [alone, fused])
def test_a_negative_view_of_any_argument_gives_the_formula(name, call):
    t = arguments()
    t[name] = torch._neg_view(t[name].detach()).requires_grad_(name != "dy")
    inner, outer = (t["x"] + t["residual"], 0) if call is fused else (t["x"], t["residual"])
    wanted = t["weight"] * torch.tanh(t["alpha"] * inner + t["shift"]) + t["bias"] + outer
    found, inputs = call(**t), [t[key] for key in SHAPES if key != "dy"]
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, t["dy"]) for y in (found, wanted)))


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("offset", [0, 1000])
def test_released_storage_of_any_argument_is_named_in_both_passes(name, offset):
    t = arguments(offset)
    y = dyt(**{key: t[key] for key in SHAPES if key not in ("residual", "dy")})
    t[name].untyped_storage().resize_(0)
    words = f"{name.replace('dy', 'the incoming gradient')} has the shape .* storage was released"
    if name != "residual":
        with pytest.raises(RuntimeError, match=words):
            y.backward(t["dy"])
    if name != "dy":
        with pytest.raises(RuntimeError, match=words):
            fused(**t)
        with pytest.raises(RuntimeError, match=words), FlopCounterMode(display=False):
            fused(**t)
    if name not in ("residual", "dy"):
        with pytest.raises(RuntimeError, match=words):
            alone(**t)
