"""Wraps a library's function, once there is a DyT layer and that library is imported.

transformers, diffusers, timm and PEFT offer no hook for saving, and a module does not know the
model that it is in. So a record can be complete only if it is made inside their own call.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dyt.common.hooks import LIBRARY_HOOKS

Wrapper = Callable[..., Any]

_WRAPPERS: dict[str, dict[str, Wrapper]] = {}


def wraps_library(module: str, *names: str) -> Callable[[Wrapper], Wrapper]:
    """A decorator. Calls of these functions go to the decorated one, with the original first."""

    def register(wrapper: Wrapper) -> Wrapper:
        for name in names:
            LIBRARY_HOOKS.add(_install, module, name, wrapper)
        return wrapper

    return register


def _install(module: str, name: str, wrapper: Wrapper) -> None:
    if not _WRAPPERS:
        sys.meta_path.insert(0, _AfterImport())
    if sys.modules.get(module):  # import_module waits for a thread that is still importing it.
        _wrap(importlib.import_module(module), name, wrapper)
    _WRAPPERS.setdefault(module, {})[name] = wrapper


def _wrap(module: ModuleType, name: str, wrapper: Wrapper) -> None:
    holder, _, name = name.rpartition(".")
    owner = getattr(module, holder, None) if holder else module
    if owner is None or (found := vars(owner).get(name)) is None:
        return  # A version that dyt does not support must still import.
    if holder and owner.__name__ != holder:
        return  # An alias of a class that is wrapped under its own name.
    original = getattr(found, "__func__", found)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)


class _AfterImport:
    """An import finder, for libraries that are imported after the first layer is made."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _WRAPPERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                for function, wrapper in _WRAPPERS.get(module.__name__, {}).items():
                    _wrap(module, function, wrapper)

            vars(spec.loader)["exec_module"] = execute_and_wrap
        return spec
