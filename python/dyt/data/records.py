"""Reads the records of a file, one at a time: JSON, CSV, Parquet, Arrow, or lines of text."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import json
import lzma
import math
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import chardet
import pyarrow
import pyarrow.compute
import pyarrow.ipc
import pyarrow.parquet

from dyt.data.csv_files import table_records
from dyt.data.discovery import ARROW, CODE, JSON, DataError, check_downloaded, suffix_of

Record = dict[str, Any]
MAX_RECORD = 2**24  # characters
# A first row with one of these is a header.
_HEADERS = ("text", "sentence", "content", "body", "document", "review", "prompt", "question")
# Above the data: blank lines, comments, a Markdown fence, and Excel's "sep=;".
_PREAMBLE = re.compile(r'\s*((# |//|```|"?sep=).*)?\s*')
_GAP = re.compile(r"[\s,\]\0\x1a\ufeff`]*")
MAX_BYTES = 256 * 2**20
TOO_LARGE = f"takes the data past {MAX_BYTES >> 20} MiB, unpacked; pass a part of it"
_BLOCK = 2**20
_IN_USE = chardet.EncodingEra.MODERN_WEB


class Reader:
    """Reads files up to a limit on their total size. It notes the encoding of each."""

    def __init__(
        self, encoding: str | None = None, columns: Iterable[str] = (), *, is_text: bool = True
    ) -> None:
        self._encoding, self._left = encoding, MAX_BYTES if is_text else math.inf
        self._tabular, self._names = any(columns), {*_HEADERS, *columns} - {""}
        self.encodings: dict[Path, str] = {}

    def records(self, path: Path) -> Iterator[Record]:
        try:
            if path.is_file():
                with path.open("rb") as file:
                    check_downloaded(path, file.read(64))
            for record in (self._arrow if suffix_of(path) in ARROW else self._text)(path):
                if isinstance(record, dict):
                    yield dict(zip(map(column_name, record), record.values(), strict=True))
                elif isinstance(record, list) and record and not isinstance(record[0], dict):
                    yield {str(i + 1): cell for i, cell in enumerate(record)}
                elif record != "\n":
                    yield {"": record}
        except (OSError, EOFError, lzma.LZMAError, pyarrow.ArrowException) as error:
            raise DataError(f"cannot read {path}: {error}") from None

    def _text(self, path: Path) -> Iterator[Any]:
        with open_text(path, self._encoding, self._left) as text:
            self._left -= text.seek(0, 2)
            self.encodings[path], suffix = text.encoding.lower(), suffix_of(path)
            lines = functools.partial(_lines, text, path)
            if suffix in CODE:
                yield "".join(lines())
            elif suffix in (".csv", ".tsv"):
                yield from table_records(lambda: _unwrapped(lines()), path, self._names)
            elif suffix in JSON or re.match(r'\s*\{"', next(filter(str.strip, lines()), "")):
                yield from _unnested(_json_values(text, path), suffix)
            else:
                yield from table_records(lines, path, self._names) if self._tabular else lines()

    def _arrow(self, path: Path) -> Iterator[Any]:
        rows = 256 if self._left < math.inf else 1  # With no limit, each may be large.
        for batch in open_arrow(path)[1]:
            self._left -= sum(map(_unpacked_size, batch.columns))
            if self._left < 0:
                raise DataError(f"{path} {TOO_LARGE}")
            for row in range(0, len(batch), rows):
                yield from batch.slice(row, rows).to_pylist()


def column_name(name: object) -> str:
    return str(name).strip().casefold()


def cell_text(cell: Any, where: str) -> str:
    """A null or a NaN is empty."""
    if isinstance(cell, (list, dict)):
        raise DataError(f"{where} holds a {type(cell).__name__}, where one value is needed")
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    try:
        text = cell.decode() if isinstance(cell, bytes) else str(cell)
    except UnicodeDecodeError:
        raise DataError(f"{where} holds bytes that are not UTF-8 text") from None
    if len(text) > MAX_RECORD:
        raise DataError(f"{where} has a text of over {MAX_RECORD:,} characters; break it up")
    return text


def open_arrow(path: Path) -> tuple[Any, Iterable[Any]]:
    """The schema and the batches of a Parquet or Arrow file."""
    file = pyarrow.OSFile(bytes(path))
    start, _ = file.read(4), file.seek(0)
    if start == b"PAR1":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        # A value is stored once and may fill every row, so a batch could be huge.
        rows = MAX_BYTES // max([2**20, *(group.total_byte_size for group in groups)])
        return table.schema_arrow, table.iter_batches(max(rows, 16), use_threads=False)
    if start == b"ARRO":
        table = pyarrow.ipc.open_file(file)
        return table.schema, map(table.get_batch, range(table.num_record_batches))
    table = pyarrow.ipc.open_stream(file)
    return table.schema, table


def _unpacked_size(array: Any) -> int:
    """In bytes. A value that is stored once counts in each row that has it."""
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_unpacked_size, array.flatten()))
    if isinstance(array, pyarrow.MapArray):
        return _unpacked_size(array.values)
    if isinstance(array, (pyarrow.StringViewArray, pyarrow.BinaryViewArray)) and len(array):
        return sum(memoryview(array.buffers()[1]).cast("i")[::4][: len(array)])  # their lengths
    if hasattr(array, "flatten"):  # any kind of list
        return len(array) + _unpacked_size(array.flatten())
    if isinstance(array, pyarrow.DictionaryArray):
        with contextlib.suppress(pyarrow.ArrowNotImplementedError):  # not of strings
            sizes = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
            return len(array) + int(pyarrow.compute.sum(sizes, min_count=0).as_py())
    return int(array.nbytes)


def _lines(text: TextIO, path: Path) -> Iterator[str]:
    text.seek(0)
    while block := text.read(2**16) + text.readline(MAX_RECORD):
        if len(block) > MAX_RECORD:
            raise DataError(f"{path} has a line of over {MAX_RECORD:,} characters; break it up")
        yield from re.findall(r".*\n|.+", re.sub("[\0\x1a\ufeff]", "", block))


def _unwrapped(lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        yield "\n" if (skipped := _PREAMBLE.fullmatch(line)) else line
        if not skipped:
            yield from ("\n" if s.startswith("```") and not next(lines, "") else s for s in lines)


def _json_values(text: TextIO, path: Path) -> Iterator[Any]:
    """Values one after another, on a line each or not. An outer array gives its items."""
    text.seek(0)
    decoder, buffer, lines = json.JSONDecoder(strict=False), text.read(2 * MAX_RECORD), 0
    at = len(
        re.findall(r"^(?:[\s\ufeff]|(?:#|//|```).*)*(?:\[(?!.*\]\s*\n\s*\[))?", buffer[: 2**16])[0]
    )
    while (at := _GAP.match(buffer, at).end()) < len(buffer) or at > MAX_RECORD:  # type: ignore[union-attr]
        if at > MAX_RECORD:
            buffer, at, lines = buffer[at:] + text.read(at), 0, lines + buffer.count("\n", 0, at)
            continue
        try:
            value, at = decoder.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            large = f", or a value of over {MAX_RECORD:,} characters" * bool(text.read(1))
            line = lines + error.lineno
            raise DataError(f"{path}, line {line}: not valid JSON ({error.msg}){large}") from None
        except RecursionError:
            raise DataError(f"{path} has JSON that is nested too deeply") from None
        yield value


def _unnested(values: Iterator[Any], suffix: str) -> Iterator[Any]:
    start = list(itertools.islice(values, 2))
    if len(start) == 1 and isinstance(start[0], dict) and suffix not in (".jsonl", ".ndjson"):
        start = _records_of(start[0])
    for record in itertools.chain(start, values):
        match record:
            case {"paragraphs": [{"context": _, "qas": list()}, *_] as paragraphs}:  # SQuAD
                for paragraph in paragraphs:
                    for qa in paragraph.get("qas") or [{}]:
                        yield {"question": qa.get("question"), "context": paragraph.get("context")}
            case _:
                yield record


def _records_of(whole: Record) -> list[Any]:
    """A lone object may hold the records in a list, by column, or by row number, as pandas does."""
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        return [dict(zip(whole["columns"], row, strict=False)) for row in whole["data"]]
    if all(key.isdecimal() for key in whole):
        return list(whole.values())
    lists = [
        part for part in whole.values() if type(part) is list and part and type(part[0]) is dict
    ]
    if not lists and all(isinstance(part, (list, dict)) for part in whole.values()):
        columns = (part.values() if isinstance(part, dict) else part for part in whole.values())
        return [dict(zip(whole, row, strict=True)) for row in itertools.zip_longest(*columns)]
    holds_records = len(lists) == 1 and {"role", "from"}.isdisjoint(lists[0][0])  # and not turns
    return lists[0] if holds_records else [whole]


def open_text(path: Path, encoding: str | None = None, most: float = MAX_BYTES) -> io.TextIOWrapper:
    """An unpacked copy of `most` bytes at most, which can be read twice though `path` is a pipe."""
    copy, kind = tempfile.TemporaryFile(), path.suffix.lower()  # noqa: SIM115
    codec = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}.get(kind)
    with lzma.open(path) if kind == ".xz" else path.open("rb") as file:
        stream = pyarrow.input_stream(file, codec) if codec else file
        while block := stream.read(_BLOCK):
            if max(copy.tell() + len(block), path.stat().st_size) > most:
                raise DataError(f"{path} {TOO_LARGE}")
            copy.write(block)
    copy.seek(0)
    encoding = encoding or chardet.detect(copy.read(_BLOCK), encoding_era=_IN_USE)["encoding"]
    if encoding is None:
        raise DataError(f"{path} is not text in a known encoding; name one with --encoding")
    copy.seek(0)
    return io.TextIOWrapper(copy, "utf-8" if encoding == "ascii" else encoding, errors="replace")
