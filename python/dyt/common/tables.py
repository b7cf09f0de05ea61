"""Tables of text, for a terminal and for the manual's pages."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@dataclass(frozen=True)
class Table:
    header: Sequence[str]  # may be empty
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    numeric: bool = True  # whether the columns after the first are set to the right

    def __str__(self) -> str:
        """The last cell of a row that is set to the left may run on under the later columns."""
        rows = [[printable(cell) for cell in row] for row in (self.header, *self.rows) if row]
        sized = rows if self.numeric else [row[:-1] for row in rows]
        widths = [
            max((len(row[i]) for row in sized if i < len(row)), default=0)
            for i in range(max(map(len, rows), default=0))
        ]
        pad = str.rjust if self.numeric else str.ljust
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(pad, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, *map(printable, self.notes)])

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def with_blocks(page: str, blocks: Mapping[str, str]) -> str:
    """Puts each text between the lines `<!-- NAME -->` and `<!-- end -->` of a Markdown page."""
    for name, text in blocks.items():
        start, end = f"<!-- {name} -->", "<!-- end -->"
        before, _, rest = page.partition(start)
        if not re.match(rf"((?!<!--).)*{end}", rest, re.DOTALL):
            raise ValueError(f"the page needs the lines {start} and {end}")
        page = f"{before}{start}\n\n{text}\n\n{end}{rest.partition(end)[2]}"
    return page


def some_of(names: Sequence[str], shown: int = 1) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
