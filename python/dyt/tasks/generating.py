"""Tasks whose answer is a text: translating or summarising, and recognising speech or print."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dyt._core.measures import Kind
from dyt.common.errors import trying_quietly
from dyt.data.example import Example, TextColumns
from dyt.model.batches import Batch, position_limit, sent_to
from dyt.model.dummy_inputs import argument_names
from dyt.model.outputs import Output
from dyt.tasks.encoding import Encoded, Processing, groups
from dyt.tasks.task import Answer, Task
from dyt.tasks.texts import padded

IGNORED = -100  # transformers' label for a token that does not count
_MOST_WRITTEN, _MOST_TRANSCRIBED = 64, 224
_WRITTEN_AT_ONCE, _WIDER = 48, 6
_PREFIX_ROOM = 4  # Whisper starts with this many tokens of its own.


class Generation(Task):
    """An encoder-decoder. Its decoder is fitted on what the original writes, which it will read."""

    name = "text generation"
    columns = TextColumns("one", "an encoder-decoder")
    wanted_data = "texts that the model will be given, each with its prefix if it takes one"
    most_held_out = 96
    decodes_labels = True
    _kind, _most_written = Kind.TEXT, _MOST_WRITTEN

    def __init__(self, model: nn.Module, processing: Processing) -> None:
        super().__init__(model, processing)
        self._written: dict[Example, list[int]] = {}  # by the original, for later epochs

    @property
    def _builtin_prompts(self) -> Sequence[str]:
        """A model with prefixes is not meant for bare English."""
        return [prompt for prompt in self.processing.prompts if prompt] or [""]

    def batches(self, examples: Iterable[Example], *, to_fit: bool = False) -> Iterator[Encoded]:
        """A step of writing takes hardly longer for many texts than for few, so many go at once."""
        if self.processing.modality != "text":
            yield from super().batches(examples, to_fit=to_fit)
            return
        wide = copy.copy(self.text_encoder)
        wide.batch_tokens *= _WIDER
        for pool in groups(examples, _WRITTEN_AT_ONCE):
            written = list(map(self.complete, wide.batches(pool)))
            yield from super().batches(pool, to_fit=True) if to_fit else written

    def complete(self, batch: Encoded) -> Encoded:
        if not all(example in self._written for example in batch.examples):
            rows = self._generate(self.model, batch.inputs, self._most_written)
            self._written.update(zip(batch.examples, rows, strict=True))
        rows = [self._written[example] for example in batch.examples]
        inputs = {**batch.inputs, "decoder_input_ids": padded(rows, self._pad_id)}
        is_clip = self.processing.modality == "audio"  # which comes alone
        if not is_clip and "decoder_attention_mask" in argument_names(self.model.forward):
            inputs["decoder_attention_mask"] = padded([[1] * len(row) for row in rows], 0)
        scored = padded([[1] * (len(row) - 1) for row in rows], 0).bool()
        return replace(batch, inputs=inputs, scored=scored, written=self._decode(rows))

    def kind_of(self, output: Output) -> Kind:
        return self._kind

    def targets(self, inputs: Batch) -> Tensor | None:
        return inputs.get("labels")

    def answer(self, model: nn.Module, batch: Encoded, *, writes: bool = True) -> Answer:
        answer = super().answer(model, batch)
        if not writes or self.processing.decoder is None:
            return answer
        if not hasattr(model, "generate"):
            rows = self._follow(model, batch, answer)
        elif batch.written is None:
            rows = self._generate(model, batch.inputs, self._most_written)
        elif model is self.model:
            return replace(answer, texts=batch.written)
        else:  # A broken model would go on to the limit.
            most = 2 * batch.inputs["decoder_input_ids"].shape[1]
            rows = self._generate(model, batch.inputs, min(most, self._most_written))
        return replace(answer, texts=self._decode(rows))

    def _generate(self, model: Any, batch: Batch, most: int) -> list[list[int]]:
        """Greedily. Each row has the decoder's first tokens, and ends with its end token."""
        inputs = {k: v for k, v in batch.items() if not k.startswith(("decoder_", "labels"))}
        inputs = {
            name: x.to(model.dtype) if isinstance(x, Tensor) and x.is_floating_point() else x
            for name, x in sent_to(self.model, inputs).items()
        }
        written = model.generate(
            **inputs,
            max_new_tokens=self._within_room(most),
            do_sample=False,
            num_beams=1,
            return_dict_in_generate=True,
            **self._start(),
        )
        return [self._up_to_end(row) for row in written["sequences"].tolist()]

    def _within_room(self, tokens: int) -> int:
        room = position_limit(self.model, "decoder")
        return min(tokens, room - _PREFIX_ROOM) if room else tokens

    def _follow(self, model: nn.Module, batch: Encoded, answer: Answer) -> list[list[int]]:
        """What a model writes that only has a forward pass, such as an exported file.

        The original's text is a draft. Each pass mends it from its first wrong token on, until
        none changes, and that is the greedy text (Jacobi decoding). Where `generate` overruled the
        original, as for Whisper's first tokens, the draft's token stands.
        """
        draft = batch.inputs["decoder_input_ids"]
        choices = super().answer(self.model, batch).values.argmax(dim=-1).cpu()
        is_forced = (choices[:, :-1] != draft[:, 1:]) & answer.scored[:, :-1].cpu()

        def next_tokens(ids: Tensor) -> Tensor:
            inputs = {**batch.inputs, "decoder_input_ids": ids}
            if "decoder_attention_mask" in inputs:
                inputs["decoder_attention_mask"] = torch.ones_like(ids)
            return Task.answer(self, model, Encoded(inputs)).values.argmax(dim=-1).cpu()[:, :-1]

        # It may go on past the original's end, unless a file's length is fixed.
        most = self._within_room(min(2 * draft.shape[1], self._most_written))
        wider = (0, max(most + 1 - draft.shape[1], 0))
        with trying_quietly():
            next_tokens(longer := nn.functional.pad(draft, wider, value=self._pad_id))
            draft, is_forced = longer, nn.functional.pad(is_forced, wider)
        ids, rows = draft, list(map(self._up_to_end, draft.tolist()))
        for _ in range(draft.shape[1]):
            ids = torch.cat([draft[:, :1], draft[:, 1:].where(is_forced, next_tokens(ids))], dim=1)
            before, rows = rows, list(map(self._up_to_end, ids.tolist()))
            if rows == before:
                break
        return rows

    def _start(self) -> dict[str, int]:
        """A T5 that was built from a bare config names no first token, and takes its padding."""
        settings = self.model.generation_config
        is_named = {settings.decoder_start_token_id, settings.bos_token_id} != {None}
        return {} if is_named else {"decoder_start_token_id": self._pad_id}

    @property
    def _pad_id(self) -> int:
        return int(self.model.generation_config.pad_token_id or 0)

    def _up_to_end(self, row: list[int]) -> list[int]:
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        # BART's decoder starts with its end token.
        return next((row[: i + 1] for i in range(1, len(row)) if row[i] in ends), row)

    def _decode(self, rows: list[list[int]]) -> list[str] | None:
        decoder = self.processing.decoder
        return decoder and list(decoder.batch_decode(rows, skip_special_tokens=True))

    def label_columns(self) -> TextColumns:
        return self.columns

    def labelled_batches(self, examples: Sequence[Example]) -> Iterator[Encoded]:
        """The decoder reads each label, which gives its perplexity."""
        encoder = self.text_encoder
        for batch in encoder.batches(self._with_prompts(examples, self.processing.prompts[:1])):
            targets = [example.label for example in batch.examples]
            found = encoder.tokenizer(
                text_target=targets, truncation=True, max_length=encoder.limit
            )
            labels = padded(found["input_ids"], IGNORED)
            added = {"labels": labels, "decoder_attention_mask": (labels != IGNORED).long()}
            unlabelled = [replace(example, label=None) for example in batch.examples]
            yield Encoded({**batch.inputs, **added}, unlabelled)


