"""Progress on stderr: a bar on a terminal, and an update now and then in a log."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Protocol

from tqdm import tqdm

from dyt.common.tables import printable

_LOG_EVERY_SECONDS = 15


class Update(Protocol):
    def __call__(self, done: float, note: str = "") -> None: ...


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def stage(title: str, done_before: float = 0) -> Iterator[Update]:
    """Gives a function that takes the share done, from 0 to 1."""
    with tqdm(
        desc=title,
        total=1,
        initial=done_before,
        bar_format="{l_bar}{bar:20}| {elapsed}<{remaining}{postfix}",
        mininterval=0.1 if sys.stderr.isatty() else _LOG_EVERY_SECONDS,
        miniters=0,
    ) as bar:

        def update(done: float, note: str = "") -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(min(done, 1) - bar.n)

        yield update
        bar.n = 1
