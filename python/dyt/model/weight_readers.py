"""Finds a parent module whose `forward` reads a norm's weight, even on a branch that did not run.

A typical one hands the weight to a fused GPU kernel, and calls the norm only on the CPU.
"""

from __future__ import annotations

import dis
import functools
import inspect

from torch import nn

_HARMLESS = {"dtype", "device", "shape", "requires_grad", "eps", "normalized_shape", "training"}


def attribute_read_by(parent: nn.Module, child_name: str) -> str | None:
    """The name of an attribute of the child that the parent's forward pass reads, if any."""
    for child, *rest in _attribute_chains(type(parent)):  # type: ignore[arg-type]
        if child == child_name and _is_a_value(rest) and not hasattr(nn.Module, rest[0]):
            return rest[0]
    return None


def weight_reader(model: nn.Module, name: str, *, values_only: bool) -> str | None:
    """The name of a module around `name` whose forward pass mentions its weight or bias."""
    path = name.split(".") if name else []
    for depth in range(len(path)):
        outer, inner = ".".join(path[:depth]), path[depth:]
        for chain in _attribute_chains(type(model.get_submodule(outer))):  # type: ignore[arg-type]
            rest = chain[len(inner) :] if chain[: len(inner)] == inner else []
            if rest[:1] in (["weight"], ["bias"]) and (_is_a_value(rest) or not values_only):
                return outer or "the model"
    return None


def _is_a_value(attributes: list[str]) -> bool:
    return bool(attributes) and _HARMLESS.isdisjoint(attributes)


@functools.cache
def _attribute_chains(parent_class: type[nn.Module]) -> list[list[str]]:
    """Each `self.a.b` in `forward` and in the methods that it calls, as a list of names."""
    chains: list[list[str]] = []
    pending, seen = ["forward"], {"forward"}
    while pending:
        method = inspect.getattr_static(parent_class, pending.pop(), None)
        if not inspect.isfunction(method):
            continue
        function = inspect.unwrap(method)
        if function.__module__.startswith("torch.nn."):  # Its fused paths get turned off.
            continue
        for chain in _chains_from_self(function):
            chains.append(chain)
            if chain[0] not in seen:
                seen.add(chain[0])
                pending.append(chain[0])
    return chains


def _chains_from_self(function: object) -> list[list[str]]:
    chains: list[list[str]] = []
    is_open = False
    for instruction in dis.get_instructions(function):  # type: ignore[arg-type]
        name, value = instruction.opname, instruction.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            if is_open:
                chains[-1].append(value)
        elif name != "EXTENDED_ARG":
            # Newer Pythons load two variables with one instruction.
            loaded = value[-1] if isinstance(value, tuple) and value else value
            is_open = ("LOAD_FAST" in name or name == "LOAD_DEREF") and loaded == "self"
            if is_open:
                chains.append([])
    return [chain for chain in chains if chain]
