"""Which texts and labels a task gets from a table."""

import csv
import hashlib
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from dyt.data import records
from dyt.data.discovery import DataError
from dyt.data.example import ClassLabel, Example, TextColumns
from dyt.data.reading import read

A, B, C = "The ferry leaves at dawn.", "It comes back at dusk.", "Ann Smith"


def write(path, rows, features=None):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
        pa.parquet.write_table(pa.Table.from_pylist(rows, metadata=metadata), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def found(path, count="each", **options):
    return read(path, "text", split="test", columns=TextColumns(count, "a ranker"), **options)


def labels(path, modality="text", label="Label"):
    return [e.label for e in read(path, modality, split="test", label=label).examples]


def picture():
    Image.new("RGB", (32, 32)).save(content := io.BytesIO(), "BMP")
    return content.getvalue()


PAIR = {"pair": (A, B), "either": (A, B), "each": (A, B)}
ONE = {"one": (A,), "either": (A,), "each": (A,)}
CHOICES = [
    ({"text": A, "text_pair": B, "score": 1}, PAIR),
    ({"sentence2": B, "sentence1": A, "author": C}, PAIR),
    ({"id": "x7", "text_a": A, "text_b": B}, PAIR),
    ({"passage": B, "query": A, "url": "https://example.org/a"}, {"pair": (A, B)}),
    ({"hypothesis": B, "premise": A, "kind": "neutral"}, {"pair": (A, B)}),
    ({"tweet": A, "author": C}, {"pair": (A, C)}),
    ({"post": A, "id": "x7", "when": "2024-01-02 10:30", "share": "1.5"}, ONE),
    ({"word": "ferry", "n": 3}, dict.fromkeys(ONE, ("ferry",))),
    ({"title": B, "text": A}, {"one": (A,), "each": (A,), "pair": (B, A)}),
    ({"question": A, "passage": B, "title": C}, {}),
    ({"ending0": A, "ending1": B, "ending2": C}, {}),
    ({"n": 1, "m": 2}, {}),
]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(("row", "texts"), CHOICES, ids=[",".join(row) for row, _ in CHOICES])
def test_the_task_chooses_the_columns_or_the_command_asks(tmp_path, suffix, row, texts):
    file = write(tmp_path / f"a{suffix}", [row] * 2)
    for count in ("one", "pair", "either", "each"):
        if count in texts:
            assert found(file, count).examples == [Example(texts[count])] * 2
        else:
            with pytest.raises(DataError, match=r"a ranker takes .* has text in .* --column"):
                found(file, count)


def test_named_columns_keep_their_order_and_must_suit_the_task(tmp_path):
    file = write(tmp_path / "a.csv", [{"query": A, "passage": B, "a, b": C}])
    assert found(file, "pair", column="Passage, query").examples == [Example((B, A))]
    assert found(file, "one", column="a, b").texts == [C]
    with pytest.raises(DataError, match="a ranker takes a pair of texts, but --column names 1"):
        found(file, "pair", column="query")
    with pytest.raises(DataError, match="a ranker takes one text, but --column names 2"):
        found(file, "one", column="query,passage")
    (plain := tmp_path / "a.txt").write_text(f"{A}\n{B}\n")
    with pytest.raises(DataError, match=r"a ranker takes a pair of texts, but .* is plain text"):
        found(plain, "pair")


def test_half_a_pair_is_skipped_and_counted(tmp_path):
    rows = [{"text1": A, "text2": B}, {"text1": A, "text2": " "}, {"text2": B}]
    pairs = found(write(tmp_path / "a.jsonl", rows), "either")
    assert (pairs.examples, pairs.count) == ([Example((A, B))], 1)
    assert "Skipped 2 records with a text missing." in pairs.summary()


def test_the_digest_is_that_of_the_flat_list_of_texts(tmp_path):
    file = write(tmp_path / "a.jsonl", [[A, B, 0.5], [B, A, 1]])
    expected = hashlib.sha256(json.dumps([A, B, B, A]).encode()).hexdigest()[:16]
    assert found(file).digests() == [expected]


def test_squads_nested_json_gives_each_question_with_its_passage(tmp_path):
    qas = [{"id": "q1", "question": question, "answers": []} for question in ("When?", "Why so?")]
    article = {"title": "The ferry", "paragraphs": [{"context": A, "qas": qas}]}
    file = write(tmp_path / "a.json", [{"version": "1", "data": [article]}])
    assert found(file, "pair").examples == [Example(("When?", A)), Example(("Why so?", A))]


def test_a_lone_record_is_not_taken_for_the_lists_in_it(tmp_path):
    row = {"post": A, "tags": ["one tag", "two tags"]}
    assert found(write(tmp_path / "a.json", [row])).texts == [A]
    assert found(write(tmp_path / "a.jsonl", [row | {"spans": [{"text": B}]}])).texts == [A]


def test_a_prompt_keeps_its_context_and_a_template_marks_a_chat(tmp_path):
    rows = [{"instruction": "Sum up.", "context": A, "response": reply} for reply in (B, "")]
    file = write(tmp_path / "a.jsonl", rows)
    assert found(file, "one").examples == [Example((f"Sum up.\n\n{A}\n{B}",))]
    chat = found(file, "one", template=lambda turns: turns[0]["content"])
    assert chat.examples == [Example((f"Sum up.\n\n{A}",), is_chat=True)]
    assert found(file, "pair", column="context,response").examples == [Example((A, B))]


def test_a_cell_gives_its_value_and_never_its_repr(tmp_path):
    assert found(write(tmp_path / "a.parquet", [{"text": "café".encode()}])).texts == ["café"]
    rows = [{"text": cell} for cell in (A, float("nan"), None, 42)]
    assert found(write(tmp_path / "a.jsonl", rows)).texts == [A, "42"]
    parts = ["One ", {"type": "image"}, {"type": "text", "text": "two"}]
    rows = [{"messages": [{"role": "user", "content": parts}]}]
    assert found(write(tmp_path / "a.jsonl", rows)).texts == ["One two"]


@pytest.mark.parametrize(
    ("cell", "message"), [([A], "a list"), ({"en": A}, "a dict"), (b"\xff", "bytes that are not")]
)
def test_a_cell_that_is_not_one_value_is_refused(tmp_path, cell, message):
    file = write(tmp_path / "a.parquet", [{"text": A, "label": cell}])
    for options in ({"column": "label"}, {"label": "label"}):
        with pytest.raises(DataError, match=f"column 'label' holds {message}"):
            found(file, **options)


def test_the_work_on_a_wide_table_grows_with_its_cells(tmp_path, monkeypatch):
    class Counting(dict):
        lookups = 0

        def __contains__(self, name):
            Counting.lookups += 1
            return super().__contains__(name)

        def get(self, *arguments):
            Counting.lookups += 1
            return super().get(*arguments)

    plain = records.Reader.records
    monkeypatch.setattr(records.Reader, "records", lambda *a: map(Counting, plain(*a)))
    row = {"text": A} | {f"c{i}": 1 for i in range(200)}
    assert found(write(tmp_path / "a.csv", [row] * 50)).count == 50
    assert Counting.lookups < 5 * 50 * 200


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_dictionarys_value_counts_in_every_row_that_has_it(tmp_path, monkeypatch, name, nested):
    cells = pa.DictionaryArray.from_arrays([0] * 50, ["word " * 20_000])
    if nested:
        turns = pa.StructArray.from_arrays([pa.array(["user"] * 50), cells], ["role", "content"])
        cells = pa.ListArray.from_arrays(range(51), turns)
    table = pa.table({"text": cells})
    writer = pa.parquet.ParquetWriter if name == "a.parquet" else pa.ipc.new_file
    with writer(tmp_path / name, table.schema) as file:
        file.write_table(table)
    assert found(tmp_path / name).count == 50
    monkeypatch.setattr(records, "MAX_BYTES", 2**22)
    with pytest.raises(DataError, match="pass a part of it"):
        found(tmp_path / name)


def test_a_string_that_many_views_share_counts_for_each(tmp_path, monkeypatch):
    one = pa.array(["word " * 20_000], pa.string_view())
    _, view, content = one.buffers()
    views = pa.py_buffer(view.to_pybytes()[:16] * 50)
    table = pa.table({"text": pa.Array.from_buffers(one.type, 50, [None, views, content])})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table)
    assert found(tmp_path / "a.arrow").count == 50
    monkeypatch.setattr(records, "MAX_BYTES", 2**22)
    with pytest.raises(DataError, match="pass a part of it"):
        found(tmp_path / "a.arrow")


