import csv
import gzip
import io
import itertools
import json

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dyt.data import reading
from dyt.data.discovery import DataError, survey
from dyt.data.media_files import count_clips, read_clip, read_image
from dyt.data.records import MAX_BYTES

TEXTS = ["A café, on the quay.", 'She said "no"; he left.', "Nothing else happened | at all."]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n"


def read(folder, name, content, column=None):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return reading.read(path, "text", split="train", column=column).texts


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
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(DataError, match="256 MiB"):
        reading.read(tmp_path / "big.txt", "text", split="train")


def test_a_folder_gives_its_own_kind_of_files_at_any_depth(tmp_path):
    for name in ("cats/b.JPG", "a.png", "._a.png", "labels.csv", ".cache/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = reading.read(tmp_path, "image", split="train")
    assert [e.file for e in found.examples] == [tmp_path / "a.png", tmp_path / "cats/b.JPG"]
    with pytest.raises(DataError, match="no audio files"):
        survey(tmp_path, "audio")
    with pytest.raises(DataError, match="image data, but the model reads text"):
        survey(tmp_path / "a.png", "text")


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
