"""Tells the task from a model's output and the labels, and collects what its measure needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, sent_to
from dyt.analysis.outputs import Output
from dyt.post_training import measures
from dyt.post_training.measures import Scored

_IGNORED = -100  # transformers' label for a token that does not count
_MAX_WRITTEN = 224
_LABELS_SHOWN = 8


def writes_text(model: nn.Module) -> bool:
    return bool(getattr(model, "can_generate", bool)())


def has_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


class Task:
    """`add` takes each batch with the original's output and the converted model's, in turn."""

    def __init__(
        self, models: Sequence[nn.Module], labels: list[Any] | None, processor: Any
    ) -> None:
        self._models, self._given, self._processor = models, labels is not None, processor
        self.labels = labels or []
        self._kind: str | None = None
        self._answers: tuple[list[Any], list[Any]] = ([], [])
        self._counts: list[float] = []
        self._classes = 0

    def add(self, batch: Batch, outputs: Sequence[Output]) -> None:
        own = None if self._given else batch.get("labels")
        by_token = isinstance(own, Tensor) and own.shape == outputs[0].real.shape != (len(own), 1)
        if own is not None and not by_token:
            self.labels += own.flatten().tolist() if isinstance(own, Tensor) else own
        self._kind = self._kind or self._choose(batch, outputs[0], by_token)
        self._classes = outputs[0].values.shape[-1]
        for model, output, answers in zip(self._models, outputs, self._answers, strict=True):
            answers += self._answer(model, batch, output)

    def _choose(self, batch: Batch, output: Output, by_token: bool) -> str:
        model, is_single = self._models[0], output.values.shape[1] == 1
        if not (self._given or self.labels):
            continues = "input_ids" in batch and not has_decoder(model)
            if output.kind == "logits" and writes_text(model) and (by_token or continues):
                return "perplexity"
            return "token accuracy" if output.kind == "logits" and by_token else "none"
        if self._processor is not None:
            return "transcript"
        if output.kind == "states":
            return "pair"
        if is_single:
            return "score" if output.values.shape[-1] == 1 else "class"
        raise ValueError(
            "labels has one value an example, but the model answers for each token; pass "
            "processor= for transcripts, or give each batch its 'labels', one a token"
        )

    def _answer(self, model: nn.Module, batch: Batch, output: Output) -> list[Any]:
        if self._kind == "class":
            return output.values[:, 0].argmax(dim=-1).tolist()
        if self._kind == "score":
            return output.values.flatten().tolist()
        if self._kind == "pair":
            return list(output.pooled("mean").cpu())
        if self._kind == "transcript":
            return self._transcribe(model, batch, output)
        return [] if self._kind == "none" else self._over_tokens(model, batch, output)

    def _over_tokens(self, model: nn.Module, batch: Batch, output: Output) -> list[float]:
        logits, real = output.values, output.real
        targets = batch["labels" if "labels" in batch else "input_ids"].to(logits.device)
        if self._kind == "perplexity" and not has_decoder(model):
            logits, targets, real = logits[:, :-1], targets[:, 1:], real[:, :-1] & real[:, 1:]
        real = real & (targets != _IGNORED)
        self._counts[len(self._answers[1]) :] = real.sum(dim=1).tolist()  # the same for both
        if self._kind == "perplexity":
            each = -logits.log_softmax(dim=-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0]
        else:
            each = (logits.argmax(dim=-1) == targets).float()
        return each.where(real, 0).sum(dim=1).tolist()

    def _transcribe(self, model: Any, batch: Batch, output: Output) -> list[str]:
        if not writes_text(model):  # CTC, whose blank is a special token that parts repeats
            rows = zip(output.values.argmax(dim=-1), output.real, strict=True)
            return list(self._processor.batch_decode([ids[real].tolist() for ids, real in rows]))
        inputs = {k: v for k, v in batch.items() if not k.startswith(("decoder_", "labels"))}
        room = getattr(model.config, "max_target_positions", 2 * _MAX_WRITTEN) // 2
        options = {"max_new_tokens": min(room, _MAX_WRITTEN), "do_sample": False}
        written = model.generate(**sent_to(model, inputs), **options)
        return list(self._processor.batch_decode(written, skip_special_tokens=True))

    def score(self) -> Scored | None:
        original, converted = self._answers
        if self._kind == "none":
            return None
        if self._kind in ("perplexity", "token accuracy"):
            return measures.over_tokens(self._kind.split()[-1], original, converted, self._counts)
        if len(original) != len(self.labels) * (2 if self._kind == "pair" else 1):
            each = (
                "two examples in a row, as the model embeds" if self._kind == "pair" else "example"
            )
            raise ValueError(
                f"there are {len(self.labels)} labels for {len(original)} examples; "
                f"pass one for each {each}"
            )
        if self._kind == "class":
            names = getattr(getattr(self._models[0], "config", None), "id2label", None) or {}
            classes = class_numbers(self.labels, names, self._classes)
            return measures.accuracy(original, converted, classes)
        if self._kind == "transcript":
            return measures.word_error_rate(original, converted, list(map(str, self.labels)))
        if self._kind == "pair":
            original, converted = map(_cosines, self._answers)
        return measures.spearman(original, converted, scores(self.labels))


def _cosines(embeddings: list[Tensor]) -> list[float]:
    return torch.cosine_similarity(
        *torch.stack(embeddings).unflatten(0, (-1, 2)).unbind(1)
    ).tolist()


def _number(label: Any) -> float:
    word = str(label).strip().casefold().replace(",", ".")
    try:
        return float({"false": "0", "true": "1"}.get(word, word))
    except ValueError:
        return math.nan


def scores(labels: Sequence[Any]) -> list[float]:
    if wrong := [label for label in labels if not math.isfinite(_number(label))]:
        raise ValueError(f"this model is scored against numbers, but a label is {wrong[0]!r}")
    return list(map(_number, labels))


def class_numbers(labels: Sequence[Any], names: dict[int, str], count: int) -> list[int]:
    """Labels are the model's names of its classes, in any case, or else their numbers."""
    known = {name.partition(",")[0].casefold(): int(i) for i, name in names.items()}
    known |= {name.casefold(): int(i) for i, name in names.items()}
    words = [str(label).strip().casefold() for label in labels]
    if all(word in known for word in words):
        return [known[word] for word in words]
    if wrong := [label for label in labels if _number(label) not in range(count)]:
        culprit = next((w for w in wrong if str(w).strip().casefold() not in known), wrong[0])
        raise ValueError(
            f"the label {culprit!r} is none of the model's classes; use the numbers 0 to "
            f"{count - 1}, or its names: {', '.join(list(names.values())[:_LABELS_SHOWN])}"
        )
    return [int(_number(label)) for label in labels]
