"""Batches for a model: a stream to fit on, and a fixed set that is held out of it."""

from __future__ import annotations

import functools
import itertools
import math
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from dyt.data import media_files
from dyt.data.builtin_text import BuiltinText
from dyt.data.files import DataError, digest
from dyt.data.sampling import LENGTH, opening_ids

Item = TypeVar("Item")
Inputs = dict[str, Tensor]

# A language model's held-out tokens; other models get at least as many.
HELD_OUT_TOKENS = 4096
_HELD_OUT_EXAMPLES = 128
_HELD_OUT_FILES = 32
_MAX_TOKENS = 512
_PASSAGE_CHARACTERS = 2000
_POOL = 256
# Most windows are short, which is cheap; the long ones keep far positions working.
_WINDOWS = (LENGTH, LENGTH, LENGTH, 4 * LENGTH)


@dataclass(frozen=True)
class Labelled:
    inputs: Inputs
    labels: list[str]  # what to call each example in a report


class Dataset(ABC):
    @abstractmethod
    def stream(self, seed: int) -> Iterator[Inputs]:
        """Batches to fit on, without end."""

    @abstractmethod
    def held_out(self) -> list[Labelled]:
        """Batches of examples that `stream` never gives."""

    @abstractmethod
    def everything(self) -> Iterator[Labelled]:
        """Each example once, in a fixed random order."""

    def once(self) -> Iterator[Inputs]:
        return (batch.inputs for batch in self.everything())

    def epoch(self, seed: int) -> Iterator[Inputs]:
        """The start of `stream`. With pictures and sound it ends before they repeat."""
        return self.stream(seed)


