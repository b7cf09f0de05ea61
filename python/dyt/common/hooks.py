"""Changes to the whole process, which wait for the first layer or edit that needs them.

Importing dyt only lists them here. A copy or a pickle skips `__init__`, so a class that needs them
also installs them in `__setstate__`.
"""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any


class Deferred:
    """Calls that are made once, at the first `install`."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], object]] = []
        self._is_installed = False
        self._lock = threading.Lock()

    def add(self, function: Callable[..., object], *args: Any) -> None:
        self._waiting.append(functools.partial(function, *args))
        if self._is_installed:
            self.install()

    def install(self) -> None:
        if not self._is_installed:  # The modules that add calls may not have been imported yet.
            importlib.import_module("dyt.api")
        self._is_installed = True
        if self._waiting:
            with self._lock:
                while self._waiting:
                    self._waiting[0]()
                    del self._waiting[0]  # Only now, so that another thread waits for the call.


LIBRARY_HOOKS = Deferred()  # They wrap the libraries' saving and loading. Any DyT needs them.
EDIT_HOOKS = Deferred()  # These are for an embedding scale, a fold or a carried scale.
EDIT_HOOKS.add(LIBRARY_HOOKS.install)


class Mark:
    """A flag on one of the user's modules, which brings the hooks that read it. Pickles name it."""

    def __init__(self) -> None:
        EDIT_HOOKS.install()

    def __reduce__(self) -> tuple[type[Mark], tuple[()]]:
        return Mark, ()
