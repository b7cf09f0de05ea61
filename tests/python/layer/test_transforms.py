"""The layer under PyTorch's compilers, tracers and transforms."""

import threading
from contextlib import contextmanager, nullcontext

import pytest
import torch
from layer_oracle import SQUASHES, assert_matches, assert_near, exact, random_layer
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dyt


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def targets(graph):
    return {str(node.target) for node in graph.graph.nodes if node.op == "call_function"}


@pytest.mark.parametrize("squash", SQUASHES)
@pytest.mark.parametrize("first", [False, True])
def test_gradcheck_passes_in_every_mode(squash, first):
    layer = random_layer(3, squash=squash, init_shift=0, channels_first=first, dtype=torch.float64)
    x, residual = (torch.randn(2, 3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))

    def both(x, residual, alpha, weight, bias, shift):
        options = {"squash": squash, "shift": shift, "channels_first": first}
        fused = dyt.functional.add_dyt(x, residual, alpha, weight, bias, **options)
        return dyt.functional.dyt(x, alpha, weight, bias, **options), *fused

    inputs = (x, residual, *layer.parameters())
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(both, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(both, inputs, check_fwd_over_rev=True, **options)


def test_a_gradient_penalty_matches_where_the_input_depends_on_alpha():
    layer = random_layer(4, dtype=torch.float64)
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)

    def penalty_gradients(call):
        first = torch.autograd.grad(call(call(x)).sum(), [x, layer.alpha], create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), [x, layer.alpha, layer.weight])

    torch.testing.assert_close(
        penalty_gradients(layer), penalty_gradients(lambda v: exact(layer, v))
    )


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 5e-7), (torch.bfloat16, 0.0041)])
@torch.no_grad()
def test_the_compiled_tanh_is_accurate_bounded_and_keeps_a_nan(dtype, limit):
    layer = torch.compile(dyt.DyT(1, 1.0, dtype=dtype), fullgraph=True, backend="eager")
    x = torch.cat([torch.logspace(-30, 30, 10_000), torch.linspace(0.1, 12, 500_000)]).to(dtype)
    x = torch.cat([x, -x, x.new_tensor([torch.inf, -torch.inf, torch.nan])])[:, None]
    y = layer(x)
    torch.testing.assert_close(y.double(), x.double().tanh(), rtol=limit, atol=0, equal_nan=True)
    assert y[:-1].abs().max() == 1


def test_inductor_fuses_the_layer_with_the_sum_before_it():
    layer, (x, residual) = random_layer(64), torch.randn(2, 100, 64)
    with torch.no_grad():
        y, (code,) = run_and_get_code(torch.compile(lambda a, b: layer(a + b)), x, residual)
    assert_near(y, exact(layer, x + residual), scale=4)
    assert code.count("empty_strided_cpu((") == code.count("async_compile.cpp_pybinding") == 1


def test_compiled_training_does_not_keep_the_tanh():
    # Only in a model of some depth does the compiler choose to keep it.
    layers = [random_layer(16) for _ in range(6)]
    linear, x, saved = torch.nn.Linear(16, 16), 50 * torch.randn(50, 16), []

    def blocks(x):
        for layer in layers:
            x = x + linear(5 * layer(x))
        return x

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.compile(blocks, fullgraph=True, backend="aot_eager")(x)
    assert min(t.abs().max() for t in saved if t.shape == x.shape) > 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_checkpointed_block_compiles(backend):
    layer = random_layer(6)
    block = torch.compile(
        lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend=backend
    )
    assert_matches(layer, torch.randn(4, 6), call=block)


def test_compiled_autograd_gives_the_gradients():
    layer, x = random_layer(6), torch.randn(4, 6)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: layer(x).sum().backward(), backend="aot_eager")()
    wanted = torch.autograd.grad(exact(layer, x).sum(), list(layer.parameters()))
    torch.testing.assert_close([p.grad for p in layer.parameters()], wanted)


def test_inductor_compiles_once_for_all_lengths():
    layer, counter = random_layer(16, init_shift=0), CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for rows in (100, 109, 300):  # Inductor sums up to 4,096 values in another way.
        assert_matches(layer, torch.randn(3, rows, 16), call=compiled)
    assert counter.frame_count == 1


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_compiled_images_keep_their_memory_format(memory_format):
    layer = random_layer(6, channels_first=True)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(2, 6, 3, 5, dtype=torch.bfloat16).contiguous(memory_format=memory_format)
    assert_matches(layer, x, call=compiled)
    assert compiled(x).stride() == x.stride()


@pytest.mark.parametrize("affine", [False, True])
def test_add_dyt_compiles(affine):
    layer = random_layer(6, elementwise_affine=affine)

    def call(x):
        return dyt.functional.add_dyt(x / 4, 3 * x / 4, layer.alpha, layer.weight, layer.bias)[0]

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_matches(layer, torch.randn(5, 6), call=compiled)


