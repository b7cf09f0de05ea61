"""Saves a distillation as it goes, so that it can be resumed."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from dyt.common.workspace import Workspace
from dyt.trained.distilling.distillation import Distiller, Step

_MIN_SECONDS_BETWEEN = 20
# Saving takes at most one part in this many of the time.
_TIME_PER_SAVE = 40


def save_tensors(workspace: Workspace, name: str, tensors: dict[str, Tensor], **notes: str) -> None:
    with workspace.writing(name) as path:
        dense = {key: tensor.contiguous() for key, tensor in tensors.items()}
        safetensors.torch.save_file(dense, path, notes or None)


def load_tensors(workspace: Workspace, name: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the notes, or nothing if there is no such file."""
    if not (workspace.folder / name).exists():
        return {}, {}
    try:
        with safetensors.safe_open(workspace.folder / name, "pt") as file:
            return {key: file.get_tensor(key) for key in list(file.keys())}, file.metadata() or {}
    except safetensors.SafetensorError:
        raise workspace.damaged(name) from None


class Checkpoints:
    def __init__(
        self, workspace: Workspace, name: str, distiller: Distiller, history: list[Any]
    ) -> None:
        """Takes `distiller` and the history of its quality to where the last run stopped."""
        self._workspace, self._distiller, self._history = workspace, distiller, history
        self._name = name
        self._due = time.monotonic() + _MIN_SECONDS_BETWEEN
        state, notes = load_tensors(workspace, name)
        if state:
            distiller.load(state)
            distiller.position = Step(**json.loads(notes["position"]))
            history[:] = json.loads(notes["history"])

    def save(self) -> None:
        started = time.monotonic()
        position = json.dumps(dataclasses.asdict(self._distiller.position))
        notes = {"position": position, "history": json.dumps(self._history)}
        save_tensors(self._workspace, self._name, self._distiller.state(), **notes)
        now = time.monotonic()
        self._due = now + max(_MIN_SECONDS_BETWEEN, _TIME_PER_SAVE * (now - started))

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C or a SIGTERM only sets the event, so that a step can end. A second one is obeyed."""
    asked = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM)
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in numbers if in_main}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def ask(*_: object) -> None:
        asked.set()
        restore()

    for number in before:
        signal.signal(number, ask)
    try:
        yield asked
    finally:
        restore()
