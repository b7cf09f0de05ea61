"""Batches for fitting and scoring, from the user's examples or from built-in text."""

import itertools

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from trained_models import build, sentences, tokenizer

from dyt.data.builtin_text import BuiltinText
from dyt.data.datasets import Media, RunningText, Texts, split
from dyt.data.files import DataError
from dyt.data.sampling import sample_text


def test_held_out_texts_are_never_trained_on_even_when_repeated():
    dataset = Texts(tokenizer(), sentences(60) * 3, tokens=64, limit=32)

    def rows(batches):
        return {tuple(row[row != 0].tolist()) for batch in batches for row in batch["input_ids"]}

    held_out = rows(batch.inputs for batch in dataset.held_out())
    trained = rows(itertools.islice(dataset.stream(seed=1), 100))
    assert (len(held_out), len(trained), len(held_out & trained)) == (10, 50, 0)


def test_builtin_text_holds_out_what_it_never_gives():
    text = BuiltinText()
    given_out = "\n".join(itertools.islice(text.natural(seed=0), 3000))
    assert len(text.held_out) >= 16
    assert not any(passage in given_out for passage in text.held_out if passage.endswith("?"))
    assert set(text.held_out).isdisjoint(text.sentences + text.paragraphs)


def test_every_window_opens_as_the_tokenizer_does_and_fits_the_model():
    dataset = RunningText(tokenizer(opening=True), sentences(200), tokens=64, limit=32)
    for batch in itertools.islice(dataset.stream(seed=0), 8):
        assert batch["input_ids"].shape == (2, 32)
        assert (batch["input_ids"] == 2).nonzero().tolist() == [[0, 0], [1, 0]]


def test_sampled_text_follows_the_models_own_distribution_past_its_end_token():
    model, words = build("llama")
    wanted = torch.zeros(32).index_put_((torch.tensor([2, 5, 9]),), torch.tensor([0.2, 0.3, 0.5]))
    model.lm_head = torch.nn.Linear(16, 32)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = wanted.log()
    model.generation_config.eos_token_id = 2
    model.generation_config.repetition_penalty = 5.0
    ids = sample_text(model, words, seconds=0, length=32)
    assert ids.shape == (16, 32)
    shares = ids[:, 4:].flatten().bincount(minlength=32) / ids[:, 4:].numel()
    torch.testing.assert_close(shares, wanted, atol=0.07, rtol=0)


def test_the_clips_of_a_recording_are_all_fitted_on_or_all_held_out(tmp_path):
    def processor(clips, **_):
        return {"level": round(10 * float(clips[0].mean()))}

    processor.sampling_rate = 100
    files = [tmp_path / f"{level}.wav" for level in range(3)]
    for level, file in enumerate(files):
        soundfile.write(file, np.full(4000, level / 10), 100)
    dataset = Media(processor, files, "audio", 1)
    held_out = {batch.inputs["level"] for batch in dataset.held_out()}
    fitted = {batch["level"] for batch in itertools.islice(dataset.stream(0), 30)}
    assert sorted([*held_out, *fitted]) == [0, 1, 2]
    with pytest.raises(DataError, match="only one file"):
        Media(processor, files[:1], "audio", 1).held_out()


def test_the_pieces_of_a_long_text_are_all_fitted_on_or_all_held_out():
    texts = [f"{word} " * count for word, count in (("dog", 99), ("king", 98), ("ship", 97))]
    dataset = Texts(tokenizer(), texts, 64, 8)
    held_out = {int(i) for batch in dataset.held_out() for i in batch.inputs["input_ids"][:, 0]}
    fitted = {int(i) for b in itertools.islice(dataset.stream(0), 30) for i in b["input_ids"][:, 0]}
    assert (len(held_out), len(fitted - held_out), len(fitted)) == (1, 2, 2)


@settings(max_examples=30)
@given(st.sets(st.text(min_size=1), min_size=3, max_size=40))
def test_removing_an_item_that_is_fitted_on_moves_none_into_the_held_out_part(items):
    fitted, held_out = split(items, 32, "text")
    assert set(split(items - {fitted[-1]}, 32, "text")[1]) <= set(held_out)


def test_code_keeps_its_indentation_up_to_the_tokenizer():
    given_texts, words = [], tokenizer()

    def listening(text, **options):
        given_texts.append(text)
        return words(text, **options)

    listening.bos_token_id, listening.batch_decode = 2, words.batch_decode
    list(RunningText(listening, ["if x:", "    return 1"] * 30, 64, 32).once())
    assert "".join(given_texts).count("    return 1") == 30
