"""The embedding scale outlives whatever replaces, wraps or quantises its table."""

import copy
import pickle

import peft
import pytest
import torch
from model_zoo import DECODER, TEXT, from_transformers, tokens
from model_zoo_text import SEQ2SEQ, T5_SIZES
from plain_models import PlainModel
from torch import nn
from torch.ao import quantization

import dyt

FAMILIES = {
    "llama": ("LlamaForCausalLM", DECODER),
    "llama-tied": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", TEXT),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ),
    "marian": ("MarianMTModel", SEQ2SEQ | {"decoder_vocab_size": 64}),
    "t5": ("T5ForConditionalGeneration", T5_SIZES | {"initializer_factor": 0.3}),
}
IDS = tokens()
FEW = IDS % 12
QUANTISED = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}


def as_if_trained(model):
    """Each scale gets a value of its own."""
    for name, parameter in model.named_parameters():
        if "dyt_scale" in name and parameter.requires_grad:
            parameter.data *= torch.empty(1).uniform_(0.3, 0.8)
        elif "lora_" in name or "_delta" in name or "modules_to_save" in name:
            parameter.data += 0.02 * torch.randn_like(parameter)
    return model.eval()


def build(family):
    name, settings = FAMILIES[family]
    return from_transformers(name, **settings)


@pytest.fixture(scope="module", params=FAMILIES)
def original(request):
    torch.manual_seed(0)
    model = as_if_trained(dyt.convert(build(request.param)))
    assert any("dyt_scale" in key for key in model.state_dict())
    return model


@pytest.fixture
def model(original):
    return copy.deepcopy(original)


@pytest.fixture
def plain():
    return as_if_trained(dyt.convert(PlainModel(), {"input_ids": FEW}))


def logits(model, **inputs):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(**(inputs or {"input_ids": IDS}), **decoder).logits[..., :64]


def assert_gives(model, expected, folder=None):
    torch.testing.assert_close(logits(model), expected)
    embeddings = model.get_input_embeddings()(IDS)
    torch.testing.assert_close(logits(model, inputs_embeds=embeddings), expected)
    if folder is not None:
        model.save_pretrained(folder)
        assert_gives(dyt.from_pretrained(folder), expected)


def equal_table(table):
    return nn.Embedding.from_pretrained(table.weight.detach().clone(), freeze=False)


def test_a_larger_vocabulary_and_a_new_table_change_no_logit_and_no_key(model, tmp_path):
    expected, keys = logits(model), set(model.state_dict())
    assert_gives(model, expected)
    model.resize_token_embeddings(70, mean_resizing=False)
    assert_gives(model, expected, tmp_path / "resized")
    model.set_input_embeddings(equal_table(model.get_input_embeddings()))
    model.tie_weights()
    assert_gives(model, expected, tmp_path / "replaced")
    assert set(model.state_dict()) == keys
    logits(model).sum().backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "dyt_scale" in name)


def test_a_wrapper_of_your_own_round_the_table_changes_no_logit(model):
    expected = logits(model)
    model.set_input_embeddings(nn.Sequential(model.get_input_embeddings()))
    assert_gives(model, expected)


def test_a_table_that_was_shared_before_the_conversion_can_be_saved(tmp_path):
    model = build("bart")
    model.resize_token_embeddings(70, mean_resizing=False)
    assert model.model.encoder.embed_tokens is model.model.decoder.embed_tokens
    as_if_trained(dyt.convert(model))
    assert_gives(model, logits(model), tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied weights
@pytest.mark.parametrize("method", ["target_modules", "trainable_token_indices", "modules_to_save"])
def test_an_adapter_on_the_table_starts_neutral_and_merges_or_unloads_exactly(
    model, method, tmp_path
):
    expected = logits(model)
    table = "wte" if hasattr(model, "transformer") else "embed_tokens"
    options = {"target_modules": ["c_proj", "q_proj", "q"]}
    options[method] = [int(IDS[0, 0])] if method == "trainable_token_indices" else [table]
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, **options)).eval()
    assert_gives(tuned, expected)
    assert_gives(copy.deepcopy(tuned).unload(), expected)

    if method == "target_modules" and model.config.tie_word_embeddings:
        return  # Merging changes the tied head, in a model with norms too.
    trained = logits(as_if_trained(tuned))
    assert not torch.allclose(trained, expected, atol=1e-3)
    merged = tuned.merge_and_unload()
    torch.testing.assert_close(logits(merged), trained)
    # A trained copy no longer equals the `shared` table of an encoder-decoder, with norms too.
    if method != "modules_to_save" or not model.config.is_encoder_decoder:
        assert_gives(merged, trained, tmp_path)


