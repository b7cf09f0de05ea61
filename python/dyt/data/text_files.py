"""Takes the texts out of a file's records: a column, a pair of columns, or a conversation."""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dyt.data.files import DataError
from dyt.data.records import TEXT_NAMES, Reader
from dyt.data.tables import is_number

Messages = list[dict[str, str]]
MAX_KEPT = 2**25  # characters, counting 100 more an example
_RUN = 64  # A sample keeps this many examples in a row, since a language model joins them.
_ANSWERS = ("completion", "response", "output", "chosen")
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass
class Corpus:
    """The examples of some files. Past `MAX_KEPT`, a sample that is spread evenly over them."""

    files: list[Path]
    column: str | None = None
    encoding: str | None = None
    label: str | None = None
    template: Callable[[Messages], str] | None = None
    columns: dict[Path, str] = field(default_factory=dict)  # that were read

    def __post_init__(self) -> None:
        asked = f"{self.column or ''},{self.label or ''}".casefold().split(",")
        self.reader = Reader(self.encoding, asked)
        self.examples: list[tuple[int, list[str], Any]] = []  # the number, texts and label
        self.count, self.empty, size, stride = 0, 0, 0, 1
        for number, (texts, label) in enumerate(e for f in self.files for e in self._read(f)):
            self.count += 1
            if number // _RUN % stride == 0:
                self.examples.append((number, texts, label))
                if (size := size + 100 + sum(map(len, texts))) > MAX_KEPT:
                    size, stride = size // 2, 2 * stride
                    self.examples = [e for e in self.examples if e[0] // _RUN % stride == 0]
        if not self.count:
            raise DataError(f"{self.files[0]} has no text in it")
        self.texts = [text for _, texts, _ in self.examples for text in texts]

    def _read(self, path: Path) -> Iterator[tuple[list[str], Any]]:
        records = (_fields(record) for record in self.reader.records(path) if record != "\n")
        sample = list(itertools.islice(records, 1000))
        columns = {name: [r[name] for r in sample if name in r] for r in sample for name in r}
        label = _existing(self.label, columns, path)[0] if self.label and sample else None
        columns.pop(label or "\0", None)
        names = _choose(columns, self.column, label, path) if sample else []
        self.columns[path] = ",".join(names)
        for record in itertools.chain(sample, records):
            if turns := _conversation(record, names if self.column else None, label):
                self.columns[path] = "conversations"
                texts = [(self.template or joined)(turns)]
            else:
                texts = [str(record.get(name, record.get("", ""))) for name in names]
            if any(texts := [_tidy(text) for text in texts]):
                yield list(filter(None, texts)), record.get(label or "\0")
            else:
                self.empty += any(value for name, value in record.items() if name)


def read_texts(files: list[Path], column: str | None = None) -> list[str]:
    return Corpus(files, column).texts


def joined(messages: Messages) -> str:
    return "\n".join(message["content"] for message in messages)


def _fields(record: Any) -> dict[str, Any]:
    named = record.items() if isinstance(record, dict) else [("", record)]
    return {str(name).strip().casefold(): value for name, value in named if value is not None}


def _tidy(text: str) -> str:
    """Indentation stays. JSON can spell half a surrogate pair, which tokenizers refuse."""
    text = text.encode(errors="replace").decode().replace("\r\n", "\n").replace("\xa0", " ")
    return unicodedata.normalize("NFC", text).rstrip()


def _existing(wanted: str, columns: dict[str, list[Any]], path: Path) -> list[str]:
    key = wanted.strip().casefold()
    if set(names := [key] if key in columns else key.replace(", ", ",").split(",")) <= set(columns):
        return names
    raise DataError(f"{path} has no column {wanted!r}; it has {str(list(columns))[:200]}")


def _choose(
    columns: dict[str, list[Any]], wanted: str | None, label: str | None, path: Path
) -> list[str]:
    """Those asked for, one with a usual name, the one with sentences, or a pair with a score."""
    if wanted is not None:
        return _existing(wanted, columns, path)
    filled = {name: [v for v in values if v != ""] for name, values in columns.items()}
    numeric = [name for name, values in filled.items() if all(map(is_number, values))]
    texts = [n for n in filled if n not in numeric and all(type(v) is str for v in filled[n][:1])]
    prose = [n for n in texts if sum(map(_is_prose, filled[n])) > len(filled[n]) / 2]
    usual = [name for name in TEXT_NAMES if name in (prose or texts)]
    if len(prose) == 2 and len(usual) != 1 and (numeric or label):
        return prose
    if usual or len(prose) == 1:
        return (usual or prose)[:1]
    if len(texts) == 1 or _conversation({n: v[0] for n, v in columns.items()}, None, None):
        return texts[:1]
    raise DataError(f"{path}: name the text among {str(list(columns))[:200]} with --column")


def _is_prose(cell: Any) -> bool:
    text = str(cell).strip()
    return (" " in text or not text.isascii()) and sum(map(str.isalpha, text)) > max(
        8, len(text) / 2
    )


def _conversation(record: dict[str, Any], names: list[str] | None, label: str | None) -> Messages:
    """The turns of a chat, in OpenAI's or ShareGPT's form, or of a prompt and its answer."""
    fields = {name: record.get(name) for name in names or record if name != label}
    turns = [turn for value in fields.values() if (turn := _turns(value))]
    if len(turns) == 2 and {"prompt", "completion"} <= fields.keys():
        turns = [turns[0] + turns[1]]
    question = "\n\n".join(
        str(fields[n]) for n in ("prompt", "instruction", "input") if fields.get(n)
    )
    answer = next((fields[name] for name in _ANSWERS if fields.get(name)), None)
    if not turns and question and isinstance(answer, str):
        turns = [[{"role": "user", "content": question}, {"role": "assistant", "content": answer}]]
    messages = max(turns, key=len, default=[])
    if messages and record.get("system") and messages[0]["role"] != "system":
        return [{"role": "system", "content": str(record["system"])}, *messages]
    return messages


def _turns(value: Any) -> Messages:
    messages = []
    for turn in value if isinstance(value, list) else []:
        if isinstance(turn, dict) and (role := str(turn.get("role") or turn.get("from") or "")):
            said = turn.get("content") or turn.get("value") or ""
            parts = [part.get("text") or "" for part in said] if type(said) is list else [str(said)]
            messages.append({"role": _ROLES.get(role, role), "content": "".join(parts)})
    return messages
