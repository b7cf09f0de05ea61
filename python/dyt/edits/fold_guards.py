"""Refuses what was made for a model before it was folded: an adapter, or an optimizer.

Both checks are PyTorch's global hooks, so a folded model holds no more than a flag, which copies
and pickles keep, and its forward pass pays nothing.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from dyt.common.hooks import EDIT_HOOKS, Mark
from dyt.common.torch_internals import on_each_assignment
from dyt.edits.edit import Edit, Named, Rename, each_renamed

_MARK = "dyt_folded"
# The names under which PEFT keeps a layer that it adapts, and one that it trains a copy of.
_WRAPPED = ("base_layer", "original_module")
_SUCCESSORS = WeakIdKeyDictionary()  # of the parameters that a fold replaced


def mark_folded(module: nn.Module) -> None:
    vars(module)[_MARK] = Mark()


def is_folded(module: nn.Module) -> bool:
    """Whether a fold took weights out of this module, or put them in."""
    return _MARK in vars(module)


class FoldedLayers(Edit):
    FIELD, REQUIRED_SINCE = "folded", 3
    FORM: ClassVar[Any] = [str]

    @staticmethod
    def describe(modules: Named) -> Any:
        return [name for name, module in modules if is_folded(module)]

    def renamed(self, rename: Rename) -> Any:
        return each_renamed(self.value, rename)

    def apply(self, model: nn.Module, originals: Mapping[str, nn.Module]) -> None:
        for name in self.value:
            mark_folded(model.get_submodule(name))


def _refuse_adapter(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name in _WRAPPED and child is not None and any(map(is_folded, child.modules())):
        raise ValueError(
            f"dyt.fold changed what this {type(child).__name__} computes, so an adapter would not "
            "fit it; put the adapter on the unfolded model, merge it, and then fold"
        )


EDIT_HOOKS.add(on_each_assignment, _refuse_adapter)


def retire(old: Tensor, new: Tensor) -> None:
    """From now on, an optimizer that would step `old` in the place of `new` raises an error."""
    _watch_optimizers()
    _SUCCESSORS[old] = weakref.ref(new)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_stale_optimizer)


def _refuse_stale_optimizer(optimizer: Optimizer, *_: object) -> None:
    for group in optimizer.param_groups if _SUCCESSORS else ():
        # A model that shares the old parameters still gives them gradients.
        for old in (p for p in group["params"] if p.grad is None and p in _SUCCESSORS):
            if (new := _SUCCESSORS[old]()) is not None and new.grad is not None:
                raise ValueError(
                    "this optimizer holds parameters that dyt.fold has replaced, so it would not "
                    "train them; build it again from model.parameters()"
                )
