"""The autograd node in C++, built as a user builds it."""

import os
import subprocess
import sys

import pytest
import torch
from layer_oracle import SQUASHES, assert_matches, random_layer
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

import dyt
from dyt.cli import app
from dyt.ops import dispatch, node


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(folder := tmp_path_factory.mktemp("torch")))
        result = CliRunner().invoke(app, ["build-node"])
        assert result.exit_code == 0, result.output
        patch.setattr(dispatch, "node_apply", node.load())
        yield folder


@pytest.mark.parametrize("squash", SQUASHES)
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_runs_and_gives_the_right_values_and_gradients(home, squash, first, dtype):
    layer = random_layer(6, squash=squash, channels_first=first, bias=first)
    x = torch.randn(500, 6, 6, dtype=dtype)
    assert "CppNode" in layer(x).grad_fn.name()
    assert_matches(layer, x)
    assert_matches(layer, x.transpose(1, 2))


def test_it_takes_an_alpha_for_each_channel_and_the_slices_of_a_modulation(home):
    x, alpha, both = (torch.randn(s, requires_grad=True) for s in ((3, 5, 8), (8,), (3, 1, 16)))
    weight, bias = both.chunk(2, dim=-1)
    y, right = dyt.functional.dyt(x, alpha, weight, bias), weight * torch.tanh(alpha * x) + bias
    assert "CppNode" in y.grad_fn.name()
    found, wanted = (torch.autograd.grad(t, [x, alpha, both], x, True) for t in (y, right))
    torch.testing.assert_close((y, found), (right, wanted))


def test_second_derivatives_hold_and_errors_are_the_usual_ones(home):
    layer, x = random_layer(3, dtype=torch.float64), torch.randn(2, 3, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(layer, [x.requires_grad_()])
    with pytest.raises(ValueError, match=r"x must have the shape \(..., 3\)"):
        layer(x.T.contiguous())


def test_a_checkpoint_may_take_another_path_the_second_time(home):
    layer, x = random_layer(3), torch.randn(2, 3, requires_grad=True)
    y = checkpoint(layer, x, use_reentrant=False)
    with FlopCounterMode(display=False):
        y.sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(layer(x).sum(), x)[0])


def test_a_new_process_uses_it_and_survives_a_damaged_one(home, tmp_path):
    (tmp_path / "dyt").mkdir()
    (tmp_path / "dyt" / node.path().name).write_bytes(b"damaged")
    good, bad = (
        subprocess.run(
            [sys.executable, "-m", "dyt", "info"],
            env=os.environ | {"TORCH_HOME": str(folder)},
            capture_output=True,
            text=True,
            check=True,
        )
        for folder in (home, tmp_path)
    )
    assert "the node in C++" in good.stdout
    assert "the node in Python" in bad.stdout
    assert "run dyt build-node again" in bad.stderr


TRAIN = """
import torch, dyt
x = torch.zeros(1, requires_grad=True)
y = dyt.DyT(1)(x)
print("CppNode" in y.grad_fn.name(), torch.autograd.grad(y, x)[0].item())
"""


@pytest.mark.parametrize("damage", [None, "cut", "zeroed"])
def test_the_first_gradient_loads_it_or_warns_and_takes_the_one_in_python(home, tmp_path, damage):
    stored = bytearray(node.path().read_bytes())
    if damage == "cut":
        del stored[len(stored) // 4 :]
    elif damage == "zeroed":
        stored[4096:-4096] = bytes(len(stored) - 8192)
    (tmp_path / "dyt").mkdir()
    (tmp_path / "dyt" / node.path().name).write_bytes(stored)
    environment = os.environ | {"TORCH_HOME": str(tmp_path)}
    command = [sys.executable, "-c", TRAIN]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == f"{damage is None} 0.5\n"
    assert ("run dyt build-node again" in done.stderr) == (damage is not None)
