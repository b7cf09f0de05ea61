"""Files for integer hardware give what PyTorch does, in their own runtimes and on any x86."""

import functools
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx_sessions import operators, run, session
from torch import nn
from trained_models import SIZE, build

import dyt
from dyt.export.int8_export import as_arrays
from dyt.export.litert import LiteRtFile
from dyt.export.preparing import Preparation
from dyt.export.qdq import QdqFile
from dyt.export.random_inputs import find_inputs
from dyt.export.writing import Form, write

pytestmark = pytest.mark.filterwarnings("ignore")

TEXT = {"vocab_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2, **SIZE}
TIMM = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
WHISPER = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
t = transformers
MODELS = {
    "bert": lambda: t.BertForSequenceClassification(t.BertConfig(num_labels=9, **TEXT)),
    # Its attention is spelt out, and has a bias by position.
    "mpnet": lambda: t.MPNetModel(t.MPNetConfig(**TEXT)),
    "llama": lambda: t.LlamaModel(t.LlamaConfig(num_key_value_heads=1, **TEXT)),
    "gpt2": lambda: t.GPT2LMHeadModel(t.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)),
    "t5": lambda: build("t5")[0],
    "timm": lambda: t.TimmWrapperForImageClassification(
        t.TimmWrapperConfig(
            architecture="vit_tiny_patch16_224",
            num_labels=9,
            model_args=TIMM,
            pretrained_cfg={"input_size": [3, 16, 16]},
        )
    ),
    "whisper": lambda: (
        t.WhisperModel(
            t.WhisperConfig(**WHISPER, decoder_layers=0, max_source_positions=20)
        ).encoder
    ),
    "wav2vec2": lambda: build("wav2vec2")[0],
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@functools.cache
def model_of(family):
    """With weights and biases that a wrong fold would show."""
    torch.manual_seed(0)
    model = MODELS[family]().eval()
    for norm in (m for m in model.modules() if "Norm" in type(m).__name__):
        for parameter in norm.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
    inputs = find_inputs(model)
    dyt.calibrate(model, [inputs.make(seed=seed) for seed in range(4)], method="curve")
    return model


def relative_error(found, wanted):
    return float(np.linalg.norm(np.asarray(found) - wanted.numpy()) / wanted.norm())


def quantised(family, path, sizes, opset=None):
    """The file, and the made-up inputs at its sizes."""
    inputs = find_inputs(model_of(family))
    inputs = (inputs.without_audio_mask() if path.suffix == ".tflite" else inputs).fixed_to(sizes)
    batches = as_arrays(inputs, [inputs.make(seed=seed) for seed in range(16)])
    preparation = Preparation(batches, is_for_int8=True)
    form, draft = Form(rewrite=preparation), path.with_suffix(".onnx")
    graph = write(inputs.model, inputs.make(), draft, form, inputs.free_axes).model
    preparation.finish(graph)
    if path.suffix == ".tflite":
        return LiteRtFile(graph, preparation, path), inputs
    return QdqFile(graph, preparation, path, opset), inputs


def arrays(batch):
    return {name: x.numpy() for name, x in batch.items()}


def assert_masked_tokens_count_for_nothing(file, batch, hidden):
    """`hidden` says where the inputs may change, and the first token's output must not."""
    other = batch | {"input_ids": batch["input_ids"].where(~hidden, 31 - batch["input_ids"])}
    first, second = (file.run(arrays(each))[0] for each in (batch, other))
    np.testing.assert_array_equal(*(y[:, 0] if y.ndim == 3 else y for y in (first, second)))


@pytest.mark.parametrize("family", ["bert", "mpnet", "llama", "gpt2", "t5", "timm", "wav2vec2"])
def test_a_qdq_file_is_right_at_other_sizes_and_has_one_signed_scale_a_tensor(family, tmp_path):
    file, inputs = quantised(family, path := tmp_path / "m.onnx", {})
    batch = {
        name: x[:1]
        for name, x in inputs.make(0.8 if "length" in str(inputs.axes) else 1, 99).items()
    }
    found = run(session(path, fused=False), batch)[0]
    assert 1e-4 < relative_error(found, inputs.model(**batch)[0]) < 0.1

    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    known = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    scales = {n.output[0]: n.input[1:] for n in graph.node if n.op_type == "QuantizeLinear"}
    for node in (node for node in graph.node if node.op_type == "DequantizeLinear"):
        codes, *ours = node.input
        if codes in scales:
            assert [known[name] for name in ours] == [known[name] for name in scales[codes]]
            assert known[ours[1]].dtype == np.int8
        elif codes in known and known[codes].dtype == np.int8 and known[ours[0]].size > 1:
            assert np.abs(known[codes]).max() <= 64  # 2 * 255 * 64 fits in 16 bits.
    dequantised = {
        n.output[0] for n in graph.node if n.op_type == "DequantizeLinear" and n.input[0] in known
    }
    assert not [n for n in graph.node if n.op_type == "Gather" and n.input[0] in dequantised]
    listed = {name for each in file.leftovers for name in each["operators"]}
    assert not listed & {"Tanh", "Softmax", "Gemm", "Conv", "Gelu"}

    if family in ("bert", "mpnet", "llama", "gpt2"):
        batch = inputs.make(seed=98)
        hidden = torch.ones_like(batch["input_ids"], dtype=torch.bool)
        hidden[:, 0] = False
        if family in ("bert", "mpnet"):  # For the others, those tokens are in the future.
            batch["attention_mask"] = (~hidden).long()
        assert_masked_tokens_count_for_nothing(file, batch, hidden)


def test_rotary_positions_stay_exact_far_past_the_calibration_texts(tmp_path):
    file, inputs = quantised("llama", tmp_path / "m.onnx", {})
    batch = inputs.make(10, seed=99)
    assert relative_error(file.run(arrays(batch))[0], inputs.model(**batch)[0]) < 0.15
    (exact,) = (each for each in file.leftovers if "Cos" in each["operators"])
    assert (exact["precision"], "positions" in exact["reason"]) == ("float32", True)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("bert", {"length": 12}),
        ("mpnet", {"length": 12}),
        ("timm", {}),
        ("whisper", {}),
        ("wav2vec2", {"length": 2000}),
    ],
)
def test_a_litert_file_is_right_and_vela_puts_it_on_the_npu(family, sizes, tmp_path):
    file, inputs = quantised(family, path := tmp_path / "m.tflite", {"batch": 1, **sizes})
    batch = inputs.make(seed=99)
    assert 1e-4 < relative_error(file.run(arrays(batch))[0], inputs.model(**batch)[0]) < 0.1
    if "attention_mask" in batch:
        batch["attention_mask"][:, 5:] = 0
        found, wanted = file.run(arrays(batch))[0], inputs.model(**batch)[0]
        assert relative_error(found[:, :5], wanted[:, :5]) < 0.1
        assert_masked_tokens_count_for_nothing(file, batch, batch["attention_mask"] == 0)

    command = [sys.executable, "-m", "ethosu.vela", path, "--output-dir", tmp_path]
    printed = subprocess.check_output([*command, "--accelerator-config=ethos-u85-256"], text=True)
    on_cpu = int(re.search(r"CPU operators = (\d+)", printed)[1])
    precisions = {each["precision"] for each in file.leftovers}
    if family == "mpnet":  # It counts its positions from the token ids.
        assert precisions == {"int32"}
    else:
        assert (on_cpu, precisions - {"16 bits"}) == (0, set())


