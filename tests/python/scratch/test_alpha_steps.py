"""The limit on alpha's steps holds, or training stops with an error."""

import copy

import pytest
import torch
from torch import nn

import dyt
from dyt.ops import alpha_steps

X = torch.ones(2, 4)


def limited():
    layer = dyt.DyT(4, init_alpha=0.1)
    layer.alpha_step = 0.1
    return layer


def train(layer, step, steps=3):
    for _ in range(steps):
        layer.zero_grad()
        layer(X).sum().backward()
        step()


def step_of_masters(layer, rate, frees_gradients):
    master = layer.alpha.detach().clone()
    optimizer = torch.optim.Adam([master], lr=rate)

    def step():
        master.grad = layer.alpha.grad.clone()
        if frees_gradients:
            layer.alpha.grad = None
        optimizer.step()
        layer.alpha.data.copy_(master)

    return step


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_limit_holds_in_a_compiled_step(is_wrapped):
    torch.compiler.reset()
    layer = limited()
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.04)
    step = (lambda: optimizer.step()) if is_wrapped else optimizer.step
    train(layer, torch.compile(step, backend="aot_eager"))
    assert layer.alpha.item() == pytest.approx(0.1 * 0.9**3)
    assert layer.bias[0].item() == pytest.approx(-3 * 0.04, rel=1e-4)


@pytest.mark.parametrize("frees_gradients", [False, True])
def test_master_weights_that_break_the_limit_are_an_error_until_it_is_lifted(frees_gradients):
    layer = limited()
    train(layer, step_of_masters(layer, 1e-3, frees_gradients))
    assert layer.alpha.item() == pytest.approx(0.1 - 3e-3, rel=1e-3)

    layer = limited()
    step = step_of_masters(layer, 0.04, frees_gradients)
    with pytest.raises(RuntimeError, match=r"master weight.*alpha_step = None"):
        train(layer, step)
    layer.alpha_step, before = None, layer.alpha.item()
    train(layer, step)
    assert layer.alpha.item() == pytest.approx(before - 3 * 0.04, rel=0.01)


def test_an_alpha_that_is_a_view_of_a_flat_buffer_is_an_error_before_any_step():
    layer, flat = limited(), nn.Parameter(torch.full([9], 0.1))
    del layer.alpha
    layer.alpha = flat.split(1)[0]
    with pytest.raises(RuntimeError, match="flat buffer"):
        train(layer, torch.optim.Adam([flat], lr=0.04).step)
    assert flat.eq(0.1).all()


def test_two_optimizers_an_average_and_a_loaded_checkpoint_are_no_error():
    layer = limited()
    average, start = copy.deepcopy(layer), copy.deepcopy(layer.state_dict())
    optimizers = [torch.optim.Adam([p], lr=0.04) for p in (layer.weight, layer.alpha)]

    def step():
        for optimizer in optimizers:
            optimizer.step()
        average.alpha.data.lerp_(layer.alpha / 2, 0.5)

    for _ in range(2):
        layer.load_state_dict(start)
        train(layer, step)
        assert layer.alpha.item() == pytest.approx(0.1 * 0.9**3)


def test_an_optimizer_with_a_rule_of_its_own_is_left_to_it():
    layer, master = limited(), torch.tensor([0.1])
    alpha_steps.unlimited.add(optimizer := torch.optim.Adam([master], lr=0.04))

    def step():
        master.grad = layer.alpha.grad
        optimizer.step()
        layer.alpha.data.copy_(master)

    train(layer, step)
    assert layer.alpha.item() == pytest.approx(0.1 - 3 * 0.04, rel=0.01)
