"""Reads CSV and TSV: finds the separator, the quoting and the header."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from dyt.data.discovery import DataError

_SAMPLE_ROWS = 200
_NO_SEPARATOR = "\x1f"
# The standard's, Spark's, and none at all: a quote is then a character like any other.
_QUOTINGS: tuple[dict[str, Any], ...] = ({}, {"escapechar": "\\"}, {"quoting": csv.QUOTE_NONE})


def table_records(
    lines: Callable[[], Iterable[str]], path: Path, known: set[str]
) -> Iterator[dict[str, str]]:
    """`lines` starts the file anew. `known` has names that a header may have, in lower case."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    dialect = _dialect(lines, known)
    rows = _rows(lines(), dialect, path)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS)) or [(0, [])]
    width = Counter(len(cells) for _, cells in sample).most_common(1)[0][0]
    # Title rows are emptier than the table.
    filled = [min(sum(map(bool, cells)), 2) for _, cells in sample[:20]]
    start = next(
        i for i, (_, c) in enumerate(sample) if filled[i] == max(filled) or _names(c, known)
    )
    start += _groups_columns([cells for _, cells in sample[start:]], known)
    first, below = sample[start][1], [cells for _, cells in sample[start + 1 :]]
    names = [str(i + 1) for i in range(max(width, len(first)))]
    if has_header := _is_header(first, below, known):
        # R gives no name to the column of row numbers.
        named = ["", *first] if below and {len(c) for c in below} == {len(first) + 1} else first
        names = [c if c and c not in named[:i] else str(i + 1) for i, c in enumerate(named)]
    for line, cells in itertools.chain(sample[start:], rows):
        if any(cells[len(names) :]):
            raise DataError(
                f"{path}, line {line}: {len(cells)} cells, but the table has {len(names)} columns; "
                f"put quotes round text that contains {dialect['delimiter']!r}"
            )
        if cells and not (has_header and cells == first):
            yield dict(zip(names, cells, strict=False))


def _dialect(lines: Callable[[], Iterable[str]], known: set[str]) -> dict[str, Any]:
    """The separator that gives the most even table, and the quoting that loses no row of it."""

    def merit(text: Iterable[str], **dialect: Any) -> tuple[float, int, int]:
        try:
            rows = csv.reader(text, skipinitialspace=True, **dialect)
            widths = Counter(map(len, filter(any, rows))) or Counter([1])
        except csv.Error:
            return 0, 0, 0
        width, count = widths.most_common(1)[0]
        return count / widths.total() * (1 if width > 1 else 0.6), width, count

    sample = list(itertools.islice(filter(str.strip, lines()), _SAMPLE_ROWS))
    choices = _NO_SEPARATOR if _names(sample[:1], known) else _NO_SEPARATOR + ",;\t|"
    mark = max(choices, key=lambda c: max(merit(sample, delimiter=c, **q) for q in _QUOTINGS[::2]))
    quotings = _QUOTINGS if mark in "\t" + _NO_SEPARATOR else _QUOTINGS[:2]
    merits = [merit(lines(), delimiter=mark, strict=True, **quoting) for quoting in quotings]
    best = 0 if merits[0][0] and mark != "\t" else merits.index(max(merits))
    return {"delimiter": mark, **quotings[best]}


def _rows(lines: Iterable[str], dialect: Any, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(lines, skipinitialspace=True, strict=True, **dialect), 0
    try:
        for cells in filter(any, reader):
            yield (line := reader.line_num), [cell.rstrip() for cell in cells]
    except csv.Error as error:
        raise DataError(f"{path}, line {line + 1}: a quote is not closed ({error})") from None


def _names(cells: list[str], known: set[str]) -> bool:
    return any(cell.strip(' "\n').casefold() in known for cell in cells)


def _groups_columns(rows: list[list[str]], known: set[str]) -> bool:
    """Whether the first row has a spreadsheet's merged cells, above the real header."""
    if len(rows) < 3 or all(rows[0][1:]) or _names(rows[0], known) or not all(rows[1]):
        return False
    is_likely = _names(rows[1], known) or any(map(is_number, rows[2]))
    return is_likely and _is_header(rows[1], rows[2:], known)


def _is_header(first: list[str], below: list[list[str]], known: set[str]) -> bool:
    """A number, a sentence, or a label that recurs in its column is no column's name."""
    others = {pair for cells in below if cells != first for pair in enumerate(cells)}
    if any(c and (is_number(c) or (i, c) in others) for i, c in enumerate(first)):
        return False
    over_numbers = below and any(map(is_number, below[0]))
    return bool(over_numbers) or _names(first, known) or all(len(c.split()) < 4 for c in first)


def is_number(value: object) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d(e[-+]?\d+)?|true|false", str(value).strip().lower()))