@pytest.mark.parametrize(
    ("family", "opset"), [("llama", 17), ("gpt2", 17), ("bert", 19), ("timm", 21)]
)
def test_a_float_file_has_its_opset_and_nothing_constant_or_infinite(family, opset, tmp_path):
    inputs, path = find_inputs(model_of(family)), tmp_path / "m.onnx"
    inputs = inputs.fixed_to({"batch": 2} | ({} if family == "timm" else {"length": 30}))
    preparation = Preparation(as_arrays(inputs, [inputs.make()]), is_for_int8=False)
    write(inputs.model, inputs.make(), path, Form(False, opset, preparation), inputs.free_axes)
    onnx.checker.check_model(path, full_check=True)
    model, batch = onnx.load(path), inputs.make(seed=99)
    assert [each.version for each in model.opset_import if not each.domain] == [opset]
    assert not set(operators(path)) & {
        "GatherND",
        "CumSum",
        "Cos",
        "Sin",
        "Where",
        "IsNaN",
        "Shape",
    }
    assert min(onnx.numpy_helper.to_array(x).min() for x in model.graph.initializer) > -1e4
    found = run(session(path, fused=False), batch)[0]
    assert relative_error(found, inputs.model(**batch)[0]) < 1e-4


def test_a_qdq_file_takes_an_older_opset(tmp_path):
    file, inputs = quantised("timm", path := tmp_path / "m.onnx", {"batch": 2}, opset=17)
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).opset_import[0].version == 17
    batch = inputs.make(seed=99)
    assert relative_error(file.run(arrays(batch))[0], inputs.model(**batch)[0]) < 0.1


class Odd(nn.Module):
    def forward(self, x):
        return x.tanh().softmax(-1).atan()


def test_an_operator_with_no_form_is_named_and_so_are_activations_that_overflow(tmp_path):
    def to_litert(x):
        preparation = Preparation([{"x": x.numpy()}], is_for_int8=True)
        inputs, form = {"x": torch.randn(2, 4)}, Form(rewrite=preparation)
        graph = write(Odd(), inputs, tmp_path / "m.onnx", form, {}).model
        preparation.finish(graph)
        LiteRtFile(graph, preparation, tmp_path / "m.tflite")

    with pytest.raises(ValueError, match="operator Atan"):
        to_litert(torch.randn(2, 4))
    with pytest.raises(ValueError, match="NaN or infinite"):
        to_litert(torch.full((2, 4), torch.nan))
    assert not (tmp_path / "m.tflite").exists()
