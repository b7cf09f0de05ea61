"""A task's examples, in three parts: to fit on, to choose by, and held out for the report."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dyt._core import measures
from dyt.data.discovery import DataError
from dyt.data.example import Example
from dyt.model.batches import Batch
from dyt.model.runner import split
from dyt.tasks.encoding import Encoded, Item
from dyt.tasks.task import Task

_VALIDATION_SEED = 2**32


class _Parts(NamedTuple):
    fitted: list[Example]
    validation: list[Example]
    held_out: list[Example]


class Dataset:
    """`records` is the user's data. Without it, the examples are made from the built-in text."""

    def __init__(self, task: Task, records: Sequence[Example] | None) -> None:
        self.task, self.is_builtin = task, records is None
        self._examples = task.examples_from(records or [])

    @functools.cached_property
    def _parts(self) -> _Parts:
        encoder = self.task.encoder
        key, most = functools.cache(encoder.key), self._most_held_out
        rest, held_out = split(self._examples, one_in=measures.HELD_OUT_ONE_IN, most=most, key=key)
        if not held_out:
            raise DataError("the data has only one example, so none can be held out; pass more")
        fitted, validation = split(
            rest, one_in=measures.VALIDATION_ONE_IN, most=measures.MOST_VALIDATED, key=key
        )
        return _Parts(*map(encoder.pieces, (fitted, validation or fitted, held_out)))

    @property
    def _most_held_out(self) -> int:
        return min(self.task.most_held_out, self.task.encoder.held_out)

    def stream(self, seed: int) -> Iterator[Batch]:
        """Batches to fit on, without end."""
        if self.is_builtin:
            return self._to_fit(self.task.builtin_examples(seed))
        return self._to_fit(epochs(self._parts.fitted, seed))

    def epoch(self, seed: int) -> Iterator[Batch]:
        """Each of the user's examples that `stream` has, once."""
        fitted = self._parts.fitted
        return self._to_fit(random.Random(seed).sample(fitted, len(fitted)))

    def _to_fit(self, examples: Iterable[Example]) -> Iterator[Batch]:
        return (batch.inputs for batch in self.task.batches(examples, to_fit=True))

    @functools.cached_property
    def validation(self) -> list[Batch]:
        """By these a method, or the best step of a run, is chosen."""
        if self.is_builtin:
            batches = self.stream(_VALIDATION_SEED)
        else:
            batches = (batch.inputs for batch in self.task.batches(self._parts.validation))
        return list(itertools.islice(batches, measures.VALIDATION_BATCHES))

    @functools.cached_property
    def held_out(self) -> list[Encoded]:
        """Batches of examples that neither `stream` nor `validation` has."""
        examples = self.task.builtin_held_out() if self.is_builtin else self._parts.held_out
        batches, count, tokens = [], 0, 0
        for batch in self.scored(examples, self._most_held_out):
            batches.append(batch)
            count += len(batch.examples)
            tokens += batch.inputs["input_ids"].numel() if "input_ids" in batch.inputs else 0
            if tokens >= measures.ENOUGH_TOKENS and count >= measures.ENOUGH_LONG_TEXTS:
                break
        if not batches:
            raise DataError("the data is too short to hold any of it out; pass more")
        return batches

    def everything(self, most: int | None = None) -> Iterator[Encoded]:
        """Each example once, in a fixed random order."""
        if self.is_builtin:
            return self.scored(self.task.builtin_held_out(), most)
        return self.scored(self.task.encoder.pieces(self._examples), most)

    def never_fitted(self, most: int) -> Iterator[Encoded]:
        return self.scored(self._parts.held_out, most)

    def is_held_out(self, record: Example) -> bool:
        pieces = self.task.encoder.pieces(self.task.examples_from([record]))
        return self._held_out_keys.issuperset(map(self.task.encoder.key, pieces))

    @functools.cached_property
    def _held_out_keys(self) -> set[str]:
        return set(map(self.task.encoder.key, self._parts.held_out))

    def scored(self, examples: Sequence[Example], most: int | None) -> Iterator[Encoded]:
        """A fixed random choice of the examples, in batches with `most` rows in all at most."""
        if not self.task.encoder.joins_examples:
            return self.task.batches(shuffled(examples)[:most])
        return _first_rows(self.task.batches(shuffled(examples)), most)


def _first_rows(batches: Iterable[Encoded], most: int | None) -> Iterator[Encoded]:
    for batch in batches:
        yield Encoded({k: x[:most] for k, x in batch.inputs.items()}, batch.examples[:most])
        if most is not None and (most := most - len(batch.examples)) <= 0:
            return


def shuffled(items: Sequence[Item]) -> list[Item]:
    return random.Random(0).sample(items, len(items))


def epochs(items: Sequence[Item], seed: int) -> Iterator[Item]:
    rng = random.Random(seed)
    while True:
        yield from rng.sample(items, len(items))
