"""Keeps a saved PEFT adapter from naming a base model that has norms."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

from torch import nn

from dyt.common.files import write_json
from dyt.edits.record import describe
from dyt.hub.checkpoint import Checkpoint
from dyt.hub.patching import Wrapper, wraps_library
from dyt.hub.transformers_names import adapter_arguments, auto_classes
from dyt.model.dummy_inputs import comes_from

CONFIG = "adapter_config.json"
BASE = "base_model_name_or_path"
_LOADED = "_dyt_loaded"
# It is no valid name, so each loader stops and prints it.
_NO_BASE = (
    "this adapter is for a model that dyt converted in memory: save that model, and put its "
    f"folder in {BASE}"
)


def mark_loaded(model: nn.Module) -> None:
    """Notes that the model's `name_or_path` is a converted folder."""
    vars(model)[_LOADED] = True


def mark_changed(model: nn.Module) -> None:
    """Notes that the folder from which the model came has other layers than it has now."""
    for module in model.modules():
        vars(module).pop(_LOADED, None)


def base_of(adapter: Checkpoint, settings: dict[str, Any], options: dict[str, Any]) -> Checkpoint:
    """The adapter's base model. `options` is changed so that loading it adds the adapter."""
    if adapter.fetch("config.json"):
        # Or the library may take the weights from the base that the adapter names, which has norms.
        options.setdefault("adapter_kwargs", adapter_arguments(adapter.path))
        return adapter
    if not (name := settings.get(BASE)) or name == _NO_BASE:
        raise ValueError(f"{adapter.path} names no base model: {_NO_BASE}")
    own = {key: options.pop(key) for key in ("revision", "subfolder") if key in options}
    options["adapter_kwargs"] = adapter_arguments(adapter.path) | own
    shared = {key: value for key, value in adapter.download.items() if key not in own}
    return Checkpoint(name, shared)


@wraps_library("peft.peft_model", "PeftModel.save_pretrained")
def _save_adapters(save: Wrapper, model: Any, *args: Any, **kwargs: Any) -> Any:
    result = save(model, *args, **kwargs)
    call = inspect.signature(save).bind(model, *args, **kwargs).arguments
    if call.get("is_main_process", True):
        correct_adapters(model, Path(call["save_directory"]))
    return result


def correct_adapters(model: Any, folder: Path) -> None:
    names = getattr(model, "peft_config", None)
    bases = (m for m in model.modules() if comes_from(m, "transformers", "PreTrainedModel"))
    if not names or (base := next(bases, None)) is None or describe(base) is None:
        return
    files = [folder / CONFIG, *(folder / name / CONFIG for name in names)]
    for file in filter(Path.is_file, files):
        settings = json.loads(file.read_bytes())
        if _LOADED not in vars(base) and settings.get(BASE) == base.config.name_or_path != "":
            settings[BASE] = _NO_BASE
        # With no task type AutoPeftModel calls the concrete class, which ignores `auto_map`.
        for name, models in auto_classes(base.config).items():
            if settings.get("auto_mapping") and models == (type(base),):
                settings["auto_mapping"] = {
                    "base_model_class": name,
                    "parent_library": "transformers",
                }
                break
        write_json(file, settings)
