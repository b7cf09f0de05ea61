"""Scores both models against labels: accuracy, rank correlation, perplexity or word errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dyt._core import measures
from dyt._core.measures import Comparison, Kind
from dyt.tasks.generating import IGNORED
from dyt.tasks.quality import word_numbers
from dyt.tasks.task import Answer

Figures = dict[str, Any]


@dataclass(frozen=True)
class Scored:
    """A measure, and for each example what the two models gave and how much worse ours did."""

    name: str
    figures: Figures
    original: Sequence[Any]
    converted: Sequence[Any]
    harm: Sequence[float]


def predictions(answer: Answer) -> list[Any]:
    """What an example's one label is compared with."""
    if answer.kind is Kind.TRANSCRIPT and answer.texts is not None:
        return answer.texts
    if answer.kind is Kind.EMBEDDING:
        return list(answer.values[:, 0].cpu())
    if answer.kind is Kind.SCORE:
        return answer.values.flatten().tolist()
    if answer.values.shape[1] == 1:
        return answer.values[:, 0].argmax(dim=-1).tolist()
    raise ValueError(
        "labels has one value an example, but the model answers for each token; pass "
        "processor= for transcripts, or give each batch its 'labels', one a token"
    )


def against_labels(
    kind: Kind, original: list[Any], converted: list[Any], labels: list[Any]
) -> Scored:
    if kind is Kind.TRANSCRIPT:
        return _word_error_rate(original, converted, list(map(str, labels)))
    if kind is Kind.EMBEDDING:
        return _spearman(_cosines(original), _cosines(converted), labels)
    if kind is Kind.SCORE:
        return _spearman(original, converted, labels)
    theirs, ours = (
        [float(a == b) for a, b in zip(choices, labels, strict=True)]
        for choices in (original, converted)
    )
    figures = measures.paired_accuracy(theirs, ours)
    return Scored("accuracy", figures, original, converted, _minus(theirs, ours))


def _cosines(embeddings: list[Tensor]) -> list[float]:
    first, second = torch.stack(embeddings).unflatten(0, (-1, 2)).unbind(1)
    return torch.cosine_similarity(first, second).tolist()


def _spearman(original: list[float], converted: list[float], labels: list[float]) -> Scored:
    if len(set(labels)) < 2:
        raise ValueError("a correlation needs labels that differ, but all are the same")
    figures = measures.paired_rank_correlation(original, converted, labels)
    harm = list(map(abs, _minus(original, converted)))
    return Scored("spearman", figures, original, converted, harm)


def _word_error_rate(original: list[str], converted: list[str], labels: list[str]) -> Scored:
    wanted = list(map(word_numbers, labels))
    theirs, ours = (
        list(map(measures.edit_distance, wanted, map(word_numbers, texts)))
        for texts in (original, converted)
    )
    figures = measures.paired_rate(theirs, ours, list(map(len, wanted)))
    return Scored("word_error_rate", figures, original, converted, _minus(ours, theirs))


def perplexity(comparison: Comparison) -> Scored:
    (theirs, counts), (ours, _) = map(comparison.totals, ("original_loss", "loss"))
    original, converted = (
        torch.tensor(comparison.values(name)).exp().tolist() for name in ("original_loss", "loss")
    )
    figures = measures.paired_perplexity(theirs, ours, counts)
    return Scored("perplexity", figures, original, converted, comparison.values("loss_gap"))


def token_hits(answer: Answer, labels: Tensor) -> list[tuple[int, int]]:
    """For each example, how many of its tokens are right, and how many count."""
    labels = labels.to(answer.values.device)
    counted = answer.scored & (labels != IGNORED)
    hits = counted & (answer.values.argmax(dim=-1) == labels)
    return list(zip(hits.sum(dim=1).tolist(), counted.sum(dim=1).tolist(), strict=True))


def token_accuracy(original: list[tuple[int, int]], converted: list[tuple[int, int]]) -> Scored:
    (theirs, counts), (ours, _) = (zip(*each, strict=True) for each in (original, converted))
    before, after = ([hits / max(n, 1) for hits, n in each] for each in (original, converted))
    figures = measures.paired_rate(theirs, ours, counts)
    return Scored("accuracy", figures, before, after, _minus(before, after))


def closeness(comparison: Comparison, measure: str) -> Scored:
    """One of the measures that need no label, in the same form."""
    summary, best = comparison.summary(measure), measures.distance(measure, 0)
    mean, ends = summary["mean"], summary["interval"]
    figures = {
        "original": best,
        "original_interval": ends and [best, best],
        "converted": mean,
        "converted_interval": ends,
        "difference": None if mean is None else mean - best,
        "difference_interval": ends and [end - best for end in ends],
    }
    values = comparison.values(measure) or [math.nan] * comparison.examples
    return Scored(measure, figures, [best] * len(values), values, [0] * len(values))


def _minus(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [a - b for a, b in zip(first, second, strict=True)]
