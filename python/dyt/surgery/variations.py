"""Inputs unlike an example: of another batch size, of another length, and padded.

They are guesses, since nothing says which axes a model leaves free. The caller drops those that
the unchanged model rejects.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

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


def variations(
    inputs: Mapping[str, Any], arguments: Collection[str]
) -> Iterator[tuple[str, Inputs]]:
    """Each has a description for an error message. `arguments` are those that the model takes."""
    tensors = [x for x in inputs.values() if _is_dense(x) and x.dim()]
    if not tensors:
        return
    first = tensors[0]
    larger = _resized(inputs, 0, len(first), len(first) + 1)
    yield "another batch size", larger
    if first.dim() in (2, 3):
        length = first.shape[1]
        yield "another length", _resized(inputs, 1, length, length + length // 2 + 1)
    for side in ("right", "left"):
        for padded in _padded(larger, arguments, side):
            yield f"padding on the {side}", padded


def _is_dense(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not value.is_nested
        and value.numel() > 0
    )


def _resized(inputs: Mapping[str, Any], axis: int, old: int, new: int) -> Inputs:
    """Repeats the entries along an axis, in each tensor that has that size there."""

    def resize(x: Any) -> Any:
        if not (_is_dense(x) and x.dim() > axis and x.shape[axis] == old):
            return x
        return x.index_select(axis, torch.arange(new, device=x.device) % old)

    return {name: resize(value) for name, value in inputs.items()}


def _padded(inputs: Inputs, arguments: Collection[str], side: str) -> Iterator[Inputs]:
    """A third of the last example is masked. Without a mask, both orders of the axes are tried."""
    for is_batch_first in (True, False):
        masks = {}
        for name, (marks_real, covered) in PADDING_MASKS.items():
            given = inputs.get(name)
            signal = next(filter(_is_dense, map(inputs.get, covered)), None)
            if _is_dense(given) and given is not None:
                if given.dim() == 2 and is_batch_first:
                    masks[name] = _mask(given.shape, side, marks_real).to(given)
            elif name in arguments and signal is not None and signal.dim() > 1:
                if is_batch_first or not marks_real:  # transformers always has the batch first
                    shape = signal.shape[:2] if is_batch_first else signal.shape[1::-1]
                    mask = _mask(shape, side, marks_real).to(signal.device)
                    masks[name] = mask.long() if marks_real else mask
        if masks:
            yield inputs | masks


def _mask(shape: torch.Size, side: str, marks_real: bool) -> Tensor:
    real = torch.ones(shape, dtype=torch.bool)
    real[-1, : shape[1] // 3] = False
    return (real if side == "left" else real.flip(1)) == marks_real
