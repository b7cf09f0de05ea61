"""Writes the record into config.json, with guards that stop a loader which would build norms."""

from __future__ import annotations

import inspect
import json
import weakref
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dyt.common.errors import install_advice
from dyt.common.files import write_text
from dyt.edits.record import describe
from dyt.hub.checkpoint import ADVICE, NOTICE_KEY, has_notice, put_record, remove_record
from dyt.hub.patching import Wrapper, wraps_library
from dyt.hub.peft_adapters import correct_adapters
from dyt.hub.transformers_names import auto_classes, names_in_file
from dyt.model.dummy_inputs import comes_from

STUB = "modeling_dyt"
_STUB_TEXT = '''"""Lets the Auto classes of transformers load this model, through dyt."""

from dyt.hub.auto_classes import target_for


def __getattr__(name):
    return target_for(name)
'''
_CONFIG_CLASSES = ("PreTrainedConfig", "PretrainedConfig")  # in versions 5 and 4
_NOTICE = (
    f"{ADVICE}, or with an Auto class and trust_remote_code=True. Both need transformers 5 and "
    f"dyt: {install_advice()}"
)

# A config does not know its model. Each has a reference to it, and whether keys get renamed.
_OWNERS = WeakIdKeyDictionary()
_NO_OWNER = (lambda: None, True)


def guards(aliases: dict[str, str]) -> dict[str, Any]:
    """Settings at which a model's loader stops and prints the notice, and a tokenizer's does not.

    transformers 5 takes the notice for the name of the weights file. That needs an alias, since it
    deletes the key itself when it saves. Older versions take it for the number of a layer.
    """
    return {
        NOTICE_KEY: _NOTICE,
        "attribute_map": aliases | {"transformers_weights": NOTICE_KEY},
        "pruned_heads": {_NOTICE: []},
    }


def remove_marks(config: Any) -> None:
    """Takes the record and the guards out of a config or its dict, at every depth."""
    settings = config if isinstance(config, dict) else vars(config)
    if has_notice(settings):
        for name in guards({}):
            settings.pop(name, None)
    remove_record(settings)
    if isinstance(classes := settings.get("auto_map"), dict):
        settings["auto_map"] = {k: v for k, v in classes.items() if not _is_stub(v)}
        if not settings["auto_map"]:
            del settings["auto_map"]
    for value in settings.values():
        if isinstance(value, dict) or _is_config(value):
            remove_marks(value)


def _is_stub(reference: object) -> bool:
    return str(reference).startswith(f"{STUB}.")


def _is_config(value: Any) -> bool:
    return any(comes_from(value, "transformers", name) for name in _CONFIG_CLASSES)


def is_transformers_model(module: nn.Module) -> bool:
    return comes_from(module, "transformers", "PreTrainedModel")


def remember_owners(model: nn.Module) -> None:
    """From now on, a config that is saved by itself has its model's record too."""
    for module in reversed(list(filter(is_transformers_model, model.modules()))):
        _OWNERS[module.config] = weakref.ref(module), True  # The outermost model comes last.


@wraps_library("transformers.modeling_utils", "PreTrainedModel.save_pretrained")
def _save_model(save: Wrapper, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(save).bind(model, *args, **kwargs).arguments
    config, before = model.config, _OWNERS.get(model.config, _NO_OWNER)
    is_converted = describe(model) is not None
    _OWNERS[config] = weakref.ref(model), call.get("save_original_format", True)
    try:
        result = save(model, *args, **kwargs)
    finally:
        if not is_converted:  # It may share its config with a model that is.
            _OWNERS[config] = before
    if call.get("is_main_process", True):
        correct_adapters(model, Path(call["save_directory"]))
    return result


@wraps_library("transformers.configuration_utils", *(f"{c}.to_json_file" for c in _CONFIG_CLASSES))
def _save_config(save: Wrapper, config: Any, json_file_path: Any, use_diff: bool = True) -> None:
    owner, renames = _OWNERS.get(config, _NO_OWNER)
    record = None if (model := owner()) is None else describe(model)
    if record is None and not has_notice(vars(config)):
        save(config, json_file_path, use_diff)
        return
    settings = json.loads(config.to_json_string(use_diff))
    if model is None:
        _guard(settings, config)  # An earlier release's notice may have other advice.
    else:
        remove_marks(settings)
    if record is not None:
        if renames:
            record = record.renamed(names_in_file(model, record.names).get)
        _guard(settings, config)
        put_record(settings, record)
        if names := auto_classes(config):  # A model with code of its own keeps its entries.
            ours = {name: f"{STUB}.{name}" for name in ("AutoConfig", *names)}
            settings["auto_map"] = ours | (settings.get("auto_map") or {})
    file = Path(json_file_path)
    if file.name == "config.json" and any(map(_is_stub, (settings.get("auto_map") or {}).values())):
        write_text(file.with_name(f"{STUB}.py"), _STUB_TEXT)
    write_text(file, json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _guard(settings: dict[str, Any], config: Any) -> None:
    """A tower's class, such as CLIPTextModel, reads only its own part of the config."""
    settings.update(guards(config.attribute_map))
    for name, part in vars(config).items():
        if _is_config(part) and isinstance(settings.get(name), dict):
            _guard(settings[name], part)
