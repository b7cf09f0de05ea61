"""Lets a converted model load a state dict in which more of its norms are DyT layers.

`dyt.calibrate` takes query/key norms and stems, which `dyt.convert` leaves.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from dyt.hub.restoration import Restoration, infer
from dyt.layer import DyT

_MARK = "_dyt_accepts_layers"


def accept_more_layers(model: nn.Module) -> None:
    if _MARK not in vars(model):
        vars(model)[_MARK] = True
        model.register_load_state_dict_pre_hook(_add_stored_layers)


def _add_stored_layers(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    squashes = {module.squash for module in model.modules() if isinstance(module, DyT)}
    if len(squashes) == 1:
        shapes = {
            key.removeprefix(prefix): tuple(value.shape)
            for key, value in state.items()
            if key.startswith(prefix) and isinstance(value, Tensor)
        }
        record = infer(model, shapes, *squashes)
        if record["layers"]:
            Restoration(model, record | {"embedding_scales": {}})
