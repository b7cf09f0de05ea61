"""The bias that folding or a refit gives to a layer with none. A checkpoint must record it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from dyt.common.hooks import EDIT_HOOKS, Mark
from dyt.common.torch_internals import children_of, on_each_assignment
from dyt.edits.edit import Edit, Named, Rename, each_renamed
from dyt.model.operators import bias_name, takes_bias

_MARK = "dyt_added_bias"


def add_bias(module: nn.Module) -> None:
    """The bias starts at zero."""
    name = str(bias_name(module))
    weight = module.get_parameter(name.replace("bias", "weight"))
    setattr(module, name, nn.Parameter(weight.new_zeros(len(weight)), weight.requires_grad))
    vars(module)[_MARK] = Mark()


def _pass_on_mark(owner: nn.Module, name: str, new: nn.Module | None) -> None:
    """A layer that takes a marked one's place, as a resized head does, has an added bias too."""
    old = children_of(owner).get(name)
    if old is not None and new is not None and _MARK in vars(old) and takes_bias(new):
        vars(new)[_MARK] = Mark()


EDIT_HOOKS.add(on_each_assignment, _pass_on_mark)


class AddedBiases(Edit):
    FIELD, REQUIRED_SINCE = "added_biases", 2
    FORM: ClassVar[Any] = [str]

    @staticmethod
    def describe(modules: Named) -> Any:
        marked = ((name, module) for name, module in modules if _MARK in vars(module))
        return [name for name, m in marked if getattr(m, bias_name(m) or "bias") is not None]

    def renamed(self, rename: Rename) -> Any:
        return each_renamed(self.value, rename)

    def apply(self, model: nn.Module, originals: Mapping[str, nn.Module]) -> None:
        for name in self.value:
            if not bias_name(linear := model.get_submodule(name)):
                raise ValueError(
                    f"the DyT record adds a bias to {name}, but that is a {type(linear).__name__}"
                )
            add_bias(linear)
