"""The task of a model with no head, or with the modules of sentence-transformers: an embedding."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dyt.data.example import Example, TextColumns
from dyt.model.batches import Batch
from dyt.model.outputs import Output, read_output
from dyt.tasks import label_mapping, losses
from dyt.tasks.encoding import Encoded, groups
from dyt.tasks.task import POOLED_WEIGHT, Task

_PAIRS_A_BATCH = 8


class Embedding(Task):
    name = "embedding"
    columns = TextColumns("each", "an embedding model")
    suits_builtin_text = True

    def complete(self, batch: Encoded) -> Encoded:
        """An encoder-decoder with no head embeds a text by reading it in both halves."""
        inputs, config = batch.inputs, self.model.config
        if not (config.is_encoder_decoder and "input_ids" in inputs):
            return batch
        ids, start = inputs["input_ids"], getattr(config, "decoder_start_token_id", None) or 0
        shifted = torch.cat([torch.full_like(ids[:, :1], start), ids[:, :-1]], dim=1)
        decoder = {"decoder_input_ids": shifted, "decoder_attention_mask": inputs["attention_mask"]}
        return replace(batch, inputs={**inputs, **decoder})

    @functools.cached_property
    def _has_learned_class_token(self) -> bool:
        names = (name for name, _ in self.model.named_parameters())
        return any(name.endswith(("cls_token", "class_embedding")) for name in names)

    def embeddings(self, states: Output) -> Tensor:
        """Users of a ViT read its class token. Those of a bare BERT read that or the mean."""
        if self._has_learned_class_token:
            return states.first()[:, None]
        opens_with_one = getattr(self.processing.preprocessor, "cls_token_id", None) is not None
        if opens_with_one and not self.processing.head:
            return torch.stack([states.mean(), states.first()], dim=1)
        return super().embeddings(states)

    def loss(self, ours: Any, theirs: Any, inputs: Batch) -> Tensor:
        if not self.processing.head:
            return super().loss(ours, theirs, inputs)
        found, wanted = (read_output(output, self.model, inputs) for output in (ours, theirs))
        pooled = losses.cosine_error(*(self.read(each, inputs).values for each in (ours, theirs)))
        tokens = losses.unexplained_variance(found.values, wanted.values, found.real)
        return tokens + POOLED_WEIGHT * pooled

    def label_columns(self) -> TextColumns:
        if self.processing.modality != "text":
            return super().label_columns()
        return TextColumns("pair", "an embedding model, which is scored on pairs,")

    def mapped_labels(self, given: Sequence[Any]) -> list[Any]:
        return list(label_mapping.scores(given))

    def labelled_batches(self, examples: Sequence[Example]) -> Iterator[Encoded]:
        """Every two rows are a pair, and the first of them has its label."""
        pairs = sorted(examples, key=lambda pair: sum(map(len, pair.texts)))  # for less padding
        for group in groups(pairs, _PAIRS_A_BATCH):
            rows = (
                Example((text,), label=label)
                for pair in group
                for text, label in zip(pair.texts, (pair.label, None), strict=True)
            )
            prompted = self._with_prompts(rows, self.processing.prompts[:1])
            yield self.complete(self.text_encoder.encode(list(prompted)))
