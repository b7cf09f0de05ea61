"""Takes the examples out of a file's records: chooses the columns, or reads a conversation."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dyt.data.csv_files import is_number
from dyt.data.discovery import DataError
from dyt.data.example import Example, TextColumns
from dyt.data.labels import class_names, read_label, without_hidden_labels
from dyt.data.records import Reader, Record, cell_text, column_name

Messages = list[dict[str, str]]
Template = Callable[[Messages], str]
MAX_KEPT = 2**25  # characters, counting 100 more an example
_RUN = 64  # A sample keeps this many examples in a row, since a language model joins them.
_PROMPTS = ("prompt", "instruction", "input")
_ANSWERS = ("completion", "response", "output", "chosen")
_ROLES = {"human": "user", "gpt": "assistant"}
_ENDING = re.compile(r"[\W_]*(\d+|[ab]|pair)$")
_FIRST_OF_PAIR = ("query", "question", "premise")
_TAKES = {"one": "one text", "pair": "a pair of texts"}
_COUNTS = {"one": {1}, "pair": {2}}


@dataclass
class Corpus:
    """The examples of some files. Past `MAX_KEPT`, a sample that is spread evenly over them."""

    files: list[Path]
    task: TextColumns
    template: Template | None
    column: str | None
    encoding: str | None
    label: str | None

    def __post_init__(self) -> None:
        self._asked = [column_name(name) for name in (self.column or "").split(",") if name]
        self.reader = Reader(self.encoding, [*self._asked, self.label or ""])
        self.columns: dict[Path, str] = {}  # that were read
        self.count, self.incomplete, size, stride = 0, 0, 0, 1
        kept: list[tuple[int, Path, Example]] = []
        for file, example in ((f, e) for f in self.files for e in self._read(f)):
            if self.count // _RUN % stride == 0:
                kept.append((self.count, file, example))
                if (size := size + 100 + sum(map(len, example.texts))) > MAX_KEPT:
                    size, stride = size // 2, 2 * stride
                    kept = [entry for entry in kept if entry[0] // _RUN % stride == 0]
            self.count += 1
        if not self.count:
            raise DataError(f"{self.files[0]} has no text in it")
        self.examples: list[Example] = []
        for _, entries in itertools.groupby(kept, key=lambda entry: entry[1]):
            self.examples += without_hidden_labels([example for _, _, example in entries])

    def _read(self, path: Path) -> Iterator[Example]:
        records = self.reader.records(path)
        if not (sample := list(itertools.islice(records, 1000))):
            return
        asked = self._asked
        if (whole := column_name(self.column or "")) and whole in sample[0]:  # It has a comma.
            asked = [whole]
        _require_columns([*asked, self.label] if self.label else asked, sample, path)
        classes = class_names(path, self.label) if self.label else []

        def inputs(record: Record) -> Record:
            return {n: record.get(n) for n in asked or record if asked or n != self.label}

        takes_chats, where = self.task.count in ("one", "each"), f"{path}: a conversation"
        if has_chats := takes_chats and any(_conversation(inputs(r), r, where) for r in sample):
            names = asked if len(asked) == 1 else ["text"]  # for the records between them
        else:
            names = _choose_columns(list(map(inputs, sample)), asked, self.task, path)
        self.columns[path] = "conversations" if has_chats else ",".join(names)
        places = {name: f"{path}: column {name!r}" for name in [*names, self.label]}
        for record in itertools.chain(sample, records):
            if turns := has_chats and _conversation(inputs(record), record, where):
                texts = [(self.template or _joined)(turns)]
            else:
                bare = record.get("") if len(names) == 1 else None
                texts = [cell_text(record.get(name, bare), places[name]) for name in names]
            if not all(tidy := tuple(map(_tidy, texts))):
                self.incomplete += any(value for name, value in record.items() if name)
                continue
            label = self.label and read_label(record.get(self.label), classes, places[self.label])
            yield Example(tidy, label=label, is_chat=bool(turns and self.template))


def _joined(messages: Messages) -> str:
    return "\n".join(message["content"] for message in messages)


def _tidy(text: str) -> str:
    """Indentation stays. JSON can spell half a surrogate pair, which tokenizers refuse."""
    text = text.encode(errors="replace").decode().replace("\r\n", "\n").replace("\xa0", " ")
    return unicodedata.normalize("NFC", text.replace("\0", "")).rstrip()


def _conversation(fields: Record, record: Record, where: str) -> Messages:
    """The turns of a chat, in OpenAI's or ShareGPT's form, or of a prompt and its answer."""
    chats = {name: turns for name, cell in fields.items() if (turns := _turns(cell, where))}
    if {"prompt", "completion"} <= chats.keys():
        messages = chats["prompt"] + chats["completion"]
    else:
        messages = max(chats.values(), key=len, default=[])
    answer = next((fields[name] for name in _ANSWERS if fields.get(name)), None)
    if not messages and isinstance(answer, str) and any(map(fields.get, _PROMPTS)):
        parts = (cell_text(fields.get(name), where) for name in (*_PROMPTS, "context"))
        prompt = "\n\n".join(filter(None, parts))
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    if messages and messages[0]["role"] != "system":
        system = cell_text(record.get("system"), where)
        return [{"role": "system", "content": system}, *messages] if system else messages
    return messages


def _turns(cell: Any, where: str) -> Messages:
    messages = []
    for turn in cell if isinstance(cell, list) else []:
        if isinstance(turn, dict) and (role := str(turn.get("role") or turn.get("from") or "")):
            said = turn.get("content") or turn.get("value")
            parts = said if isinstance(said, list) else [said]
            # A part with a type and no text is a picture or the like.
            texts = (p.get("text") if isinstance(p, dict) and "type" in p else p for p in parts)
            content = "".join(cell_text(text, where) for text in texts)
            messages.append({"role": _ROLES.get(role, role), "content": content})
    return messages


def _require_columns(names: list[str], sample: list[Record], path: Path) -> list[str]:
    present = dict.fromkeys(name for record in sample for name in record)
    for name in names:
        if name not in present:
            raise DataError(f"{path} has no column {name!r}; it has {str(list(present))[:200]}")
    return names


def _choose_columns(
    sample: list[Record], asked: list[str], task: TextColumns, path: Path
) -> list[str]:
    """The columns in the model's order. A record that is a bare text has one, named ""."""
    takes = f"{task.reader} takes {_TAKES.get(task.count, 'one text or a pair')}"
    names = asked or _candidates(sample)
    if not asked and all(record.keys() == {""} for record in sample):
        names, problem = [""], f"{path} is plain text; pass a table with a column for each"
    elif asked:
        problem = f"--column names {len(asked)}"
    else:
        problem = f"{path} has text in {str(names)[:200] if names else 'no column'}"
        problem += "; name the columns to read with --column"
        names = _unambiguous(names, task.count)
    if len(names) not in _COUNTS.get(task.count, {1, 2}):
        raise DataError(f"{takes}, but {problem}")
    return names


def _candidates(sample: list[Record]) -> list[str]:
    """The columns of strings. Beside sentences, single words are ids, URLs or classes."""
    has_sentences: dict[str, bool] = {}
    for record in sample:
        for name, cell in record.items():
            text = cell.decode(errors="replace") if isinstance(cell, bytes) else cell
            if isinstance(text, str) and any(map(str.isalpha, text)) and not is_number(text):
                is_word = text.isascii() and len(text.split()) == 1
                has_sentences[name] = has_sentences.get(name, False) or not is_word
    in_order = dict.fromkeys(name for record in sample for name in record if name in has_sentences)
    return [name for name in in_order if has_sentences[name]] or list(in_order)


def _unambiguous(names: list[str], count: str) -> list[str]:
    by_stem: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        by_stem.setdefault(_ENDING.sub("", name), []).append(name)
    readings = [group for group in by_stem.values() if len(group) > 1 and count != "one"]
    if by_stem.get("text") == ["text"] and count in ("one", "each"):
        readings.append(["text"])
    if len(readings) == 1:
        return readings[0]
    if count == "pair" or len(names) == 1:
        return sorted(names, key=lambda name: name not in _FIRST_OF_PAIR)
    return []
