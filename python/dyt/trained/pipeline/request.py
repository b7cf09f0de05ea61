"""What the user asked of `dyt convert`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dyt.common.errors import UserError
from dyt.data.data_options import DataOptions

METHODS = ("auto", "carrier", "curve")
DTYPES = ("float32", "float16", "bfloat16")
_DEFAULT_MINUTES = 10


@dataclass
class Request:
    """The command's options. Afterwards just one of `minutes` and `steps` is None."""

    model: str
    minutes: float | None = None
    steps: int | None = None
    seed: int = 0
    data: DataOptions = DataOptions()  # noqa: RUF009 (it is frozen)
    device: str | None = None
    keep: Sequence[str] = ()
    method: Literal["auto", "carrier", "curve"] = "auto"
    dtype: str | None = None
    original: str | None = None
    int8: bool = False

    def __post_init__(self) -> None:
        if self.minutes is not None and self.steps is not None:
            raise UserError("pass --minutes or --steps, not both")
        if self.minutes is None and self.steps is None:
            self.minutes = _DEFAULT_MINUTES
        if not 0 <= (self.minutes or 0) < math.inf:
            raise UserError(f"--minutes must be 0 or more, but is {self.minutes}")
        for name, count in (("steps", self.steps or 0), ("seed", self.seed)):
            if not isinstance(count, int) or count < 0:
                raise UserError(f"--{name} must be a whole number from 0, but is {count!r}")
        for name, value, known in (("method", self.method, METHODS), ("dtype", self.dtype, DTYPES)):
            if value not in (*known, None):
                raise UserError(f"--{name} must be one of {', '.join(known)}, but is {value!r}")

    @property
    def distils(self) -> bool:
        return bool(self.minutes or self.steps)
