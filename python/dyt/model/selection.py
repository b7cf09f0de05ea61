"""Applies the arguments `include`, `exclude`, `keep` and `alpha` to a model's norms."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from torch import nn

from dyt._core.recipe import roles
from dyt.layer import DyT
from dyt.model.norms import Norm

Selection = str | Iterable[str] | Callable[[Norm], bool] | None
Alpha = float | Mapping[str, float] | Callable[[Norm], float | None] | None

_KINDS = ("layernorm", "rmsnorm", "batchnorm", "groupnorm", "instancenorm", "other")


def select(argument: str, selection: Selection, norms: list[Norm], model: nn.Module) -> set[Norm]:
    """Picks norms by role, by kind, by a glob for their path or a parent's, or by a function."""
    if selection is None:
        return set()
    if callable(selection) and not isinstance(selection, (type, nn.Module)):
        return {norm for norm in norms if selection(norm)}
    is_many = isinstance(selection, Iterable) and not isinstance(selection, str)
    chosen: set[Norm] = set()
    for word in selection if is_many else [selection]:  # type: ignore[union-attr]
        if not isinstance(word, str):
            raise TypeError(
                f"{argument} takes roles, kinds, name patterns or a function of a norm, "
                f"got {word!r}"
            )
        if word in roles or word in _KINDS:
            chosen.update(norm for norm in norms if word in (norm.role, norm.kind))
            continue
        matches = {norm for norm in norms if any(_covers(word, name) for name in norm.names)}
        converted = (name for name, module in model.named_modules() if isinstance(module, DyT))
        if not matches and not any(_covers(word, name) for name in converted):
            raise ValueError(
                f"{argument}={word!r} is no role or kind, and matches no norm's name; "
                "print dyt.plan(model) to see them"
            )
        chosen |= matches
    return chosen


def _covers(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def check_alpha(alpha: Alpha) -> None:
    if isinstance(alpha, Mapping):
        for role, value in alpha.items():
            if role not in roles:
                raise ValueError(f"alpha's keys must be among the roles {roles}, got {role!r}")
            _checked(value, f"alpha[{role!r}]")
    elif alpha is not None and not callable(alpha):
        _checked(alpha, "alpha")


def chosen_alpha(alpha: Alpha, norm: Norm) -> float | None:
    """The user's starting alpha for `norm`, or None to follow the recipe."""
    if isinstance(alpha, Mapping):
        value = alpha.get(norm.role)
    else:
        value = alpha(norm) if callable(alpha) else alpha
    return None if value is None else _checked(value, f"alpha for {norm.name}")


def _checked(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{what} must be positive and finite, got {value!r}")
    return float(value)