def test_a_parametrised_layer_compiles():
    layer, x = dyt.DyT(4), torch.randn(2, 4)
    torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.Sigmoid())
    found = torch.compile(layer, fullgraph=True, backend="eager")(x)
    torch.testing.assert_close(found, torch.sigmoid(torch.tensor(1.0)) * torch.tanh(x / 2))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_export_gives_standard_operators(strict, first):
    layer = random_layer(6, init_shift=0 if first else None, channels_first=first)
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(
        layer, (torch.randn(4, 6, 6),), dynamic_shapes=batch, strict=strict
    )
    assert all(target.startswith("aten.") for target in targets(program))
    x = torch.randn(9, 6, 6)
    assert_near(program.module()(x), exact(layer, x), scale=4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(
            lambda layer, x: torch.jit.trace(layer, x),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace"
            ),
        ),
        lambda layer, x: torch.fx.symbolic_trace(torch.nn.Sequential(layer)),
        lambda layer, x: make_fx(layer)(x),
        lambda layer, x: make_fx(layer, pre_dispatch=True)(x),
    ],
)
def test_a_trace_records_the_layer_and_not_its_result(trace):
    layer, x = random_layer(6), torch.randn(4, 6)
    assert_near(trace(layer, torch.randn(4, 6))(x), exact(layer, x), scale=4)


@pytest.mark.parametrize(
    "transform",
    [
        func.vmap,
        func.jacrev,
        func.jacfwd,
        func.functionalize,
        lambda f: func.vmap(func.grad(lambda x: f(x).sum())),
        lambda f: func.hessian(lambda x: f(x).sum()),
        lambda f: torch.compile(
            func.grad(lambda x: f(x).sum()), backend="aot_eager", fullgraph=True
        ),
    ],
)
def test_func_transforms_match(transform):
    layer, x = random_layer(3, dtype=torch.float64), torch.randn(2, 3, dtype=torch.float64)
    torch.testing.assert_close(transform(layer)(x), transform(lambda v: exact(layer, v))(x))


def test_an_ensemble_maps_over_parameters():
    layers, x = [random_layer(3) for _ in range(2)], torch.randn(4, 3)
    stacked, _ = func.stack_module_state(layers)
    found = func.vmap(lambda p: func.functional_call(layers[0], p, x))(stacked)
    assert_near(found, torch.stack([exact(layer, x) for layer in layers]), scale=4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(reentrant):
    layer, x = random_layer(4), torch.randn(3, 4, requires_grad=True)
    checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(exact(layer, x).sum(), x)[0])


def counting():
    return FlopCounterMode(display=False)


@contextmanager
def counting_in_another_thread():
    entered, done = threading.Event(), threading.Event()

    def count():
        with counting():
            entered.set()
            done.wait()

    thread = threading.Thread(target=count)
    thread.start()
    entered.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("mode", [counting, counting_in_another_thread, forward_ad.dual_level])
@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("strided", [False, True])
def test_a_checkpoint_works_with_a_mode_round_one_pass(mode, watched, strided):
    layer, x = random_layer(4), torch.randn(3, 4, requires_grad=True)
    if strided:  # so that neither pass gets the kernel
        layer.weight.data = torch.randn(8)[::2]

    def block(x):
        return dyt.functional.add_dyt(layer(x), x, layer.alpha, layer.weight, layer.bias)[0]

    with mode() if watched == "forward" else nullcontext():
        y = checkpoint(block, x, use_reentrant=False)
    with mode() if watched == "backward" else nullcontext():
        y.sum().backward()
    inputs = [x, *layer.parameters()]
    wanted = torch.autograd.grad(exact(layer, exact(layer, x) + x).sum(), inputs)
    torch.testing.assert_close([tensor.grad for tensor in inputs], wanted)


def test_a_tangent_on_the_incoming_gradient_reaches_every_gradient():
    layer, x = random_layer(4, init_shift=0), torch.randn(3, 4, requires_grad=True)
    inputs, direction, y = [x, *layer.parameters()], torch.randn(3, 4), layer(x)
    with forward_ad.dual_level():
        found = torch.autograd.grad(y, inputs, forward_ad.make_dual(torch.randn(3, 4), direction))
        tangents = [forward_ad.unpack_dual(gradient).tangent for gradient in found]
    torch.testing.assert_close(tangents, torch.autograd.grad(exact(layer, x), inputs, direction))


@pytest.mark.parametrize("frozen", [False, True])
def test_vmap_of_autograd_grad_gives_the_jacobian(frozen):
    layer, x = random_layer(4).requires_grad_(not frozen), torch.randn(4, requires_grad=True)
    y = layer(x)
    (found,) = torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(torch.eye(4))
    torch.testing.assert_close(found, func.jacrev(lambda v: exact(layer, v))(x))


def test_inference_mode_and_lazy_negation_match():
    layer, x = random_layer(1), torch.randn(3, 1, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_near(layer(x), exact(layer, x), scale=4)
    assert_matches(layer, torch.randn(3, 1), dy=x)
    with torch.inference_mode():
        assert_near(layer(x + 1), exact(layer, x + 1), scale=4)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_match(layout):
    layer, parts = random_layer(4), [torch.randn(2, 4), torch.randn(5, 4)]
    found = layer(torch.nested.nested_tensor(parts, layout=layout))
    for y, x in zip(found.unbind(), parts, strict=True):
        assert_near(y, exact(layer, x), scale=4)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("squash", SQUASHES)
def test_a_subclass_gets_the_formula_and_keeps_its_type(squash):
    layer = random_layer(4, squash=squash)
    assert type(layer(torch.randn(3, 4).as_subclass(Subclass))) is Subclass
    assert_matches(
        layer,
        torch.randn(3, 4),
        call=lambda x: layer(x.as_subclass(Subclass)).as_subclass(torch.Tensor),
    )
