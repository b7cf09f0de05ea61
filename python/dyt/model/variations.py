"""Varies an example input: another batch size, another sequence length, and padding.

They are guesses, since nothing says which axes a model leaves free. The caller drops those that
the unchanged model rejects.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor

Inputs = dict[str, Any]

# Each padding mask, whether a true value marks a real token, and the inputs that it may cover.
PADDING_MASKS = {
    "attention_mask": (True, ("input_ids", "inputs_embeds", "input_values", "input_features")),
    "decoder_attention_mask": (True, ("decoder_input_ids", "decoder_inputs_embeds")),
    "src_key_padding_mask": (False, ("src",)),
    "tgt_key_padding_mask": (False, ("tgt",)),
    "key_padding_mask": (False, ("query", "x")),
}
# These names leave open what a true value means, which matters little to a variation.
_OTHER_MASKS = {"mask": (True, ()), "padding_mask": (False, ())}


def variations(
    inputs: Mapping[str, Any], arguments: Collection[str]
) -> Iterator[tuple[str, Inputs]]:
    """Yields each varied input, with a description. `arguments` names what `forward` takes."""
    tensors = [x for x in inputs.values() if _is_dense(x) and x.dim()]
    if not tensors:
        return
    first = tensors[0]
    batched = _resized(inputs, 0, len(first), 3 if len(first) == 2 else 2)
    yield "another batch size", batched
    if first.dim() in (2, 3):
        length = first.shape[1]
        if length > 2:
            yield "a shorter length", _resized(inputs, 1, length, length * 2 // 3)
        if first.is_cpu:  # On a GPU, an index past a table of positions ends the process.
            yield "a greater length", _resized(inputs, 1, length, length + length // 2 + 1)
    for side in ("right", "left"):
        for padded in _padded(batched, arguments, side):
            yield f"padding on the {side}", padded


def with_size(x: Tensor, axis: int, size: int) -> Tensor:
    """Resizes an axis, by cutting it short or by repeating its entries."""
    return x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])


def _is_dense(value: object) -> TypeGuard[Tensor]:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not value.is_nested
        and value.numel() > 0
    )


def _resized(inputs: Mapping[str, Any], axis: int, old: int, new: int) -> Inputs:
    """Resizes an axis in each tensor that has the old size there."""
    return {
        name: with_size(x, axis, new) if _is_dense(x) and x.shape[axis : axis + 1] == (old,) else x
        for name, x in inputs.items()
    }


def _padded(inputs: Inputs, arguments: Collection[str], side: str) -> Iterator[Inputs]:
    """Yields the inputs with a padding mask over a third of the last example.

    If they had no mask, both batch-first and sequence-first are tried.
    """
    if "kwargs" in arguments and "input_ids" in inputs:  # a wrapper that passes them on
        arguments = [*arguments, "attention_mask"]
    known = PADDING_MASKS | _OTHER_MASKS
    first = next(filter(_is_dense, inputs.values()))
    for is_batch_first in (True, False):
        masks = {}
        for name, (marks_real, covered) in known.items():
            given = inputs.get(name)
            fallback = None if name.startswith(("decoder", "tgt")) else first
            signal = next(filter(_is_dense, map(inputs.get, covered)), fallback)
            may_fit = is_batch_first or not marks_real  # transformers always has the batch first
            if _is_dense(given):
                if given.dim() == 2 and is_batch_first:
                    masks[name] = _like(given, _mask(given.shape, side, marks_real), marks_real)
            elif name in arguments and signal is not None and signal.dim() > 1 and may_fit:
                shape = signal.shape[:2] if is_batch_first else signal.shape[1::-1]
                mask = _mask(shape, side, marks_real).to(signal.device)
                masks[name] = mask.long() if name.endswith("attention_mask") else mask
        if masks:
            yield inputs | masks


def _like(given: Tensor, mask: Tensor, marks_real: bool) -> Tensor:
    """Converts `mask` to the form of `given`. In torch.nn, a float mask is added to the scores."""
    is_additive = given.is_floating_point() and not marks_real
    return (torch.where(mask, -torch.inf, 0) if is_additive else mask).to(given)


def _mask(shape: torch.Size, side: str, marks_real: bool) -> Tensor:
    real = torch.ones(shape, dtype=torch.bool)
    real[-1, : (shape[1] + 1) // 3] = False
    return (real if side == "left" else real.flip(1)) == marks_real
