"""Maps the user's labels to a model's classes, or to scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dyt.data.example import ClassLabel

_HIDDEN = -1  # Benchmarks give this in place of a label that they keep secret.
_NAMES_SHOWN = 8


def _number(label: Any) -> float:
    if isinstance(label, ClassLabel):
        return label.number
    word = str(label).strip().casefold().replace(",", ".")
    try:
        return float({"false": "0", "true": "1"}.get(word, word))
    except ValueError:
        return math.nan


def scores(labels: Sequence[Any]) -> list[float]:
    if wrong := [label for label in labels if not math.isfinite(_number(label))]:
        raise ValueError(f"this model is scored against numbers, but a label is {wrong[0]!r}")
    return list(map(_number, labels))


def class_numbers(
    labels: Sequence[Any], names: Sequence[str], *, may_be_hidden: bool = False
) -> list[int | None]:
    """Labels are the model's names of its classes, in any case, or else their numbers.

    Map them once: where classes are named by numbers, a second time would take a number for a name.
    """
    known = {name.partition(",")[0].casefold(): i for i, name in enumerate(names)}
    known |= {name.casefold(): i for i, name in enumerate(names)}
    words = [_word(label) for label in labels]
    numbers = list(map(_number, labels))
    # With no 0 among them, the labels may be -1 and 1, and neither is hidden.
    hides = may_be_hidden and str(_HIDDEN) not in known and 0 in numbers
    shown = [not (hides and number == _HIDDEN) for number in numbers]
    is_named = any(name != f"LABEL_{i}" for i, name in enumerate(names))

    if is_named and any(isinstance(label, ClassLabel) for label in labels):
        # The file says what its numbers mean, and they need not be the model's.
        found = [_class_named(word, known) for word in words]
    elif all(word in known for word, is_shown in zip(words, shown, strict=True) if is_shown):
        found = [known.get(word) for word in words]
    else:
        found = [int(number) if number in range(len(names)) else None for number in numbers]

    if wrong := [i for i, number in enumerate(found) if shown[i] and number is None]:
        culprit = labels[next((i for i in wrong if words[i] not in known), wrong[0])]
        raise ValueError(
            f"the label {getattr(culprit, 'name', culprit)!r} is none of the model's classes; use "
            f"the numbers 0 to {len(names) - 1}, or its names: {', '.join(names[:_NAMES_SHOWN])}"
        )
    return [number if is_shown else None for number, is_shown in zip(found, shown, strict=True)]


def _word(label: Any) -> str:
    word = label.name if isinstance(label, ClassLabel) else label
    is_whole = isinstance(word, float) and word.is_integer()
    return str(int(word) if is_whole else word).strip().casefold()


def _class_named(word: str, known: dict[str, int]) -> int | None:
    """Data sets shorten names, as "pos" for "positive"."""
    if word in known:
        return known[word]
    longer = {number for name, number in known.items() if name.startswith(word)}
    return longer.pop() if len(longer) == 1 and word.isalpha() else None
