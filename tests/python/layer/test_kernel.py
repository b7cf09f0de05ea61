"""The C++ kernel, reached from PyTorch, against the float64 formula."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_oracle import DTYPES, SQUASHES, assert_matches, assert_near, exact, random_layer

import dyt
from dyt._core.layer import backends, set_backend


@pytest.fixture(scope="module", autouse=True, params=backends())
def _backend(request):
    set_backend(request.param)
    yield
    set_backend(backends()[0])


@pytest.fixture(autouse=True)
def _no_formula(monkeypatch):
    """A silent fall back to the formula would pass every test here."""
    monkeypatch.delattr("dyt.ops.dispatch.formula")
    monkeypatch.delattr("dyt.ops.autograd.formula")


@pytest.mark.parametrize("squash", SQUASHES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("init_shift", [None, 0.0])
def test_output_and_gradients_match(squash, dtype, init_shift):
    options = {"squash": squash, "init_shift": init_shift, "dtype": dtype}
    for first in (False, True):
        layer = random_layer(33, channels_first=first, **options)
        assert_matches(layer, 3 * torch.randn(2, 33, 3, 33, dtype=dtype))


@settings(max_examples=60)
@given(data=st.data())
def test_any_shape_and_strides_match(data):
    sizes = data.draw(st.lists(st.integers(0, 6), min_size=2, max_size=4))
    count = data.draw(st.integers(1, len(sizes) - 1))
    first, affine, bias = (data.draw(st.booleans()) for _ in range(3))

    def strided():
        strides = [data.draw(st.sampled_from([0, 1, 1, 2, *sizes, 36])) for _ in sizes]
        return torch.randn(800).as_strided(sizes, strides, data.draw(st.integers(0, 1)))

    shape = sizes[1 : 1 + count] if first else sizes[-count:]
    layer = random_layer(shape, channels_first=first, elementwise_affine=affine, bias=bias)
    assert_matches(layer, strided(), strided())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_mixes_with_a_half_type(dtype):
    assert_matches(random_layer(70, dtype=dtype), torch.randn(300, 70))
    assert_matches(random_layer(70), torch.randn(300, 70, dtype=dtype))
    mixed = random_layer(70, dtype=dtype)
    mixed.alpha = torch.nn.Parameter(mixed.alpha.float())
    assert_matches(mixed, torch.randn(300, 70, dtype=dtype))


def test_autocast_keeps_the_dtype_of_the_input():
    layer = random_layer(16)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(layer, torch.nn.Linear(16, 16)(torch.randn(4, 16)))
        assert layer(torch.randn(4, 16)).dtype == torch.float32


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, ::2], lambda x: x[:, 1:], lambda x: x.transpose(0, 1), lambda x: x.mT],
)
def test_views_match_and_give_a_contiguous_output(view):
    x, layer = view(torch.randn(4, 8, 8)), random_layer(8)
    assert_matches(layer, x)
    assert_matches(layer, x, dy=torch.ones(()).expand(x.shape))
    assert layer(x).is_contiguous()


@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dy_format", [torch.contiguous_format, torch.channels_last])
def test_channels_first_keeps_the_memory_format(x_format, dy_format):
    layer = random_layer(7, channels_first=True)
    x = torch.randn(2, 7, 7, 7).contiguous(memory_format=x_format)
    assert_matches(layer, x, torch.randn(2, 7, 7, 7).contiguous(memory_format=dy_format))
    assert_matches(layer, x, torch.ones(()).expand(x.shape))
    assert layer(x).stride() == x.stride()


@pytest.mark.parametrize(
    ("first", "make"),
    [
        (False, lambda: torch.randn(4, 6, 24)[..., 8:16]),
        (True, lambda: torch.randn(4, 16, 5, 5)[:, :8]),
        (True, lambda: torch.randn(4, 8, 5, 5).contiguous(memory_format=torch.channels_last)),
    ],
)
def test_row_strides_and_images_allocate_the_output_alone(first, make):
    x, layer = make(), random_layer(8, channels_first=first)
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        y = layer(x)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == y.nbytes
    assert_matches(layer, x)


def test_shapes_are_taken_as_layer_norm_takes_them():
    assert_matches(random_layer((3, 5)), torch.randn(2, 3, 5))
    assert_matches(random_layer(5), torch.randn(5))
    assert_matches(random_layer(2520), torch.randn(3, 0, 2520))


def test_a_weight_may_start_one_element_into_its_buffer():
    layer = random_layer(33)
    layer.weight = torch.nn.Parameter(torch.randn(34)[1:])
    assert_matches(layer, torch.randn(67)[1:].view(2, 33))


def test_huge_inputs_give_finite_gradients():
    assert_matches(random_layer(64), 100 * torch.randn(64, 64))


def test_bits_do_not_depend_on_the_thread_count():
    layer, x, dy = (
        random_layer(300),
        torch.randn(999, 300, requires_grad=True),
        torch.randn(999, 300),
    )
    threads, results = torch.get_num_threads(), []
    for count in (1, 2, 3):
        torch.set_num_threads(count)
        y = layer(x)
        results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)])
    torch.set_num_threads(threads)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def test_only_the_input_is_saved_beside_the_parameters():
    layer, x, saved = dyt.DyT(8), torch.randn(5, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in (x, *layer.parameters())}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("first", [False, True])
def test_add_dyt_equals_an_add_and_then_dyt(dtype, first):
    layer = random_layer(37, squash="erf", channels_first=first, dtype=dtype)
    x = torch.randn(2, 37, 37, dtype=dtype, requires_grad=True)
    residual = torch.randn(2, 37, 37, dtype=dtype).mT.requires_grad_()
    options = {"squash": "erf", "shift": layer.shift, "channels_first": first}
    fused = dyt.functional.add_dyt(x, residual, layer.alpha, layer.weight, layer.bias, **options)
    total = x + residual
    apart = (layer(total), total)
    assert_near(fused[0], exact(layer, total), scale=4)
    inputs, gradients = [x, residual, *layer.parameters()], [torch.randn_like(x) for _ in apart]
    torch.testing.assert_close(
        [fused, torch.autograd.grad(fused, inputs, gradients)],
        [apart, torch.autograd.grad(apart, inputs, gradients)],
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)])
@pytest.mark.parametrize("first", [False, True])
def test_the_function_needs_alpha_alone(shape, first):
    x = torch.randn(shape)
    y = dyt.functional.dyt(x, torch.tensor(0.5), channels_first=first)
    assert_near(y, torch.tanh(0.5 * x.double()))
