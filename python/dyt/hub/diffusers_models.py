"""Saves and loads a diffusers model."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import nn

from dyt.edits.record import describe
from dyt.hub.checkpoint import (
    ADVICE,
    DIFFUSERS_GUARD,
    LOAD_IT,
    Checkpoint,
    Stored,
    holds_record,
    library,
    put_record,
    remove_record,
)
from dyt.hub.patching import Wrapper, wraps_library
from dyt.hub.restoration import require_all_weights, restore


@wraps_library("diffusers.configuration_utils", "ConfigMixin.to_json_string")
def _config_text(write: Wrapper, model: Any) -> Any:
    record = describe(model) if isinstance(model, nn.Module) else None
    if record is None and not holds_record(getattr(model, "config", {})):
        return write(model)
    settings = _without_marks(json.loads(write(model)))
    if record is not None:
        guard = {"quant_method": ADVICE, "actual": settings.get(DIFFUSERS_GUARD)}
        settings[DIFFUSERS_GUARD] = guard
        put_record(settings, record)
    return json.dumps(settings, indent=2, sort_keys=True) + "\n"


def _without_marks(settings: dict[str, Any]) -> dict[str, Any]:
    remove_record(plain := dict(settings))
    quantisation = plain.pop(DIFFUSERS_GUARD, None) or {}
    if LOAD_IT in str(quantisation.get("quant_method")):
        quantisation = quantisation.get("actual")
    return plain | ({DIFFUSERS_GUARD: quantisation} if quantisation else {})


def load(
    checkpoint: Checkpoint, settings: dict[str, Any], model_class: Any, options: dict[str, Any]
) -> Any:
    diffusers = library("diffusers")
    stored = checkpoint.tensors(
        "diffusion_pytorch_model", options.get("variant"), prefers_index=True
    )
    base = model_class
    if base is None or base is diffusers.AutoModel:
        base = getattr(diffusers, name := str(settings.get("_class_name")), None)
        if not (isinstance(base, type) and issubclass(base, diffusers.ModelMixin)):
            raise ValueError(
                f"the checkpoint's class, {name}, is not a model of diffusers "
                f"{diffusers.__version__}; pass the class as model_class"
            )
    wants_report = options.pop("output_loading_info", False)
    dtype = options.pop("dtype")
    restorations = []

    def load_config(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        config, *rest = base.load_config(*args, **kwargs)
        return _without_marks(config), *rest

    def from_config(*args: Any, **kwargs: Any) -> Any:
        model = base.from_config(*args, **kwargs)
        restorations.append(restore(checkpoint, model, stored))
        restorations[0].added_tensors(stored, checkpoint.path)  # which raises if one is missing
        return model

    # The subclass only lends its loader: the model is of the real class. A legacy class would pass
    # the call on to another class, so the method is the base's.
    steps = {"load_config": staticmethod(load_config), "from_config": staticmethod(from_config)}
    loader = type(base.__name__, (base,), steps)
    largest = max(stored, key=lambda key: torch.Size(stored[key].shape).numel())
    model, report = diffusers.ModelMixin.from_pretrained.__func__(
        loader,
        checkpoint.path,
        **options | {"use_safetensors": True, "output_loading_info": True},
        torch_dtype=dtype or _floating_dtype(largest, stored[largest]),
    )
    require_all_weights(checkpoint.path, report["missing_keys"], report["unexpected_keys"])
    (restoration,) = restorations
    for tensor, key in restoration.added_tensors(stored, checkpoint.path).items():
        if dtype is None and stored[key].is_float32 and not tensor.is_meta:
            tensor.data = _read(key, stored[key]).to(tensor.device)  # also in a half model
    restoration.finish()
    return (model, report) if wants_report else model


def _read(key: str, stored: Stored) -> Any:
    with library("safetensors").safe_open(stored.file, "pt") as weights:
        return weights.get_tensor(key)


def _floating_dtype(key: str, stored: Stored) -> Any:
    dtype = _read(key, stored).dtype
    return dtype if dtype in (torch.float64, torch.float16, torch.bfloat16) else None
