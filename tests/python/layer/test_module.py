"""dyt.DyT as a module: construction, state and errors."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from layer_oracle import SQUASHES, assert_matches, assert_near, exact, random_layer
from torch import nn
from torch.nn.utils import parametrize, prune

import dyt


def shapes(layer):
    return {name: tuple(value.shape) for name, value in layer.state_dict().items()}


def test_parameters_follow_the_options():
    assert shapes(dyt.DyT(4)) == {"alpha": (1,), "weight": (4,), "bias": (4,)}
    assert shapes(dyt.DyT([2, 3], bias=False)) == {"alpha": (1,), "weight": (2, 3)}
    assert shapes(dyt.DyT(4, elementwise_affine=False, squash="erf")) == {
        "alpha": (1,),
        "shift": (1,),
    }


def test_a_new_layer_is_tanh_of_half_its_input():
    x = torch.randn(3, 4)
    assert_near(dyt.DyT(4, eps=1e-6)(x), torch.tanh(x.double() / 2))


@pytest.mark.parametrize(("weight", "bias"), [("weight", "bias"), ("gamma", "beta")])
@pytest.mark.parametrize("assign", [False, True])
def test_other_implementations_checkpoints_load(weight, bias, assign):
    state = {
        "0.alpha": torch.tensor(0.7),
        f"0.{weight}": torch.randn(4),
        f"0.{bias}": torch.randn(4),
    }
    model, x = nn.Sequential(dyt.DyT(4)), torch.randn(3, 4)
    model.load_state_dict(state, assign=assign)
    torch.testing.assert_close(
        model(x), state[f"0.{weight}"] * torch.tanh(0.7 * x) + state[f"0.{bias}"]
    )
    assert model[0].alpha.shape == (1,)
    assert state["0.alpha"].shape == ()


def weightless(*start, **options):
    layer = dyt.DyT(4, elementwise_affine=False)
    layer.start_at(*start, **options)
    return layer


def test_a_gain_of_1_is_not_stored():
    assert shapes(weightless(0.5)) == {"alpha": (1,)}
    affine = dyt.DyT(4)
    affine.start_at(0.5, 3)
    assert "gain" not in shapes(affine)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("stored", "own"), [(1, 3), (3, 1), (3, 2)])
def test_a_state_dict_loads_whichever_side_has_a_gain(stored, own, assign):
    model, x = nn.Sequential(weightless(0.2, own)), torch.randn(3, 4)
    model.load_state_dict(nn.Sequential(weightless(0.7, stored)).state_dict(), assign=assign)
    torch.testing.assert_close(model(x), stored * torch.tanh(0.7 * x))


def test_a_state_dict_without_the_layer_leaves_its_gain():
    layer = weightless(0.2, 3)
    assert layer.load_state_dict({}, strict=False).missing_keys == ["alpha", "gain"]
    assert layer.gain == 3


def test_parameters_loaded_alone_leave_the_gain_and_a_whole_plain_dict_sets_it():
    layer = weightless(0.2, 3)
    layer.load_state_dict({"alpha": torch.tensor([0.7])}, strict=False)
    assert layer.gain == 3
    layer.load_state_dict({"alpha": torch.tensor([0.7])})
    assert layer.gain == 1


def test_a_layer_with_a_weight_takes_no_gain():
    with pytest.raises(RuntimeError, match=r"Unexpected key.*gain"):
        dyt.DyT(4).load_state_dict({**dyt.DyT(4).state_dict(), "gain": torch.tensor(3.0)})


@pytest.mark.parametrize("squash", SQUASHES)
def test_every_squash_takes_a_shift_that_starts_where_asked(squash):
    layer = dyt.DyT(4, squash=squash, init_shift=0.75, device="meta").to_empty(device="cpu")
    x = torch.randn(3, 4)
    assert_near(layer(x), SQUASHES[squash](x.double() / 2 + 0.75))
    assert "shift" in shapes(dyt.DyT(4, squash=squash, init_shift=0))


def test_a_pickle_from_before_init_shift_runs_resets_and_prints():
    layer, x = dyt.DyT(4, squash="erf", eps=1e-6), torch.randn(3, 4)
    del layer.init_shift
    layer = saved_and_loaded(layer)
    layer.reset_parameters()
    assert_near(layer(x), torch.erf(x.double() / 2))
    assert (repr(layer), layer.eps) == ("DyT((4,), init_alpha=0.5, squash='erf')", 1e-6)


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_is_equal_and_independent(clone):
    layer, x = random_layer(4, squash="erf", channels_first=True), torch.randn(2, 4, 3)
    twin, y = clone(layer), layer(x)
    layer.reset_parameters()
    assert torch.equal(twin(x), y)


def test_meta_tensors_pass_and_to_empty_restores_the_starting_values():
    layer = dyt.DyT(4, 0.8, device="meta")
    y = layer(torch.empty(2, 4, device="meta", dtype=torch.bfloat16))
    assert (y.shape, y.dtype, y.is_meta) == ((2, 4), torch.bfloat16, True)
    x = torch.randn(2, 4)
    torch.testing.assert_close(layer.to_empty(device="cpu")(x), torch.tanh(0.8 * x))


def test_parametrised_and_pruned_weights_are_used():
    x = torch.randn(2, 4)
    layer = dyt.DyT(4)
    parametrize.register_parametrization(layer, "weight", nn.Sigmoid())
    torch.testing.assert_close(layer(x), torch.sigmoid(torch.tensor(1.0)) * torch.tanh(x / 2))
    layer = prune.custom_from_mask(dyt.DyT(4), "weight", torch.tensor([1, 0, 1, 0]))
    torch.testing.assert_close(layer(x), torch.tensor([1, 0, 1, 0]) * torch.tanh(x / 2))


def test_a_strided_weight_still_gives_the_formula():
    layer = random_layer(4)
    layer.weight = nn.Parameter(torch.randn(8)[::2])
    assert_matches(layer, torch.randn(3, 4))


def test_a_parameter_may_be_the_input():
    layer, x = random_layer(4), nn.Parameter(torch.randn(3, 4))
    assert_near(layer(x), exact(layer, x), scale=4)


def test_the_two_half_types_mix_under_autocast_alone():
    layer, x = random_layer(4, dtype=torch.float16), torch.randn(3, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(layer(x), exact(layer, x), scale=4)
    with pytest.raises(TypeError, match=r"bfloat16, but alpha has torch\.float16"):
        layer(x)


def test_the_output_may_be_changed_in_place_but_the_input_may_not():
    layer, x = dyt.DyT(4), torch.randn(3, 4, requires_grad=True)
    layer(x).relu_().sum().backward()
    torch.testing.assert_close(x.grad, (x > 0) * 0.5 / torch.cosh(x / 2) ** 2)
    hidden = x * 2
    y = layer(hidden)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (torch.zeros(2, 5), ValueError, r"shape \(\.\.\., 4\), but has \(2, 5\)"),
        (torch.zeros(2, 1), ValueError, r"but has \(2, 1\)"),
        (torch.zeros(()), ValueError, "shape"),
        (torch.zeros(2, 4, dtype=torch.int64), TypeError, "int64"),
        (torch.zeros(2, 4, dtype=torch.complex64), TypeError, "complex64"),
        (torch.zeros(2, 4, dtype=torch.float64), TypeError, "float64, but alpha has torch.float32"),
        (torch.zeros(2, 4, device="meta"), ValueError, "device meta, but alpha is on cpu"),
        (torch.zeros(2, 4).to_sparse(), TypeError, "sparse"),
        ([0.0] * 4, TypeError, "x must be a tensor, but is list"),
    ],
)
def test_a_wrong_input_is_named(x, error, words):
    with pytest.raises(error, match=words):
        dyt.DyT(4)(x)


def test_the_width_is_checked_without_a_weight_too():
    with pytest.raises(ValueError, match=r"\(batch, 4, \.\.\.\)"):
        dyt.DyT(4, elementwise_affine=False, channels_first=True)(torch.zeros(2, 5, 4))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"alpha": 0.5}, TypeError, "alpha must be a tensor"),
        ({"alpha": None}, TypeError, "alpha must be a tensor"),
        ({"alpha": torch.ones(2)}, ValueError, "alpha must hold one value"),
        ({"weight": torch.ones(4), "bias": torch.ones(3)}, ValueError, "bias must have the shape"),
        ({"weight": torch.ones(4, device="meta")}, ValueError, "weight is on meta"),
        ({"shift": torch.ones(2)}, ValueError, "shift must hold one value"),
        ({"squash": "relu"}, ValueError, "squash must be one of tanh, erf"),
    ],
)
def test_a_wrong_argument_is_named(options, error, words):
    x, options = torch.zeros(2, 4), {"alpha": torch.ones(1), **options}
    with pytest.raises(error, match=words):
        dyt.functional.dyt(x, **options)
    with pytest.raises(error, match=words):
        dyt.functional.add_dyt(x, x, **options)


def test_a_residual_of_another_shape_is_named():
    with pytest.raises(ValueError, match="residual must have the shape"):
        dyt.functional.add_dyt(torch.zeros(2, 4), torch.zeros(4), torch.ones(1))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"normalized_shape": 4.0}, TypeError),
        ({"normalized_shape": -1}, ValueError),
        ({"init_alpha": float("nan")}, ValueError),
        ({"init_shift": float("inf")}, ValueError),
        ({"squash": "relu"}, ValueError),
    ],
)
def test_a_wrong_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        dyt.DyT(**{"normalized_shape": 4, **options})


@pytest.mark.parametrize("second", [1e-5, 1e-3, 1e-12, 0, False, True])
def test_another_classs_second_argument_is_refused_and_the_keyword_takes_it(second):
    with pytest.raises(ValueError, match="second argument is init_alpha"):
        dyt.DyT(4, second)
    assert dyt.DyT(4, init_alpha=second).alpha == float(second)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_layer_needs_torch_alone_and_starts_no_thread():
    script = """
import os, sys, torch
torch.set_num_threads(2)
x = torch.randn(512, 512).exp()
threads = len(os.listdir("/proc/self/task"))
import dyt
dyt.DyT(512)(x).sum().backward()
assert len(os.listdir("/proc/self/task")) == threads
assert not {"transformers", "matplotlib", "typer", "rich"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("is_global", [False, True])
def test_every_kind_of_hook_sees_a_call(kind, is_global):
    layer, seen = dyt.DyT(4), []
    owner, prefix = (torch.nn.modules.module, "module_") if is_global else (layer, "")
    with getattr(owner, f"register_{prefix}{kind}_hook")(lambda module, *_: seen.append(module)):
        layer(torch.ones(4, requires_grad=True)).sum().backward()
    assert seen == [layer]


def test_a_call_goes_through_whatever_stands_in_for_the_usual_one(monkeypatch):
    layer, x, graphs = dyt.DyT(4), torch.ones(4), []
    layer.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.allclose(layer(x), dyt.DyT(4)(x=x))
    assert len(graphs) == 1
    monkeypatch.setattr(torch.nn.Module, "__call__", lambda *_: "patched")
    assert dyt.DyT(4)(x) == "patched"
