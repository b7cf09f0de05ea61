"""Rewrites a float graph as the equal one that loses least to a static int8 quantiser."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dyt.export.editing import Array, Editor, Node, Value, readers
from dyt.export.integer import affines, attention, layouts

Limits = tuple[float, float]

# A masked score lies this far below the lowest row's best, where a share rounds to 0 in 8 bits.
_DEPTH_IN_INT8 = 9.0
# A float file must be right on inputs that were not seen, so there it lies below every score.
_DEPTH_IN_FLOAT = 12.0
# Shares get 16 bits if rounding them to 8 changes a row's sum by this much, on average.
_LOST_SHARE = 0.12
# Functions of one value, and the inputs past which they are nearly constant.
_FLAT_BEYOND = {
    "Tanh": (-2.5, 2.5),
    "Erf": (-2.0, 2.0),
    "Sigmoid": (-6.0, 6.0),
    "Gelu": (-4.0, math.inf),
    "Relu": (0.0, math.inf),
}


class Preparation:
    """Call it on an exported model. Afterwards it knows what a quantiser should be told."""

    tracing = attention.PlainAttention

    def __init__(self, batches: Sequence[Mapping[str, Array]], is_for_int8: bool) -> None:
        self.batches, self._is_for_int8 = batches, is_for_int8
        self._score_limits: dict[Value, Limits] = {}
        self.wide_shares: list[Value] = []  # the outputs of softmaxes that need 16 bits

    def __call__(self, model: Any) -> None:
        editor = Editor(model)
        editor.apply(affines.gemm_as_product, affines.unflatten_product)
        editor.apply(affines.divide_by_multiplying, layouts.split_fused_layer)
        layouts.pick_tokens_early(editor)
        editor.apply(affines.into_reader, affines.join_offsets, layouts.join_transposes)
        editor.apply(affines.into_writers, affines.join_offsets)
        if not self._is_for_int8:
            self._rewrite_masks(editor)

    def finish_for_int8(self, model: Any) -> None:
        """After the float graph's check, since it then holds only for inputs like the batches."""
        self._rewrite_masks(editor := Editor(model))
        editor.apply(affines.as_gemm)

    def _rewrite_masks(self, editor: Editor) -> None:
        masks = attention.Masks(editor)
        for softmax in attention.measure(editor.model, self.batches):
            floor = softmax.lowest - _DEPTH_IN_FLOAT
            if self._is_for_int8:
                floor = softmax.lowest_best - _DEPTH_IN_INT8
            (first, *raised), shares, gain = masks.rewrite(softmax.node, floor)
            self._score_limits[first] = floor, math.inf
            self._score_limits |= dict.fromkeys(raised, (floor + gain, math.inf))
            self.wide_shares += shares * (softmax.lost > _LOST_SHARE)
        editor.tidy()

    def limits(self, value: Value) -> Limits:
        """The values past which its readers see no difference, so that its range can end there."""
        if value in self._score_limits:
            return self._score_limits[value]
        users: list[Node] = readers(value)
        if len(users) != 1 or users[0] is None:
            return -math.inf, math.inf
        if users[0].op_type == "Reshape":
            return self.limits(users[0].outputs[0])
        return _FLAT_BEYOND.get(users[0].op_type, (-math.inf, math.inf))
