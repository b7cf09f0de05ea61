"""Running a model on the user's batches, and telling real tokens from padding."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dyt.surgery.modes import keeping_modes

Batch = Mapping[str, Any]

# Each key, and whether a true value in it marks a real token.
_MASKS = {
    "attention_mask": True,
    "decoder_attention_mask": True,
    "src_key_padding_mask": False,
    "tgt_key_padding_mask": False,
    "key_padding_mask": False,
}


def check_model(model: object, name: str = "model") -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, but is {type(model).__name__}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError(f"{name} has parameters on the meta device; load its weights first")


def checked(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, of which there must be at least one."""
    expected = "batches must be an iterable of dicts of keyword arguments, such as [{'x': tensor}]"
    if isinstance(batches, (Mapping, Tensor, str)) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(f"{expected}, but is {type(batches).__name__}")
    empty = True
    for batch in batches:
        if not isinstance(batch, Mapping):
            raise TypeError(f"{expected}, but it gave {type(batch).__name__}")
        empty = False
        yield batch
    if empty:
        raise ValueError("batches is empty; pass at least one batch")


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def sent_to(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """The batch, with its tensors on the model's device."""
    device = device_of(model)
    return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()}


def run(model: nn.Module, batch: Batch) -> Any:
    inputs = sent_to(model, batch)
    uses_cache = getattr(getattr(model, "config", None), "use_cache", False)
    if uses_cache and "use_cache" in inspect.signature(model.forward).parameters:
        inputs.setdefault("use_cache", False)
    return model(**inputs)


@contextlib.contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Eval mode, with each module's own mode put back afterwards."""
    with keeping_modes(*models):
        for model in models:
            model.eval()
        yield


class _Unfused(TorchFunctionMode):
    """torch.nn's fused encoder skips its norms and their hooks, unless a mode is active."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


def run_watched(model: nn.Module, batch: Batch) -> Any:
    """As `run`, where hooks on the norms must fire."""
    fuses = any(isinstance(module, nn.TransformerEncoderLayer) for module in model.modules())
    with _Unfused() if fuses else contextlib.nullcontext():
        return run(model, batch)


def masks_of(model: nn.Module, batch: Batch, frames: int) -> Iterator[Tensor]:
    """The batch's padding masks, true at real tokens."""
    for key, marks_real in _MASKS.items():
        mask = batch.get(key)
        if isinstance(mask, Tensor) and mask.dim() == 2:
            yield (mask != 0) == marks_real
            # A speech model's mask counts samples, and its layers count frames.
            to_frames = getattr(model, "_get_feature_vector_attention_mask", None)
            if callable(to_frames) and "input_values" in batch and mask.shape[1] > frames:
                with contextlib.suppress(IndexError):  # These are not the frames of its output.
                    yield to_frames(frames, mask).bool()


def real_tokens(model: nn.Module, batch: Batch, shape: tuple[int, ...]) -> Tensor | None:
    """One flag for each token of that shape, flattened. None if there is no padding."""
    for mask in masks_of(model, batch, shape[1] if len(shape) > 1 else 0):
        if shape[:2] == mask.shape[::-1] and shape[:2] != mask.shape:  # sequence first
            mask = mask.T
        if shape[:2] == mask.shape or shape[:1] == (mask.numel(),):
            repeats = math.prod(shape) // max(mask.numel(), 1)
            return None if mask.all() else mask.flatten().repeat_interleave(repeats)
    return None


def token_rows(x: Tensor, shape: tuple[int, ...], channels_first: bool) -> Tensor:
    """A norm's input or output, with its normalised axes made into one last axis."""
    if channels_first:
        return x.flatten(1, len(shape)).movedim(1, -1)
    return x.flatten(-len(shape))
