"""An exported file is right at every size that it accepts. The oracle is the model in PyTorch."""

import onnx
import pytest
import torch
import transformers
from layer_oracle import random_layer
from onnx_sessions import operators, run, session
from torch import nn
from trained_models import SIZE, build, command

import dyt
import dyt.onnx

pytestmark = pytest.mark.filterwarnings("ignore")


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm, self.calls = function, random_layer(4, init_shift=1.0), 0

    def forward(self, **inputs):
        self.calls += 1
        return self.function(self.norm, **inputs)


def branches(norm, x):
    batch, length, _ = x.shape
    y = norm(x) if length > 1 else norm(x[:, :1])  # two ways to the same result
    return y * 2 if length > 32 or length % 5 == 0 or batch == 1 else y


def test_a_file_refuses_just_the_sizes_at_which_the_model_computes_something_else(tmp_path):
    model, path = Around(branches), tmp_path / "m.onnx"
    dyt.onnx.export(model, {"x": torch.randn(2, 8, 4)}, path)
    assert model.calls == 0
    onnx.checker.check_model(path)
    written, loaded = onnx.load(path), session(path, fused=False)
    assert (written.ir_version, written.opset_import[0].version) == (9, 20)
    assert loaded.get_outputs()[0].name == "output"
    for batch in (1, 2, 5):
        for length in range(1, 40):
            x = torch.randn(batch, length, 4)
            if length > 32 or length % 5 == 0 or batch == 1:
                with pytest.raises(Exception, match="this file holds only where"):
                    run(loaded, {"x": x})
            else:
                torch.testing.assert_close(run(loaded, {"x": x})[0], model(x=x))


def test_a_far_branch_is_refused_in_another_dtype_too(tmp_path):
    model = Around(lambda norm, x: norm(x) * (2 if x.shape[1] > 4096 else 1)).half()
    dyt.onnx.export(model, {"x": torch.randn(2, 8, 4).half()}, tmp_path / "m.onnx")
    loaded, x = session(tmp_path / "m.onnx", fused=False), torch.randn(1, 4097, 4).half()
    torch.testing.assert_close(run(loaded, {"x": x[:, 1:]})[0], model(x=x[:, 1:]))
    with pytest.raises(Exception, match="length <= 4096"):
        run(loaded, {"x": x})


def test_a_file_that_is_wrong_only_with_padding_replaces_nothing(tmp_path):
    def skips_the_mask(norm, x, attention_mask):
        return norm(x if torch.compiler.is_exporting() else x * attention_mask[..., None]).sum(1)

    inputs = {"x": torch.randn(2, 6, 4), "attention_mask": torch.ones(2, 6)}
    (path := tmp_path / "m.onnx").write_text("earlier")
    with pytest.raises(ValueError, match=r"padding on the right.*model is wrong"):
        dyt.onnx.export(Around(skips_the_mask), inputs, path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


@pytest.mark.parametrize("fused", [False, True])
def test_a_sum_of_two_inputs_still_broadcasts_and_the_shift_is_kept(tmp_path, fused):
    model, path = Around(lambda norm, x, positions: norm(x + positions)), tmp_path / "m.onnx"
    inputs = {"x": torch.randn(3, 5, 4), "positions": torch.randn(1, 5, 4)}
    dyt.onnx.export(model, {name: x[:1] for name, x in inputs.items()}, path, fused=fused)
    assert ("dyt.DyT" in operators(path)) == fused
    torch.testing.assert_close(run(session(path, fused=fused), inputs)[0], model(**inputs))


@torch.no_grad()
def test_a_padded_clip_gives_what_it_gives_alone(tmp_path):
    config = build("wav2vec2")[0].config
    config.update({"feat_extract_norm": "layer", "do_stable_layer_norm": True})
    model = dyt.convert(transformers.Wav2Vec2ForCTC(config)).eval()
    model.save_pretrained(tmp_path / "in")
    result = command("export", tmp_path / "in", "-o", tmp_path / "m.onnx")
    assert result.exit_code == 0, result.output
    mask = (torch.arange(3000) < torch.tensor([[3000], [1200]])).long()
    inputs = {"input_values": torch.randn(2, 3000) * mask, "attention_mask": mask}
    alone = model(inputs["input_values"][1:, :1200]).logits[0]
    found = run(session(tmp_path / "m.onnx", fused=False), inputs)[0][1, : len(alone)]
    torch.testing.assert_close(found, alone, rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_padding_with_nothing_to_attend_to_does_not_fail_a_right_file(tmp_path):
    sizes = {"vocab_size": 32, "num_hidden_layers": 1, "num_key_value_heads": 1, **SIZE}
    config = transformers.MistralConfig(**sizes, sliding_window=2, pad_token_id=0)
    model = dyt.convert(transformers.MistralForSequenceClassification(config)).eval()
    ids = torch.randint(1, 32, (2, 12))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    dyt.onnx.export(model, inputs, tmp_path / "m.onnx")
    ids[0, :5] = ids[1, 5:] = 0
    inputs["attention_mask"] = (ids != 0).long()
    found = run(session(tmp_path / "m.onnx", fused=False), inputs)[0]
    torch.testing.assert_close(found, model(**inputs).logits)
