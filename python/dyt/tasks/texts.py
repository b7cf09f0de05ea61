"""Batches of texts, of pairs of them, or of windows of running text, from the model's tokenizer."""

from __future__ import annotations

import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dyt._core.measures import HELD_OUT_WINDOWS
from dyt.data.discovery import DataError
from dyt.data.example import Example
from dyt.model.dummy_inputs import argument_names
from dyt.tasks.encoding import Encoded, Encoder, Processing, groups
from dyt.tasks.sampling import LENGTH, opening_ids, vocabulary_size

BATCH_TOKENS = 512
_LONGEST = 2048
_CHARACTERS_A_TOKEN = 4
POOL = 256  # Texts of like length among so many go together, so that little is padding.
# Most windows of a fit are short, which is cheap; the long ones keep far positions working.
WINDOWS = (LENGTH, LENGTH, LENGTH, 4 * LENGTH)
_FEWEST_PASSAGES, _SHORTEST_PASSAGE, _LONGEST_PASSAGE = 20, 40, 2000  # the last two in characters


def cut(text: str, size: int) -> list[str]:
    """A long text in pieces, at spaces where there are any. A line keeps its indentation."""
    piece = rf"(?:(?<![^\n])[ \t]+)?(?:\S.{{0,{size}}}(?=\s|$)|\S{{1,{size}}})"
    return re.findall(piece, text, re.DOTALL)


class TextEncoder(Encoder):
    held_out = 256

    def __init__(self, model: Any, processing: Processing) -> None:
        super().__init__(model, processing)
        self.tokenizer = tokenizer = processing.preprocessor
        self.limit = min(processing.token_limit, _LONGEST)
        self.batch_tokens = BATCH_TOKENS * self.batch_factor
        self.vocabulary = vocabulary_size(model, tokenizer)
        own_pad = getattr(model.config, "pad_token_id", None)
        pads = (i for i in (own_pad, tokenizer.pad_token_id, 0) if i is not None)
        self.pad_id: int = next(filter(self._is_in_table, pads))
        # Without it, a classifier that reads each text's last token cannot find that token.
        self._can_pad = own_pad is not None or not hasattr(model, "score")
        self._takes_types = "token_type_ids" in argument_names(model.forward)

    def _is_in_table(self, token: int) -> bool:
        """A token for padding is often added to the tokenizer alone, or given as -1."""
        return token >= 0 and token not in range(self.vocabulary, len(self.tokenizer))

    def key(self, example: Example) -> str:
        """Of a pair the longer text, since a passage often comes with several questions."""
        return max(example.texts, key=len)

    def units(self, examples: Sequence[Example]) -> list[Example]:
        units = super().units(examples)
        return units if len(units) > 1 else self.pieces(units)

    def pieces(self, examples: Sequence[Example]) -> list[Example]:
        pieces = []
        for example in examples:
            if len(example.texts) > 1 or example.is_chat:
                pieces.append(example)
            else:
                parts = cut(example.texts[0], _CHARACTERS_A_TOKEN * self.limit)
                pieces += [replace(example, texts=(part,)) for part in parts]
        return pieces

    def batches(self, examples: Iterable[Example], *, to_fit: bool = False) -> Iterator[Encoded]:
        rng = random.Random(0)
        for pool in groups(examples, POOL):
            alike: dict[object, list[Example]] = {}
            for example in pool:
                form = (example.prompt, len(example.texts), example.is_chat)
                alike.setdefault(form, []).append(example)
            batches = [batch for each in alike.values() for batch in self._by_length(each)]
            yield from map(self.encode, rng.sample(batches, len(batches)))

    def _by_length(self, examples: list[Example]) -> list[list[Example]]:
        lengths = list(map(len, self._tokenise(examples)["input_ids"]))
        if not any(lengths):
            raise DataError(f"the model's tokenizer finds no token in {examples[0].texts[0]!r:.42}")
        batches: list[list[Example]] = []
        for length, example in sorted(zip(lengths, examples, strict=True), key=lambda x: x[0]):
            if not length:
                continue
            has_room = batches and length * (len(batches[-1]) + 1) <= self.batch_tokens
            if not (has_room and self._can_pad):
                batches.append([])
            batches[-1].append(example)
        return batches

    def encode(self, examples: list[Example]) -> Encoded:
        """One batch, in this order. All have the same number of texts."""
        found = self._tokenise(examples)
        inputs = {
            "input_ids": self.checked(padded(found["input_ids"], self.pad_id)),
            "attention_mask": padded([[1] * len(row) for row in found["input_ids"]], 0),
        }
        if self._takes_types and "token_type_ids" in found and len(examples[0].texts) > 1:
            inputs["token_type_ids"] = padded(found["token_type_ids"], 0)
        return Encoded(inputs, examples, found.encodings or ())

    def _tokenise(self, examples: list[Example]) -> Any:
        rows = ((example.prompt + example.texts[0], *example.texts[1:]) for example in examples)
        return self.tokenizer(
            *([self._cased(text) for text in column] for column in zip(*rows, strict=True)),
            truncation=True,
            max_length=self.limit,
            add_special_tokens=not examples[0].is_chat,
        )

    def _cased(self, text: str) -> str:
        return text.lower() if self.processing.lower_case else text

    def prompt_ids(self, prompt: str) -> list[int]:
        """How a text with this prompt starts, as sentence-transformers counts it."""
        ids: list[int] = self.tokenizer(self._cased(prompt))["input_ids"] if prompt else []
        return ids[:-1] if ids and ids[-1] in self.tokenizer.all_special_ids else ids

    def checked(self, ids: Tensor) -> Tensor:
        if not self._is_in_table(largest := int(ids.max())):
            raise DataError(
                f"the data has the token {self.tokenizer.decode([largest])!r}, which the model's "
                f"table of {self.vocabulary} tokens lacks; call resize_token_embeddings"
            )
        return ids


def padded(rows: Sequence[Sequence[int]], filler: int) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)


class RunningText(TextEncoder):
    """A language model's batches: full windows of consecutive text, and whole conversations."""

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
