"""Gives the embedding scale to learned positions that a model reads with no lookup to hook.

While the module that reads them runs, the parameter's name gives its scaled values. Its key in
the state dict stays. Pickles name `Shadow` in this file.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from dyt.common.torch_internals import children_of, forward_pre_hooks_of, parameters_of
from dyt.edits.edit import Edit, Named, Rename
from dyt.edits.embedding_scale import ATTRIBUTE, EmbeddingScale, hook_of, settle_scales


class Place(NamedTuple):
    reader: str  # the path of a module whose forward pass reads the parameter
    parameter: str  # its path from there

    def __str__(self) -> str:
        return f"{self.reader}.{self.parameter}".removeprefix(".")


class Shadow:
    """The reader's hooks."""

    def __init__(self, parameter: str) -> None:
        self.parameter = parameter
        self.scale_name = f"{ATTRIBUTE}_{parameter.replace('.', '_')}"

    def _owner(self, reader: nn.Module) -> tuple[nn.Module, str]:
        path, _, name = self.parameter.rpartition(".")
        return reader.get_submodule(path), name

    def __call__(self, reader: nn.Module, *_: Any) -> None:
        owner, name = self._owner(reader)
        scale = children_of(reader)[self.scale_name]
        vars(owner)[name] = scale(parameters_of(owner)[name])

    def leave(self, reader: nn.Module, *_: Any) -> None:
        owner, name = self._owner(reader)
        vars(owner).pop(name, None)

    def fill_absent(self, reader: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """The first release did not scale such positions."""
        given = state.get(prefix + self.parameter)
        has_other_scales = any(key.endswith(f".{ATTRIBUTE}.scale") for key in state)
        if isinstance(given, Tensor) and has_other_scales:
            state.setdefault(f"{prefix}{self.scale_name}.scale", torch.ones(1).to(given))


def shadows_of(module: nn.Module) -> list[Shadow]:
    return [hook for hook in forward_pre_hooks_of(module).values() if isinstance(hook, Shadow)]


def add_parameter_scale(
    model: nn.Module, place: Place, start: float | None, tokens: nn.Module | None
) -> EmbeddingScale:
    """With no `start`, the scale follows from the table `tokens` at the first forward pass."""
    reader, shadow = model.get_submodule(place.reader), Shadow(place.parameter)
    scale = EmbeddingScale(start, reader.get_parameter(place.parameter)).train(reader.training)
    scale.tokens = [tokens] if start is None and tokens is not None else None
    children_of(reader)[shadow.scale_name] = scale
    reader.register_forward_pre_hook(shadow)
    reader.register_forward_hook(shadow.leave, always_call=True)
    reader.register_load_state_dict_pre_hook(shadow.fill_absent)
    return scale


class ParameterScales(Edit):
    """Each `Place`, with its starting scale; 0 if the first forward pass sets it."""

    FIELD = "parameter_scales"
    FORM: ClassVar[Any] = [{"reader": str, "parameter": str, "start": float}]

    @staticmethod
    def describe(modules: Named) -> Any:
        return [
            {
                "reader": name,
                "parameter": shadow.parameter,
                "start": children_of(module)[shadow.scale_name].init_scale or 0.0,
            }
            for name, module in modules
            for shadow in shadows_of(module)
        ]

    def renamed(self, rename: Rename) -> Any:
        readers = ((entry, entry["reader"] and rename(entry["reader"])) for entry in self.value)
        return [entry | {"reader": reader} for entry, reader in readers if reader is not None]

    def apply(self, model: nn.Module, originals: Mapping[str, nn.Module]) -> None:
        """The tables must have their scales, since one that is not set yet follows theirs."""
        scales = (module for module in model.modules() if isinstance(module, EmbeddingScale))
        pending = (scale.tokens[0] for scale in scales if scale.tokens)
        tokens = next(itertools.chain(pending, filter(hook_of, model.modules())), None)
        for entry in self.value:
            place = Place(entry["reader"], entry["parameter"])
            self.added.append(add_parameter_scale(model, place, entry["start"] or None, tokens))

    def finish(self) -> None:
        settle_scales(self.added)
