"""Starting values, the embedding scale, and the warnings of known failures."""

import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_zoo import TEXT, from_transformers, noise, tiny_llama, tokens
from model_zoo_signal import SIGNAL_MODELS, torch_encoder
from model_zoo_text import TEXT_MODELS
from torch import nn

import dyt


def wide_llama(width=4096, depth=2):
    with torch.device("meta"):
        return from_transformers("LlamaForCausalLM", hidden_size=width, num_hidden_layers=depth)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("llm", (0.8, 0.2, 0.2)),
        ("llm-low-attention", (0.2, 1.0, 0.2)),
        ("vision", (0.5, 0.5, 0.5)),
    ],
)
def test_each_recipe_has_its_stated_values_for_a_7b_llama(recipe, expected):
    roles = ("attention", "feed_forward", "final")
    assert tuple(dyt.init_alpha(role, 4096, recipe) for role in roles) == expected
    plan = dyt.plan(wide_llama(), recipe=recipe)
    stated = zip(roles, expected, [1, 1, 1], strict=True)
    assert {(row.role, row.alpha, row.weight) for row in plan} == set(stated)
    assert plan.embedding_scales == ({} if recipe == "vision" else {"model.embed_tokens": 64})


@given(st.integers(2048, 4096))
def test_llm_interpolates_between_published_widths(width):
    assert dyt.init_alpha("final", width) == pytest.approx(0.5 - 0.3 * math.log2(width / 2048))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("attn", 64), ValueError, "role must be one of .*'attention'"),
        (("final", 0), ValueError, "width must be positive"),
        (("final", 64.5), TypeError, "width must be an int"),
        (("final", 64, "big"), ValueError, "recipe must be one of"),
    ],
)
def test_init_alpha_names_a_bad_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        dyt.init_alpha(*arguments)


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("gpt2", ["is"]),
        ("bert", ["is"]),
        ("vit", ["is not"]),
        ("wav2vec2", ["is not"]),
        ("dit", ["is not"]),
        ("clip", ["is", "is not"]),
        ("whisper", ["is", "is not"]),
    ],
)
def test_auto_chooses_by_what_the_model_reads_and_says_so(name, choices):
    specimen = (TEXT_MODELS | SIGNAL_MODELS)[name]
    plan = dyt.plan(specimen.build(), specimen.example)
    assert plan.recipe == "auto"
    assert re.findall("the input (is|is not) a sequence of tokens", str(plan)) == choices


@pytest.mark.parametrize("options", [{}, {"recipe": "llm"}, {"recipe": "llm-low-attention"}])
@pytest.mark.parametrize("name", ["gpt2", "vit", "clip"])
def test_the_recipe_that_a_plan_prints_gives_that_plan(name, options):
    model = (TEXT_MODELS | SIGNAL_MODELS)[name].build()
    printed = str(dyt.plan(model, **options))
    [recipe] = re.findall(r"Recipe: (.*)\.", printed)
    assert str(dyt.plan(model, recipe=recipe)) == printed


def stream_starts(model):
    """What the first block of each stack is handed."""
    seen = []
    for blocks in (m for m in model.modules() if isinstance(m, nn.ModuleList)):
        blocks[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].std().item()))
    extra = {"decoder_input_ids": tokens()} if model.config.is_encoder_decoder else {}
    model(tokens(), **extra)
    return seen


@pytest.mark.parametrize("recipe", ["auto", "llm"])
@pytest.mark.parametrize(("name", "role"), [("qwen3", "query_key"), ("olmo2", "branch_output")])
def test_norms_off_the_stream_bring_no_embedding_scale(name, role, recipe):
    model, wanted = TEXT_MODELS[name].build(), stream_starts(TEXT_MODELS[name].build())
    dyt.convert(model, tokens(), recipe, include=role, exclude=lambda norm: norm.role != role)
    assert any(isinstance(module, dyt.DyT) for module in model.modules())
    assert stream_starts(model) == wanted
    assert stream_starts(dyt.restart(model, tokens(), recipe)) == wanted


def test_the_scale_comes_with_the_first_norm_on_the_stream_and_only_once():
    model, [before] = TEXT_MODELS["qwen3"].build(), stream_starts(TEXT_MODELS["qwen3"].build())
    dyt.convert(
        model, recipe="llm", include="query_key", exclude=["attention", "feed_forward", "final"]
    )
    dyt.convert(model, recipe="llm", exclude="final")
    assert not dyt.plan(model, recipe="llm").embedding_scales
    assert stream_starts(model) == [pytest.approx(before * 32**0.5)]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("kept", "other"), [("encoder", "decoder"), ("decoder", "encoder")])
def test_a_stack_that_keeps_its_norms_keeps_its_embeddings(kept, other, attention):
    model = TEXT_MODELS["mbart"].build()
    model.set_attn_implementation(attention)
    scaled = dyt.plan(model, exclude=f"*.{kept}").embedding_scales
    assert {name.split(".")[1] for name in scaled} == {other}


