"""Reads what --data names, and describes what was found."""

from __future__ import annotations

import codecs
import functools
import io
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image, UnidentifiedImageError

from dyt.common.errors import UserError
from dyt.data.discovery import ARROW, digest, modality_of, survey, walk
from dyt.data.example import Example, TextColumns
from dyt.data.media_files import count_clips, identify, media_examples, packed_column, read_image
from dyt.data.records import Reader, column_name
from dyt.data.text_files import Corpus, Messages, Template

_UNDECODED = "\ufffd"


@dataclass
class Found:
    """The examples, in the files' order. Of much text, they are an even sample."""

    examples: list[Example]
    files: list[Path]
    skipped: dict[Path, str]
    modality: str
    corpus: Corpus | None = None

    @property
    def count(self) -> int:
        return self.corpus.count if self.corpus else len(self.examples)

    @property
    def texts(self) -> list[str]:
        return [text for example in self.examples for text in example.texts]

    @property
    def column(self) -> str | None:
        names = self.corpus.columns.values() if self.corpus else ()
        return "; ".join(filter(None, dict.fromkeys(names))) or None

    @property
    def encoding(self) -> str | None:
        names = self.corpus.reader.encodings.values() if self.corpus else ()
        return ", ".join(dict.fromkeys(names)) or None

    def digests(self) -> list[str]:
        """Of the examples as they were read, so a file's name, date and format do not count."""
        if self.corpus:
            return [digest(json.dumps(self.texts).encode())]
        return sorted(identify(example.file) for example in self.examples if example.file)

    def check_media(self) -> None:
        """Finds a damaged file now, and not an hour into a run."""
        for file in (example.file for example in self.examples if example.file):
            identify(file)
            (count_clips if self.modality == "audio" else read_image)(file)

    def summary(self) -> list[str]:
        facts = [f"Data: {_count(self.count, 'example')} in {_count(len(self.files), 'file')}"]
        facts += [f"column {self.column}"] if self.column else []
        if self.corpus and self.encoding:
            guess = "" if self.corpus.encoding else " (a guess; --encoding overrides it)"
            facts.append(f"read as {self.encoding}{guess}")
        lines = [", ".join(facts) + "."]
        for reason, count in Counter(self.skipped.values()).items():
            lines.append(f"Skipped {_count(count, 'file')}: {reason}.")
        if self.corpus:
            if incomplete := self.corpus.incomplete:
                lines.append(f"Skipped {_count(incomplete, 'record')} with a text missing.")
            if (kept := len(self.examples)) < self.count:
                lines.append(f"{kept:,} examples are used, spread evenly over the data.")
            if damaged := sum(_UNDECODED in text for text in self.texts):
                lines.append(f"Bytes that could not be decoded are in {_count(damaged, 'text')}.")
        return lines


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def usual_modality(path: Path) -> str:
    """That of most files. A table counts for what its first row holds."""
    files = list(walk(path))
    kinds = Counter(filter(None, map(modality_of, files))) or Counter(["text"])
    if set(kinds) == {"text"} and (tables := [f for f in files if f.suffix.lower() in ARROW]):
        row = next(Reader(is_text=False).records(tables[0]), {})
        if name := packed_column(row):
            return "image" if _is_picture(row[name]["bytes"]) else "audio"
    return max(kinds, key=lambda kind: (kinds[kind], kind != "text"))


def _is_picture(content: bytes) -> bool:
    try:
        return bool(Image.open(io.BytesIO(content)))
    except UnidentifiedImageError:
        return False


def read(
    path: Path,
    modality: str,
    *,
    split: str,
    columns: TextColumns = TextColumns(),  # noqa: B008
    template: Template | None = None,
    column: str | None = None,
    encoding: str | None = None,
    label: str | None = None,
) -> Found:
    try:
        codecs.getincrementaldecoder(encoding or "utf-8")
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown; try utf-8 or cp1252") from None
    reasons = survey(path, modality, split)
    files = [file for file, reason in reasons.items() if not reason]
    skipped = {file: reason for file, reason in reasons.items() if reason}
    label = column_name(label) if label else None
    if modality != "text":
        if column is not None:
            raise UserError(f"--column names the text in a table, but the data is {modality}")
        return Found(media_examples(files, list(skipped), label), files, skipped, modality)
    corpus = Corpus(files, columns, template, column, encoding, label)
    return Found(corpus.examples, files, skipped, modality, corpus)


def chat_template(tokenizer: Any) -> Template | None:
    has_one = getattr(tokenizer, "chat_template", None)
    return functools.partial(_as_chat, tokenizer) if has_one else None


def _as_chat(tokenizer: Any, messages: Messages) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except jinja2.TemplateError as error:
        roles = ", ".join(message["role"] for message in messages[:6])
        raise UserError(
            f"the model's chat template refuses a conversation with the turns {roles}: {error}"
        ) from None
