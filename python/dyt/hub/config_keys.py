"""The keys that dyt adds to a config: the record, and notices for a loader that ignores it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dyt.edits.record import Record

KEY = "dyt"
# Each release's notice has these words.
LOAD_IT = "so load it with dyt.from_pretrained"
ADVICE = f"dyt has changed this model's layers, {LOAD_IT}"
NOTICE_KEY = "dyt_notice"
# diffusers stops at a method of quantisation that it does not know, and prints it.
DIFFUSERS_GUARD = "quantization_config"
_DISPLACED_KEY = "dyt_own_value"  # what the model's own config had under KEY


def holds_record(settings: Mapping[str, Any]) -> bool:
    """Whether a config has a record, even a damaged one. Other code uses the key `dyt` too."""
    guard = settings.get(DIFFUSERS_GUARD)
    is_guarded = has_notice(settings) or (
        isinstance(guard, dict) and LOAD_IT in str(guard.get("quant_method"))
    )
    return KEY in settings and (is_guarded or _is_record(settings[KEY]))


def has_notice(settings: Mapping[str, Any]) -> bool:
    return LOAD_IT in str(settings.get(NOTICE_KEY))


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and value.keys() >= {"version", "layers", "embedding_scales"}


def put_record(settings: dict[str, Any], record: Record) -> None:
    remove_record(settings)
    if KEY in settings:
        settings[_DISPLACED_KEY] = settings[KEY]
    settings[KEY] = record.as_json()


def remove_record(settings: dict[str, Any]) -> None:
    """Removes the record from a config, and puts back any value that it displaced."""
    if _is_record(settings.get(KEY)):
        del settings[KEY]
        if _DISPLACED_KEY in settings:
            settings[KEY] = settings.pop(_DISPLACED_KEY)