def test_the_limit_on_a_record_holds_in_parquet_too(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 10)
    with pytest.raises(DataError, match="over 10 characters"):
        found(write(tmp_path / "a.parquet", [{"text": A}]))


def test_the_limit_on_text_does_not_apply_to_pictures(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_BYTES", 1000)
    for shard in "ab":
        write(tmp_path / f"{shard}.parquet", [{"image": {"bytes": picture()}}] * 2)
    examples = read(tmp_path, "image", split="train").examples
    assert [example.file.read_bytes() for example in examples] == [picture()] * 4


FEATURES = {"label": {"names": ["yes", "no"], "_type": "ClassLabel"}}
NAMED = [ClassLabel(1, "no"), ClassLabel(0, "yes"), None]


def test_class_names_come_from_the_tables_metadata_or_from_beside_it(tmp_path):
    rows = [{"text": A, "label": number} for number in (1, 0, -1)]
    assert labels(write(tmp_path / "a.parquet", rows, FEATURES)) == NAMED
    write(tmp_path / "saved/dataset_info.json", [{"features": FEATURES}])
    assert labels(write(tmp_path / "saved/a.jsonl", rows).parent) == NAMED
    packed = [row | {"image": {"bytes": picture()}} for row in rows]
    assert labels(write(tmp_path / "b.parquet", packed, FEATURES), "image") == NAMED
    with pytest.raises(DataError, match="the label 2, but only 2 class names"):
        labels(write(tmp_path / "a.parquet", [{"text": A, "label": 2}], FEATURES))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("hidden", [-1, -1.0])
def test_labels_are_hidden_only_where_a_whole_file_has_minus_one(tmp_path, suffix, hidden):
    write(tmp_path / f"test{suffix}", [{"text": A, "label": hidden}] * 2)
    write(tmp_path / f"validation{suffix}", [{"text": A, "label": y} for y in (-1, 1, None)])
    shown = ["-1", "1"] if suffix == ".csv" else [-1, 1]
    assert labels(tmp_path) == [None, None, *shown, None]


def test_the_labels_column_is_not_text(tmp_path):
    file = write(tmp_path / "a.csv", [{"post": A, "mood": "very calm"}])
    assert found(file, "either", label="mood").examples == [Example((A,), label="very calm")]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_pictures_label_is_its_folder_or_in_the_metadata(tmp_path, suffix):
    for name in ("cats/a.bmp", "dogs/b.bmp"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(picture())
    write(tmp_path / f"metadata{suffix}", [{"file_name": "dogs/b.bmp", "label": "pug"}])
    assert labels(tmp_path, "image") == [None, "pug"]
    assert labels(tmp_path, "image", "folder") == ["cats", "dogs"]
    with pytest.raises(DataError, match=r"no column 'breed'; .*'label', 'folder'"):
        labels(tmp_path, "image", "breed")
