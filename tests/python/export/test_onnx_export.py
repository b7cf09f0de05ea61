"""The three ways to export. They share a file so that one process loads the exporter."""

import errno
import importlib.util
import json

import onnx
import pytest
import torch
import transformers
from layer_oracle import SQUASHES, assert_near, exact, random_layer
from onnx_sessions import library, operators, run, session
from onnxscript import ir
from torch import nn
from trained_models import build, command, error_line, save

import dyt
import dyt.onnx
from dyt.export import writing
from dyt.export.random_inputs import find_inputs

pytestmark = pytest.mark.filterwarnings("ignore")


class EveryForm(nn.Module):
    def __init__(self):
        super().__init__()
        gained = dyt.DyT(6, elementwise_affine=False)
        gained.start_at(0.7, 3.0)
        self.layers = nn.ModuleList(
            [
                *(random_layer(6, squash=squash) for squash in SQUASHES),
                random_layer(6, bias=False, init_shift=0),
                random_layer(6, elementwise_affine=False, squash="erf"),
                random_layer(4, channels_first=True),
                random_layer(6, init_shift=1.0),
                gained,
            ]
        )

    def forward(self, x):
        return [layer(x) for layer in self.layers]


@pytest.mark.parametrize("fused", [False, True])
def test_every_form_of_the_layer_runs_at_other_sizes(tmp_path, fused):
    model, path, x = EveryForm().eval(), tmp_path / "m.onnx", torch.randn(2, 4, 3, 6)
    axes = {"x": {0: "batch", 2: "length"}}
    if fused:
        dyt.onnx.export(model, {"x": x}, path, fused=True, dynamic_axes=axes)
    else:
        torch.onnx.export(model, (x,), path, dynamic_shapes=axes, verbose=False)
    assert [name for name in operators(path) if "." in name] == ["dyt.DyT"] * 10 * fused

    x, loaded = 3 * torch.randn(5, 4, 7, 6), session(path, fused=fused)
    assert loaded.get_inputs()[0].shape == ["batch", 4, "length", 6]
    for layer, y in zip(model.layers, run(loaded, {"x": x}), strict=True):
        assert_near(y, exact(layer, x) * (1 if layer.gain is None else 3), scale=8)


def converted(family):
    model = dyt.convert(build(family)[0], recipe="llm" if family == "llama" else "auto")
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def inputs_for(family, batch, length):
    if family == "vit":
        return {"pixel_values": torch.randn(batch, 3, 16, 16)}
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(32, (batch, length)), "attention_mask": mask.long()}


def assert_runs_alike(model, loaded, inputs):
    with torch.no_grad():
        torch.testing.assert_close(run(loaded, inputs)[0], model(**inputs)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "llama", "vit"])
def test_torchs_own_export_of_a_converted_model_is_standard(tmp_path, family):
    model, path, inputs = converted(family), tmp_path / "m.onnx", inputs_for(family, 2, 5)
    model.config.use_cache = False
    assert family != "llama" or hasattr(model.get_input_embeddings(), "dyt_scale")
    axes = {0: "batch"} if family == "vit" else {0: "batch", 1: "length"}
    shapes = dict.fromkeys(inputs, axes)
    torch.onnx.export(model, (), path, kwargs=inputs, dynamic_shapes=shapes, verbose=False)
    assert not [name for name in operators(path) if "." in name or "Norm" in name]
    assert_runs_alike(model, session(path, fused=False), inputs_for(family, 3, 11))