class Recognition(Generation):
    """An encoder-decoder that transcribes speech, or reads or describes a picture."""

    name = "recognition"
    wanted_data = "recordings or pictures like those that the model will meet"
    decodes_labels = False
    _kind, _most_written = Kind.TRANSCRIPT, _MOST_TRANSCRIBED

    def label_columns(self) -> TextColumns:
        return self.columns if self.processing.decoder else Task.label_columns(self)

    def labelled_batches(self, examples: Sequence[Example]) -> Iterator[Encoded]:
        return self.batches(examples)


class FrameRecognition(Task):
    """A recogniser trained with CTC: a letter or a blank for each frame."""

    name = "recognition"
    wanted_data = "recordings like those that the model will meet"

    def kind_of(self, output: Output) -> Kind:
        return Kind.TRANSCRIPT

    def answer(self, model: nn.Module, batch: Encoded, *, writes: bool = True) -> Answer:
        answer = super().answer(model, batch)
        if self.processing.decoder is None:
            return answer
        frames = zip(answer.values.argmax(dim=-1), answer.scored, strict=True)
        # The blank is a special token that parts repeats, so those are not skipped.
        texts = self.processing.decoder.batch_decode([ids[real].tolist() for ids, real in frames])
        return replace(answer, texts=list(texts))

    def label_columns(self) -> TextColumns:
        return self.columns if self.processing.decoder else super().label_columns()
