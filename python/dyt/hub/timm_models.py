"""Saves and loads the folder that timm's `save_for_hf` writes."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from dyt.edits.record import describe
from dyt.hub.checkpoint import DOWNLOAD_OPTIONS, Checkpoint, Stored, library, put_record
from dyt.hub.patching import Wrapper, wraps_library
from dyt.hub.restoration import require_all_weights, restore
from dyt.hub.transformers_saving import guards


@wraps_library("timm.models._hub", "save_config_for_hf")
def _save_config(
    save: Wrapper,
    model: nn.Module,
    config_path: Any,
    model_config: Any = None,
    *args: Any,
    **more: Any,
) -> Any:
    if record := describe(model):  # transformers reads such a folder too, so it needs the guards.
        model_config = {**(model_config or {}), **guards({})}
        put_record(model_config, record)
    return save(model, config_path, model_config, *args, **more)


def load(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    if file := checkpoint.fetch("model.safetensors"):
        weights = library("safetensors.torch").load_file(file)
    elif file := checkpoint.fetch("pytorch_model.bin"):  # timm's default
        weights = torch.load(file, "cpu", weights_only=True)  # which runs no code
    else:
        raise checkpoint.absent("model.safetensors")
    dtype = options.pop("dtype")
    options = {name: value for name, value in options.items() if name not in DOWNLOAD_OPTIONS}
    model = library("timm").create_model(f"local-dir:{file.parent}", pretrained=False, **options)
    stored = {key: Stored(tuple(tensor.shape)) for key, tensor in weights.items()}
    restoration = restore(checkpoint, model, stored)
    own = model.state_dict()
    fitting = {k: v for k, v in weights.items() if k not in own or own[k].shape == v.shape}
    require_all_weights(checkpoint.path, *model.load_state_dict(fitting, strict=False, assign=True))
    if dtype not in (None, "auto"):
        model.to(dtype)
    restoration.finish()
    return model.eval()
