"""Batches for fitting and scoring, from the user's examples or from built-in text."""

import itertools

import numpy as np
import pytest
import soundfile
import torch
from trained_models import build, sentences, tokenizer

from dyt.data.discovery import DataError
from dyt.data.example import Example
from dyt.tasks.builtin_text import BuiltinText
from dyt.tasks.choosing import task_for
from dyt.tasks.dataset import Dataset
from dyt.tasks.encoding import Processing
from dyt.tasks.sampling import sample_text


def of_texts(family, words, texts, limit=32):
    task = task_for(build(family)[0], Processing("text", words, token_limit=limit))
    return Dataset(task, [Example((text,)) for text in texts])


def test_held_out_texts_are_never_trained_on_or_chosen_by_even_when_repeated():
    dataset = of_texts("bert", tokenizer(), sentences(60) * 3)

    def rows(batches):
        return {tuple(row[row != 0].tolist()) for batch in batches for row in batch["input_ids"]}

    held_out = rows(batch.inputs for batch in dataset.held_out)
    trained = rows(itertools.islice(dataset.stream(seed=1), 100))
    parts = (held_out, rows(dataset.validation), trained)
    assert (*map(len, parts), len(set.union(*parts))) == (20, 5, 35, 60)


def test_builtin_text_holds_out_what_it_never_gives():
    text = BuiltinText()
    given_out = "\n".join(itertools.islice(text.natural(seed=0), 3000))
    assert len(text.held_out) >= 16
    assert not any(passage in given_out for passage in text.held_out if passage.endswith("?"))
    assert set(text.held_out).isdisjoint(text.sentences + text.paragraphs)


def test_every_window_opens_as_the_tokenizer_does_and_fits_the_model():
    dataset = of_texts("llama", tokenizer(opening=True), sentences(400))
    for batch in itertools.islice(dataset.stream(seed=0), 8):
        assert batch["input_ids"].shape == (16, 32)
        assert (batch["input_ids"] == 2).nonzero().tolist() == [[row, 0] for row in range(16)]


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
    task = task_for(build("wav2vec2")[0], Processing("audio", processor))
    dataset = Dataset(task, [Example(file=file) for file in files])
    held_out = {batch.inputs["level"] for batch in dataset.held_out}
    fitted = {batch["level"] for batch in itertools.islice(dataset.stream(0), 30)}
    chosen_by = {batch["level"] for batch in dataset.validation}
    assert sorted([*held_out, *chosen_by, *fitted]) == [0, 1, 2]
    with pytest.raises(DataError, match="only one example"):
        next(Dataset(task, [Example(file=files[0])]).stream(0))


def test_the_pieces_of_a_long_text_are_all_fitted_on_or_all_held_out():
    texts = [f"{word} " * count for word, count in (("dog", 99), ("king", 98), ("ship", 97))]
    dataset = of_texts("bert", tokenizer(), texts, limit=8)
    held_out = {int(i) for batch in dataset.held_out for i in batch.inputs["input_ids"][:, 0]}
    fitted = {int(i) for b in itertools.islice(dataset.stream(0), 30) for i in b["input_ids"][:, 0]}
    chosen_by = {int(i) for batch in dataset.validation for i in batch["input_ids"][:, 0]}
    assert [len(held_out), len(chosen_by), len(fitted)] == [1, 1, 1]
    assert len(held_out | chosen_by | fitted) == 3


def test_a_long_record_is_known_to_be_held_out():
    texts = [f"{text} " * 9 for text in sentences(30)]
    dataset = of_texts("bert", tokenizer(), texts, limit=8)
    held_out = [text for text in texts if dataset.is_held_out(Example((text,)))]
    assert len(held_out) == 10
    assert dataset.is_held_out(Example(tuple(held_out[:2])))  # an embedder's labelled pair


def test_code_keeps_its_indentation_up_to_the_tokenizer(monkeypatch):
    given_texts, words = [], tokenizer()
    tokenise = type(words).__call__

    def listening(self, text, **options):
        given_texts.append(text)
        return tokenise(self, text, **options)

    monkeypatch.setattr(type(words), "__call__", listening)
    lines = [line for i in range(30) for line in (f"if x > {i}:", "    return 1")]
    list(of_texts("llama", words, lines).everything())
    assert "".join(given_texts).count("    return 1") == 30