class Additions(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(6, 6), nn.Dropout()
        self.norms = nn.ModuleList(random_layer(6) for _ in range(5))
        self.bare = random_layer(6, elementwise_affine=False)

    def forward(self, x, scale):
        first, second, third, fourth, fifth = self.norms
        stream = x + self.linear(self.drop(x))  # read before its DyT, after it, and as an output
        early = scale * stream
        shown = self.linear(first(stream))  # its bias must stay where it is
        return {
            "stream": stream,
            "shown": shown,
            "again": second(stream),
            "others": [
                third(shown + early),
                fourth(x + x[:1]),
                fifth(x + x),
                self.bare(self.linear(early) + x),
                dyt.functional.dyt(loop := x + early, loop.mean()),
            ],
        }


def test_additions_are_absorbed_only_where_that_changes_nothing(tmp_path):
    model, path = Additions(), tmp_path / "new" / "m.onnx"
    dyt.onnx.export(model, {"x": torch.randn(2, 3, 6), "scale": 2.0}, path, fused=True)
    assert model.training
    onnx.checker.check_model(path)
    nodes = [node for node in onnx.load(path).graph.node if node.op_type == "AddDyT"]
    assert sorted("bias" in node.input[-1] for node in nodes) == [False, False, True, True]
    assert __file__.encode() not in path.read_bytes()

    x, loaded = torch.randn(4, 5, 6), session(path, fused=True)
    wanted = model.eval()(x, 2.0)
    wanted |= {f"others_{i}": y for i, y in enumerate(wanted.pop("others"))}
    names = [port.name for port in loaded.get_outputs()]
    torch.testing.assert_close(dict(zip(names, run(loaded, {"x": x}), strict=True)), wanted)


def test_large_weights_go_beside_the_model_and_leave_with_it(tmp_path, monkeypatch):
    model, path, inputs = random_layer(500), tmp_path / "m.onnx", {"x": torch.randn(2, 500)}
    with monkeypatch.context() as patch:
        patch.setattr("dyt.export.torch_export._ONE_FILE_BYTES", 1000)
        dyt.onnx.export(model, inputs, path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert_near(run(session(path, fused=False), inputs)[0], exact(model, inputs["x"]), scale=4)
    dyt.onnx.export(model, inputs, path)
    assert list(tmp_path.iterdir()) == [path]


X = {"x": torch.ones(2, 4)}


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        (dyt.DyT(4), [X["x"]], {}, "dict of keyword arguments"),
        (dyt.DyT(4), {}, {}, "must hold a tensor"),
        (dyt.DyT(4), {"x": [X["x"]]}, {}, "has tensors inside it"),
        (dyt.DyT(4), X, {"dynamic_axes": {"y": {0: "n"}}}, "names 'y'"),
        (dyt.DyT(4), X, {"dynamic_axes": {"x": {2: "n"}}}, "axes from 0 to 1"),
        (dyt.DyT(4).half(), X, {"fused": True}, "is for float32"),
        (nn.Tanh(), {"input": X["x"]}, {"fused": True}, "nothing to fuse"),
    ],
)
def test_wrong_arguments_are_refused_and_nothing_is_left(tmp_path, model, inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dyt.onnx.export(model, inputs, tmp_path / "m.onnx", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("family", "fused"), [("bert", True), ("llama", True), ("vit", False)])
def test_the_command_writes_a_model_that_runs_alike(tmp_path, family, fused):
    model, path = converted(family), tmp_path / "m.onnx"
    model.save_pretrained(tmp_path / "in")
    options = ["--fused", "--json"] if fused and library() else []
    result = command("export", tmp_path / "in", "-o", path, *options)
    assert result.exit_code == 0, result.output
    inputs = inputs_for(family, 4, 9)
    if family == "bert":
        inputs["token_type_ids"] = torch.randint(2, (4, 9))
    assert_runs_alike(model, session(path, fused=fused), inputs)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in", "m.onnx"]
    if not fused:
        assert f"Wrote {path}" in result.stdout
        return
    record = json.loads(result.stdout)
    assert (record["files"], record["library"]) == ([str(path)], library())
    assert record["inputs"] == {k: {"dtype": "int64", "shape": ["batch", "length"]} for k in inputs}
    assert record["limits"] == []
    assert record["error"] < 1e-4
    assert [name for name in operators(path) if "." in name] == ["dyt.DyT", *["dyt.AddDyT"] * 2]


@pytest.mark.parametrize(
    ("family", "lengths"),
    [
        (
            "t5",
            {
                "input_ids": "length",
                "attention_mask": "length",
                "decoder_input_ids": "decoder_length",
            },
        ),
        ("wav2vec2", {"input_values": "length", "attention_mask": "length"}),
        ("whisper", {"input_features": None, "decoder_input_ids": "decoder_length"}),
    ],
)
def test_the_command_frees_the_lengths_that_a_model_can_vary(family, lengths):
    if family == "whisper":
        config = transformers.WhisperConfig(
            d_model=12, encoder_layers=1, decoder_layers=1, max_source_positions=8
        )
        model = transformers.WhisperModel(config).eval()
    else:
        model = build(family)[0]
    assert {
        name: axes.get(1) or axes.get(2) for name, axes in find_inputs(model).axes.items()
    } == lengths


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    converted("vit").save_pretrained(folder)
    return folder


def test_the_command_refuses_wrong_folders_and_outputs(tmp_path, vit):
    plain, out = save("bert", tmp_path / "plain"), tmp_path / "out" / "m.onnx"
    (tmp_path / "theirs.onnx").write_text("mine")
    (tmp_path / "folder.onnx").mkdir()
    for folder, output, message in [
        (tmp_path / "nowhere", out, "is not a folder"),
        (tmp_path, out, "has no config.json"),
        (plain, out, "is not a converted model; run dyt convert"),
        (vit, out.with_suffix(".json"), "must end in .onnx"),
        (vit, tmp_path / "folder.onnx", "is not a file"),
        (vit, tmp_path / "theirs.onnx", "is never replaced"),
    ]:
        assert message in error_line(command("export", folder, "-o", output, "--overwrite"))
    assert not out.parent.exists()
    assert (tmp_path / "theirs.onnx").read_text() == "mine"


def test_the_command_names_what_is_not_installed(tmp_path, vit, monkeypatch):
    arguments = ("export", vit, "-o", tmp_path / "m.onnx")
    monkeypatch.setattr(dyt._core, "__file__", str(tmp_path / "_core.so"))
    assert "DYT_ONNXRUNTIME_INCLUDE_DIR" in error_line(command(*arguments, "--fused"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "onnxscript" or None)
    assert "onnxscript is missing" in error_line(command(*arguments))


def test_an_earlier_export_is_replaced_only_when_asked_and_by_a_right_one(
    tmp_path, vit, monkeypatch
):
    path = tmp_path / "m.onnx"
    arguments = ("export", vit, "-o", path)
    dyt.onnx.export(dyt.DyT(4), X, path)
    before = path.read_bytes()
    assert "pass --overwrite" in error_line(command(*arguments))

    def fill_the_disk(exported, draft):
        draft.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def save_wrongly(exported, draft, save=writing.save):
        bias = exported.graph.initializers["model.classifier.bias"]
        bias.const_value = ir.tensor(bias.const_value.numpy() + 1, name=bias.name)
        save(exported, draft)

    def branch_on_values(*arguments, trace=writing.trace):
        layer = dyt.DyT(4)
        layer.register_forward_hook(lambda _, args, y: y if y.sum() > 0 else -y)
        trace(writing.Flat(layer, X, torch.no_grad), False, None)

    for step, fault, message in (
        ("save", fill_the_disk, "disk is full"),
        ("save", save_wrongly, "model is wrong"),
        ("trace", branch_on_values, "PyTorch cannot export this model: Could not guard"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(writing, step, fault)
            assert message in error_line(command(*arguments, "--overwrite"))
        assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
    assert command(*arguments, "--overwrite").exit_code == 0
    assert path.read_bytes() != before
