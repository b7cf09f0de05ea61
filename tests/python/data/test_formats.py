"""Data as people have it: packed, in a dataset's folder, as conversations, or saved by a tool."""

import bz2
import gzip
import io
import json
import lzma
import os
import threading
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import soundfile
from PIL import Image
from trained_models import build, command, error_line

from dyt.data import records, text_files
from dyt.data.discovery import DataError
from dyt.data.media_files import count_clips, read_clip, read_image
from dyt.data.reading import read

TEXTS = [f"Ferry {word} leaves the harbour at dawn." for word in ("one", "two", "six", "ten")]
KINDS = ["question", "text", "question", "text"]
CARD = "---\nlicense: mit\n---\n# A card that is not data\n"


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def lines(form, *columns):
    return "".join(form.format(*row) + "\n" for row in zip(*columns, strict=True))


def arrow(write, **columns):
    table, sink = pa.table(columns or {"id": range(4), "text": TEXTS}), io.BytesIO()
    if write is pa.parquet.write_table:
        write(table, sink, compression="zstd")
    else:
        with write(sink, table.schema) as writer:
            writer.write_table(table)
    return sink.getvalue()


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def seen(path, *options):
    result = command("data", path, "--json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
RECORDS = jsonl(ROWS).encode()
FILES = {
    "a.parquet": arrow(pa.parquet.write_table),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "a.feather": arrow(pa.ipc.new_file),
    "a.json.gz": gzip.compress(RECORDS),
    "a.jsonl.bz2": bz2.compress(RECORDS),
    "a.jsonl.xz": lzma.compress(RECORDS),
    "a.jsonl.zst": pa.compress(RECORDS, "zstd", asbytes=True),
    "a.csv.GZ": gzip.compress(("text\n" + "\n".join(TEXTS)).encode("utf-16")),
    "wrapped.json": json.dumps({"about": "Some notes on our ferries", "data": ROWS}, indent=1),
    "by-column.json": json.dumps({"text": dict(enumerate(TEXTS))}),
    "lists.json": json.dumps({"id": [0, 1, 2, 3], "text": TEXTS}),
    "by-row.json": json.dumps(dict(enumerate(ROWS))),
    "split.json": json.dumps({"columns": ["n", "text"], "data": list(enumerate(TEXTS))}),
    "label-like-a-header.csv": "message,kind\n" + lines("{},{}", TEXTS, KINDS),
    "label-first.csv": lines("{},{}", KINDS, TEXTS),
    "recurring.csv": "abstract,kind\n" + lines("{},Review", TEXTS),
    "stars.csv": "review,comment\n" + lines("{},{}", range(4), TEXTS),
    "r.tsv": '"text"\t"kind"\n' + lines('"{}"\t"{}"\t"a"', range(4), TEXTS),
    "merged-cells.csv": "About,,Marks\nn,remark,stars\n" + lines("1,{},5", TEXTS),
    "padded.jsonl": jsonl({"text": text + "\0"} for text in TEXTS),
    "map.parquet": arrow(
        pa.parquet.write_table,
        text=TEXTS,
        tags=pa.array([[("a", 1)]] * 4, pa.map_(pa.string(), pa.int8())),
    ),
    "twice.csv": "".join("n,remark\n" + lines("1,{}", half) for half in (TEXTS[:2], TEXTS[2:])),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_sentences(tmp_path, name):
    found = seen(put(tmp_path, {name: FILES[name]}))
    assert (found["first"], found["examples"], found["skipped"]) == (TEXTS, 4, {})


def test_quotes_are_read_as_the_tool_that_wrote_them_meant(tmp_path):
    spark = put(tmp_path, {"a.csv": 'id,text\n1,"He said \\"no\\", twice"\n2,Fine by me\n'})
    assert seen(spark)["first"] == ['He said "no", twice', "Fine by me"]
    texts = ['"It opens a quote', *TEXTS[:2], 'and this closes it."']
    assert seen(put(tmp_path, {"a.tsv": "text\tn\n" + lines("{}\t1", texts)}))["first"] == texts


def test_scored_pairs_give_both_columns(tmp_path):
    pairs = put(tmp_path, {"a.csv": lines("{},{},{}", TEXTS[::2], TEXTS[1::2], [4.5, 0])})
    assert [seen(pairs)[key] for key in ("column", "examples", "first")] == ["1,2", 2, TEXTS]
    assert seen(pairs, "--column", "2")["first"] == TEXTS[1::2]


@pytest.mark.parametrize(
    ("data", "beside"),
    [
        ({"data/train-00000-of-00001.parquet": FILES["a.parquet"]}, {"load.py": "import os"}),
        ({"en/c4-train.0.json.gz": FILES["a.json.gz"]}, {"en/c4-validation.0.json": "[1]"}),
        ({"data-0.arrow": FILES["stream.arrow"]}, {"state.json": "{}", "dataset_info.json": "{}"}),
    ],
)
def test_a_datasets_folder_gives_its_training_data_and_lists_the_rest(tmp_path, data, beside):
    put(tmp_path, data | beside | {"README.md": CARD})
    found = seen(tmp_path)
    assert (found["first"], found["files"]) == (TEXTS, [str(tmp_path / name) for name in data])
    assert set(found["skipped"]) == {str(tmp_path / name) for name in [*beside, "README.md"]}


def test_code_keeps_its_indentation(tmp_path):
    code = "def f(x):\n    if x:\n\n        return 1"
    put(tmp_path, {"a.py": code + "\n", "README.md": CARD, "requirements.txt": "torch"})
    assert seen(tmp_path)["first"] == [code]


def test_links_are_followed_once_and_dyts_own_outputs_are_not_data(tmp_path):
    put(tmp_path, {"elsewhere/a.txt": TEXTS[0], "data/b.txt": TEXTS[1]})
    put(tmp_path / "data", {"out/conversion.json": "{}", "out.partial/settings.json": '["a"]'})
    for name, target in (("a", "elsewhere"), ("again", "elsewhere"), ("loop", "data")):
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    assert seen(tmp_path / "data")["first"] == TEXTS[:2]


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[RECORDS], daemon=True).start()
    assert seen(pipe)["first"] == TEXTS


def test_every_form_of_conversation_goes_whole_through_the_chat_template(tmp_path):
    model, words = build("llama")
    words.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    for part in (model.config, words):  # no weights
        part.save_pretrained(tmp_path / "model")
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    chat = "<user>Why?<assistant>So."
    forms = [
        {"prompt": "Why?", "messages": turns},
        {"prompt": "Why?", "completion": "So."},
        {"prompt": turns[:1], "completion": turns[1:]},
        {"instruction": "Why?", "input": "", "output": "So."},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]},
        {"messages": [turns[0], turns[1] | {"content": [{"type": "text", "text": "So."}]}]},
    ]
    for form in forms:
        for count in (1, 2):
            file = put(tmp_path, {"a.jsonl": jsonl([form] * count)})
            assert seen(file, "--model", tmp_path / "model")["first"] == [chat] * count, form
    shards = {"a.jsonl": jsonl(ROWS[:1]), "b.jsonl": jsonl([{"system": "Be.", "messages": turns}])}
    put(tmp_path / "mix", shards)
    found = seen(tmp_path / "mix", "--model", tmp_path / "model")
    assert found["first"] == [TEXTS[0], "<system>Be." + chat]
    assert seen(tmp_path / "mix")["first"][1] == "Be.\nWhy?\nSo."


