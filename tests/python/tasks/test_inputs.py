"""A model is fitted and scored on inputs that it takes, in the form that its task has."""

import math

import pytest
import torch
import transformers
from task_models import (
    CLS,
    ENCODER,
    SEP,
    TOKENS,
    bert,
    both_saved,
    classifier,
    encoded,
    gpt2,
    lookups,
    report,
    saved,
    table,
    texts,
    tokenizer,
    with_curves,
)
from trained_models import command, converted, error_line

import dyt
from dyt.model.batches import position_limit

pytestmark = pytest.mark.filterwarnings("ignore")

TEXTS = texts(60)


def test_a_model_of_pairs_meets_them_with_their_token_types_and_never_a_lone_text(tmp_path):
    others = texts(60, seed=1)
    source = saved(tmp_path / "model", classifier(["a", "b"], TEXTS, others), tokenizer())
    data = [*table(tmp_path / "data.jsonl", a=TEXTS, b=others), "--column", "a,b"]
    with lookups() as rows, lookups(2) as types:
        converted(source, tmp_path / "out", "--steps", 2, *data)
    pairs = set(map(tuple, tokenizer()(TEXTS, others)["input_ids"]))
    assert pairs <= set(rows)
    # The second text has the type 1, with its end token.
    met = [(row, ones) for row, ones in zip(rows, types, strict=True) if row in pairs]
    assert all(len(ones) == len(row) - row.index(SEP) - 1 for row, ones in met)
    assert set(rows).isdisjoint(map(tuple, tokenizer()(TEXTS + others)["input_ids"]))


def test_a_language_model_of_128_positions_converts_with_no_data(tmp_path):
    source = saved(tmp_path / "model", gpt2(n_positions=128), tokenizer())
    _, record = converted(source, tmp_path / "out", "--steps", 0, "--method", "curve")
    assert record["stress"]["128 tokens"] < 2


def test_roberta_gets_two_tokens_fewer_than_its_table_has_positions(tmp_path):
    config = transformers.RobertaConfig(**ENCODER | {"pad_token_id": 1})
    original = transformers.RobertaModel(config).eval()
    arguments = both_saved(tmp_path, with_curves(original, encoded(TEXTS)), original)
    data = table(tmp_path / "data.jsonl", text=texts(3, fewest=40, most=40))
    with lookups() as rows:
        report("eval", *arguments, *data)
    assert {(len(row), row[-1]) for row in rows if len(row) > 20} == {(30, SEP)}


def test_the_carriers_long_texts_reach_robertas_last_position():
    sizes = {"pad_token_id": 1, "hidden_size": 64, "initializer_range": 0.02}
    config = transformers.XLMRobertaXLConfig(**ENCODER | sizes)
    model = transformers.XLMRobertaXLModel(config).eval()
    batches = [{"input_ids": torch.randint(2, len(TOKENS), [32, 12])} for _ in range(3)]
    with lookups(32) as positions:
        dyt.calibrate(model, batches, method="carrier")
    assert max(map(max, positions)) == 31


def test_each_half_of_an_encoder_decoder_has_its_own_positions():
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.RobertaConfig(**ENCODER | {"pad_token_id": 1}),
        transformers.BertConfig(**ENCODER | {"max_position_embeddings": 20}),
    )
    model = transformers.EncoderDecoderModel(config)
    assert [position_limit(model, half) for half in ("encoder", "decoder")] == [30, 20]


def longer_tokenizer():
    """Its padding is a token that was added, for which the model's table has no row."""
    words = tokenizer()
    words.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<tool>"]})
    assert words.pad_token_id >= len(TOKENS)
    return words


def test_a_tokenizer_may_have_tokens_that_the_models_table_lacks(tmp_path):
    source = saved(tmp_path / "model", gpt2(), longer_tokenizer())
    _, record = converted(source, tmp_path / "out", "--steps", 1, "--method", "curve")
    assert record["stress"]["padding on the left"] < 2


def test_texts_are_padded_with_a_token_of_the_table_and_data_must_keep_to_it(tmp_path):
    original = bert(pad_token_id=None)
    model = with_curves(original, encoded(TEXTS))
    arguments = ["eval", *both_saved(tmp_path, model, original, longer_tokenizer())]
    assert report(*arguments, *table(tmp_path / "a.jsonl", text=TEXTS))["examples"] == 60
    data = table(tmp_path / "b.jsonl", text=["ba <tool> be"])
    assert "the token '<tool>'" in error_line(command(*arguments, *data))


@torch.no_grad()
def test_a_chat_has_the_special_tokens_of_its_template_once(tmp_path):
    words, original = tokenizer(), gpt2(initializer_range=0.3)
    words.chat_template = "[CLS]{% for turn in messages %} {{ turn.content }} [SEP]{% endfor %}"
    chat = [{"role": "user", "content": "ba be"}, {"role": "assistant", "content": "ki ko ku"}]
    ids = words.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    assert (ids == CLS).sum() == 1
    arguments = both_saved(tmp_path, with_curves(original, {"input_ids": ids}), original, words)
    found = report("eval", *arguments, *table(tmp_path / "data.jsonl", messages=[chat]))
    assert found["perplexity"]["original"] == pytest.approx(math.exp(original(ids, labels=ids)[0]))
