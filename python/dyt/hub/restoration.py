"""Repeats a recorded conversion on a newly built model, before its weights are loaded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from dyt.common.torch_internals import has_state_dict_hook
from dyt.edits.called_norms import has_called_norms, lift_calls, put_back_calls
from dyt.edits.carried import layouts_in
from dyt.edits.record import Record, describe, infer_record
from dyt.edits.replacement import ReplacedNorms
from dyt.hub.checkpoint import KEY, Checkpoint, Stored
from dyt.ops.formula import SQUASHES


class Restoration:
    """Applies a record's edits to a model, with starting values.

    `locate` gives the path in the model for a name in the record. Unless `is_whole`, the model may
    lack some of the record's modules, as one tower of a model does.
    """

    def __init__(
        self,
        model: nn.Module,
        record: Record,
        locate: Callable[[str], str] = str,
        is_whole: bool = True,
    ) -> None:
        if has_called_norms(record.names):
            lift_calls(model)
        modules = dict(model.named_modules(remove_duplicate=False))

        def path_of(name: str) -> str | None:
            # Versions 1 and 2 have the module paths of the library that saved them.
            guesses = (name, locate(name)) if record.version < 3 else (locate(name), name)
            path = next((guess for guess in guesses if guess in modules), None)
            if path is None and is_whole:
                raise ValueError(
                    f"the DyT record names {name}, which {type(model).__name__} does not have; "
                    "config.json and the weights must come from the same call of save_pretrained"
                )
            return path

        self.model, self.record = model, record.renamed(functools.cache(path_of))
        for edit in self.record.edits.values():
            edit.apply(model, modules)
        put_back_calls(model)

    def added_tensors(self, stored: Mapping[str, Stored], path: str) -> dict[Tensor, str]:
        """The key in `stored` of each tensor of the new layers. No library could start one."""
        added = {module for edit in self.record.edits.values() for module in edit.added}
        keys: dict[Tensor, list[str]] = {}
        for name, module in self.model.named_modules(remove_duplicate=False):
            if module in added:
                for key, tensor in module.state_dict(prefix=f"{name}.", keep_vars=True).items():
                    keys.setdefault(tensor, []).append(key)
        found = {}
        for tensor, names in keys.items():
            fitting = [key for key in names if key in stored and stored[key].shape == tensor.shape]
            require_all_weights(path, () if fitting else names)
            found[tensor] = fitting[0]
        return found

    def finish(self) -> None:
        """To be called when the weights are in."""
        for edit in self.record.edits.values():
            edit.finish()
        add_record_hook(self.model)


def restore(
    checkpoint: Checkpoint,
    model: nn.Module,
    stored: Mapping[str, Stored],
    locate: Callable[[str], str] = str,
    is_whole: bool = True,
) -> Restoration:
    """By the checkpoint's record, or else by `stored`: its tensors, under the model's keys."""
    if checkpoint.record:
        return Restoration(model, checkpoint.record, locate, is_whole)
    shapes = {key: tensor.shape for key, tensor in stored.items()}
    record = infer_record(model, shapes, checkpoint.squash or "")
    if not record[ReplacedNorms]:
        raise checkpoint.not_converted()
    if checkpoint.squash is None:
        raise ValueError(
            f"{checkpoint.path} has DyT weights but no record, and weights do not name their "
            f"squash. Pass squash= to dyt.from_pretrained, as one of {', '.join(SQUASHES)}; then "
            "save the model, which writes the record"
        )
    return Restoration(model, record)


def add_record_hook(model: nn.Module) -> None:
    if not has_state_dict_hook(model, _note_record):
        model.register_state_dict_post_hook(_note_record)


def _note_record(model: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """The weights alone do not say which layers read and write a carried scale."""
    if layouts_in(model) and (record := describe(model)):
        metadata[KEY] = record.as_json()


def require_all_weights(path: str, missing: Any, unexpected: Any = ()) -> None:
    for keys, fault in (
        (missing, "the weights lack, or have another shape for,"),
        (unexpected, "the model and its DyT record have no place for"),
    ):
        if keys:
            raise ValueError(
                f"{path} is inconsistent: {fault} {min(keys)} ({len(keys)} in all). config.json "
                "and the weights must come from the same call of save_pretrained; for a head of "
                "another size, pass ignore_mismatched_sizes=True"
            )
