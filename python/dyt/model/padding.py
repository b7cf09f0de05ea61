"""Finds which tokens are padding at each call of each norm, by changing what is under the masks.

A fit must leave padding out, but a norm's input need not have the shape of any mask: a model may
transpose its tokens, flatten them, or add some of its own. So a batch is run twice, with different
values at the padded positions, and the rows of each norm's input are compared. The rows that
changed are padding.

Those rows are then matched with a `Layout`, which is one way to map a mask onto a tensor's tokens
(see masks.py). A layout that matches is remembered, and later batches need no extra pass. Where
none does, as when a router gathers tokens for an expert, every padded batch is run twice.

Rows are compared by a sketch: their channels, averaged down to 16 values.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from dyt.common.dtypes import rounding_error
from dyt.common.errors import trying_input
from dyt.model.batches import Batch, Call, few_examples
from dyt.model.masks import (
    Layout,
    Masks,
    Shape,
    with_other_padding,
    with_other_target,
    without_masks,
)

if TYPE_CHECKING:
    from dyt.model.runner import Replace, Runner

# Gives a flag for each token of a call, flattened, or None if all are real.
RealTokens = Callable[[Call, Shape], Tensor | None]
# The layouts that match a call: an empty list if it has no padding, and None if none matches.
_Match = list[Layout] | None

_SKETCH_WIDTH = 16
# Where padding leaks into real tokens, it still changes this many times as much as they do.
_CONTRAST = 2.5


class Padding:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._known: dict[tuple[Call, int, tuple[str, ...]], _Match] = {}
        self._added_are_real: bool | None = None

    def of(self, batch: Batch) -> RealTokens:
        masks = Masks(self._runner.model, batch)
        if not masks:
            return lambda *_: None
        if not self._known:
            real_counts = next(iter(masks.values())).flatten(1).sum(dim=1)
            few = few_examples(batch, real_counts.argsort()[:2])
            if few is not batch:
                with trying_input():  # The model may count on its batch size.
                    self._learn(_Measurement(self._runner, few))
        measurement = functools.cache(lambda: _Measurement(self._runner, batch))
        learn = functools.cache(lambda: self._learn(measurement()))

        @functools.cache
        def flags_by(layouts: tuple[Layout, ...], shape: Shape) -> list[Tensor]:
            fitting = [layout for layout in layouts if masks.flags(layout, shape) is not None]
            if self._added_are_real is None and any(masks.adds_tokens(x, shape) for x in fitting):
                learn()
            every = (masks.flags(x, shape, self._added_are_real is not False) for x in fitting)
            return [flags for flags in every if flags is not None]

        def real(call: Call, shape: Shape) -> Tensor | None:
            key = (call, len(shape), tuple(masks))
            if key not in self._known:
                learn()
            if layouts := self._known.get(key):
                flags = flags_by(tuple(layouts), shape)
                if flags and all(torch.equal(flags[0], other) for other in flags[1:]):
                    return flags[0]
                learn()  # Earlier batches could not tell these layouts apart.
            if (layouts := self._known.get(key, [])) is None:
                return measurement().unchanged(call, shape)
            return next(iter(flags_by(tuple(layouts), shape)), None)

        return real

    def _learn(self, measurement: _Measurement) -> None:
        matches = measurement.matches()
        if self._added_are_real is None:
            self._added_are_real = measurement.added_tokens_matter(matches)
        for call, match in matches.items():
            key = (call, len(measurement.shapes[call]), tuple(measurement.masks))
            earlier = self._known.get(key, [])
            both = [layout for layout in match or () if layout in (earlier or ())]
            self._known[key] = None if earlier is None else both or match


class _Measurement:
    """How much each token's input to each norm changes with what is under one batch's padding."""

    def __init__(self, runner: Runner, batch: Batch) -> None:
        self._runner, self._batch, model = runner, batch, runner.model
        self.masks = Masks(model, batch)
        self._rounding = max(1e-4, rounding_error(model) ** 2)
        self._before = self._sketches(batch)
        self.shapes = {call: tuple(rows.shape[:-1]) for call, rows in self._before.items()}
        self._other, self._after = self._refilled(self.masks, self._is_sequence_first())

    def _refilled(
        self, masks: dict[str, Tensor], sequence_first: bool
    ) -> tuple[Batch, dict[Call, Tensor]]:
        other = with_other_padding(self._batch, masks, sequence_first)
        with trying_input():  # The model may read its padding's ids.
            return other, self._sketches(other)
        return self._batch, self._before

    def _is_sequence_first(self) -> bool:
        """Changes every other padded position. With the axes mistaken, that spreads further."""
        sparse = {
            name: real | (torch.arange(len(real))[:, None] % 2 != torch.arange(len(real)) % 2)
            for name, real in self.masks.items()
            if real.shape == (len(real), len(real))
        }
        if not sparse:
            return False
        afters = (self._refilled(sparse, first)[1] for first in (False, True))
        spreads = [sum(self._change(c, x).count_nonzero() for c in self.shapes) for x in afters]
        return bool(spreads[1] < spreads[0])

    def _sketches(self, batch: Batch, replace: Replace | None = None) -> dict[Call, Tensor]:
        sketches = {}

        def see(call: Call, x: Tensor) -> None:
            tokens = self._runner.tokens(call, x)
            rows = tokens.reshape(-1, tokens.shape[-1]).float()
            sketch = nn.functional.adaptive_avg_pool1d(rows[:, None], _SKETCH_WIDTH)
            sketches[call] = (
                sketch.nan_to_num(0, 0, 0).view(*tokens.shape[:-1], _SKETCH_WIDTH).cpu()
            )

        self._runner.inspect(batch, see, replace)
        return sketches

    def _change(self, call: Call, after: dict[Call, Tensor], anywhere: bool = False) -> Tensor:
        """From 0 to 1 for each token. With `anywhere`, a token may have moved to another row."""
        old = self._before[call].reshape(-1, _SKETCH_WIDTH)
        new = after.get(call, old[:0]).reshape(-1, _SKETCH_WIDTH)
        if not (len(old) and len(new)):
            return torch.ones(len(old))
        if anywhere or old.shape != new.shape:
            exactly = "donot_use_mm_for_euclid_dist"
            parts = (torch.cdist(part, new, compute_mode=exactly) for part in old.split(1024))
            new = new[torch.cat([distances.argmin(dim=1) for distances in parts])]
        change: Tensor = ((old - new).norm(dim=1) / (old.norm(dim=1) + new.norm(dim=1))).nan_to_num(
            0
        )
        return change.where(change > self._rounding, 0)

    def unchanged(self, call: Call, shape: Shape) -> Tensor | None:
        if self.shapes.get(call) != shape:
            return None
        return self._change(call, self._after, anywhere=len(shape) == 1) == 0

    def _foreign_masks(self) -> dict[Call, set[str]]:
        """An encoder's padding may leak into its decoder, whose tokens are real all the same."""
        if names := self.masks.of_encoder(self._batch):
            with trying_input():  # The model may read its target's ids.
                after = self._sketches(with_other_target(self._batch))
                return {call: names for call in self.shapes if self._change(call, after).any()}
        return {}

    def matches(self) -> dict[Call, _Match]:
        layouts_of = functools.cache(self.masks.layouts)
        unmasked = functools.cache(lambda: self._sketches(without_masks(self._other, self.masks)))
        matches: dict[Call, _Match] = {}
        latest: dict[Shape, list[Layout]] = {}
        latest_zeroed: dict[Shape, list[Layout]] = {}
        reads_padding, foreign = False, self._foreign_masks()
        for call, shape in self.shapes.items():
            change = self._change(call, self._after)
            layouts = {
                k: v for k, v in layouts_of(shape).items() if k.mask not in foreign.get(call, ())
            }
            found = _best(layouts, change)
            plain = {k: v for k, v in layouts.items() if not self.masks.adds_tokens(k, shape)}
            if plain and not found:
                # A model that zeroes its padding, as XLM does, shows it once the mask is gone.
                if found := _best(plain, bare := self._change(call, unmasked())):
                    latest_zeroed[shape] = found
                elif not (change.any() or bare.any()):  # Another stream of this shape begins.
                    latest[shape] = latest_zeroed[shape] = []
                # The contrast fades with depth.
                earlier = (latest if change.any() else latest_zeroed).get(shape, [])
                found = found or [layout for layout in earlier if layout in layouts]
            if found:
                latest[shape] = found
            elif len(shape) > 1:
                reads_padding |= bool(change.count_nonzero() > self._most_padding() * len(change))
            matches[call] = found or (None if change.any() else [])
        if reads_padding:  # As Whisper does: its padding is input like any other.
            return {call: match or [] for call, match in matches.items()}
        # An expert that got no padding this time may get some the next.
        gathers = any(v is None and len(self.shapes[call]) == 1 for call, v in matches.items())
        return {
            call: None if gathers and not match and len(self.shapes[call]) == 1 else match
            for call, match in matches.items()
        }

    def _most_padding(self) -> float:
        """The share of changed tokens above which the model is taken to read its padding.

        If it ignores padding, only the padded tokens change. If it reads it, every token of a
        padded example does. The limit lies half way between those two shares.
        """
        shares = (
            (~m).float().mean() + (~m).any(dim=-1).float().mean() for m in self.masks.values()
        )
        return float(max(shares)) / 2

    def added_tokens_matter(self, matches: dict[Call, _Match]) -> bool | None:
        """Tokens that a model appends may be a picture's, or Longformer's own padding."""
        real, added = {}, {}
        for call, match in matches.items():
            shape = self.shapes[call]
            for layout in match or ():
                if layout.form == "start" and self.masks.adds_tokens(layout, shape):
                    with_them, without = (self.masks.flags(layout, shape, b) for b in (True, False))
                    assert with_them is not None
                    assert without is not None
                    real[call], added[call] = without, (with_them ^ without).view(*shape, 1)

        def disturb(call: Call, _: Tensor, y: Tensor) -> Tensor:
            if call not in added or self._runner.layers[call[0]].channels_first:
                return y
            tokens = self._runner.tokens(call, y)
            return (tokens + added[call].to(y.device) * torch.randn_like(tokens)).view_as(y)

        if not added:
            return None
        after = self._sketches(self._batch, disturb)
        return any(self._change(call, after)[flags].any() for call, flags in real.items())


def _best(layouts: dict[Layout, Tensor], change: Tensor) -> list[Layout]:
    """Those whose padding has all changed, and by most beside the real tokens that have."""
    contrasts = {}
    for layout, real in layouts.items():
        if change[~real].all():
            leaks = change[real & (change > 0)]
            contrasts[layout] = (
                float(change[~real].mean() / leaks.mean()) if len(leaks) else math.inf
            )
    most = max([_CONTRAST, *contrasts.values()])
    return [layout for layout, contrast in contrasts.items() if contrast == most]
