"""The converted folder has all that the model needs, and nothing of the user's."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers
from trained_models import build, command, converted, error_line, save, sentences

import dyt
from dyt.hub import loaded_model
from dyt.hub.checkpoint import source_named
from dyt.report import figures


def update(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def test_no_text_name_or_path_of_the_users_is_saved(tmp_path, monkeypatch):
    source, out = save("bert", tmp_path / "secret-model"), tmp_path / "out"
    labels = {"0": "/m/09x0r", "1": "~/a/b"}
    base = {"_name_or_path": "secret-base", "trained_on": ["/home/secret/a.csv"]}
    update(source / "config.json", finetuned_from="/secret/base", base=base, id2label=labels)
    update(source / "tokenizer_config.json", special_tokens_map_file="secret/a", cache_dir="secret")
    data = tmp_path / "secret-data.txt"
    data.write_text("\n".join(f"secret {text}" for text in sentences(30)))
    titles, draw = [], figures.overview_figure
    monkeypatch.setattr(figures, "overview_figure", lambda p, t: draw(p, titles.append(t) or t))
    result, record = converted(source, out, "--data", data, "--json")

    assert [path.name for path in out.iterdir() if b"secret" in path.read_bytes()] == []
    assert titles == ["BertModel"]
    assert "  secret " in result.stderr  # the worst examples
    assert record["model"].startswith("sha256:")
    assert json.loads((out / "config.json").read_text())["id2label"] == labels
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode


def test_a_speech_model_keeps_its_tokenizer(tmp_path):
    source, data = save("wav2vec2", tmp_path / "model"), tmp_path / "data"
    (source / "vocab.json").write_text('{"<pad>": 0, "<unk>": 1, "|": 2, "a": 3, "b": 4}')
    transformers.Wav2Vec2CTCTokenizer(source / "vocab.json").save_pretrained(source)
    data.mkdir()
    for i in range(2):
        soundfile.write(data / f"{i}.wav", np.random.default_rng(i).normal(0, 0.1, 4000), 16000)
    converted(source, tmp_path / "out", "--data", data)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    assert processor.batch_decode([[3, 0, 4, 2, 3]]) == ["ab a"]


def test_a_file_that_the_tokenizer_reads_and_does_not_save_is_kept(tmp_path):
    source = save("bert", tmp_path / "model")
    vocabulary = {"<|endoftext|>": 0, "a": 1, "b": 2, "c": 3}
    transformers.WhisperTokenizer(vocab=vocabulary, merges=[]).save_pretrained(source)
    (source / "normalizer.json").write_text('{"colour": "color"}')
    loaded_model.load(source_named(str(source)), torch.device("cpu"), copies=1).save_processing(
        tmp_path / "out"
    )
    tokenizer = transformers.WhisperTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.normalize("Colour") == "color"


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    folder = tmp_path_factory.mktemp("embedder")
    parts = [
        modules.Transformer(str(save("bert", folder / "bert")), max_seq_length=12),
        modules.Pooling(16, ("max", "weightedmean"), include_prompt=False),
        modules.Dense(32, 8),
        modules.Normalize(),
    ]
    model = SentenceTransformer(
        modules=parts, prompts={"a": "the king "}, default_prompt_name="a", device="cpu"
    )
    model.save(str(folder / "model"), create_model_card=False, safe_serialization=False)
    assert (folder / "model/2_Dense/pytorch_model.bin").is_file()
    return folder / "model"


def test_a_sentence_transformers_model_is_scored_and_saved_with_its_own_modules(tmp_path, embedder):
    from sentence_transformers import SentenceTransformer

    texts = [
        "a dog is of the river town a ship sees the rain",
        "a ship is of the rain a dog runs of a town",
    ]
    (tmp_path / "data.txt").write_text("\n".join(texts))
    out = tmp_path / "out"
    result, record = converted(embedder, out, "--data", tmp_path / "data.txt")
    [held_out] = [text for text in texts if text in result.stdout]

    theirs = SentenceTransformer(str(embedder), device="cpu").encode(held_out)
    # The saved modules, loaded by the library round a model with norms, which then gives way.
    student = dyt.from_pretrained(out)
    build("bert")[0].save_pretrained(out)
    pipeline = SentenceTransformer(str(out), device="cpu")
    pipeline[0].model = student
    cosine = float(pipeline.encode(held_out) @ theirs)
    assert record["quality"][record["saved"]]["measures"]["cosine"]["mean"] == pytest.approx(
        cosine, abs=1e-5
    )
    assert "library_name: sentence-transformers" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", "sentence_transformers.base.modules.dense", "mine", "code of its own"),
        ("2_Dense/config.json", "torch.nn.modules.activation", "mine", "code of its own"),
        ("modules.json", "2_Dense", "../2_Dense", "cannot load"),
        ("sentence_bert_config.json", "{", '{"tokenizer_name_or_path": "a",', "cannot score"),
    ],
)
def test_modules_that_cannot_be_followed_are_an_error(tmp_path, embedder, file, old, new, message):
    source = shutil.copytree(embedder, tmp_path / "model")
    (source / file).write_text((source / file).read_text().replace(old, new, 1))
    assert message in error_line(command("convert", source, "-o", tmp_path / "out"))
