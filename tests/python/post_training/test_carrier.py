"""dyt.calibrate(method="carrier"): what it converts, how well, and what it refuses."""

import copy
import logging

import pytest
import torch
from carrier_models import POSITIONS, batches, converted, error, original, outputs
from torch import nn

import dyt
from dyt.analysis.norms import find_norms

FAMILIES = ["gpt2", "llama", "neox", "gemma", "t5", "vit", "dinov2", "torch"]


class Blocks(nn.Module):
    """A pre-norm stream with no library behind it. `step` adds a block's output to it."""

    def __init__(self, step=lambda x, y: x + y):
        super().__init__()
        self.table, self.step = nn.Embedding(96, 32), step
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
            for _ in range(2)
        )
        self.norm, self.head = nn.RMSNorm(32), nn.Linear(32, 96, bias=False)
        self.head.weight = self.table.weight

    def forward(self, input_ids):
        x = self.table(input_ids)
        for block in self.blocks:
            x = self.step(x, block(x))
        return self.head(self.norm(x))


def state_of(model):
    tensors = {name: (id(x), x.tolist()) for name, x in model.named_parameters()}
    hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
    return tensors, hooks, repr(model), str(getattr(model, "config", None)), model.training


@pytest.mark.parametrize("family", FAMILIES)
def test_no_norm_is_left_and_the_output_is_nearly_the_originals(family):
    model = converted(family)
    assert not find_norms(model, batches(family, 1)[0])
    # Curves leave 0.15 for T5, 0.55 for ViT, and 0.25 or more for the others.
    limit = {"t5": 0.12, "vit": 0.25, "dinov2": 0.12, "torch": 0.08}.get(family, 0.05)
    assert error(model, family) < limit


def test_each_slope_is_one_over_the_tokens_sigma_in_a_gated_model():
    model, batch, slopes = converted("llama"), batches("llama", 1, seed=1)[0], []
    decode = model.model.layers[0].input_layernorm.dyt_basis.decode
    for layer in [m for m in model.modules() if isinstance(m, dyt.DyT)][:-1]:
        layer.register_forward_hook(lambda _, x, y: slopes.append((y @ decode.T).square().mean(-1)))
    outputs(model, batch)
    assert (torch.stack(slopes).sqrt() - 1).abs().mean() < 0.02


def test_measuring_neurons_pull_a_wrong_offset_back():
    model, batch, sizes = converted("llama"), batches("llama", 1, seed=1)[0], []
    first = model.model.layers[0].input_layernorm
    wrong = 0.05 / first.alpha.detach() * first.dyt_basis.direction
    model.model.embed_tokens.weight.data += wrong
    for layer in (first, model.model.layers[1].input_layernorm):
        layer.register_forward_hook(lambda _, x, y: sizes.append(y @ first.dyt_basis.decode.T))
    outputs(model, batch)
    at_first, at_last = (float(1 - y.square().mean().sqrt()) for y in sizes)
    assert at_first > 0.08
    assert abs(at_last) < at_first / 3


def test_positions_beyond_the_batches_and_a_lone_token_work():
    for length in (1, POSITIONS):
        assert error(converted("gpt2"), "gpt2", batches("gpt2", 1, 1, length)[0]) < 0.06


def test_what_is_under_the_padding_does_not_change_the_result():
    def fitted(filler):
        padded = batches("gpt2")
        for batch in padded:
            batch["attention_mask"] = (torch.arange(24) < torch.arange(9, 25)[:, None]).long()
            batch["input_ids"][batch["attention_mask"] == 0] = filler
        return error(dyt.calibrate(original("gpt2"), padded, method="carrier"), "gpt2")

    assert max(fitted(0), fitted(7)) < 0.05


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_cache_and_left_padding_give_the_same_logits(family):
    model, ids = converted(family), batches(family, 1, seed=1)[0]["input_ids"][:2, :6]
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    written = model.generate(ids, attention_mask=mask, min_new_tokens=4, **options)
    whole = outputs(model, {"input_ids": written.sequences[:1, 2:-1]})[0, -4:]
    torch.testing.assert_close(torch.stack(written.logits)[:, 0], whole, atol=0.15, rtol=0)


def test_a_factor_on_each_block_is_followed():
    model = Blocks(lambda x, y: x + y / 2).eval()
    before, batch = copy.deepcopy(model), batches("gpt2", 1, seed=1)[0]
    dyt.calibrate(model, batches("gpt2"), method="carrier")
    assert torch.cosine_similarity(outputs(model, batch), outputs(before, batch), -1).mean() > 0.98


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Blocks(lambda x, y: x + y.relu()), "`relu` in the model writes to the stream"),
        (lambda: Blocks(lambda x, y: 2 * x + y), "scales, transposes or forks the stream"),
        (lambda: Blocks(lambda x, y: (x.max(), x + y)[1]), "`max` in the model reads"),
        (lambda: Blocks(lambda x, y: x + y[..., :1]), "the exact change of basis failed"),
        (lambda: original("bert"), "is no pre-norm"),
        (lambda: original("qwen3"), "q_norm is no pre-norm.*`keep`"),
    ],
)
def test_a_model_that_cannot_be_rewritten_is_named_and_unchanged(build, reason):
    model = build()
    before = state_of(model)
    with pytest.raises(ValueError, match=reason):
        dyt.calibrate(model, batches("gpt2", 2), method="carrier")
    assert state_of(model) == before


def test_norms_off_the_stream_can_be_kept():
    model = dyt.calibrate(original("qwen3"), batches("qwen3"), method="carrier", keep="query_key")
    assert {norm.role for norm in find_norms(model)} == {"query_key"}
    assert error(model, "qwen3") < 0.25


def test_an_interrupted_fit_leaves_the_model_as_it_was():
    def interrupt(done, total):
        if done == total - 1:
            raise KeyboardInterrupt

    model = original("llama").train()
    before = state_of(model)
    with pytest.raises(KeyboardInterrupt):
        dyt.calibrate(model, batches("llama", 2), method="carrier", progress=interrupt)
    assert state_of(model) == before
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_auto_takes_the_carrier_where_it_is_closer():
    steps = []
    model = dyt.calibrate(original("gpt2"), batches("gpt2"), progress=lambda *n: steps.append(n))
    assert error(model, "gpt2") == error(converted("gpt2"), "gpt2")
    assert steps == [(done, 5) for done in range(1, 6)]


def test_auto_takes_the_curve_where_that_is_closer(caplog):
    model = Blocks().eval()
    with torch.no_grad():  # Every token has the same scale, and no direction can be spared.
        model.table.weight.div_(model.table.weight.norm(dim=1, keepdim=True) / 100)
    curve = dyt.calibrate(copy.deepcopy(model), batches("gpt2"), method="curve")
    with caplog.at_level(logging.INFO, "dyt"):
        dyt.calibrate(model, batches("gpt2"))
    assert "the carrier's held-out error" in caplog.text
    torch.testing.assert_close(model.state_dict(), curve.state_dict())


@pytest.mark.parametrize(
    "options", [{"method": "best"}, {"dtype": torch.int8}, {"method": "carrier", "squash": "erf"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        dyt.calibrate(Blocks(), batches("gpt2", 1), **options)
