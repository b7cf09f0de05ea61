"""The oracles are transformers' own losses, scipy's plain functions, and counting by hand."""

import copy
import json
import math
import sys

import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from trained_models import build

import dyt


class Fixed(nn.Module):
    """Gives the rows of `values` that a batch asks for."""

    def __init__(self, values, key="logits"):
        super().__init__()
        self.values, self.key = torch.as_tensor(values).float(), key

    def forward(self, rows):
        return {self.key: self.values[rows]}


def rows(count, size=7):
    return [{"rows": part} for part in torch.arange(count).split(size)]


def disturbed(model):
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@settings(max_examples=10)
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=10, max_size=40))
def test_accuracy_is_the_share_of_hits_and_lies_in_its_interval(examples):
    ours, theirs, labels = torch.tensor(examples).T
    model, original = (Fixed(nn.functional.one_hot(choices, 3)) for choices in (ours, theirs))
    result = dyt.evaluate(model, original, rows(len(labels)), labels.split(7))
    figures = result["accuracy"]
    for side, choices in (("converted", ours), ("original", theirs)):
        assert figures[side] == pytest.approx((choices == labels).double().mean().item())
        low, high = figures[f"{side}_interval"]
        assert low - 1e-9 <= figures[side] <= high + 1e-9
        assert high - low > 0.05
    assert result["agreement"]["converted"] == pytest.approx((ours == theirs).double().mean())
    lost = ((theirs == labels) & (ours != labels)).nonzero().flatten().tolist()
    assert not lost or result.worst[0]["index"] in lost


def test_the_interval_of_a_difference_is_paired_and_as_wide_as_theory_says():
    labels = torch.arange(400) % 2
    theirs = torch.where(torch.arange(400) < 200, labels, 1 - labels)
    ours = torch.where(torch.arange(400) < 160, labels, 1 - labels)
    models = (Fixed(nn.functional.one_hot(choices)) for choices in (ours, theirs))
    batches = [batch | {"labels": labels[batch["rows"]]} for batch in rows(400, 100)]
    result = dyt.evaluate(*models, batches)
    margin = 1.96 * math.sqrt(0.1 * 0.9 / 400)
    wanted = pytest.approx([-0.1 - margin, -0.1 + margin], abs=0.005)
    assert result["accuracy"]["difference_interval"] == wanted
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert "accuracy" in str(result).splitlines()[1]


def test_pairs_of_embeddings_and_single_scores_give_spearmans_correlation():
    theirs, scores = torch.randn(60, 8), torch.randint(0, 5, [30]).float()
    ours = theirs + torch.randn(60, 8)
    models = [Fixed(values, "sentence_embedding") for values in (ours, theirs)]
    pairs = dyt.evaluate(*models, rows(60), scores)
    cosines = [torch.cosine_similarity(values[::2], values[1::2]) for values in (ours, theirs)]
    single = dyt.evaluate(*(Fixed(c[:, None]) for c in cosines), rows(30), scores.tolist())
    for result in (pairs, single):
        found = [result["spearman"][side] for side in ("converted", "original")]
        assert found == pytest.approx([scipy.stats.spearmanr(c, scores)[0] for c in cosines])
        assert result.worst[0]["index"] == (cosines[0] - cosines[1]).abs().argmax()
    mean = torch.cosine_similarity(ours, theirs).mean()
    assert pairs["cosine"]["converted"] == pytest.approx(mean)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_perplexity_is_that_of_the_models_own_loss_without_the_padding(family):
    original = build(family)[0]
    model, ids = disturbed(original).train(), torch.randint(3, 32, [12, 9])
    mask = (torch.arange(9) < torch.randint(2, 10, [12, 1])).long()
    batch, labels = {"input_ids": ids, "attention_mask": mask}, ids.masked_fill(mask == 0, -100)
    if family == "t5":
        model.config.decoder_start_token_id = original.config.decoder_start_token_id = 0
        batch["labels"] = labels
    result = dyt.evaluate(model, original, [batch])
    assert model.training
    for side, each in (("original", original), ("converted", model.eval())):
        loss = each(**batch | {"labels": labels}).loss.item()
        assert result["perplexity"][side] == pytest.approx(math.exp(loss), rel=1e-4)


def test_a_taggers_accuracy_leaves_out_the_ignored_tokens():
    ours, theirs = (Fixed(nn.functional.one_hot(torch.tensor([t]))) for t in ([0, 1, 1], [0, 1, 0]))
    batch = {"rows": torch.tensor([0]), "labels": torch.tensor([[-100, 1, 0]])}
    figures = dyt.evaluate(ours, theirs, [batch])["accuracy"]
    assert (figures["original"], figures["converted"]) == (1, 0.5)
    assert figures["converted_interval"] is None


def test_word_errors_are_counted_over_all_words_whatever_their_case():
    class Words:
        def batch_decode(self, rows):
            return [" ".join(["", "RED", "SHIP"][i] for i in row) for row in rows]

    frames = ([[1, 1, 0], [0, 0, 0]], [[1, 2, 0], [2, 0, 0]])
    models = (Fixed(nn.functional.one_hot(torch.tensor(ids), 3)) for ids in frames)
    result = dyt.evaluate(*models, rows(2), ["Red ship.", "ship"], processor=Words())
    figures = result["word_error_rate"]
    assert (figures["original"], figures["converted"]) == (0, pytest.approx(2 / 3))


def test_a_model_that_overflows_has_no_figure_and_that_example_is_the_worst():
    theirs = torch.randn(12, 1, 4)
    ours = theirs.index_fill(0, torch.tensor(5), torch.nan)
    result = dyt.evaluate(*(Fixed(x, "last_hidden_state") for x in (ours, theirs)), rows(12))
    assert (result["cosine"]["converted"], result.worst[0]["index"]) == (None, 5)
    assert "undefined" in str(result)


@pytest.mark.parametrize(
    ("shape", "labels", "message"),
    [
        ((4, 3), [0, 1], "2 labels for 4 examples"),
        ((4, 3), [0, 1, 2, 3], "label 3 is none"),
        ((4, 3), [0, 1, -1, 0], "label -1 is none"),
        ((4, 3), [0, 0.5, 1, 1], "label 0.5 is none"),
        ((4, 3), [], "0 labels"),
        ((4, 1), ["a"] * 4, "numbers"),
        ((4, 1), [1] * 4, "labels that differ"),
        ((4, 5, 3), [1] * 4, "for each token"),
    ],
)
def test_labels_that_do_not_fit_are_an_error(shape, labels, message):
    model = Fixed(torch.randn(shape))
    with pytest.raises(ValueError, match=message):
        dyt.evaluate(model, model, rows(4), labels)


def test_the_interval_of_a_heavy_tailed_mean_seldom_ends_below_the_truth():
    # Each example's relative error is log-normal.
    truth, ours, students = 0.01 * math.exp(1.5**2 / 2), 0, 0
    for errors in 0.01 * (1.5 * torch.randn(40, 46)).exp():
        models = Fixed(1 + errors[:, None].expand(46, 2), "y"), Fixed(torch.ones(46, 2), "y")
        ours += (
            dyt.evaluate(*models, rows(46, 46))["relative_error"]["converted_interval"][1] < truth
        )
        students += errors.mean() + 2 * errors.std() / math.sqrt(46) < truth
    assert ours <= 2 < students


def test_it_needs_no_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.stats", None)
    model = Fixed(torch.arange(12)[:, None])
    assert dyt.evaluate(model, model, rows(12), range(12))["spearman"][
        "converted"
    ] == pytest.approx(1)
