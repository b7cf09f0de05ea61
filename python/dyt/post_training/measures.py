"""A task's own measures for two models on the same examples, with 95% intervals."""

from __future__ import annotations

import importlib
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# With fewer examples, resampling them says too little of the examples that were not seen.
MIN_EXAMPLES = 10
_RESAMPLES = 1000
_RULE_OF_THREE = 3

Figures = dict[str, Any]


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"evaluating needs {name}: pip install 'dyt[eval]'") from error


@dataclass(frozen=True)
class Scored:
    """A measure, and for each example what the two models gave and how much worse ours did."""

    name: str
    figures: Figures
    original: Sequence[Any]
    converted: Sequence[Any]
    harm: Sequence[float]


def ratio(
    original: Sequence[float],
    converted: Sequence[float],
    counts: Sequence[float] | None = None,
    finish: Callable[[Any], Any] = lambda value: value,
) -> Figures:
    """The sum over the examples, divided by the sum of their counts. With none, the mean."""
    counts = [1] * len(original) if counts is None else counts
    return _compared(lambda x, n: finish(x.sum(-1) / n.sum(-1)), original, converted, counts)


def accuracy(original: list[int], converted: list[int], labels: list[int]) -> Scored:
    hits = [[int(a == b) for a, b in zip(c, labels, strict=True)] for c in (original, converted)]
    figures = ratio(hits[0], hits[1])
    # Resampling sees no doubt where all examples are alike.
    for side, row in zip(("original", "converted"), hits, strict=True):
        interval = (
            library("scipy.stats").binomtest(sum(row), len(row)).proportion_ci(0.95, "wilson")
        )
        figures[f"{side}_interval"] = [float(interval.low), float(interval.high)]
    if hits[0] == hits[1] and figures["difference_interval"]:
        figures["difference_interval"] = [sign * _RULE_OF_THREE / len(labels) for sign in (-1, 1)]
    return Scored("accuracy", figures, original, converted, _minus(*hits))


def spearman(original: list[float], converted: list[float], labels: list[float]) -> Scored:
    if len(set(labels)) < 2:
        raise ValueError("a correlation needs labels that differ, but all are the same")
    stats = library("scipy.stats")

    def correlation(*columns: Any) -> Any:
        return stats.pearsonr(*(stats.rankdata(c, axis=-1) for c in columns), axis=-1).statistic

    figures = _compared(correlation, original, converted, labels)
    harm = list(map(abs, _minus(original, converted)))
    return Scored("spearman", figures, original, converted, harm)


def over_tokens(
    name: str, original: list[float], converted: list[float], counts: list[float]
) -> Scored:
    """ "perplexity" from each example's summed loss, or "accuracy" from its right tokens."""
    finish = library("numpy").exp if name == "perplexity" else lambda value: value
    theirs, ours = (
        [total / max(count, 1) for total, count in zip(totals, counts, strict=True)]
        for totals in (original, converted)
    )
    harm = _minus(ours, theirs) if name == "perplexity" else _minus(theirs, ours)
    each = ([float(finish(value)) for value in values] for values in (theirs, ours))
    return Scored(name, ratio(original, converted, counts, finish), next(each), next(each), harm)


def word_error_rate(original: list[str], converted: list[str], labels: list[str]) -> Scored:
    """Case and punctuation do not count."""
    jiwer = library("jiwer")
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    wanted = [" ".join(plain(label).split()) for label in labels]

    def errors(texts: list[str]) -> list[float]:
        said = (" ".join(plain(text).split()) for text in texts)
        found = map(jiwer.process_words, wanted, said)
        return [each.substitutions + each.deletions + each.insertions for each in found]

    theirs, ours = errors(original), errors(converted)
    figures = ratio(theirs, ours, [len(label.split()) for label in wanted])
    return Scored("word_error_rate", figures, original, converted, _minus(ours, theirs))


def _minus(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [a - b for a, b in zip(first, second, strict=True)]


def _compared(measure: Callable[[Any, Any], Any], *columns: Sequence[float]) -> Figures:
    """A paired bootstrap. The columns: the original's, the converted model's, a shared one."""
    numpy, stats = library("numpy"), library("scipy.stats")
    arrays = [numpy.asarray(column, dtype=float) for column in columns]

    def all_three(theirs: Any, ours: Any, shared: Any, axis: int = -1) -> Any:
        before, after = measure(theirs, shared), measure(ours, shared)
        return numpy.stack([before, after, after - before])

    intervals: list[Any] = [[math.nan]] * 3
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A constant or an overflow comes out as None.
        values = all_three(*arrays).tolist()
        if len(arrays[0]) >= MIN_EXAMPLES:
            options = {"n_resamples": _RESAMPLES, "batch": 50, "method": "percentile", "rng": 0}
            found = stats.bootstrap(arrays, all_three, paired=True, **options).confidence_interval
            intervals = numpy.stack(found, axis=1).tolist()
    figures: Figures = {}
    sides = ("original", "converted", "difference")
    for side, value, interval in zip(sides, values, intervals, strict=True):
        figures[side] = value if math.isfinite(value) else None
        figures[f"{side}_interval"] = interval if all(map(math.isfinite, interval)) else None
    return figures
