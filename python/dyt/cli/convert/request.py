"""What the user asked of `dyt convert`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dyt.cli.errors import CommandError

_DEFAULT_MINUTES = 10


@dataclass
class Request:
    """The command's options. Afterwards just one of `minutes` and `steps` is None."""

    model: str
    minutes: float | None = None
    steps: int | None = None
    seed: int = 0
    data: Path | None = None
    column: str | None = None
    encoding: str | None = None
    prompt: str | None = None
    device: str | None = None
    keep: Sequence[str] = ()
    method: Literal["auto", "carrier", "curve"] = "auto"
    dtype: str | None = None
    original: str | None = None
    int8: bool = False

    def __post_init__(self) -> None:
        if self.minutes is not None and self.steps is not None:
            raise CommandError("pass --minutes or --steps, not both")
        if self.minutes is None and self.steps is None:
            self.minutes = _DEFAULT_MINUTES
        if not 0 <= (self.minutes or 0) < math.inf:
            raise CommandError(f"--minutes must be 0 or more, but is {self.minutes}")

    @property
    def distils(self) -> bool:
        return bool(self.minutes or self.steps)
