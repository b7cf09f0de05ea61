"""No verdict says more than its examples can bear, and a poor one is status 3."""

from pathlib import Path

import pytest
import torch
import transformers
from task_models import (
    TOKENS,
    bert,
    both_saved,
    classifier,
    encoded,
    gpt2,
    pictures,
    report,
    table,
    texts,
    with_curves,
)
from trained_models import command, converted, save, sentences

pytestmark = pytest.mark.filterwarnings("ignore")

TEXTS = texts(200)
TAGS = ["O", "B-PER", "I-PER"]
RELEASE = Path(__file__).parents[1] / "hub/release-158125f"


@pytest.fixture
def data(tmp_path):
    return table(tmp_path / "data.jsonl", text=TEXTS)


@torch.no_grad()
def twin_of(original):
    """Makes one norm idle, and replaces it, so that the two models are as good as equal."""
    if isinstance(original, transformers.GPT2LMHeadModel):
        original.transformer.h[0].ln_2.weight.zero_()
        return with_curves(original, encoded(TEXTS[:8]), keep=["*.ln_1", "*.ln_f"])
    original.base_model.encoder.layer[0].output.dense.weight.zero_()
    model = with_curves(original, encoded(TEXTS[:8]), keep=["*embeddings.*", "*.attention.*"])
    layer = model.base_model.encoder.layer[0].output.LayerNorm
    layer.alpha.fill_(0.01), layer.weight.fill_(100), layer.bias.zero_()
    return model


def with_twin(folder, original):
    return ["eval", *both_saved(folder, twin_of(original), original)]


def test_a_tagger_is_undecided_on_built_in_text_and_close_on_its_own(tmp_path, data):
    arguments = with_twin(tmp_path, bert("ForTokenClassification", TAGS))
    result = command(*arguments)
    assert result.exit_code == 0
    assert "The verdict is undecided: built-in text does not exercise" in result.stdout
    assert "To settle it, pass --data" in result.stdout
    assert report(*arguments, *data)["verdict"] == "close"


def test_texts_in_which_the_original_finds_no_entity_give_no_verdict(tmp_path, data):
    original = bert("ForTokenClassification", TAGS)
    original.classifier.bias.data[0] = 20
    found = report(*with_twin(tmp_path, original), *data)
    assert (found["agreement"]["converted"], found["verdict"]) == (1, "undecided")
    assert "same answer" in found["reason"]


def test_a_tagger_that_loses_its_few_entities_is_poor_though_most_tags_agree(tmp_path, data):
    original = bert("ForTokenClassification", TAGS)
    model = twin_of(original)
    batch = encoded(TEXTS)
    logits = original(**batch).logits[batch["input_ids"] > 5].detach()
    margins = logits[:, 1:].amax(dim=1) - logits[:, 0]
    original.classifier.bias.data[0] += margins.quantile(0.94)
    model.classifier.bias.data[0] += margins.quantile(0.99)
    found = report("eval", *both_saved(tmp_path, model, original), *data)
    assert found["agreement"]["converted"] > 0.9
    assert (found["verdict"], found["reason"][:22]) == ("poor", "the F1 of the entities")


def test_a_head_that_dyt_does_not_know_is_never_praised(tmp_path, data):
    found = report(*with_twin(tmp_path, bert("ForNextSentencePrediction")), *data)
    assert found["divergence"]["converted"] < 1e-4
    assert found["verdict"] == "undecided"
    assert "no measure for what a BertForNextSentencePrediction" in found["reason"]


def test_a_verdict_needs_30_examples(tmp_path, data):
    arguments = [*with_twin(tmp_path, bert()), *data, "--examples"]
    assert [report(*arguments, count)["verdict"] for count in (29, 30)] == ["undecided", "close"]


def test_a_third_of_the_pictures_is_held_out(tmp_path):
    pictures(tmp_path / "data", 140)
    options = ["--steps", 0, "--method", "curve", "--data", tmp_path / "data"]
    _, record = converted(save("vit", tmp_path / "vit"), tmp_path / "out", *options)
    assert record["quality"]["calibrated"]["examples"] == 46


def test_a_reranker_with_one_score_for_all_is_poor_however_small_its_error(tmp_path):
    others = texts(200, seed=1)
    original = classifier(["score"], TEXTS, others, sentence_transformers={})
    original.classifier.bias.data -= 50
    model = twin_of(original)
    model.classifier.weight.data.zero_(), model.classifier.bias.data.fill_(-50)
    data = table(tmp_path / "data.jsonl", query=TEXTS, passage=others)
    found = report("eval", *both_saved(tmp_path, model, original), *data)
    assert found["relative_error"]["converted"] < 0.05
    assert (found["verdict"], found["reason"][:20]) == ("poor", "the rank correlation")


def test_nan_on_padded_input_alone_is_poor(tmp_path):
    # No text has this token, and the model cannot write it.
    settings = {"vocab_size": len(TOKENS) + 1, "pad_token_id": len(TOKENS)}
    original = gpt2(**settings, tie_word_embeddings=False)
    arguments = with_twin(tmp_path, original)
    assert report(*arguments, "--examples", 40)["verdict"] == "close"
    model = twin_of(original)
    model.transformer.wte.weight.data[-1] = torch.nan
    model.save_pretrained(arguments[1])
    found = report(*arguments, "--examples", 40)
    assert found["divergence"]["converted"] < 1e-4
    assert (found["verdict"], found["stress"]["padding on the left"]) == ("poor", None)
    assert "NaN or infinity on padding" in found["reason"]


def test_a_runaway_on_a_long_input_alone_is_poor(tmp_path):
    original = gpt2(n_positions=512, initializer_range=1.0)
    model = twin_of(original)
    model.transformer.wpe.weight.data[128:].normal_(0, 10)
    found = report("eval", *both_saved(tmp_path, model, original), "--examples", 4)
    assert found["divergence"]["converted"] < 1e-3
    assert (found["verdict"], found["reason"][:13]) == ("poor", "on 512 tokens")


def test_a_folder_of_the_last_release_gets_no_verdict_from_the_data_of_its_fit(tmp_path):
    arguments = ["eval", RELEASE / "command", "--original", RELEASE / "original", "--data"]
    (tmp_path / "same.txt").write_text("\n".join(sentences(60)))
    (tmp_path / "other.txt").write_text("\n".join(sentences(60, seed=1)))
    same, other = (report(*arguments, tmp_path / name) for name in ("same.txt", "other.txt"))
    assert (same["examples"], same["verdict"]) == (20, "undecided")
    assert "an earlier release" in same["reason"]
    assert other["examples"] == 60
    assert "an earlier release" not in other["reason"]
