"""Puts scales on embedding tables, and keeps them there when a table is replaced or wrapped.

A scale belongs to a place: the module that owns the table remembers it under the table's name, and
gives it to whatever takes that name. PyTorch reports every assignment of a submodule. The few
tools that write to `_modules`, such as quantisation, are caught by hooks on the owner.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dyt.common.hooks import EDIT_HOOKS
from dyt.common.torch_internals import children_of, forward_hooks_of, on_each_assignment
from dyt.edits.edit import Edit, Named, Rename, each_renamed
from dyt.edits.embedding_scale import (
    ATTRIBUTE,
    KEY,
    EmbeddingScale,
    ScaleHook,
    hook_of,
    settle_scales,
)
from dyt.layer import DyT
from dyt.model.norms import nearest_parameter

_PLACES = "_dyt_scales"


def add_scales(model: nn.Module, starts: Mapping[str, float | None]) -> list[EmbeddingScale]:
    """Multiplies the output of each named table or norm by a learned scalar. Returns the new ones.

    Args:
        starts: The starting values. None stands for what the recipe "auto" gives at the first
            forward pass for the token table: that of `get_input_embeddings`, or else the first.
    """
    tables = {model.get_submodule(name): name for name in starts}
    declared = set(map(_input_table, model.modules())) if None in starts.values() else set()
    tokens, scales = sorted(tables, key=lambda table: table not in declared)[:1], []
    for table, name in tables.items():
        if hook_of(table) is None:
            start = starts[name]
            scale = EmbeddingScale(start, nearest_parameter(model, name)).train(table.training)
            scale.tokens = tokens if start is None else None
            _attach(table, ScaleHook(scale))
            scales.append(scale)
    if scales:
        _remember_places(model)
        model.register_load_state_dict_pre_hook(_fill_absent_scales)
    return scales


def remove_scale(model: nn.Module, table: nn.Module) -> None:
    """Takes the scale off a table, and off its place in the model."""
    hook, hooks = hook_of(table), forward_hooks_of(table)
    del hooks[next(key for key, other in hooks.items() if other is hook)]
    del children_of(table)[ATTRIBUTE]
    for owner in model.modules():
        places = vars(owner).get(_PLACES, {})
        for name in [name for name, other in places.items() if other is hook]:
            del places[name]


def _attach(table: nn.Module, hook: ScaleHook) -> None:
    if isinstance(table, nn.Sequential):  # which would run a new submodule as one more layer
        return _attach(table[-1], hook)
    if hook_of(table) is None:
        table.register_forward_hook(hook, prepend=True)
    if not hook.is_borrowed:
        children_of(table).setdefault(ATTRIBUTE, hook.scale)
        tokens = getattr(hook.scale, "tokens", None)
        if tokens and hook_of(tokens[0]) is hook:
            tokens[0] = table
    return None


def _remember_places(model: nn.Module) -> None:
    for owner in model.modules():
        _lend_encoders_scale(owner)
    for owner in model.modules():
        for name, table in children_of(owner).items():
            if table is not None and (hook := hook_of(table)):
                if _PLACES not in vars(owner):
                    vars(owner)[_PLACES] = {}
                    owner.register_forward_pre_hook(_mend)
                    owner.register_state_dict_pre_hook(_mend)
                    owner.register_load_state_dict_pre_hook(_mend)
                vars(owner)[_PLACES][name] = hook
                _tell_adapter(owner)


def _lend_encoders_scale(model: nn.Module) -> None:
    """BART and T5 give out a table that they never run, whose output must suit the encoder."""
    children = dict(model.named_children())
    if "encoder" not in children or not _hooks_in(children["encoder"]):
        return
    own, shared = _input_table(children["encoder"]), children.get("shared") or _input_table(model)
    is_idle = shared in children.values() and isinstance(shared, nn.Embedding)
    if is_idle and own and shared and not hook_of(shared) and (hook := hook_of(own)):
        _attach(shared, ScaleHook(hook.scale, is_borrowed=True))


def declared_input(model: Any) -> object:
    """What its `get_input_embeddings` gives, or None."""
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def _input_table(model: Any) -> nn.Module | None:
    table = declared_input(model)
    return table if isinstance(table, nn.Embedding) else None


def _on_assignment(owner: nn.Module, name: str, new: nn.Module | None) -> nn.Module | None:
    """Runs before any module gets a submodule. Returns what to register in place of `new`."""
    if new is None:
        return None
    if name == "base_layer" and hook_of(new):
        _tell_adapter(owner)
    old = children_of(owner).get(name)
    if isinstance(old, nn.Embedding) and _PLACES not in vars(owner):
        _remember_places(owner)  # A pickle of the first release has none.
    hook = vars(owner).get(_PLACES, {}).get(name)
    if hook is None or isinstance(new, nn.Identity):  # A later pipeline stage has no table.
        return None
    brought = _hooks_in(new)
    if not brought:
        if _is_table(new) or (old is not None and _hooks_in(old)):
            _attach(new, hook)
    elif hook not in brought:  # Otherwise it is the same table, or a wrapper that runs it.
        if old is None or new not in old.modules():
            return _twin(new, hook)
        vars(owner)[_PLACES][name] = brought[0]  # PEFT merges the copy that it trained.
    return None


def _twin(module: nn.Module, hook: ScaleHook) -> nn.Module:
    """The same weights under another scale, as when an encoder and a decoder get one table."""
    twin = copy.copy(module)
    vars(twin).update({k: copy.copy(v) for k, v in vars(module).items() if isinstance(v, dict)})
    for name, child in children_of(module).items():
        if child is not None and _hooks_in(child):
            children_of(twin)[name] = _twin(child, hook)
            _tell_adapter(twin)
    for key, other in forward_hooks_of(module).items():
        if isinstance(other, ScaleHook):
            forward_hooks_of(twin)[key] = hook
            children_of(twin).pop(ATTRIBUTE, None)
            _attach(twin, hook)
    return twin


def _hooks_in(module: nn.Module) -> list[ScaleHook]:
    return [hook for inner in module.modules() if (hook := hook_of(inner))]


def _is_table(module: nn.Module) -> bool:
    return any(hasattr(inner, "num_embeddings") for inner in module.modules())


def mend_scales(model: nn.Module) -> None:
    """Gives its scale to each table that was put in without an assignment."""
    for owner in list(model.modules()):
        _mend(owner)


def _mend(owner: nn.Module, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for name, hook in vars(owner).get(_PLACES, {}).items():
        table = children_of(owner).get(name)
        if table is None or ATTRIBUTE in children_of(table):
            continue
        if hook_of(table) is hook or (_is_table(table) and not _hooks_in(table)):
            _attach(table, hook)


def _tell_adapter(adapter: nn.Module) -> None:
    """PEFT scales an adapter's rows by the table's `embed_scale`, a name that BART has taken."""
    if hasattr(type(adapter), "_get_embed_scale"):
        vars(adapter)["_get_embed_scale"] = functools.partial(_scale_for_adapter, adapter)


def _scale_for_adapter(adapter: Any) -> Any:
    factor, table = type(adapter)._get_embed_scale(adapter), adapter.get_base_layer()
    for hook in forward_hooks_of(table).values():
        if isinstance(hook, ScaleHook):
            one = torch.ones((), dtype=table.weight.dtype)
            return hook(table, (), one if factor is None else factor)
    return factor


def _fill_absent_scales(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """The first release gave no scale to a table of rms 1. A partial load changes no scale."""
    modules = dict(model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False))
    if not all(f"{name}.alpha" in state for name, m in modules.items() if isinstance(m, DyT)):
        return
    named = model.named_parameters(prefix.removesuffix("."), remove_duplicate=False)
    given = {id(parameter): state[name] for name, parameter in named if name in state}
    for name, table in modules.items():
        rows = given.get(id(getattr(table, "weight", None))) if hook_of(table) else None
        if ATTRIBUTE in children_of(table) and rows is not None:
            scale = table.get_parameter(KEY)
            one = rows.new_ones(1) if scale.is_meta else torch.ones_like(scale)
            state.setdefault(f"{name}.{KEY}", given.get(id(scale), one))


EDIT_HOOKS.add(on_each_assignment, _on_assignment)


class TableScales(Edit):
    """The starting scale of each table or norm that has one; 0 if the first pass sets it."""

    FIELD, REQUIRED_SINCE = "embedding_scales", 1
    FORM: ClassVar[Any] = {str: lambda x: isinstance(x, int | float) and math.isfinite(x)}

    @staticmethod
    def describe(modules: Named) -> Any:
        scales = ((name, children_of(module).get(ATTRIBUTE)) for name, module in modules)
        return {name: scale.init_scale or 0.0 for name, scale in scales if scale is not None}

    def renamed(self, rename: Rename) -> Any:
        return {new: x for name, x in self.value.items() for new in each_renamed([name], rename)}

    def apply(self, model: nn.Module, originals: Mapping[str, nn.Module]) -> None:
        self.added += add_scales(model, {name: x or None for name, x in self.value.items()})

    def finish(self) -> None:
        settle_scales(self.added)
