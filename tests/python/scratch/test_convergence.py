"""A short training run on made-up text, whose entropy is known."""

import math

import pytest
import timm
import torch
from model_zoo import from_transformers

import dyt

WORDS, STEPS, RATE = 48, 70, 1.2e-2
NARROW = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 4}
# A few words are far more common than the rest, as in real text. That drives the collapse.
FREQUENCIES = torch.softmax(-torch.arange(1.0, WORDS + 1).log(), 0)
ENTROPY = float(-(FREQUENCIES * FREQUENCIES.log()).sum())


def text(random, batch):
    """Each word is followed by its twin. A model that has learned that has half the entropy."""
    words = torch.multinomial(FREQUENCIES.expand(batch, -1), 16, replacement=True, generator=random)
    return torch.stack([words, words + WORDS], dim=-1).flatten(1)


def train(class_name, recipe, rate=RATE, steps=STEPS, batch=8, sizes=NARROW):
    model = dyt.convert(from_transformers(class_name, vocab_size=256, **sizes), recipe=recipe)
    optimizer = torch.optim.AdamW(dyt.param_groups(model, 0.05), rate, fused=True)
    random, losses = torch.Generator().manual_seed(0), []
    with dyt.Monitor(model.train()) as monitor:
        for _ in range(steps):
            ids = text(random, batch)
            loss = model(ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return sum(losses[-10:]) / 10, list(monitor.metrics().values())[-1]


@pytest.mark.filterwarnings("error:training is collapsing")
@pytest.mark.parametrize("class_name", ["LlamaForCausalLM", "OlmoForCausalLM"])
def test_auto_learns_the_text_with_or_without_weights_in_the_norms(class_name):
    loss, saturated = train(class_name, "auto")
    assert loss < ENTROPY / 2 + 0.25
    assert saturated < 0.1


@pytest.mark.filterwarnings("ignore:training is collapsing")
def test_auto_trains_a_wide_model_with_tied_embeddings_where_the_published_start_collapses():
    sizes = {"n_embd": 1024, "n_inner": 256, "n_layer": 1, "n_head": 8, "n_positions": 32}
    sizes |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    for recipe, collapses in ("auto", False), ("llm", True):
        torch.manual_seed(0)
        loss, saturated = train("GPT2LMHeadModel", recipe, 4e-3, 60, 2, sizes)
        assert (loss > ENTROPY, saturated > 0.1) == (collapses, collapses)


@pytest.mark.filterwarnings("error:training is collapsing")
def test_auto_trains_a_deep_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 88, "num_hidden_layers": 12}
    sizes["num_attention_heads"] = 2
    loss, saturated = train("LlamaForCausalLM", "auto", RATE, 30, 4, sizes)
    assert loss < ENTROPY
    assert saturated < 0.1


def test_a_deep_and_narrow_vit_survives_its_first_steps():
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(28, 7, 1, 10, embed_dim=128, depth=12, num_heads=2)
    pictures, labels = torch.randn(8, 1, 28, 28) + 0.5, torch.arange(8)
    optimizer = torch.optim.AdamW(dyt.convert(model, pictures).parameters(), 1e-3)
    for _ in range(4):
        loss = torch.nn.functional.cross_entropy(model(pictures), labels)
        assert loss < 2 * math.log(10)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_the_same_run_saturates_from_the_published_start():
    with pytest.warns(RuntimeWarning, match="training is collapsing"):
        _, saturated = train("LlamaForCausalLM", "llm")
    assert saturated > 0.5
