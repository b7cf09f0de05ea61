"""What save_pretrained wrote comes back exactly, and never as a model with norms."""

import copy

import pytest
import torch
import transformers
from model_zoo import DECODER, first_tensor, tiny_llama, tokens
from model_zoo_signal import SIGNAL_MODELS
from model_zoo_text import TEXT_MODELS
from tokenizers import Tokenizer, models, pre_tokenizers

import dyt
from dyt.edits.replacement import make_dyt
from dyt.hub.updating import replace_norms
from dyt.model.norms import find_norms

ADVICE = r"load it with dyt\.from_pretrained"


def as_if_trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.rand_like(parameter)
    return model.eval()


def round_trip(model, folder, **options):
    model.save_pretrained(folder)
    return dyt.from_pretrained(folder, **options)


def assert_same(restored, model):
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(first_tensor(restored(tokens())), first_tensor(model(tokens())))


def test_the_head_the_tie_and_the_scale_come_back_from_shards_and_again_from_a_second_save(
    tmp_path,
):
    model = as_if_trained(dyt.convert(tiny_llama(tie_word_embeddings=True)))
    model.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    assert len(list(tmp_path.glob("first/*.safetensors"))) > 1
    restored = round_trip(dyt.from_pretrained(tmp_path / "first"), tmp_path / "second")
    assert_same(restored, model)
    assert restored.lm_head.weight is restored.model.embed_tokens.weight
    assert restored.model.norm.init_alpha == 0.1
    assert restored.model.norm.init_weight == model.model.norm.init_weight != 1
    with pytest.raises(ValueError, match=ADVICE):
        transformers.AutoModel.from_pretrained(tmp_path / "second")


@pytest.mark.parametrize("squash", ["erf", "hardtanh", "sigmoid", "isru"])
def test_any_squash_an_added_bias_and_a_kept_norm_come_back(squash, tmp_path):
    model = tiny_llama()
    for norm in find_norms(model)[:-1]:
        replace_norms(model, {norm.name: make_dyt(norm, alpha=1e-4, squash=squash, bias=True)})
    assert_same(round_trip(as_if_trained(model), tmp_path), model)


def test_a_shift_comes_back(tmp_path):
    model = tiny_llama()
    replace_norms(model, {"model.norm": dyt.DyT(32, init_shift=2.0)})
    restored = round_trip(as_if_trained(model), tmp_path)
    assert_same(restored, model)
    assert restored.model.norm.init_shift == 2


@pytest.mark.parametrize("alpha_dtype", [torch.bfloat16, torch.float32])
def test_a_bfloat16_model_comes_back_with_its_dyt_layers_in_their_own_dtype(alpha_dtype, tmp_path):
    model = dyt.convert(tiny_llama()).bfloat16()
    for layer in model.modules():
        if isinstance(layer, dyt.DyT):
            layer.to(alpha_dtype)
    restored = round_trip(as_if_trained(model), tmp_path)
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_options_reach_transformers(tmp_path):
    model = dyt.convert(tiny_llama())
    restored = round_trip(model, tmp_path, dtype=torch.float16, attn_implementation="eager")
    assert {parameter.dtype for parameter in restored.parameters()} == {torch.float16}
    assert restored.config._attn_implementation == "eager"


def test_generate_and_pipeline_work_on_the_restored_model(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model = dyt.convert(tiny_llama(eos_token_id=None)).eval()
    restored = round_trip(model, tmp_path)

    greedy = torch.tensor([[5, 9]])
    for _ in range(4):
        greedy = torch.cat([greedy, model(greedy).logits[:, -1:].argmax(-1)], 1)
    assert torch.equal(restored.generate(greedy[:, :2], max_new_tokens=4), greedy)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    write = transformers.pipeline("text-generation", model=restored, tokenizer=tokenizer)
    (result,) = write("w5 w9", max_new_tokens=4, do_sample=False, return_full_text=False)
    assert result["generated_text"].split() == [f"w{i}" for i in greedy[0, 2:]]


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "clip", "dit"])
def test_the_models_own_library_refuses_the_folder(name, tmp_path):
    specimen = (TEXT_MODELS | SIGNAL_MODELS)[name]
    model = dyt.convert(specimen.build(), specimen.example)
    model.save_pretrained(tmp_path)
    loaders = [type(model)]
    loaders += [] if name == "dit" else [transformers.AutoModel]
    loaders += [transformers.CLIPTextModel] if name == "clip" else []
    for loader in loaders:
        with pytest.raises(ValueError, match=ADVICE):
            loader.from_pretrained(tmp_path)


def test_a_baseline_built_from_the_same_config_is_not_marked(tmp_path):
    config = transformers.LlamaConfig(**DECODER)
    baseline, model = (transformers.LlamaForCausalLM(config).eval() for _ in range(2))
    dyt.convert(model)
    assert model.config is model.model.config is model.model.layers[0].self_attn.config
    baseline.save_pretrained(tmp_path)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), baseline)


@pytest.mark.parametrize("part", ["model", "model.layers.1"])
def test_converting_a_part_is_recorded_for_the_whole(part, tmp_path):
    model = tiny_llama().eval()
    dyt.convert(model.get_submodule(part))
    assert_same(round_trip(copy.deepcopy(model), tmp_path), model)
    with pytest.raises(ValueError, match=ADVICE):
        transformers.AutoModel.from_pretrained(tmp_path)


def test_the_base_of_a_converted_model_can_be_saved_alone(tmp_path):
    base = as_if_trained(dyt.convert(TEXT_MODELS["bert"].build())).bert
    base.pooler = transformers.BertModel(base.config).pooler  # which its class always builds
    assert_same(round_trip(base, tmp_path), base)


def test_another_head_can_be_put_on_the_converted_base(tmp_path):
    model = as_if_trained(dyt.convert(TEXT_MODELS["bert"].build()))
    head = transformers.BertForTokenClassification
    restored = round_trip(model, tmp_path, model_class=head, num_labels=7)
    assert restored(tokens()).logits.shape == (2, 6, 7)
    assert_same(restored.bert, model.bert)
