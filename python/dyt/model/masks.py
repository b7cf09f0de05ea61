"""A batch's padding masks, and the ways in which one may lie over the tokens of a tensor."""

from __future__ import annotations

import contextlib
import itertools
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from dyt.model.batches import Batch
from dyt.model.variations import PADDING_MASKS

Shape = tuple[int, ...]

_DECODER_MASKS = ("decoder_attention_mask", "tgt_key_padding_mask")


class Layout(NamedTuple):
    """Which axes of the tokens are a mask's examples and positions. They may be the same axis."""

    mask: str
    examples: int
    positions: int
    # "start" and "end" say where the mask lies, if the model has added tokens of its own.
    form: Literal["start", "end", "frames", "by_example", "by_position"]


class Masks(dict[str, Tensor]):
    """Those masks of a batch that have padding: on the CPU, and true at real tokens."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self._to_frames = getattr(model, "_get_feature_vector_attention_mask", None)
        for name, (marks_real, covered) in PADDING_MASKS.items():
            mask = batch.get(name)
            # More axes are choices if the ids have them too, and otherwise say who attends to whom.
            if isinstance(mask, Tensor) and (
                mask.dim() == 2 or mask.shape == getattr(batch.get(covered[0]), "shape", None)
            ):
                real = (mask.cpu() != 0) == marks_real
                if real.dim() > 1 and not real.all():
                    self[name] = real

    def layouts(self, shape: Shape) -> dict[Layout, Tensor]:
        """Each layout that the sizes allow, with its flags."""
        found = {}
        for name, i, j in itertools.product(self, range(len(shape)), range(len(shape))):
            for form in ("by_example", "by_position") if i == j else ("start", "end", "frames"):
                layout = Layout(name, i, j, form)
                if (flags := self.flags(layout, shape)) is not None and not flags.all():
                    found[layout] = flags
        return found

    def of_encoder(self, batch: Batch) -> set[str]:
        """The masks of an input that stands beside a decoder's, and so has a stream of its own."""
        names = (name for name in self if name not in _DECODER_MASKS and _decoder_inputs(batch))
        return {name for name in names if any(key in batch for key in PADDING_MASKS[name][1])}

    def adds_tokens(self, layout: Layout, shape: Shape) -> bool:
        is_longer = shape[layout.positions] > self[layout.mask].shape[-1]
        return is_longer and layout.form in ("start", "end")

    def flags(self, layout: Layout, shape: Shape, added_are_real: bool = True) -> Tensor | None:
        """One for each token, flattened. None if the sizes do not allow this layout."""
        name, i, j, form = layout
        mask, sizes = self[name].flatten(0, -2), [1] * len(shape)
        sizes[i], sizes[j], added = shape[i], shape[j], shape[j] - mask.shape[1]
        if i == j:
            if shape[i] != mask.numel():
                return None
        elif shape[i] % len(mask):  # The heads may be folded into the examples.
            return None
        elif form == "frames":
            # A speech model's mask counts samples, and its layers count frames.
            if added >= 0 or (frames := self._frames(mask, shape[j])) is None:
                return None
            mask = frames
        elif added < 0:
            return None
        else:
            sides = (0, added) if form == "start" else (added, 0)
            mask = nn.functional.pad(mask, sides, value=added_are_real or form == "end")
        if i != j:
            mask = mask.repeat_interleave(shape[i] // len(mask), dim=0)
        return (
            (mask.T if i > j or form == "by_position" else mask)
            .reshape(sizes)
            .expand(shape)
            .flatten()
        )

    def _frames(self, mask: Tensor, count: int) -> Tensor | None:
        if callable(self._to_frames):
            with contextlib.suppress(IndexError):  # These are not the frames of its output.
                frames: Tensor = self._to_frames(count, mask.long())
                return frames.bool()
        return None


def _decoder_inputs(batch: Batch) -> list[str]:
    keys = (key for name in _DECODER_MASKS for key in PADDING_MASKS[name][1])
    return [key for key in keys if isinstance(batch.get(key), Tensor)]


def real_outputs(model: nn.Module, batch: Batch, shape: Shape) -> Tensor | None:
    """Flags for the tokens of a model's output, which are its decoder's if it has one."""
    masks = Masks(model, batch)
    decodes = bool(_decoder_inputs(batch)) or (
        "labels" in batch and getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    )
    fitting = {
        layout: flags
        for layout, flags in masks.layouts(shape).items()
        if (layout.mask in _DECODER_MASKS) == decodes and not masks.adds_tokens(layout, shape)
    }
    if not fitting:
        return None
    is_batch_first = all(getattr(module, "batch_first", True) for module in model.modules())
    return fitting[min(fitting, key=lambda at: (at.examples > at.positions) == is_batch_first)]


def with_other_padding(batch: Batch, masks: dict[str, Tensor], sequence_first: bool) -> Batch:
    """The batch with other values under its padding. `sequence_first` settles square masks."""
    present = [(name, *covered) for name, (_, covered) in PADDING_MASKS.items() if name in batch]
    others = [key for key in batch if not any(key in keys for keys in present)]
    changed = dict(batch)
    for name, real in masks.items():
        for key in [key for key in PADDING_MASKS[name][1] if key in batch] or others:
            x, turned = batch[key], real.transpose(0, 1)
            for mask in (turned, real) if sequence_first else (real, turned):
                if isinstance(x, Tensor) and x.shape[: mask.dim()] == mask.shape:
                    changed[key] = _refilled(x, mask.to(x.device))
                    break
    return changed


def with_other_target(batch: Batch) -> Batch:
    """The batch with other values in all of its decoder's input."""
    inputs = {key: batch[key] for key in _decoder_inputs(batch)}
    return {**batch, **{k: _refilled(x, torch.zeros_like(x).bool()) for k, x in inputs.items()}}


def _refilled(x: Tensor, real: Tensor) -> Tensor:
    if x.is_floating_point():
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
        other = noise * x[real].float().square().mean().sqrt().nan_to_num(1, 1).clamp(min=1e-3)
    else:
        # Special tokens, which a model may count, have the lowest ids or the highest.
        ids = x.unique()
        other = torch.where(x == ids[len(ids) // 2], ids[len(ids) // 2 - 1], ids[len(ids) // 2])
    return x.where(real.view(*real.shape, *[1] * (x.dim() - real.dim())), other)


def without_masks(batch: Batch, masks: Masks) -> Batch:
    return {**batch, **{n: torch.full_like(batch[n], PADDING_MASKS[n][0]) for n in masks}}
