"""Tasks whose answer lies in a text's tokens: its entities, a span of it, or its masked words."""

from __future__ import annotations

import random
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dyt._core.measures import Kind
from dyt.data.example import TextColumns
from dyt.model.batches import Batch
from dyt.model.outputs import Output
from dyt.tasks import losses
from dyt.tasks.encoding import Encoded, groups
from dyt.tasks.task import Answer, Task
from dyt.tasks.texts import padded

_MASKED_SHARE = 0.15  # as in BERT's training


class Tagging(Task):
    """A class for each word. With a class "O", the others mark entities."""

    name = "tagging"
    columns = TextColumns("one", "a tagger")
    wanted_data = "texts that are rich in what the model tags"

    def complete(self, batch: Encoded) -> Encoded:
        """A word's class is that of its first token. The others are seldom trained."""
        starts = []
        for tokens in batch.tokenised:
            words = zip(tokens.word_ids, [None, *tokens.word_ids], strict=False)
            starts.append([word not in (None, before) for word, before in words])
        return replace(batch, scored=padded(starts, 0).bool()) if starts else batch

    def kind_of(self, output: Output) -> Kind:
        if output.kind != "logits":
            return Kind.VALUES
        return Kind.ENTITIES if "O" in self.class_names else Kind.CLASSES

    def in_words(self, batch: Encoded, row: int, answer: Answer, numbers: list[int]) -> str:
        if answer.kind is not Kind.ENTITIES:
            return super().in_words(batch, row, answer, numbers)
        ids = batch.inputs["input_ids"][row][batch.inputs["attention_mask"][row].bool()]
        starts = [*answer.scored[row].nonzero().flatten().tolist(), len(ids)]
        entities = []
        for first, last, _ in groups(numbers, 3):
            words = _decoded(self, ids[starts[first] : starts[last + 1]])
            tag = self.class_names[int(answer.values[row, starts[first]].argmax())]
            entities.append(f"{words} ({tag.split('-', 1)[-1]})")
        return ", ".join(entities) or "none"


class QuestionAnswering(Task):
    """The answer is a span of the passage."""

    name = "question answering"
    columns = TextColumns("pair", "a model that answers questions")
    wanted_data = "questions with their passages, as in --column question,context"

    def complete(self, batch: Encoded) -> Encoded:
        """An answer lies in the passage, or is the first token, which stands for none."""
        allowed = [[True, *(part == 1 for part in t.sequence_ids[1:])] for t in batch.tokenised]
        return replace(batch, scored=padded(allowed, 0).bool()) if allowed else batch

    def kind_of(self, output: Output) -> Kind:
        return Kind.SPAN

    def _error(self, ours: Output, theirs: Output) -> Tensor:
        found, wanted = (
            each.values.to(ours.values.device).masked_fill(~ours.real[..., None], -1e4).mT
            for each in (ours, theirs)
        )
        return super()._error(ours, theirs) + losses.divergence(found, wanted).mean()

    def in_words(self, batch: Encoded, row: int, answer: Answer, numbers: list[int]) -> str:
        first, last, _ = numbers
        return _decoded(self, batch.inputs["input_ids"][row, first : last + 1]) or "none"


class MaskFilling(Task):
    name = "mask filling"
    columns = TextColumns("each", "a masked language model")
    suits_builtin_text = True

    @property
    def _mask_id(self) -> int | None:
        return getattr(self.processing.preprocessor, "mask_token_id", None)

    def complete(self, batch: Encoded) -> Encoded:
        """Masks some tokens of each text that has no mask, and always the same ones."""
        if self._mask_id is None:
            return batch
        ids = batch.inputs["input_ids"].clone()
        special = torch.tensor(self.processing.preprocessor.all_special_ids)
        is_word = batch.inputs["attention_mask"].bool() & ~torch.isin(ids, special)
        for row, flags, example in zip(ids, is_word, batch.examples, strict=True):
            places = flags.nonzero().flatten().tolist()
            if places and self._mask_id not in row:
                count = max(round(_MASKED_SHARE * len(places)), 1)
                row[random.Random(example.texts[0]).sample(places, count)] = self._mask_id
        return replace(batch, inputs={**batch.inputs, "input_ids": ids})

    def read(self, output: Any, inputs: Batch) -> Output:
        found = super().read(output, inputs)
        if self._mask_id is None:
            return found
        masked = (inputs["input_ids"] == self._mask_id).to(found.real.device)
        return replace(found, real=masked) if masked.any() else found

    def loss(self, ours: Any, theirs: Any, inputs: Batch) -> Tensor:
        """The other tokens are many more, and each is a lesson too."""
        read_all = super().read
        everywhere = self._error(read_all(ours, inputs), read_all(theirs, inputs))
        if self._mask_id is None:
            return everywhere
        return everywhere + super().loss(ours, theirs, inputs)

    def in_words(self, batch: Encoded, row: int, answer: Answer, numbers: list[int]) -> str:
        if self._mask_id is None:
            return ""
        return ", ".join(_decoded(self, torch.tensor([number])) for number in numbers)


def _decoded(task: Task, ids: Tensor) -> str:
    return str(task.processing.preprocessor.decode(ids.tolist(), skip_special_tokens=True)).strip()
