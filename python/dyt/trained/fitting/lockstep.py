"""Forward passes that can be paused at a norm.

Fitting a norm needs its input on every batch, after all earlier norms have been replaced. Starting
each batch again for each norm would cost the square of the depth. So each pass is a greenlet, a
coroutine on the caller's thread. A thread for each would bring its own team of OpenMP threads. A
model whose passes share state cannot be paused like that, and does start again.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

import torch

from dyt.common.torch_internals import keeping_thread_state

Stop = TypeVar("Stop")
# A forward pass, which is given the function to call wherever it should pause.
Forward = Callable[[Callable[[Stop], None]], object]
Context = Callable[[], AbstractContextManager[object]]
# Each error in PyTorch's C++ records the last 64 frames, even one that transformers catches. Above
# a greenlet's first frame lies whatever its caller has put there since, and reading that can crash.
_OWN_FRAMES = 64


def _nested(depth: int, function: Callable[[], None]) -> None:
    """Calls it under at least this many frames of C. A plain call of Python would add none."""
    return functools.partial(_nested, depth - 1, function)() if depth else function()


class _Abandoned(BaseException):
    """Unwinds a pass that is no longer needed."""


class Pass(Generic[Stop]):
    """It starts with the caller's autocast and default device, and without its dispatch modes."""

    def __init__(self, forward: Forward[Stop], device: torch.device, context: Context) -> None:
        from greenlet import greenlet  # here, since the layer alone must import with only torch

        self.stop: Stop | None = None  # where it is paused; None before the start and at the end
        self._forward, self._device, self._context = forward, device, context
        self._greenlet = greenlet(functools.partial(_nested, _OWN_FRAMES, self._run))

    def advance(self) -> None:
        """Runs the pass to its next pause, or to its end."""
        with keeping_thread_state(self._device):
            self._greenlet.switch()

    def close(self) -> None:
        with keeping_thread_state(self._device):
            self._greenlet.throw()

    def _run(self) -> None:
        with torch.no_grad(), self._context():
            self._forward(self._pause)

    def _pause(self, stop: Stop) -> None:
        """Called from inside the pass. Returns at the next `advance`, and raises at `close`."""
        self.stop = stop
        try:
            with keeping_thread_state(self._device):
                self._greenlet.parent.switch()
        finally:
            self.stop = None


class Replay(Generic[Stop]):
    """As `Pass`, but each step runs from the start, and leaves nothing half done."""

    def __init__(self, forward: Forward[Stop], context: Context) -> None:
        self.stop: Stop | None = None
        self._forward, self._context, self._steps = forward, context, 0

    def advance(self) -> None:
        pauses = itertools.count(1)
        self.stop, self._steps = None, self._steps + 1

        def pause(stop: Stop) -> None:
            if next(pauses) == self._steps:
                self.stop = stop
                raise _Abandoned

        with contextlib.suppress(_Abandoned), self._context():
            self._forward(pause)

    def close(self) -> None:
        self.stop = None