@pytest.mark.parametrize(
    ("text", "encoding", "count"),
    [
        ("Město leží na řece a ráno přijíždějí čtyři lodě.", "cp1250", 9),
        ("川は南へ流れる。", "sjis", 9000),
    ],
)
def test_an_old_encoding_is_guessed_and_the_guess_is_said(tmp_path, text, encoding, count):
    file = put(tmp_path, {"a.txt": f"{text}\n".encode(encoding) * count})
    found = seen(file)
    assert (found["first"][0], found["examples"]) == (text, count)
    assert f"read as {found['encoding']} (a guess; --encoding" in command("data", file).stdout


def test_the_encoding_can_be_given_and_damage_is_counted(tmp_path):
    file = put(tmp_path, {"a.txt": "café\n".encode() + b"then \xff"})
    assert seen(file, "--encoding", "utf-8")["first"] == ["café", "then \ufffd"]
    assert "decoded are in 1 text." in command("data", file, "--encoding", "utf-8").stdout
    assert "--encoding klingon" in error_line(command("data", file, "--encoding", "klingon"))


def test_an_accent_after_the_part_that_the_guess_saw_is_right(tmp_path):
    file = put(tmp_path, {"a.txt": ("plain words " * 1000 + "\n") * 100 + "café"})
    assert read(file, "text", split="train").texts[-1] == "café"


