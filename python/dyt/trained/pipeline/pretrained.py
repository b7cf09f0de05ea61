"""dyt.convert_pretrained: all of `dyt convert` as one call. steps.py has the steps."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dyt.common.errors import UserError
from dyt.data.example import DataOptions
from dyt.tasks.task import Sample
from dyt.tasks.verdict import Verdict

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


@dataclass(frozen=True)
class ConvertedFolder:
    """The result of `dyt.convert_pretrained`."""

    record: dict[str, Any]  # the folder's conversion.json
    verdict: Verdict
    samples: list[Sample]  # of what the two models write, if they write text
    timing: dict[str, Any]  # as in the record, which leaves it out after `steps=`


def convert_pretrained(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    keep: str | Sequence[str] = (),
    method: Literal["auto", "carrier", "curve"] = "auto",
    dtype: str | None = None,
    int8: bool = False,
    original: str | os.PathLike[str] | None = None,
    column: str | None = None,
    encoding: str | None = None,
    prompt: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> ConvertedFolder:
    """Does what the command `dyt convert` does: loads, fits, distils, judges and saves a model.

    It needs the extra `cli`, and shows its progress on stderr. Each keyword is the command's option
    of that name, and errors name the option. The same call resumes an interrupted one. A poor model
    is saved too, so read the verdict.

    Args:
        model: A Hugging Face name or a local folder. Of a converted one, distilling goes on.
        output: The folder to make. It appears whole or not at all.
        data: A file or a folder of examples. Without it, a text model gets built-in text.
        minutes: How long to distil: 10 by default, and 0 only fits the layers.
        steps: How many steps to distil, in place of `minutes`.
        seed: Draws the examples to fit on.
        keep: Norms to leave: names, patterns or roles.
        method: As for `dyt.calibrate`.
        dtype: "float32", "float16" or "bfloat16": the type to tune for, and to measure in.
        int8: Whether to prepare the model for a static int8 quantiser.
        original: The model that a converted `model` was made from.
        column: The column of `data` that holds the text, or those of a pair, as in "a,b".
        encoding: That of the text files. By default it is guessed.
        prompt: What goes before each text.
        device: Such as "cpu" or "cuda:1". By default a GPU, if any.
        overwrite: Whether to replace an earlier output.

    Returns:
        An object with the `verdict`, which has a `name` and a `reason`, and the `record` that is
        saved as conversion.json.

    Raises:
        ValueError: An argument, the model or the data is wrong, or `output` is in the way.
        OSError: A file cannot be read or written.

    Examples:
        >>> import dyt
        >>> result = dyt.convert_pretrained("distilbert/distilgpt2", "gpt2-dyt", minutes=0)
        >>> result.verdict.name in ("close", "fair", "poor", "undecided")
        True
    """
    request = Request(
        os.fspath(model),
        minutes=minutes,
        steps=steps,
        seed=seed,
        data=DataOptions(None if data is None else Path(data), column, encoding, prompt),
        device=device,
        keep=[keep] if isinstance(keep, str) else keep,
        method=method,
        dtype=dtype,
        original=None if original is None else os.fspath(original),
        int8=int8,
    )
    from dyt.common.workspace import Workspace

    inputs = [Path(model), request.data.path, Path(original) if original else None]
    with Workspace(
        Path(output), marker="conversion.json", overwrite=overwrite, resumes=True, inputs=inputs
    ) as workspace:
        # transformers takes seconds to import, so a wrong output is refused first.
        from dyt.hub.loaded_model import keeping_verbosity
        from dyt.trained.pipeline.steps import Conversion

        with keeping_verbosity():
            conversion = Conversion(workspace, request)
            record = conversion.run()
    return ConvertedFolder(record, conversion.verdict, conversion.samples, conversion.timing)
