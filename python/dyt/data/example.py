"""What a command is asked to read, and one example of it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dyt.common.errors import UserError


@dataclass(frozen=True)
class DataOptions:
    """With no path, a command reads the built-in text."""

    path: Path | None = None
    column: str | None = None
    encoding: str | None = None
    prompt: str | None = None

    @property
    def description(self) -> str:
        """For files that get shared, so it gives no name."""
        return "built-in text" if self.path is None else "the user's own data"

    def require(self) -> None:
        """Called before a long download."""
        if self.path is not None and not self.path.exists():
            raise UserError(f"the data {self.path} does not exist")


@dataclass(frozen=True)
class Example:
    """One text, a pair of texts, or a file with a picture or a recording."""

    texts: tuple[str, ...] = ()
    file: Path | None = None
    label: Any = None
    is_chat: bool = False  # A chat template wrote the text, with its special tokens.
    prompt: str = ""  # goes before the first text
    clip: int = 0  # which part of a long recording

    def __str__(self) -> str:
        return self.file.name if self.file else self.prompt + " | ".join(self.texts)


class ClassLabel(NamedTuple):
    """A class's number in a file that also says what the numbers stand for."""

    number: int
    name: str


@dataclass(frozen=True)
class TextColumns:
    """What a task reads from a record.

    "either" is one text or a pair, which are different inputs, as for a classifier. "each" is one
    text or a pair whose texts go in separately, as for an embedding model.
    """

    count: Literal["one", "pair", "either", "each"] = "each"
    reader: str = "the model"  # for messages, such as "a reranker"