def test_each_tower_of_clip_gets_its_own_recipe():
    plan = dyt.plan(SIGNAL_MODELS["clip"].build())
    weights = {row.name.split(".")[0]: row.weight for row in plan if row.role == "attention"}
    assert weights == {"vision_model": pytest.approx(8 * 0.5**0.75), "text_model": 10}
    assert all(name.startswith("text_model") for name in plan.embedding_scales)


def test_the_embedding_scale_is_learned_and_leaves_tied_logits_alone():
    model = dyt.convert(tiny_llama(tie_word_embeddings=True), recipe="llm")
    table = model.get_input_embeddings().weight
    assert model.lm_head.weight is table
    output = model(tokens(), labels=tokens(), output_hidden_states=True)
    torch.testing.assert_close(output.hidden_states[0], table[tokens()] * math.sqrt(32))
    torch.testing.assert_close(output.logits, output.hidden_states[-1] @ table.T)
    output.loss.backward()
    assert model.model.embed_tokens.dyt_scale.scale.grad.any()


def test_the_scale_survives_a_larger_vocabulary():
    model = dyt.convert(tiny_llama(), recipe="llm")
    table = model.resize_token_embeddings(70, mean_resizing=False)
    torch.testing.assert_close(table(tokens()), table.weight[tokens()] * math.sqrt(32))


def test_learned_positions_are_scaled_with_the_tokens_and_sinusoids_are_not():
    gpt2 = dyt.plan(TEXT_MODELS["gpt2"].build(), recipe="llm").embedding_scales
    assert gpt2 == dict.fromkeys(["transformer.wte", "transformer.wpe"], math.sqrt(32))
    pegasus = dyt.plan(TEXT_MODELS["pegasus"].build(), recipe="llm").embedding_scales
    assert set(pegasus) == {"model.encoder.embed_tokens", "model.decoder.embed_tokens"}


def test_gemma_gets_no_second_scale():
    plan = dyt.plan(TEXT_MODELS["gemma"].build(), recipe="llm")
    assert plan.embedding_scales == {}
    assert "scales its own embeddings" in str(plan)


def test_embeddings_that_start_at_rms_1_are_not_blown_up_silently():
    assert dyt.plan(TEXT_MODELS["t5"].build()).embedding_scales == {
        "encoder.embed_tokens": 1,
        "decoder.embed_tokens": 1,
    }
    with pytest.warns(UserWarning, match="scaled embeddings have rms"):
        dyt.convert(TEXT_MODELS["t5"].build(), recipe="llm")


@pytest.mark.filterwarnings("ignore:one global alpha")
@pytest.mark.parametrize("recipe", ["auto", "llm", "llm-low-attention", "vision"])
def test_twelve_post_norm_blocks_keep_the_signal_and_its_gradient_alive(recipe):
    torch.manual_seed(0)
    model = from_transformers("BertModel", **TEXT | {"num_hidden_layers": 12}).eval()
    states = dyt.convert(model, recipe=recipe)(tokens(), output_hidden_states=True).hidden_states
    assert 0.25 < states[-1].std() / states[0].std() < 2
    (gradient,) = torch.autograd.grad(states[-1].sum(), states[0])
    assert 0.2 < gradient.mean() < 2


def test_an_alpha_that_would_kill_a_post_norm_stack_gets_a_warning():
    with pytest.warns(UserWarning, match="24 post-norm layers multiply the signal by 6e-08"):
        dyt.convert(torch_encoder(depth=12), alpha=0.5)


@pytest.mark.parametrize("arguments", [{"alpha": 0.5}, {"recipe": "vision"}])
def test_one_global_alpha_gets_a_warning_on_a_language_model_only(arguments):
    with pytest.warns(UserWarning, match="one global alpha_0"):
        dyt.convert(tiny_llama(), **arguments)
    assert dyt.plan(SIGNAL_MODELS["vit"].build(), **arguments).warnings == ()


class OwnLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.up = nn.Embedding(64, 8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.a, self.b, self.c = nn.LayerNorm(8), nn.LayerNorm(8), nn.LayerNorm(8)

    def forward(self, ids):
        x = self.table(ids)
        q, k, v = self.mix(self.b(x)).chunk(3, -1)
        x += (q @ k.mT).softmax(-1) @ v
        return self.a(x + self.up(self.c(x)).relu())


def test_a_model_of_the_users_own_is_asked_for_an_example_when_roles_matter():
    model = OwnLanguageModel()
    for recipe in "auto", "llm":
        with pytest.raises(ValueError, match="pass example_inputs"):
            dyt.convert(model, recipe=recipe)
    roles = [(row.name, row.role) for row in dyt.plan(model, {"ids": tokens()})]
    assert roles == [("b", "attention"), ("c", "feed_forward"), ("a", "final")]
    assert "pass example_inputs" in dyt.plan(model, recipe="vision").warnings[0]


@pytest.mark.filterwarnings("error")
def test_a_few_norms_outside_a_language_model_need_no_example():
    model = dyt.convert(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    torch.testing.assert_close(model[1](noise(2, 4)), 4 * torch.tanh(noise(2, 4) / 4))
