"""Runs a batch with other values under its masks, from which the core finds each norm's padding.

src/padding/measurement.hpp has the method.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from dyt._core import padding as core
from dyt.common.dtypes import rounding_error
from dyt.common.errors import trying_input
from dyt.model.batches import Batch, Call, few_examples
from dyt.model.variations import PADDING_MASKS

if TYPE_CHECKING:
    from dyt.model.runner import Replace, Runner

# Gives a flag for each token of a call, flattened, or None if all are real.
RealTokens = Callable[[Call, tuple[int, ...]], Tensor | None]
_ByCall = dict[tuple[int, int], Tensor]  # as the core names calls

_DECODER_MASKS = ("decoder_attention_mask", "tgt_key_padding_mask")


class _Masks(dict[str, Tensor]):
    """Those masks of a batch that have padding: on the CPU, and true at real tokens."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self._model, self._batch = model, batch
        for name, (marks_real, covered) in PADDING_MASKS.items():
            mask = batch.get(name)
            # More axes are choices if the ids have them too, and otherwise say who attends to whom.
            if isinstance(mask, Tensor) and (
                mask.dim() == 2 or mask.shape == getattr(batch.get(covered[0]), "shape", None)
            ):
                real = (mask.cpu() != 0) == marks_real
                if real.dim() > 1 and not real.all():
                    self[name] = real.contiguous()

    def stream_of(self, name: str) -> core.Stream:
        if name in _DECODER_MASKS:
            return core.Stream.DECODER
        has_input = any(key in self._batch for key in PADDING_MASKS[name][1])
        return (
            core.Stream.ENCODER if has_input and _decoder_inputs(self._batch) else core.Stream.ONLY
        )

    def frames(self, name: str, count: int) -> Tensor | None:
        """A speech model's mask counts samples, and its layers count frames."""
        if callable(to_frames := getattr(self._model, "_get_feature_vector_attention_mask", None)):
            with contextlib.suppress(IndexError):  # These are not the frames of its output.
                frames: Tensor = to_frames(count, self[name].flatten(0, -2).long())
                return frames.bool().contiguous()
        return None


def _decoder_inputs(batch: Batch) -> list[str]:
    keys = (key for name in _DECODER_MASKS for key in PADDING_MASKS[name][1])
    return [key for key in keys if isinstance(batch.get(key), Tensor)]


def real_outputs(model: nn.Module, batch: Batch, shape: tuple[int, ...]) -> Tensor | None:
    """Flags for the tokens of a model's output, which are its decoder's if it has one."""
    if not (masks := _Masks(model, batch)):
        return None
    decodes = bool(_decoder_inputs(batch)) or (
        "labels" in batch and getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    )
    is_batch_first = all(getattr(module, "batch_first", True) for module in model.modules())
    return core.real_outputs(masks, shape, bool(decodes), is_batch_first)


def real_tokens(runner: Runner, known: core.KnownLayouts, batch: Batch) -> RealTokens:
    trials = _Trials(runner, batch)
    if not trials.masks:
        return lambda *_: None
    if not known:
        real_counts = next(iter(trials.masks.values())).flatten(1).sum(dim=1)
        if (few := few_examples(batch, real_counts.argsort()[:2])) is not batch:
            with trying_input():  # The model may count on its batch size.
                core.RealTokens(known, _Trials(runner, few)).learn()
    found = core.RealTokens(known, trials)
    return lambda call, shape: found.at((id(call[0]), call[1]), shape)


class _Trials:
    """The methods of the core's class of this name."""

    def __init__(self, runner: Runner, batch: Batch) -> None:
        self._runner, self._batch, self._other = runner, batch, batch
        self.masks = _Masks(runner.model, batch)

    @functools.cached_property
    def rounding(self) -> float:
        return max(1e-4, rounding_error(self._runner.model) ** 2)

    def as_given(self) -> _ByCall:
        return self._sketches(self._batch)

    def with_other_padding(self, is_sequence_first: bool) -> _ByCall | None:
        other = _with_other_padding(self._batch, self.masks, is_sequence_first)
        if (sketches := self._unless_refused(other)) is not None:
            self._other = other
        return sketches

    def with_some_other_padding(self, is_sequence_first: bool) -> _ByCall | None:
        sparse = {
            name: real | (torch.arange(len(real))[:, None] % 2 != torch.arange(len(real)) % 2)
            for name, real in self.masks.items()
            if real.shape == (len(real), len(real))
        }
        return self._unless_refused(_with_other_padding(self._batch, sparse, is_sequence_first))

    def without_masks(self) -> _ByCall:
        masks = {n: torch.full_like(self._other[n], PADDING_MASKS[n][0]) for n in self.masks}
        return self._sketches({**self._other, **masks})

    def with_other_target(self) -> _ByCall | None:
        inputs = {key: self._batch[key] for key in _decoder_inputs(self._batch)}
        others = {key: _refilled(x, torch.zeros_like(x).bool()) for key, x in inputs.items()}
        return self._unless_refused({**self._batch, **others})

    def disturbed(self, added: _ByCall) -> _ByCall:
        def disturb(call: Call, _: Tensor, y: Tensor) -> Tensor:
            flags = added.get((id(call[0]), call[1]))
            if flags is None or self._runner.layers[call[0]].channels_first:
                return y
            tokens = self._runner.tokens(call, y)
            flags = flags.to(y.device).view(*tokens.shape[:-1], 1)
            return (tokens + flags * torch.randn_like(tokens)).view_as(y)

        return self._sketches(self._batch, disturb)

    def _unless_refused(self, batch: Batch) -> _ByCall | None:
        with trying_input():  # The model may read the ids that were changed.
            return self._sketches(batch)
        return None

    def _sketches(self, batch: Batch, replace: Replace | None = None) -> _ByCall:
        sketches = {}

        def see(call: Call, x: Tensor) -> None:
            tokens = self._runner.tokens(call, x)
            rows = tokens.reshape(-1, 1, tokens.shape[-1]).float()
            sketch = nn.functional.adaptive_avg_pool1d(rows, core.SKETCH_WIDTH).nan_to_num(0, 0, 0)
            sketch = sketch.view(*tokens.shape[:-1], core.SKETCH_WIDTH)
            sketches[id(call[0]), call[1]] = sketch.cpu().contiguous()

        self._runner.inspect(batch, see, replace)
        return sketches


def _with_other_padding(batch: Batch, masks: Mapping[str, Tensor], sequence_first: bool) -> Batch:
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


def _refilled(x: Tensor, real: Tensor) -> Tensor:
    if x.is_floating_point():
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
        other = noise * x[real].float().square().mean().sqrt().nan_to_num(1, 1).clamp(min=1e-3)
    else:
        # Special tokens, which a model may count, have the lowest ids or the highest.
        ids = x.unique()
        other = torch.where(x == ids[len(ids) // 2], ids[len(ids) // 2 - 1], ids[len(ids) // 2])
    return x.where(real.view(*real.shape, *[1] * (x.dim() - real.dim())), other)
