"""Folding over the zoo, and the checkpoints of folded models."""

import copy
import json
import logging
import pickle

import pytest
import torch
import transformers
from model_zoo import EMBED, OUT, POST, A, F, first_tensor, noise, tiny_llama, tokens
from model_zoo_plans import folds, require_as_stored
from model_zoo_signal import SIGNAL_MODELS
from model_zoo_text import TEXT_MODELS
from safetensors.torch import load_file, save_file
from torch import nn

import dyt

ZOO = TEXT_MODELS | SIGNAL_MODELS
# A branch of these opens with something else than linear layers with a place for a bias.
PARTLY = {
    *("mixtral", "qwen2-moe", "deepseek-v3", "qwen3-next"),  # experts
    *("swin", "timm-swin"),  # padding
    *("dit", "pixart", "flux"),  # modulation
    *("rwkv", "falcon", "timm-convnextv2"),
}
# Here the norm before the first block, or after the last, is read by linear layers alone.
NO_RESIDUAL = {"albert", "fnet", "wav2vec2", "wav2vec2-pre-norm"}
SMALL = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
pytestmark = pytest.mark.filterwarnings("ignore:no DyT could be folded")


def layers_of(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, dyt.DyT)}


def as_if_calibrated(model, example=None):
    """Every DyT that has a weight gets a bias too, as it does from dyt.calibrate."""
    for layer in layers_of(dyt.convert(model, example)).values():
        nn.init.ones_(layer.alpha)
        if layer.weight is not None:
            nn.init.uniform_(layer.weight, 0.5, 2)
            layer.bias = nn.Parameter(torch.randn_like(layer.weight))
    return model.eval()


@pytest.mark.parametrize("name", ZOO)
@torch.no_grad()
def test_branches_fold_residuals_stay_and_the_output_survives_saving(name, tmp_path, caplog):
    specimen = ZOO[name]
    model = as_if_calibrated(specimen.build(), specimen.example)
    before = first_tensor(model(**specimen.inputs))
    with caplog.at_level(logging.INFO, "dyt"):
        dyt.fold(model, specimen.example)
    require_as_stored(f"{name} fold", folds(caplog.records[-1].args[0]))
    after = first_tensor(model(**specimen.inputs))
    assert (after - before).norm() <= 1e-5 * before.norm()

    folded = {n for n, layer in layers_of(model).items() if list(layer.state_dict()) == ["alpha"]}
    roles = {n: specimen.role_of(n) for n in layers_of(model)}
    if name not in PARTLY:
        assert {n for n, role in roles.items() if role in (A, F)} <= folded
    if name not in NO_RESIDUAL:
        assert not {n for n in folded if roles[n] in (POST, OUT, EMBED)}
    if folded and hasattr(model, "save_pretrained"):
        model.save_pretrained(tmp_path)
        restored = dyt.from_pretrained(tmp_path)
        torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_calls_that_the_example_does_not_make_give_the_same_too():
    text = as_if_calibrated(tiny_llama())
    image = as_if_calibrated(ZOO["timm-convnext"].build())

    def outputs():
        return [
            text(tokens(), output_hidden_states=True).hidden_states,
            text.generate(tokens(), max_new_tokens=3, do_sample=False),
            image.forward_head(image.forward_features(noise(1, 3, 64, 64)), pre_logits=True),
        ]

    before = outputs()
    assert dyt.fold(text).model.layers[0].input_layernorm.weight is None
    assert dyt.fold(image).stages[1].downsample[0].weight is None
    torch.testing.assert_close(outputs(), before, rtol=1e-4, atol=1e-4)


def bamba():
    sizes = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
    config = transformers.BambaConfig(
        **SMALL, **sizes, num_hidden_layers=2, num_key_value_heads=2, attn_layer_indices=[1]
    )
    return transformers.BambaModel(config), {"input_ids": tokens()}


def qwen3_next():
    return ZOO["qwen3-next"].build(), {"input_ids": tokens()}


def w2v_bert():
    config = transformers.Wav2Vec2BertConfig(
        **SMALL, num_hidden_layers=1, feature_projection_input_dim=8, conv_depthwise_kernel_size=3
    )
    return transformers.Wav2Vec2BertModel(config), {"input_features": noise(2, 6, 8)}


