"""The custom operators, in graphs that are written by hand."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_oracle import SQUASHES, assert_near, exact, random_layer
from onnx import TensorProto, helper, numpy_helper
from onnx_sessions import library, operators, run, session

import dyt.onnx

ABSENT = torch.zeros(0)
PORTS = ("x", "alpha", "weight", "bias", "shift", "residual", "x_bias")


@pytest.fixture(autouse=True, scope="module")
def _needs_the_library():
    library()


def graph(tensors, fed=("x",), x_shape=None, ports=PORTS, negated=(), **attributes):
    """One node. A `negated` input is computed in the graph, so that its memory may be reused."""
    adds = "residual" in tensors
    tensors = dict.fromkeys(PORTS[: 7 if adds else 5], ABSENT) | tensors
    attributes = {"squash": "tanh", "channels_first": 0} | attributes
    outputs = ["y", "sum"][: 1 + adds]
    inputs = [f"-{name}" if name in negated else name for name in ports[: len(tensors)]]
    nodes = [
        *(helper.make_node("Neg", [name], [f"-{name}"]) for name in negated),
        helper.make_node("AddDyT" if adds else "DyT", inputs, outputs, domain="dyt", **attributes),
        *(helper.make_node("Mul", [name, "one"], [f"{name}_out"]) for name in outputs),
    ]
    constants = {name: x for name, x in tensors.items() if name not in fed} | {
        "one": torch.ones(())
    }
    body = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x_shape) for name in fed],
        [helper.make_tensor_value_info(f"{name}_out", TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(x.numpy(), name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("dyt", 1)]
    return helper.make_model(body, ir_version=9, opset_imports=opsets).SerializeToString()


def compute(tensors, fed=("x",), threads=1, **options):
    loaded = session(graph(tensors, fed, **options), fused=True, threads=threads)
    return run(loaded, {name: tensors[name] for name in fed})


def tensors_of(layer, **others):
    return dict(layer.state_dict()) | others


sizes = st.sampled_from([0, 1, 2, 7, 33])


@settings(max_examples=120)
@given(
    st.sampled_from(list(SQUASHES)),
    st.lists(sizes.filter(bool), min_size=1, max_size=2),
    st.lists(sizes, max_size=2),
    st.sampled_from(["DyT", "residual", "x_bias"]),
    st.tuples(*[st.booleans()] * 6),
)
def test_any_layer_and_shape_gives_the_formula(squash, channels, rest, kind, flags):
    torch.manual_seed(0)
    first, affine, bias, all_fed, shifted, per_channel = flags
    layer = random_layer(
        channels,
        squash=squash,
        channels_first=first,
        elementwise_affine=affine,
        bias=bias,
        init_shift=0.0 if shifted else None,
        per_channel=per_channel,
    )
    total = 3 * torch.randn([2, *channels, *rest] if first else [*rest, *channels])
    tensors = tensors_of(layer, x=total)
    if kind == "x_bias" and not first:
        tensors["x_bias"] = torch.randn(channels)
        total = total + tensors["x_bias"]
    if kind != "DyT":
        tensors["residual"] = torch.randn_like(total)
        total = total + tensors["residual"]
    fed = list(tensors) if all_fed else ["x"]
    y, *sums = compute(tensors, fed, squash=squash, channels_first=int(first))
    assert_near(y, exact(layer, total), scale=4)
    assert [torch.equal(found, total) for found in sums] == [True] * (kind != "DyT")


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
def test_each_example_may_have_its_own_weight_and_bias(first, batch):
    shape = (batch, 7, 1) if first else (batch, 1, 7)
    x, weight, bias = torch.randn(3, 7, 7), torch.randn(shape), torch.randn(shape)
    tensors = {"x": x, "alpha": torch.tensor([0.5]), "weight": weight, "bias": bias}
    (y,) = compute(tensors, list(tensors), channels_first=int(first))
    assert_near(y, weight * torch.tanh(0.5 * x.double()) + bias, scale=4)


class Modulated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.modulation = random_layer(8, per_channel=True), torch.nn.Linear(8, 16)

    def forward(self, x):
        scale, shift = self.modulation(x.mean(1, keepdim=True)).chunk(2, dim=-1)
        return dyt.functional.dyt(self.layer(x + x.sin()), self.layer.alpha, 1 + scale, shift)


@pytest.mark.parametrize("fused", [False, True])
def test_both_forms_are_exported(fused, tmp_path):
    model, x = Modulated().eval(), torch.randn(5, 4, 8)
    dyt.onnx.export(model, {"x": torch.randn(2, 3, 8)}, tmp_path / "a.onnx", fused=fused)
    assert ({"dyt.DyT", "dyt.AddDyT"} <= set(operators(tmp_path / "a.onnx"))) == fused
    (y,) = run(session(tmp_path / "a.onnx", fused=fused), {"x": x})
    torch.testing.assert_close(y, model(x))


@pytest.mark.parametrize("extras", [(), ("residual",), ("residual", "x_bias")])
@pytest.mark.parametrize("shape", [(301, 385), (3, 20001)])
def test_threads_and_reused_memory_change_no_bit(extras, shape):
    layer = random_layer(shape[1])
    addends = {"x": torch.randn(shape), "x_bias": torch.randn(shape[1])}
    addends["residual"] = torch.randn(shape)
    addends = {name: x for name, x in addends.items() if name in ("x", *extras)}
    alone = compute(tensors_of(layer, **addends))
    assert_near(alone[0], exact(layer, sum(addends.values())), scale=4)

    fed = ("x", *extras[:1])
    tensors = tensors_of(layer, **addends | {name: -addends[name] for name in fed})
    shared = compute(tensors, fed, threads=3, x_shape=shape, negated=fed)
    assert all(map(torch.equal, shared, alone))


def test_one_session_serves_many_threads_at_once():
    layer = random_layer(64)
    loaded = session(graph(tensors_of(layer)), fused=True, threads=2)
    inputs = [torch.randn(rows, 64) for rows in range(1, 2000, 50)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: run(loaded, {"x": x})[0], inputs))
    for x, y in zip(inputs, results, strict=True):
        assert_near(y, exact(layer, x), scale=4)


def test_infinities_saturate_and_nan_stays():
    x = torch.tensor([torch.inf, -torch.inf, torch.nan, 1e-30])
    (y,) = compute({"x": x, "alpha": torch.ones(())})
    torch.testing.assert_close(y, torch.tanh(x), rtol=1e-6, atol=0, equal_nan=True)


def test_the_runtime_learns_each_output_shape():
    tensors = {"alpha": torch.ones(1), "residual": ABSENT}
    loaded = session(graph(tensors, ("x", "residual"), ["batch", "length", 4]), fused=True)
    assert [port.shape for port in loaded.get_outputs()] == [["batch", "length", 4]] * 2


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ({"alpha": (2,)}, {}, r"alpha has the shape \(2\), which must be the last axes of x"),
        ({"alpha": (0,)}, {}, "alpha must hold one value, but is empty"),
        (
            {"weight": (3,)},
            {},
            r"weight has the shape \(3\), .* last axes of x, but x has \(2, 4\)",
        ),
        ({"weight": (1, 2, 4)}, {}, "last axes of x"),
        ({"bias": (4, 1)}, {"channels_first": 1}, "bias has .* the axes after the first"),
        ({"weight": (4,), "bias": (3, 4)}, {}, r"bias must have the shape of weight, \(4\)"),
        ({"weight": (4,), "shift": (2,)}, {}, "shift must hold one value or have the shape of"),
        ({"residual": (1, 4)}, {}, r"residual must have the shape of x, \(2, 4\)"),
        ({"residual": (2, 4), "x_bias": (4,)}, {"channels_first": 1}, "x_bias needs"),
        ({}, {"squash": "relu"}, "squash must be one of tanh, .*but is 'relu'"),
        ({}, {"squash": 1}, "needs the string attribute squash"),
        ({}, {"channels_first": None}, "needs the integer attribute channels_first"),
        ({}, {"channels_first": 2}, "must be 0 or 1"),
        ({}, {"ports": ("x", "alpha", "", "bias", "shift")}, "input 2 is marked single"),
    ],
)
def test_a_wrong_node_is_refused_with_the_cause(shapes, options, message):
    shapes = {"x": (2, 4), "alpha": (1,)} | shapes
    with pytest.raises(Exception, match=message):
        compute({name: torch.ones(shape) for name, shape in shapes.items()}, **options)


@pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")
def test_the_library_exports_one_symbol():
    listed = subprocess.check_output(["nm", "-D", "--defined-only", library()], text=True)
    assert [line.split()[-1] for line in listed.splitlines()] == ["RegisterCustomOps"]
