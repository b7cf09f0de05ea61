"""Forward passes that can be paused at a norm.

Fitting a norm needs its input on every batch, after all earlier norms have been replaced. Starting
each batch again for each norm would cost the square of the depth. So each pass lives on a thread of
its own, used as a coroutine: only one thread runs at any time. A model whose passes share state
cannot be paused like that, and does start again.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

import torch

from dyt.common.torch_internals import TorchDispatchMode

Stop = TypeVar("Stop")
# A forward pass, which is given the function to call wherever it should pause.
Forward = Callable[[Callable[[Stop], None]], object]
Context = Callable[[], AbstractContextManager[object]]


class _Abandoned(BaseException):
    """Unwinds a pass that is no longer needed."""


def _restoring_mode_flags() -> TorchDispatchMode:
    """A mode under which nothing runs.

    PyTorch notes for the whole process that a mode is active, and each mode puts back what it
    found. Passes end in any order, and would leave the note, which turns off every DyT's kernel.
    """
    return TorchDispatchMode()


class Pass(threading.Thread, Generic[Stop]):
    def __init__(self, forward: Forward[Stop], device: torch.device, context: Context) -> None:
        super().__init__(daemon=True)
        self.stop: Stop | None = None  # where it is paused; None before the start and at the end
        self._forward, self._context = forward, context
        # Autocast belongs to a thread, so the caller's is carried over.
        self._autocast = torch.autocast(
            device.type,
            dtype=torch.get_autocast_dtype(device.type),
            enabled=torch.is_autocast_enabled(device.type),
        )
        self._may_run = threading.Semaphore(0)
        self._paused = threading.Semaphore(0)
        self._abandoned = False
        self._error: BaseException | None = None

    def advance(self) -> None:
        """Runs the pass to its next pause, or to its end."""
        if self.ident is None:
            self.start()
        with _restoring_mode_flags():
            self._may_run.release()
            self._paused.acquire()
        if self._error is not None:
            raise self._error

    def _pause(self, stop: Stop) -> None:
        """Called from inside the pass. Returns at the next `advance`."""
        self.stop = stop
        self._paused.release()
        self._may_run.acquire()
        self.stop = None
        if self._abandoned:
            raise _Abandoned

    def close(self) -> None:
        self._abandoned = True
        if self.ident is not None:
            with _restoring_mode_flags():
                # One more, in case an interrupt came before it took the last.
                self._may_run.release(2)
                self.join()

    def run(self) -> None:
        self._may_run.acquire()
        try:
            with torch.no_grad(), self._autocast, self._context():
                self._forward(self._pause)
        except _Abandoned:
            pass
        except BaseException as error:
            self._error = error
        self._paused.release()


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
