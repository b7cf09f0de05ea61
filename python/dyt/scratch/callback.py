"""A Monitor as a callback for transformers' Trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback


class MonitorCallback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, open_monitor: Callable[..., Any], every: int) -> None:
        self._open_monitor, self._every = open_monitor, every
        self.monitor: Any = None

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        self.on_train_end()  # of a run that raised
        self.monitor = self._open_monitor(model, every=self._every)

    def on_log(self, _: Any, state: Any, *__: Any, logs: dict[str, Any], **___: Any) -> None:
        if self.monitor is not None:
            for entry in (logs, *state.log_history[-1:]):
                entry.update(self.monitor.metrics())

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.monitor is not None:
            self.monitor.close()