def split(items: Iterable[str], most: int, what: str) -> tuple[list[str], list[str]]:
    """The distinct items to fit on, and a tenth to hold out: of few, a third or 10.

    They are ordered by their hashes, so that few change sides when others come or go.
    """
    distinct = sorted(set(items), key=lambda item: digest(item.encode()))
    if len(distinct) < 2:
        raise DataError(f"the data has only one {what}, so none can be held out; pass more")
    count = min(max(len(distinct) // 10, min(len(distinct) // 3, 10), 1), most)
    return distinct[count:], distinct[:count]


def shuffled(items: Sequence[Item]) -> list[Item]:
    return random.Random(0).sample(items, len(items))


def epochs(items: Sequence[Item], seed: int) -> Iterator[Item]:
    rng = random.Random(seed)
    while True:
        yield from rng.sample(items, len(items))


def groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def _cut(texts: list[str], size: int) -> list[str]:
    """Long texts in pieces, at spaces where there are any. A line keeps its indentation."""
    piece = re.compile(
        rf"(?:(?<![^\n])[ \t]+)?(?:\S.{{0,{size}}}(?=\s|$)|\S{{1,{size}}})", re.DOTALL
    )
    return [part for text in texts for part in piece.findall(text)]


class Texts(Dataset):
    """One example a text, padded, for encoders. Without `texts`, the built-in ones."""

    def __init__(
        self,
        tokenizer: Any,
        texts: list[str] | None,
        tokens: int,
        limit: int,
        prepare: Callable[[str], str] = str,
    ) -> None:
        self._tokenizer, self._tokens, self._limit = tokenizer, tokens, min(limit, _MAX_TOKENS)
        self._texts, self._prepare = texts or [], prepare
        self._pieces = functools.partial(_cut, size=4 * self._limit)
        self._builtin = BuiltinText()

    def _split(self) -> tuple[list[str], list[str]]:
        """The pieces of one text stay together, unless it is the only one."""
        texts = self._texts if len(set(self._texts)) > 1 else self._pieces(self._texts)
        fitted, held_out = map(self._pieces, split(texts, _HELD_OUT_EXAMPLES, "text"))
        return fitted, shuffled(held_out)[:_HELD_OUT_EXAMPLES]

    def stream(self, seed: int) -> Iterator[Inputs]:
        if self._texts:
            texts = epochs(self._split()[0], seed)
        else:
            texts = self._builtin.varied(self._tokenizer, seed)
        return (batch.inputs for batch in self._batches(texts))

    def held_out(self) -> list[Labelled]:
        return self.labelled(self._split()[1] if self._texts else self._builtin.held_out)

    def everything(self) -> Iterator[Labelled]:
        texts = self._pieces(self._texts) or self._builtin.sentences + self._builtin.paragraphs
        return self._batches(shuffled(texts))

    def labelled(self, texts: list[str]) -> list[Labelled]:
        return list(self._batches(texts))

    def _batches(self, texts: Iterable[str]) -> Iterator[Labelled]:
        """Texts of like length go together, so that little is padding."""
        rng = random.Random(0)
        for pool in groups(texts, _POOL):
            prepared = list(map(self._prepare, pool))
            encoded = self._tokenizer(prepared, truncation=True, max_length=self._limit).input_ids
            batches: list[list[int]] = [[]]
            for i in sorted(range(len(pool)), key=lambda i: len(encoded[i])):
                if batches[-1] and len(encoded[i]) * (len(batches[-1]) + 1) > self._tokens:
                    batches.append([])
                if encoded[i]:
                    batches[-1].append(i)
            if not batches[0]:
                raise DataError(f"the model's tokenizer finds no token in {pool[0][:40]!r}")
            for batch in rng.sample(batches, len(batches)):
                inputs = _padded([encoded[i] for i in batch], self._tokenizer.pad_token_id or 0)
                yield Labelled(inputs, [pool[i] for i in batch])


def _padded(rows: list[list[int]], pad: int) -> Inputs:
    longest = max(map(len, rows))
    return {
        "input_ids": torch.tensor([row + [pad] * (longest - len(row)) for row in rows]),
        "attention_mask": torch.tensor([[1] * len(r) + [0] * (longest - len(r)) for r in rows]),
    }


class RunningText(Dataset):
    """Full windows of consecutive text, for language models. Without `texts`, the built-in ones."""

    def __init__(self, tokenizer: Any, texts: list[str] | None, tokens: int, limit: int) -> None:
        self._tokenizer, self._tokens, self._limit = tokenizer, tokens, limit
        self._opening = opening_ids(tokenizer)
        self._passages = None if texts is None else _passages(texts)
        self._builtin = BuiltinText()
        self.length = min(LENGTH, limit)
        self.samples: Tensor | None = None  # the model's own text, in place of the built-in

    @property
    def wants_samples(self) -> bool:
        return self._passages is None

    def stream(self, seed: int) -> Iterator[Inputs]:
        pieces: Iterator[list[int]]
        if self.samples is not None:
            pieces = (row[len(self._opening) :] for row in epochs(self.samples.tolist(), seed))
        elif self._passages is None:
            pieces = self._encode(self._builtin.natural(seed))
        else:
            pieces = self._encode(epochs(split(self._passages, 32, "passage")[0], seed))
        return self._windows(pieces, _WINDOWS)

    def held_out(self) -> list[Labelled]:
        if self._passages is None:
            return self.labelled(self._builtin.held_out)
        return self.labelled(split(self._passages, 32, "passage")[1])

    def everything(self) -> Iterator[Labelled]:
        texts = self._passages or self._builtin.sentences + self._builtin.paragraphs
        return map(self._decoded, self._windows(self._encode(shuffled(texts)), [LENGTH]))

    def labelled(
        self, texts: list[str], length: int = LENGTH, tokens: int = HELD_OUT_TOKENS
    ) -> list[Labelled]:
        batches, count = [], 0
        for inputs in self._windows(self._encode(texts), [length]):
            batches.append(self._decoded(inputs))
            if (count := count + inputs["input_ids"].numel()) >= tokens:
                break
        if not batches:
            raise DataError("the data is too short to hold any of it out; pass more")
        return batches

    def _decoded(self, inputs: Inputs) -> Labelled:
        return Labelled(inputs, self._tokenizer.batch_decode(inputs["input_ids"]))

    def _encode(self, texts: Iterable[str]) -> Iterator[list[int]]:
        for text in texts:
            ids = self._tokenizer(text + "\n", add_special_tokens=False, verbose=False)["input_ids"]
            if not ids:
                raise DataError(f"the model's tokenizer finds no token in {text[:40]!r}")
            yield ids

    def _windows(self, pieces: Iterable[list[int]], lengths: Sequence[int]) -> Iterator[Inputs]:
        ids = itertools.chain.from_iterable(pieces)
        for length in itertools.cycle(lengths):
            length = min(length, self._limit)
            body = length - len(self._opening)
            flat = list(itertools.islice(ids, max(self._tokens // length, 1) * body))
            if len(flat) < 2:
                return
            rows = [self._opening + row for row in groups(flat, body)]
            yield {"input_ids": torch.tensor([row for row in rows if len(row) == len(rows[0])])}


def _passages(texts: list[str]) -> list[str]:
    """Consecutive texts joined, so that a verse or a dialogue keeps its order."""
    size = min(max(sum(map(len, texts)) // 20, 40), _PASSAGE_CHARACTERS)
    passages = [""]
    for text in _cut(texts, size):
        if len(passages[-1]) >= size:
            passages.append("")
        passages[-1] += ("\n" if passages[-1] else "") + text
    return passages


class Media(Dataset):
    """Pictures in batches, or clips of audio one at a time, so that nothing is padded."""

    def __init__(self, processor: Any, files: list[Path], modality: str, pictures: int) -> None:
        self._processor, self._audio = processor, modality == "audio"
        self._size = 1 if self._audio else pictures
        self.files = {media_files.identify(path): path for path in files}
        count = media_files.count_clips if self._audio else media_files.count_pictures
        self._counts = {path: count(path) for path in files}

    def stream(self, seed: int) -> Iterator[Inputs]:
        return map(self._load, groups(epochs(self._split()[0], seed), self._size))

    def epoch(self, seed: int) -> Iterator[Inputs]:
        count = math.ceil(len(self._split()[0]) / self._size)
        return itertools.islice(self.stream(seed), count)

    def held_out(self) -> list[Labelled]:
        return list(self._named(shuffled(self._split()[1])[:_HELD_OUT_FILES]))

    def everything(self) -> Iterator[Labelled]:
        return self._named(shuffled(self._items(self._counts)))

    def _named(self, items: list[tuple[Path, int]]) -> Iterator[Labelled]:
        return (Labelled(self._load(b), [p.name for p, _ in b]) for b in groups(items, self._size))

    def _split(self) -> list[list[tuple[Path, int]]]:
        """By file, since the clips of one recording share a voice and a room."""
        parts = split(self.files, _HELD_OUT_FILES, "file")
        return [self._items(map(self.files.__getitem__, part)) for part in parts]

    def _items(self, files: Iterable[Path]) -> list[tuple[Path, int]]:
        return [(path, index) for path in files for index in range(self._counts[path])]

    def _load(self, items: list[tuple[Path, int]]) -> Inputs:
        if self._audio:
            rate = self._processor.sampling_rate
            clips = [media_files.read_clip(path, index, rate) for path, index in items]
            return dict(self._processor(clips, sampling_rate=rate, return_tensors="pt"))
        pictures = [media_files.read_image(path) for path, _ in items]
        return dict(self._processor(pictures, return_tensors="pt"))