@pytest.mark.parametrize(
    ("make", "has_example"), [(bamba, False), (bamba, True), (qwen3_next, False), (w2v_bert, False)]
)
@torch.no_grad()
def test_a_layer_before_a_padding_mask_stays_and_others_fold(make, has_example):
    model, inputs = make()
    mask = torch.ones(next(iter(inputs.values())).shape[:2], dtype=torch.long)
    mask[-1, :3] = 0
    before = as_if_calibrated(model)(**inputs, attention_mask=mask)[0]
    after = dyt.fold(model, inputs if has_example else None)(**inputs, attention_mask=mask)[0]
    assert (after - before).norm() <= 1e-5 * before.norm()
    assert any(layer.weight is None for layer in layers_of(model).values())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_example_with_a_cache_is_not_used_up():
    model = as_if_calibrated(tiny_llama())
    with torch.no_grad():
        cache = model(tokens()).past_key_values
    dyt.fold(model, {"input_ids": tokens(1), "past_key_values": cache})
    assert model.model.layers[0].input_layernorm.weight is None
    assert cache.get_seq_length() == 6


@torch.no_grad()
def test_a_diffusers_model_comes_back_with_its_added_biases(tmp_path):
    from diffusers import Transformer2DModel

    inputs = {"hidden_states": noise(1, 4, 4, 4)}
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "norm_num_groups": 2}
    model = as_if_calibrated(Transformer2DModel(in_channels=4, **sizes), inputs)
    before = model(**inputs).sample
    dyt.fold(model, inputs).save_pretrained(tmp_path)
    assert "transformer_blocks.0.attn1.to_q" in record_in(tmp_path)["added_biases"]
    torch.testing.assert_close(dyt.from_pretrained(tmp_path)(**inputs).sample, before)


@pytest.fixture
def folded(tmp_path):
    model = dyt.fold(as_if_calibrated(tiny_llama(num_hidden_layers=1)).bfloat16())
    model.save_pretrained(tmp_path)
    return model


def record_in(folder):
    return json.loads((folder / "config.json").read_text())["dyt"]


def test_a_fold_needs_version_3_and_its_added_biases_last_through_a_second_save(folded, tmp_path):
    readers = ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"]
    assert record_in(tmp_path)["version"] == 4
    assert record_in(tmp_path)["added_biases"] == [f"model.layers.0.{n}_proj" for n in readers]
    dyt.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    restored = dyt.from_pretrained(tmp_path / "again")
    torch.testing.assert_close(restored.state_dict(), folded.state_dict(), rtol=0, atol=0)

    dyt.fold(dyt.convert(tiny_llama(num_hidden_layers=1))).save_pretrained(tmp_path / "no-bias")
    assert record_in(tmp_path / "no-bias")["added_biases"] == []
    assert record_in(tmp_path / "no-bias")["folded"] == record_in(tmp_path / "again")["folded"]


def test_the_base_of_a_folded_model_loads_alone(folded, tmp_path):
    base = dyt.from_pretrained(tmp_path, model_class=transformers.LlamaModel)
    torch.testing.assert_close(base.state_dict(), folded.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("model_class", [None, transformers.LlamaModel])
def test_a_missing_bias_is_noticed(folded, tmp_path, model_class):
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.0.mlp.up_proj.bias"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"inconsistent.*up_proj\.bias"):
        dyt.from_pretrained(tmp_path, model_class=model_class)


def test_a_folded_layer_refuses_an_adapter_however_the_model_was_kept(tmp_path):
    peft = pytest.importorskip("peft")
    model = dyt.convert(tiny_llama(num_hidden_layers=1))
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    dyt.fold(model).save_pretrained(tmp_path / "model")
    kept = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for version in [*kept, dyt.from_pretrained(tmp_path / "model")]:
        with pytest.raises(ValueError, match="merge it, and then fold"):
            peft.PeftModel.from_pretrained(version, tmp_path / "adapter")
    with pytest.raises(ValueError, match="merge it, and then fold"):
        copy.deepcopy(model).load_adapter(str(tmp_path / "adapter"))
    assert dyt.fold(adapted.merge_and_unload()).model.layers[0].input_layernorm.weight is None
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"]))  # which no fold changed
