"""`dyt eval`, against each model run one example at a time with its library's own calls."""

import copy
import json

import numpy as np
import pytest
import scipy.stats
import soundfile
import torch
import transformers
from PIL import Image
from task_models import report
from trained_models import build, command, error_line, sentences

import dyt

TEXTS = sentences(24)


def saved(folder, original, processor, batch):
    """A converted model and its original, as arguments of the command and in memory."""
    model = dyt.calibrate(copy.deepcopy(original.eval()), [dict(batch)])
    for name, each in (("converted", model), ("original", original)):
        for part in (each, processor):
            part.save_pretrained(folder / name)
    return [folder / "converted", "--original", folder / "original"], (original, model)


def text_model(folder, original, words):
    return saved(folder, original, words, words(TEXTS, padding=True, return_tensors="pt"))


def figures(measure, *arguments):
    found = report("eval", *arguments)[measure]
    return [found["original"], found["converted"]]


def table(path, *columns):
    path.write_text("\n".join(",".join(map(str, row)) for row in zip(*columns, strict=True)))
    return ["--data", path]


@torch.no_grad()
def test_an_embedder_is_scored_on_pairs_with_no_header(tmp_path):
    bert, words = build("bert")
    arguments, models = text_model(tmp_path, bert, words)
    scores = [i % 5 + 0.5 for i in range(12)]
    data = table(tmp_path / "pairs.csv", TEXTS[::2], TEXTS[1::2], scores)
    wanted = []
    for model in models:
        rows = torch.cat([model(**words(text, return_tensors="pt"))[0].mean(1) for text in TEXTS])
        wanted += [scipy.stats.spearmanr(torch.cosine_similarity(rows[::2], rows[1::2]), scores)[0]]
    assert figures("spearman", *arguments, *data, "--label", 3) == pytest.approx(wanted)

    printed = command("eval", *arguments, *data).stdout
    assert "24 examples" in printed
    assert sum(text in printed for text in TEXTS) >= 5
    assert "--original" in error_line(command("eval", arguments[0]))
    assert "not a converted model" in error_line(command("eval", arguments[2]))
    assert "pairs" in error_line(command("eval", *arguments, *data, "--label", 3, "--column", 1))
    (arguments[0] / "conversion.json").write_text('{"version": 1, "model": "/old/path"}')
    assert "--original" in error_line(command("eval", arguments[0]))
    assert figures("cosine", *arguments)[0] == 1


@torch.no_grad()
def test_a_classifiers_labels_may_be_numbers_or_its_own_names(tmp_path):
    bert, words = build("bert")
    bert.config.id2label, bert.config.initializer_range = {0: "BAD", 1: "GOOD"}, 1.0
    classifier = transformers.BertForSequenceClassification(bert.config)
    arguments, models = text_model(tmp_path, classifier, words)
    labels = [i % 3 % 2 for i in range(24)]
    choices = [[int(m(**words(t, return_tensors="pt"))[0].argmax()) for t in TEXTS] for m in models]
    wanted = pytest.approx([np.equal(row, labels).mean() for row in choices])
    for column in (labels, [["bad", "good"][label] for label in labels]):
        data = table(tmp_path / "a.csv", ["text", *TEXTS], ["Mood", *column])
        assert figures("accuracy", *arguments, *data, "--label", "mood") == wanted
    data = table(tmp_path / "a.csv", ["text", *TEXTS], ["mood", *["good", "meh"] * 12])
    assert "'meh' is none" in error_line(command("eval", *arguments, *data, "--label", "mood"))


@torch.no_grad()
def test_a_language_models_perplexity_needs_no_label(tmp_path):
    llama, words = build("llama")
    arguments, models = text_model(tmp_path, llama, words)
    ids = words("the king sees a ship", return_tensors="pt").input_ids
    data = table(tmp_path / "a.txt", ["the king sees a ship"])
    wanted = [model(ids, labels=ids).loss.exp().item() for model in models]
    assert figures("perplexity", *arguments, *data) == pytest.approx(wanted, rel=1e-4)


@torch.no_grad()
def test_pictures_are_labelled_by_their_folders_of_the_test_split(tmp_path):
    vit, processor = build("vit")
    pictures = [Image.fromarray(p) for p in torch.randint(255, [7, 16, 16, 3]).byte().numpy()]
    batch = processor(pictures[:6], return_tensors="pt")
    arguments, models = saved(tmp_path, vit, processor, batch)
    for i, picture in enumerate(pictures):
        folder = tmp_path / "data" / ("val" if i < 6 else "train") / str(i % 3)
        folder.mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"{i}.png")
    wanted = [np.equal(m(**batch).logits.argmax(1).numpy(), [0, 1, 2] * 2).mean() for m in models]
    found = figures("accuracy", *arguments, "--data", tmp_path / "data", "--label", "folder")
    assert found == pytest.approx(wanted)


@torch.no_grad()
def test_a_speech_models_own_transcript_has_no_word_errors(tmp_path):
    model, extractor = build("wav2vec2")
    letters = ["<pad>", "<unk>", "|", *"abcdefghijklmnopqrstuvwxyz012"]
    (tmp_path / "vocab.json").write_text(json.dumps({c: i for i, c in enumerate(letters)}))
    words = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    processor, sound = transformers.Wav2Vec2Processor(extractor, words), torch.randn(4000) / 9
    batch = extractor(sound.numpy(), sampling_rate=16000, return_tensors="pt")
    arguments, _ = saved(tmp_path, model, processor, batch)
    [said] = processor.batch_decode(model(**batch).logits.argmax(-1))
    (tmp_path / "data").mkdir()
    soundfile.write(tmp_path / "data/a.wav", sound.numpy(), 16000, "FLOAT")
    table(tmp_path / "data/metadata.csv", ["file_name", "a.wav"], ["said", f"{said.upper()} more"])
    found = figures("word_error_rate", *arguments, "--data", tmp_path / "data", "--label", "said")
    assert found[0] == pytest.approx(1 / (len(said.split()) + 1))
