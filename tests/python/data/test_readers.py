import csv
import gzip
import io
import itertools
import json

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from trained_models import build, sentences, tokenizer

from dyt.data import decoding, text_files
from dyt.data.builtin_text import BuiltinText
from dyt.data.datasets import Media, RunningText, Texts
from dyt.data.files import DataError, find_files
from dyt.data.media_files import count_clips, read_clip, read_image
from dyt.data.sampling import sample_text

TEXTS = ["A café, on the quay.", 'She said "no"; he left.', "Nothing else happened | at all."]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n"


def read(folder, name, content, column=None):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return text_files.read_texts([path], column)


def table(rows, separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()


FORMS = [
    ("a.txt", "\n".join(TEXTS)),
    ("a.jsonl", "\n".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) for t in TEXTS)),
    ("a.json", json.dumps(TEXTS, indent=1)),
    ("no-suffix", "\n".join(json.dumps({"id": "a1", "tweet": t}) for t in TEXTS)),
    ("a.tsv", table([["id", "Text "], *enumerate(TEXTS)], "\t")),
    ("one.csv", "text\n" + "\n".join(TEXTS)),
    ("headless.csv", table(enumerate(TEXTS))),
    ("titled.csv", table([["Export of today"], [], ["n", "remark"], *enumerate(TEXTS)])),
    ("noted.csv", "```csv\n# From: us\n" + table([["n", "remark"], *enumerate(TEXTS)]) + "```\n"),
    ("excel.csv", "sep=;\n" + table([["id", "text"], *enumerate(TEXTS), ["", ""]], ";")),
    *(("a.csv", table([["id", "text"], *enumerate(TEXTS)], s)) for s in ",;\t|"),
]


@pytest.mark.parametrize(("name", "content"), FORMS, ids=[name for name, _ in FORMS])
def test_every_form_encoding_and_line_end_gives_the_same_texts(tmp_path, name, content):
    for encoding, end in itertools.product(ENCODINGS, ["\n", "\r\n", "\r", "\n\n"]):
        assert read(tmp_path, name, content.replace("\n", end).encode(encoding)) == TEXTS


def test_padding_with_zeros_is_dropped(tmp_path):
    assert read(tmp_path, "a.txt", "\n".join(TEXTS).replace("quay.", "quay.\0")) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1251"])
def test_other_scripts_are_read(tmp_path, encoding):
    texts = ["Река течёт на юг, и город стоит на двух холмах.", "Сегодня идёт дождь."] * 5
    assert read(tmp_path, "a.txt", "\n".join(texts).encode(encoding)) == texts


@settings(max_examples=60)
@given(
    st.lists(st.text('ab ,;|"\t\n', min_size=1).map(lambda t: f"x{t}x"), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
)
def test_any_text_survives_a_table(tmp_path_factory, texts, separator):
    content = table([["id", "text"], *enumerate(texts)], separator)
    assert read(tmp_path_factory.getbasetemp(), "any.csv", content) == texts


def test_two_columns_of_prose_need_a_choice(tmp_path):
    content = table([["english", "french"], ["The dog runs home.", "Le chien rentre vite."]])
    with pytest.raises(DataError, match="--column"):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, "French") == ["Le chien rentre vite."]
    with pytest.raises(DataError, match="no column 'german'"):
        read(tmp_path, "a.csv", content, "german")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "no text"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "no text"),
        ("a.csv", "id,text\n", "no text"),
        ("a.txt", bytes(range(256)) * 4, "not text"),
        ("a.txt.gz", gzip.compress(b"a b c\n" * 99)[:-12], "cannot read"),
        ("a.parquet", b"PAR1 and no more", "cannot read"),
        *((name, LFS, "Git LFS") for name in ("a.csv", "a.parquet", "a.jsonl.gz")),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", 'id,text\n1,"open\n2,next\n', "line 2: a quote"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n3,fine\n", "line 3: 3 cells"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusable_text_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, name, content)


def test_text_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(decoding.MAX_BYTES + 1)
    with pytest.raises(DataError, match="256 MiB"):
        text_files.read_texts([tmp_path / "big.txt"])


def test_a_folder_gives_its_own_kind_of_files_at_any_depth(tmp_path):
    for name in ("cats/b.JPG", "a.png", "._a.png", "labels.csv", ".cache/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_files(tmp_path, "image") == [tmp_path / "a.png", tmp_path / "cats/b.JPG"]
    with pytest.raises(DataError, match="no audio files"):
        find_files(tmp_path, "audio")
    with pytest.raises(DataError, match="image data, but the model reads text"):
        find_files(tmp_path / "a.png", "text")


def test_grey_palette_deep_rotated_and_transparent_pictures_all_become_rgb(tmp_path):
    grey = np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4)
    picture, sideways = Image.fromarray(grey), Image.Exif()
    sideways[0x0112] = 6
    for mode in ("L", "LA", "P", "RGB", "RGBA"):
        picture.convert(mode).save(tmp_path / f"{mode}.png")
    picture.convert("CMYK").save(tmp_path / "cmyk.tiff")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    picture.rotate(90, expand=True).save(tmp_path / "sideways.png", exif=sideways)
    for path in tmp_path.iterdir():
        assert np.array_equal(read_image(path), np.stack([grey] * 3, axis=-1)), path.name

    Image.new("RGBA", (1, 1), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 8000), ("a.wav", 44100), ("a.flac", 16000)])
def test_stereo_at_any_rate_becomes_the_same_mono_tone(tmp_path, name, rate):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / name, np.stack([1.5 * tone(rate), 0.5 * tone(rate)], axis=1), rate)
    clip = read_clip(tmp_path / name, 0, 16000)
    np.testing.assert_allclose(clip[200:-200], tone(16000)[200:-200], atol=2e-3)


def test_a_long_recording_is_cut_into_clips(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(20_000), 1000)
    assert count_clips(tmp_path / "a.wav") == 3
    assert [len(read_clip(tmp_path / "a.wav", i, 1000)) for i in range(3)] == [8000, 8000, 4000]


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
