"""A language model's batches: full windows of consecutive text, and whole conversations."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from dyt._core.measures import HELD_OUT_WINDOWS
from dyt.data.discovery import DataError
from dyt.data.example import Example
from dyt.tasks.encoding import Encoded, Processing, groups
from dyt.tasks.sampling import LENGTH, opening_ids
from dyt.tasks.texts import BATCH_TOKENS, POOL, TextEncoder, cut

# Most windows of a fit are short, which is cheap; the long ones keep far positions working.
WINDOWS = (LENGTH, LENGTH, LENGTH, 4 * LENGTH)
_FEWEST_PASSAGES, _SHORTEST_PASSAGE, _LONGEST_PASSAGE = 20, 40, 2000  # the last two in characters


class RunningText(TextEncoder):
    held_out = HELD_OUT_WINDOWS
    joins_examples = True

    def __init__(self, model: Any, processing: Processing) -> None:
        super().__init__(model, processing)
        self.limit = min(self.limit, BATCH_TOKENS)  # of a conversation, whose logits are large
        self.opening = opening_ids(self.tokenizer)

    def units(self, examples: Sequence[Example]) -> list[Example]:
        """Consecutive texts are joined, so that a verse or a dialogue keeps its order."""
        texts = [text for example in examples if not example.is_chat for text in example.texts]
        size = sum(map(len, texts)) // _FEWEST_PASSAGES
        size = min(max(size, _SHORTEST_PASSAGE), _LONGEST_PASSAGE)
        passages: list[str] = []
        for part in (part for text in texts for part in cut(text, size)):
            if passages and len(passages[-1]) < size:
                passages[-1] += "\n" + part
            else:
                passages.append(part)
        chats = (example for example in examples if example.is_chat)
        return list(dict.fromkeys([*(Example((passage,)) for passage in passages), *chats]))

    def pieces(self, examples: Sequence[Example]) -> list[Example]:
        return list(examples)

    def batches(self, examples: Iterable[Example], *, to_fit: bool = False) -> Iterator[Encoded]:
        for pool in groups(examples, POOL):
            yield from super().batches(example for example in pool if example.is_chat)
            texts = (example.texts[0] for example in pool if not example.is_chat)
            yield from self.windows(map(self.ids_of, texts), WINDOWS if to_fit else [LENGTH])

    def ids_of(self, text: str) -> list[int]:
        ids = self.tokenizer(text + "\n", add_special_tokens=False, verbose=False)["input_ids"]
        if not ids:
            raise DataError(f"the model's tokenizer finds no token in {text[:40]!r}")
        return list(ids)

    def windows(self, pieces: Iterable[list[int]], lengths: Sequence[int]) -> Iterator[Encoded]:
        """The batches take these lengths in turn."""
        ids = itertools.chain.from_iterable(pieces)
        for length in itertools.cycle(lengths):
            length = min(length, self.processing.token_limit)
            body = length - len(self.opening)
            flat = list(itertools.islice(ids, max(self.batch_tokens // length, 1) * body))
            if len(flat) < 2:
                return
            rows = [self.opening + row for row in groups(flat, body)]
            rows = [row for row in rows if len(row) == len(rows[0])]
            examples = [Example((text,)) for text in self.tokenizer.batch_decode(rows)]
            yield Encoded({"input_ids": self.checked(torch.tensor(rows))}, examples)