def test_lora_rows_are_scaled_also_where_the_table_has_a_factor_of_its_own():
    model = as_if_trained(dyt.convert(build("bart")))
    scale = model.model.encoder.embed_tokens.dyt_scale.scale
    as_if_trained(peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens"])))
    table = model.model.encoder.embed_tokens
    rows = table.weight + table.get_delta_weight("default")
    torch.testing.assert_close(table(IDS), scale * rows[IDS])


def test_quantised_tables_keep_their_scales_also_through_a_state_dict(model):
    expected = logits(model)
    small, other = (quantization.quantize_dynamic(model, QUANTISED) for _ in range(2))
    other.load_state_dict(small.state_dict())
    for quantised in small, other:
        assert (logits(quantised) - expected).norm() < 0.02 * expected.norm()


def test_a_trained_scale_loads_into_a_quantised_table(plain):
    small = quantization.quantize_dynamic(plain, QUANTISED)
    fresh = quantization.quantize_dynamic(dyt.convert(PlainModel(), {"input_ids": FEW}), QUANTISED)
    fresh.load_state_dict(small.state_dict())
    assert torch.equal(fresh(FEW), small(FEW))


def delete_then_assign(model, table):
    del model.tokens
    model.tokens = table


@pytest.mark.parametrize(
    "put",
    [
        lambda model, table: setattr(model, "tokens", table),
        lambda model, table: model.set_submodule("tokens", table),
        lambda model, table: model._modules.update(tokens=table),
        lambda model, table: setattr(model, "tokens", nn.Sequential(table, nn.Dropout(0))),
        lambda model, table: setattr(model, "tokens", nn.Sequential(model.tokens)),
        lambda model, table: setattr(model, "tokens", copy.deepcopy(model.tokens)),
        delete_then_assign,
    ],
    ids=["assigned", "by name", "directly", "in a stack", "wrapped", "copied", "after del"],
)
def test_a_copy_of_your_own_model_keeps_its_scale_however_the_table_is_put_in(plain, put):
    expected = plain(FEW)
    for model in copy.deepcopy(plain), pickle.loads(pickle.dumps(plain)):
        put(model, equal_table(model.tokens))
        model.load_state_dict(model.state_dict())
        assert torch.equal(model(FEW), expected)
        assert sum("dyt_scale" in key for key in model.state_dict()) == 2
        nn.init.zeros_(model.positions.dyt_scale.scale)
    assert torch.equal(plain(FEW), expected)


def test_a_removed_table_leaves_its_scale_to_no_other_layer(plain):
    plain.tokens = nn.Identity()
    assert torch.equal(plain.tokens(FEW.float()), FEW.float())
    stack = nn.Sequential(nn.Embedding(12, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    dyt.convert(stack, {"input": FEW}, recipe="llm")
    x = stack[0](FEW)
    expected = stack(FEW)
    del stack[0]
    assert torch.equal(stack(x), expected)


def test_a_model_with_a_new_table_compiles_whole_and_exports(plain):
    expected = plain(FEW)
    plain.tokens = equal_table(plain.tokens)
    torch.testing.assert_close(torch.compile(plain, fullgraph=True, backend="eager")(FEW), expected)
    torch.testing.assert_close(torch.export.export(plain, (FEW,)).module()(FEW), expected)


def test_a_model_that_was_never_converted_is_left_alone(plain):
    model = PlainModel()
    model.tokens = table = equal_table(plain.tokens)
    assert model.tokens is table
    assert torch.equal(table(FEW), table.weight[FEW])
    assert vars(model).keys() == vars(PlainModel()).keys()
