"""What to call after an edit of a model, so that it saves and loads as it now is."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from dyt.edits.replacement import refuse_if_distributed, swap
from dyt.hub.peft_adapters import mark_changed
from dyt.hub.state_dicts import add_state_dict_hooks
from dyt.hub.transformers_saving import remember_owners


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
