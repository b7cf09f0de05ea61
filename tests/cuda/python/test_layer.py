"""The CUDA kernels, reached from PyTorch, against the float64 formula."""

import random

import pytest
import torch
from layer_oracle import SQUASHES, assert_matches, assert_near, exact, random_layer

import dyt
from dyt._core import layer as kernel

pytestmark = pytest.mark.usefixtures("no_formula")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("squash", SQUASHES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("init_shift", [None, 0.0])
def test_output_and_gradients_match(squash, dtype, init_shift, device):
    options = {"squash": squash, "init_shift": init_shift, "dtype": dtype, "device": device}
    for first in (False, True):
        layer = random_layer(8, channels_first=first, **options)
        assert_matches(layer, 3 * torch.randn(2, 8, 3, 8, dtype=dtype, device=device))


@pytest.mark.parametrize("seed", range(25))
def test_any_shape_and_strides_match(seed, device):
    draw = random.Random(seed)
    sizes = draw.choices([0, 1, 2, 3, 4, 4, 8], k=draw.randint(2, 3))
    count, first = draw.randint(1, len(sizes) - 1), draw.random() < 0.5

    def strided():
        strides = draw.choices([0, 1, 1, 2, *sizes, 36], k=len(sizes))
        return torch.randn(800, device=device).as_strided(sizes, strides, draw.randint(0, 1))

    shape = sizes[1 : 1 + count] if first else sizes[-count:]
    options = {"elementwise_affine": draw.random() < 0.7, "bias": draw.random() < 0.7}
    layer = random_layer(shape, channels_first=first, device=device, **options)
    assert_matches(layer, strided(), strided())


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_float32_mixes_with_a_half_type(dtype, device):
    x = torch.randn(30, 72, device=device)
    assert_matches(random_layer(72, dtype=dtype, device=device), x)
    with torch.autocast(device, dtype):
        assert_matches(random_layer(72, device=device), x.to(dtype))


def test_an_image_keeps_its_memory_format_and_takes_the_gradient_of_a_sum(device):
    layer = random_layer(8, channels_first=True, device=device)
    x = torch.randn(2, 8, 3, 3, device=device).contiguous(memory_format=torch.channels_last)
    assert_matches(layer, x, torch.ones((), device=device).expand(x.shape))
    assert layer(x).stride() == x.stride()


def test_an_empty_batch_gives_zero_gradients(device):
    assert_matches(random_layer(252, device=device), torch.randn(3, 0, 252, device=device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_add_dyt_matches(dtype, device):
    layer = random_layer(40, init_shift=0.0, dtype=dtype, device=device)
    x, residual = torch.randn(2, 9, 40, dtype=dtype, device=device)
    y, total = dyt.functional.add_dyt(
        x, residual, layer.alpha, layer.weight, layer.bias, shift=layer.shift
    )
    assert torch.equal(total, x + residual)
    assert_near(y, exact(layer, total), scale=160 if dtype == torch.bfloat16 else 4)


def test_each_launch_is_on_the_tensors_device_and_its_current_stream(emulator):
    layer, x = random_layer(8), torch.randn(4, 8)
    layer(x)  # its trial
    launches, before = emulator.launches, emulator.launches.count
    stream = emulator.streams[1] = emulator.library.emulator_new_stream(1)
    y = layer(x)
    assert (launches.count - before, launches.last_device, launches.last_stream) == (1, 1, stream)
    stream = emulator.streams[1] = emulator.library.emulator_new_stream(1)
    y.sum().backward()
    assert (launches.count - before, launches.last_device, launches.last_stream) == (3, 1, stream)


def test_a_tensor_on_another_device_never_reaches_a_kernel(emulator):
    x, other, alpha, weight = (torch.randn(size) for size in (8, 8, 1, 8))
    arguments = (x, alpha, weight, None, None, ((8,), False, "tanh"))
    assert kernel.backward(other, *arguments) is not None
    for stray in (other, alpha, weight):
        emulator.elsewhere = {stray.data_ptr(): 0}
        assert kernel.backward(other, *arguments) is None
        assert kernel.add_forward(other, *arguments) is None


def test_code_for_the_cpu_refuses_a_gpus_memory(device):
    from dyt._core import activity

    with pytest.raises(TypeError, match="CPU tensor"):
        activity.Activity().add(torch.randn(2, 2, device=device), 1.0, 0.0)
