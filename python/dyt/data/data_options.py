"""The options that say what a command reads."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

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
