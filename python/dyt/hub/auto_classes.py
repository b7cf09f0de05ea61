"""What transformers finds when it follows a converted folder's `auto_map`.

Saved folders import `target_for` from here, so both names are part of the stored format.
"""

from __future__ import annotations

import copy
import os
from typing import Any

from dyt.common.hooks import LIBRARY_HOOKS
from dyt.edits.carried_streams import CarriedStreams
from dyt.edits.edit import ONLY_ITS_SIZES
from dyt.edits.evened import EvenStreams
from dyt.edits.record import parse_record
from dyt.hub.checkpoint import ADVICE, KEY, LOAD_IT, Checkpoint, holds_record, library
from dyt.hub.loading import from_pretrained
from dyt.hub.patching import Wrapper, wraps_library
from dyt.hub.transformers_loading import CONVERTS, convert
from dyt.hub.transformers_names import AutoTarget
from dyt.hub.transformers_saving import remember_owners, remove_marks


def target_for(name: str) -> type:
    """What loads a converted model for the Auto class of this name."""
    if not name.startswith("Auto"):
        raise AttributeError(name)
    LIBRARY_HOOKS.install()
    if name == "AutoConfig":
        return _Config
    return type(name, (_Model,), {"auto_class": getattr(library("transformers"), name)})


class _Config(AutoTarget):
    """Gives the usual config. Reaching it has installed the wrapper that a concrete class needs."""

    @classmethod
    def from_pretrained(cls, path: Any, **options: Any) -> Any:
        options["trust_remote_code"] = False
        return library("transformers").AutoConfig.from_pretrained(path, **options)


class _Model(AutoTarget):
    auto_class: Any

    @classmethod
    def from_pretrained(cls, path: Any, **options: Any) -> Any:
        return from_pretrained(path, model_class=cls.auto_class, **options)

    @classmethod
    def from_config(cls, config: Any, **options: Any) -> Any:
        """A new model with the DyT layers of the saved one, at their starting values."""
        record = parse_record(getattr(config, KEY), config.name_or_path)
        if record[CarriedStreams] or record[EvenStreams]:
            raise ValueError(f"from_config has no weights to load: {ONLY_ITS_SIZES}")
        remove_marks(config := copy.deepcopy(config))
        model = cls.auto_class.from_config(config, **options)
        convert(Checkpoint(config.name_or_path, record=record), model, {}, {}, is_whole=False)
        remember_owners(model)
        return model


@wraps_library("transformers.modeling_utils", "PreTrainedModel.from_pretrained")
def _load_concrete_class(
    load: Wrapper, model_class: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> Any:
    """A concrete class ignores `auto_map`, and sentence-transformers calls one for a T5.

    The guards in config.json would stop it, but not if it is given another config.
    """
    path = pretrained_model_name_or_path
    if path is None or CONVERTS in vars(model_class):
        return load(model_class, path, *args, **options)
    if not _is_converted(path, options):
        try:
            return load(model_class, path, *args, **options)
        except ValueError as error:  # The config was not in the cache, or is an adapter's base's.
            if LOAD_IT not in str(error):
                raise
    if not options.get("trust_remote_code"):
        raise ValueError(f"{path}: {ADVICE}, or pass trust_remote_code=True")
    return from_pretrained(path, model_class=model_class, **options)


def _is_converted(path: Any, options: dict[str, Any]) -> bool:
    """This runs for every model that the process loads, so it downloads nothing."""
    place = {
        name: options[name] for name in ("cache_dir", "revision", "subfolder") if name in options
    }
    try:
        return holds_record(
            Checkpoint(os.fspath(path), place | {"local_files_only": True}).config()
        )
    except (OSError, ValueError):
        return False
