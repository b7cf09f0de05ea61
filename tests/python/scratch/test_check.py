import pytest
import torch
from model_zoo import TEXT, from_transformers, noise, tiny_llama, tokens
from model_zoo_signal import torch_encoder
from model_zoo_text import TEXT_MODELS
from torch import nn

import dyt

WORDS = {"input_ids": tokens()}


def found(*arguments):
    return {finding.kind: finding.layers for finding in dyt.check(*arguments)}


def adamw(model, rate=3e-4):
    return torch.optim.AdamW(dyt.param_groups(model, 0.1), lr=rate)


@pytest.mark.parametrize("name", ["llama", "gemma2", "olmo2", "bert", "mamba"])
def test_a_sound_setup_has_no_finding_and_is_left_as_it_was(name):
    model = dyt.convert(TEXT_MODELS[name].build()).train()
    findings = dyt.check(model, WORDS, adamw(model))
    assert not findings
    assert str(findings) == "No problem found."
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_hand_made_swap_that_a_fused_path_bypasses_is_found():
    model = torch_encoder(depth=1)
    block = model.layers[0]
    block.norm1, block.norm2 = dyt.DyT(16, eps=1e-5), dyt.DyT(16, eps=1e-5)
    inputs = {"src": noise(2, 5, 16)}
    assert found(model, inputs) == {}
    block.forward = lambda src, **masks: torch.layer_norm(src, [16], block.norm1.weight)
    assert found(model, inputs) == {"bypassed": ("layers.0.norm1", "layers.0.norm2")}
    assert found(dyt.convert(torch_encoder()), inputs) == {}


def test_converting_after_the_optimizer_is_found():
    model = tiny_llama()
    optimizer = adamw(model)
    dyt.convert(model, exclude="model.layers")
    missing = ("model.embed_tokens.dyt_scale", "model.norm")
    assert found(model, WORDS, optimizer) == {"not_in_optimizer": missing}


def test_decay_is_found_unless_the_layer_is_frozen():
    model = dyt.convert(tiny_llama())
    model.model.layers.requires_grad_(False)
    findings = dyt.check(model, WORDS, torch.optim.AdamW(model.parameters()))
    assert [(f.kind, len(f.layers)) for f in findings] == [("decayed", 2)]
    assert "dyt.param_groups" in str(findings)


@pytest.mark.parametrize(("rate", "is_stuck"), [(3e-4, True), (1e-2, False)])
def test_a_bfloat16_alpha_is_reported_exactly_when_it_cannot_move(rate, is_stuck):
    model = nn.Sequential(dyt.DyT(8, dtype=torch.bfloat16))
    optimizer, x = adamw(model, rate), noise(4, 8).bfloat16()
    assert ("low_precision" in found(model, {"input": x}, optimizer)) == is_stuck
    for _ in range(5):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
    assert (model[0].alpha.item() == 0.5) == is_stuck
    assert "low_precision" in found(model, {"input": x})


def test_saturation_and_nan_are_found():
    model = nn.Sequential(dyt.DyT(8), dyt.DyT(8))
    assert found(model, {"input": 100 * noise(4, 8)}) == {"saturated": ("0",)}
    assert found(model, {"input": noise(4, 8).log()}) == {"not_finite": ("0", "1")}


def test_the_signal_of_a_plainly_swapped_bert_is_found_dead():
    model = from_transformers("BertModel", **TEXT | {"num_hidden_layers": 12})
    with pytest.warns(UserWarning, match="global alpha|post-norm"):
        dyt.convert(model, recipe="vision", alpha=0.5)
    dead = found(model, WORDS)["dead_signal"]
    assert dead[-1] == "encoder.layer.11.output.LayerNorm"
    assert "embeddings.LayerNorm" not in dead


def test_what_cannot_be_checked_gets_a_clear_error():
    with pytest.raises(ValueError, match=r"call dyt\.convert first"):
        dyt.check(tiny_llama(), WORDS)
    with pytest.raises(ValueError, match="meta device"):
        dyt.check(dyt.DyT(4, device="meta"), {"x": noise(4)})
    layer = dyt.DyT(4)
    with pytest.raises(ValueError, match="failed on example_inputs"):
        dyt.check(layer, {"y": noise(4)})
    assert "forward" not in vars(layer)
