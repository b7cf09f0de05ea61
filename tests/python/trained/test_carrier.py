"""dyt.calibrate(method="carrier"): what it converts, how well, and what it refuses."""

import copy
import logging
import re

import pytest
import torch
from carrier_models import (
    POSITIONS,
    batches,
    converted,
    decoder_of,
    error,
    normalised,
    original,
    outputs,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dyt
from dyt.model.norms import find_norms
from dyt.tasks.choosing import task_for
from dyt.trained.fast_products import Algebra
from dyt.trained.fitting.calibration import Batches, Calibration

FAMILIES = ["gpt2", "llama", "neox", "gemma", "t5", "vit", "dinov2", "torch", "bert", "qwen3"]


class Blocks(nn.Module):
    """A pre-norm stream with no library behind it. `step` adds a block's output to it."""

    def __init__(self, step=lambda x, y: x + y, width=32):
        super().__init__()
        self.table, self.step = nn.Embedding(96, width), step
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width))
            for _ in range(2)
        )
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 96, bias=False)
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
    limit = {"t5": 0.12, "torch": 0.08, "qwen3": 0.08}.get(family, 0.05)
    assert error(model, family) < limit


def slopes_times_sigma(model, layers, wrong=0.0):
    """For each layer and token. `wrong` is added to each offset, in units of the first tanh."""
    decode, found = decoder_of(model), []
    first = model.model.layers[0].input_layernorm

    def see(layer, args):
        if layer is first:
            args[0].add_(wrong / layer.alpha)
        found.append(normalised(layer, args[0], decode).square().mean(-1).sqrt())

    for layer in layers:
        layer.register_forward_pre_hook(see)
    outputs(model, batches("llama", 1, seed=1)[0])
    return torch.stack(found)


def test_each_slope_is_one_over_the_tokens_sigma_in_a_gated_model():
    model = converted("llama")
    layers = [module for module in model.modules() if isinstance(module, dyt.DyT)]
    assert (slopes_times_sigma(model, layers) - 1).abs().mean() < 0.02


def test_probes_pull_a_wrong_offset_back():
    model = converted("llama")
    layers = [block.input_layernorm for block in model.model.layers] + [model.model.norm]
    first, second, last = (1 - slopes_times_sigma(model, layers, wrong=0.06)).mean((1, 2))
    assert first > 0.08
    assert 0 < last < second < first


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bert"])
def test_the_token_table_stays_as_it_is_and_tied(family):
    model, before = converted(family), original(family)
    table = model.get_input_embeddings().weight
    assert torch.equal(table, before.get_input_embeddings().weight)
    assert family == "bert" or model.get_output_embeddings().weight is table


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma", "bert"])
def test_with_ids_no_reduction_is_left(family):
    class Reductions(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.__name__
            if args and getattr(args[0], "shape", ())[-1:] == (64,):
                assert not re.match("mean|sum|var|std|.*norm", name)
            return func(*args, **(kwargs or {}))

    model, ids = converted(family), batches(family, 1)[0]["input_ids"]
    with Reductions():
        outputs(model, {"input_ids": ids})
    embedded = original(family).get_input_embeddings()(ids)
    with Reductions(), pytest.raises(AssertionError):
        outputs(model, {"inputs_embeds": embedded})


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
        (lambda: Blocks(lambda x, y: x + y[..., :1]), "the rewritten layers failed their check"),
        (lambda: Blocks(lambda x, y: y), "is no pre-norm"),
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


def test_auto_leaves_a_post_norm_model_ordinary():
    model = dyt.calibrate(original("bert"), batches("bert"))
    assert not [key for key in model.state_dict() if "dyt_" in key]


def test_an_interrupted_fit_goes_on_from_the_regressions_that_it_kept(monkeypatch):
    def fitted(memory, stop_at=None):
        def progress(done, _):
            if done == stop_at:
                raise KeyboardInterrupt

        model, (held_out, *data) = original("llama"), batches("llama")
        arguments = task_for(model), model, Batches(data[0], data, [held_out])
        Calibration(*arguments, progress=progress, memory=memory).run("carrier")
        return model.state_dict()

    whole, kept, solved, solve = fitted({}), {}, [], Algebra.solve
    with pytest.raises(KeyboardInterrupt):
        fitted(kept, stop_at=3)
    torch.testing.assert_close(fitted(kept), whole, rtol=0, atol=0)
    monkeypatch.setattr(Algebra, "solve", lambda *given: solved.append(1) or solve(*given))
    torch.testing.assert_close(fitted(kept), whole, rtol=0, atol=0)
    assert not solved


def test_auto_takes_the_curve_where_that_is_closer(caplog):
    torch.manual_seed(0)
    model = Blocks(width=4).eval()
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


def test_a_nan_that_only_the_rewritten_model_gives_is_refused():
    def step(x, y):
        is_rewritten = not isinstance(model.norm, nn.RMSNorm)
        return x + y * torch.nan if is_rewritten else x + y

    model = Blocks(step)
    with pytest.raises(ValueError, match=r"failed their check: .* off by inf"):
        dyt.calibrate(model, batches("gpt2", 2), method="carrier")
