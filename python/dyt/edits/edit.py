"""Edit: one kind of change to a model, which applies, describes and checks itself."""

from __future__ import annotations

import inspect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

Named = Sequence[tuple[str, nn.Module]]  # each module of a model, under each of its paths
Rename = Callable[[str], str | None]  # None for a module that the model lacks

ONLY_ITS_SIZES = (
    "this model's residual stream has a basis of its own, so it loads only with its own blocks "
    "and sizes. If it has a carried scale, load it so, and call dyt.restore_norms to change it"
)


class Edit(ABC):
    """All changes of one kind. `value` is their JSON, which names modules by their paths."""

    FIELD: ClassVar[str]  # of the record
    FORM: ClassVar[Any]  # of `value`; see `fault_in`
    REQUIRED_SINCE: ClassVar[float] = math.inf  # a version of the record

    def __init__(self, value: Any) -> None:
        self.value = value
        self.added: list[nn.Module] = []  # by `apply`, with tensors that only a checkpoint can fill

    @staticmethod
    @abstractmethod
    def describe(modules: Named) -> Any:
        """The `value` for a model as it is now."""

    @abstractmethod
    def renamed(self, rename: Rename) -> Any:
        """The `value` with other paths, and without the changes to modules that have none."""

    @abstractmethod
    def apply(self, model: nn.Module, originals: Mapping[str, nn.Module]) -> None:
        """Makes the changes, with starting values. `originals` has the modules before any edit."""

    def finish(self) -> None:  # noqa: B027 (most edits have nothing left to do)
        """Called once a checkpoint's weights are in."""

    def fault(self) -> str | None:
        """What is wrong with a `value` that was read from a file."""
        return fault_in(self.value, self.FORM, self.FIELD)


def fault_in(value: Any, form: Any, where: str) -> str | None:
    """Compares JSON with a form.

    A form is a type, a test, `[form]` for a list, `{str: form}` for an object with any keys, or a
    dict with the form of each key.
    """
    parts: Iterable[tuple[Any, Any, str]] = ()
    if isinstance(form, list):
        if fits := isinstance(value, list):
            parts = ((item, form[0], f"{where}[{i}]") for i, item in enumerate(value))
    elif isinstance(form, dict):
        if fits := isinstance(value, dict):
            forms = dict.fromkeys(value, form[str]) if str in form else form
            parts = ((value.get(key), each, f"{where}.{key}") for key, each in forms.items())
    else:
        fits = form(value) if inspect.isfunction(form) else isinstance(value, form)
    if not fits:
        return f"{where} is {value!r}"
    return next(filter(None, itertools.starmap(fault_in, parts)), None)


def are_names(value: Any) -> bool:
    """Whether it is a list of at least one path."""
    return bool(value) and fault_in(value, [str], "") is None


def each_renamed(names: Iterable[str], rename: Rename) -> list[str]:
    return [new for new in map(rename, names) if new is not None]


def has_stream(names: Iterable[str], rename: Rename) -> bool:
    """A stream is loaded whole, or not at all, as when a model's encoder is loaded alone."""
    absent = {name: rename(name) is None for name in names}
    if any(absent.values()) and not all(absent.values()):
        first = max(absent, key=absent.__getitem__)
        raise ValueError(f"the model has no {first}: {ONLY_ITS_SIZES}")
    return not any(absent.values())
