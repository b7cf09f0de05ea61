"""What to call after an edit of a model, so that it saves and loads as it now is."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from dyt.hub.description import holds_record
from dyt.hub.peft_adapters import mark_changed
from dyt.hub.state_dicts import add_state_dict_hooks
from dyt.hub.transformers_saving import is_transformers_model, remember_owners
from dyt.surgery.replacement import refuse_if_distributed, swap

__all__ = ["holds_record", "replace_norms", "unshare_configs", "update_records"]


def replace_norms(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    """Puts each layer at the named path, and wherever else the module now there is registered.

    All or nothing. Hooks move to the new layer.
    """
    refuse_if_distributed(model)
    swap(model, layers)
    update_records(model)


def update_records(model: nn.Module) -> None:
    """Prepares the ways to save and load that bypass `save_pretrained`, which needs no notice."""
    remember_owners(model)
    add_state_dict_hooks(model)
    mark_changed(model)


def unshare_configs(model: nn.Module) -> None:
    """Gives `model` configs of its own, so that editing them changes no other model."""
    copies: dict[int, Any] = {}
    for module in filter(is_transformers_model, model.modules()):
        copy.deepcopy(module.config, copies)
    for module in model.modules():
        for name, value in vars(module).items():
            if id(value) in copies and hasattr(value, "model_type"):
                vars(module)[name] = copies[id(value)]
    remember_owners(model)