@pytest.mark.parametrize("name", ["blank.csv", "a.txt", "a.json"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text_files, "MAX_KEPT", 2**18)
    monkeypatch.setattr(records, "MAX_RECORD", 2**17)

    def peak(count):
        texts = [f"{i} " + "word " * 200 for i in range(count)]
        content = {"a.txt": "\n".join(texts), "a.json": json.dumps(texts)}
        file = put(tmp_path, {name: content.get(name, "n,text\n" + ",\n" * 10 * count + "1,a b")})
        tracemalloc.start()
        kept = read(file, "text", split="train").texts
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert name == "blank.csv" or int(kept[-1].split()[0]) > count / 2
        return size

    assert peak(2500) + 2**20 > peak(7500)


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_BYTES", 2**22)
    repeated = pa.DictionaryArray.from_arrays([0] * 10**5, ["long " * 10**5])
    pa.parquet.write_table(pa.table({"text": repeated}), tmp_path / "a.parquet", store_schema=False)
    put(tmp_path, {"a.txt.gz": gzip.compress(b"a\n" * 2**20) * 5000})
    for file in tmp_path.iterdir():
        assert "pass a part of it" in error_line(command("data", file))


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.tif", "f4", 1), *((name, "u2", 65535) for name in ("a.tif", "a.png", "a.pgm"))],
)
@pytest.mark.parametrize("grey", [[0, 51, 204, 255], [0, 1, 15, 19], [0, 0, 1, 1]])
def test_a_deep_picture_keeps_its_brightness_however_dark(tmp_path, name, dtype, white, grey):
    values = (np.array([grey]) * white / 255).astype(dtype)
    if name == "a.pgm":  # The oldest Pillow that we support reads this, but cannot write it.
        (tmp_path / name).write_bytes(b"P5 4 1 65535\n" + values.astype(">u2").tobytes())
    else:
        Image.fromarray(values).save(tmp_path / name)
    assert np.asarray(read_image(tmp_path / name))[0, :, 0].tolist() == grey


@pytest.mark.parametrize(("dtype", "most"), [("f4", np.nan), ("f4", 255), ("i4", 255)])
def test_a_picture_whose_white_is_unknown_is_refused(tmp_path, dtype, most):
    Image.fromarray(np.array([[0, most]], dtype)).save(tmp_path / "a.tif")
    with pytest.raises(DataError, match=f"to {most}; save it with 8 or 16 bits"):
        read_image(tmp_path / "a.tif")


def test_pictures_in_a_parquet_file_are_unpacked(tmp_path):
    Image.new("RGB", (2, 2)).save(picture := io.BytesIO(), "PNG")
    cells = [{"bytes": picture.getvalue(), "path": "../a.png"}] * 3
    put(tmp_path, {"train.parquet": arrow(pa.parquet.write_table, image=cells), "README.md": CARD})
    assert seen(tmp_path)["examples"] == 3


@pytest.mark.parametrize("name", ["piped.flac", "gsm.wav", os.fsdecode(b"caf\xe9.wav")])
def test_unusual_recordings_have_their_real_length_and_sound(tmp_path, name):
    tone = np.sin(np.arange(160_000) / 5) * np.repeat(
        [0.1, 0.4, 0.7, 0.7], [64_000] * 2 + [16_000] * 2
    )
    soundfile.write(os.fsencode(tmp_path / name), tone, 8000, "GSM610" * ("gsm" in name) or None)
    if name == "piped.flac":  # The header's count of samples becomes 0.
        data = bytearray((tmp_path / name).read_bytes())
        data[21:26] = bytes([data[21] & 0xF0, 0, 0, 0, 0])
        put(tmp_path, {name: bytes(data)})
    assert count_clips(tmp_path / name) == 3
    levels = [read_clip(tmp_path / name, i, 8000).std() * 2**0.5 for i in range(3)]
    assert levels == pytest.approx([0.1, 0.4, 0.7], abs=0.03)
