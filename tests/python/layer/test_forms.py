"""An alpha and a shift for each channel, and a weight and a bias for each example."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_oracle import DTYPES, SQUASHES, assert_matches, assert_near, exact, random_layer
from torch import nn

import dyt
from dyt.functional import add_dyt


@pytest.fixture
def no_formula(monkeypatch):
    monkeypatch.delattr("dyt.ops.dispatch.formula")
    monkeypatch.delattr("dyt.ops.autograd.formula")


@pytest.mark.usefixtures("no_formula")
@pytest.mark.parametrize("squash", SQUASHES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_per_channel_layer_matches_in_each_layout(squash, dtype):
    x = 3 * torch.randn(2, 33, 3, 33, dtype=dtype)
    for first, init_shift in ((False, None), (False, 0.0), (True, None), (True, 0.0)):
        options = {"channels_first": first, "init_shift": init_shift, "squash": squash}
        layer = random_layer(33, per_channel=True, dtype=dtype, **options)
        assert_matches(layer, x)
        assert_matches(layer, x.contiguous(memory_format=torch.channels_last))


@settings(max_examples=200)
@given(data=st.data())
def test_any_mix_of_forms_matches_on_the_kernel_and_in_the_formula(data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    batch, width, first = choose(1, 3), choose(2, 37), choose(False, True)
    tokens, squash = choose((), (1,), (5,), (2, 4)), choose("tanh", "erf", "isru")
    x = torch.randn(batch, *tokens, width, dtype=torch.float64, requires_grad=True)
    modulation = torch.randn(batch, 6 * width, dtype=torch.float64, requires_grad=True)
    slices = [part.view(batch, *[1] * len(tokens), width) for part in modulation.chunk(6, dim=1)]
    leaves = [torch.randn(n, dtype=torch.float64, requires_grad=True) for n in (1, 1, *[width] * 4)]
    alpha, shift = choose(leaves[0], leaves[2]), choose(None, leaves[1], leaves[3])
    weight = choose(None, leaves[4], slices[1], slices[1][:1], slices[1][:1].expand_as(slices[1]))
    bias = choose(None, leaves[5], slices[4])

    def laid_out(tensor):
        return tensor.movedim(-1, 1) if first and tensor is not None and tensor.ndim > 1 else tensor

    given_x = laid_out(x).contiguous() if choose(False, True) else laid_out(x)
    arguments = (given_x, alpha, laid_out(weight), laid_out(bias))
    options = {"shift": shift, "squash": squash, "channels_first": first}
    right = SQUASHES[squash](alpha * x + (0 if shift is None else shift))
    right = laid_out(right * (1 if weight is None else weight) + (0 if bias is None else bias))
    dy, inputs = torch.randn_like(right), [x, modulation, *leaves]
    wanted = torch.autograd.grad(right, inputs, dy, allow_unused=True, retain_graph=True)
    with torch.autograd.forward_ad.dual_level():  # in which the formula runs
        by_formula = dyt.functional.dyt(*arguments, **options)
    by_sum, _ = add_dyt(given_x / 2, given_x / 2, *arguments[1:], **options)
    for y in (dyt.functional.dyt(*arguments, **options), by_formula, by_sum):
        found = torch.autograd.grad(y, inputs, dy, allow_unused=True, retain_graph=True)
        torch.testing.assert_close((y, found), (right, wanted), rtol=1e-11, atol=1e-11)


@pytest.mark.usefixtures("no_formula")
def test_the_slices_of_a_modulation_are_read_in_place():
    x, alpha = torch.randn(4, 9, 32), torch.tensor([0.5])
    bias, weight, *_ = torch.randn(4, 1, 6 * 32).chunk(6, dim=-1)
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        y = dyt.functional.dyt(x, alpha, weight, bias)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == y.nbytes
    assert_near(y, weight * torch.tanh(0.5 * x.double()) + bias, scale=4)


def test_both_forms_compile_whole_and_have_second_derivatives():
    def modulated(x, alpha, scale):
        return dyt.functional.dyt(x, alpha, 1 + scale, scale)

    shapes = (2, 3, 4), (4,), (2, 1, 4)
    x, alpha, scale = inputs = [torch.randn(s).double().requires_grad_() for s in shapes]
    y = torch.compile(modulated, fullgraph=True, backend="eager")(*inputs)
    torch.testing.assert_close(y, (1 + scale) * torch.tanh(alpha * x) + scale)
    assert torch.autograd.gradgradcheck(modulated, inputs)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"alpha": (5,), "weight": (4,)}, r"alpha must hold one value or have the shape \(4,\)"),
        ({"shift": (2, 1, 4), "weight": (4,)}, r"shift must hold one value or have the shape"),
        ({"weight": (3, 1, 4)}, r"weight must have the shape \(4,\), or \(2, 1, 4\) for one set"),
        ({"weight": (4,), "bias": (2, 3, 4)}, r"bias must have the shape \(4,\), or \(2, 1, 4\)"),
        ({"weight": (2, 4)}, r"x must have the shape \(..., 2, 4\)"),
    ],
)
def test_a_shape_of_neither_form_is_named(shapes, message):
    tensors = {name: torch.ones(shape) for name, shape in ({"alpha": (1,)} | shapes).items()}
    with pytest.raises(ValueError, match=message):
        dyt.functional.dyt(torch.ones(2, 3, 4), **tensors)


def test_a_per_channel_layer_starts_prints_and_pickles():
    layer = dyt.DyT((2, 3), 0.25, init_shift=1.0, per_channel=True)
    assert torch.equal(layer.alpha, torch.full((2, 3), 0.25))
    assert torch.equal(layer.shift, torch.ones(2, 3))
    assert "per_channel=True" in repr(pickle.loads(pickle.dumps(layer)))


def test_each_channels_alpha_is_limited_by_its_own_size():
    model = nn.Sequential(dyt.DyT((2, 2), per_channel=True), dyt.DyT(2))
    model[0].alpha.data = torch.tensor([[0.1, 0.2], [0.4, 0.8]])
    for layer in model:
        layer.alpha_step, layer.alpha.grad = 0.5, torch.ones_like(layer.alpha)
    torch.optim.SGD(model.parameters(), 0.15).step()
    torch.testing.assert_close(model[0].alpha.data, torch.tensor([[0.05, 0.1], [0.25, 0.65]]))
    torch.testing.assert_close(model[1].alpha.data, torch.tensor([0.35]))


@pytest.mark.parametrize("first", [False, True])
def test_saturation_is_counted_by_each_channels_alpha(first):
    model = nn.Sequential(dyt.DyT(4, channels_first=first, per_channel=True))
    model[0].alpha.data = torch.tensor([0.1, 0.1, 0.1, 9.7])
    x = torch.randn(2, 4, 4).sign()
    with dyt.Monitor(model, every=1) as monitor:
        model(x)
    assert monitor.metrics()["dyt/0/saturated"] == 0.25
    assert monitor.metrics()["dyt/0/alpha"] == pytest.approx(2.5)
    assert dyt.probe(model, [{"input": x}]).dyts["0"].saturated == 0.25


def test_derf_is_another_name_for_erf():
    layer, x = random_layer(5, squash="derf"), torch.randn(3, 5)
    assert (layer.squash, layer.shift.shape) == ("erf", (1,))
    assert_near(layer(x), exact(layer, x), scale=4)
    assert_near(dyt.functional.dyt(x, torch.ones(1), squash="derf"), torch.erf(x.double()))
    assert dyt.convert(nn.TransformerEncoderLayer(8, 2), squash="derf").norm1.squash == "erf"
