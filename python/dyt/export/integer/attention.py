"""Attention in a form that survives rounding.

A mask of minus infinity would stretch the scores' range until none of them had a code. So the mask
becomes a factor m of 0 or 1, and the shares are `m * softmax(m * (scores - floor))`. A masked score
is then one constant, far below each row's best, and its share is exactly 0.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dyt.export.editing import Array, Editor, Node, Value, attribute, constant, is_real, made_by
from dyt.export.integer.observing import observed

MASKED = -1e4  # and below: a score that a mask has switched off
_SHARE_STEPS = 256.0  # from 0 to 1, as integer runtimes round a softmax
_MOVES = ("Reshape", "Unsqueeze")


class PlainAttention(TorchFunctionMode):
    """For a trace: fused attention as its formula, with no guard against NaN."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_attention = func is torch.nn.functional.scaled_dot_product_attention
        return (_attention if is_attention else func)(*args, **(kwargs or {}))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        copies = query.shape[-3] // key.shape[-3]
        key, value = (x.repeat_interleave(copies, dim=-3) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.where(attn_mask, torch.finfo(scores.dtype).min)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return scores.softmax(dim=-1) @ value


class Softmax(NamedTuple):
    """What the calibration data showed of one."""

    node: Node
    lowest: float  # of the scores that are not masked
    lowest_best: float  # of any row's best score
    lost: float  # the mean change in a row's sum, if its shares are rounded to 8 bits


def measure(model: Any, batches: Iterable[Mapping[str, Array]]) -> list[Softmax]:
    nodes = [node for node in model.graph if node.op_type == "Softmax"]
    found = observed(model, [node.outputs[0] for node in nodes], _by_row, batches)
    softmaxes = []
    for node, summaries in zip(nodes, found, strict=True):
        worst, best, sums = (np.concatenate([x.ravel() for x in each]) for each in summaries)
        seen = best > MASKED
        lost = np.abs(sums[seen] / _SHARE_STEPS - 1).mean()
        softmaxes.append(Softmax(node, *map(float, (worst[seen].min(), best[seen].min(), lost))))
    return softmaxes


def _by_row(editor: Editor, shares: Value) -> list[Value]:
    """The worst score that is not masked, the best, and the sum of the shares' codes."""
    add, node = editor.add, shares.producer()
    scores, axes = node.inputs[0], [attribute(node, "axis", -1)]
    unmasked = add("Where", add("Greater", scores, MASKED), scores, -MASKED)
    codes = add("Round", add("Mul", shares, _SHARE_STEPS))
    return [
        add("ReduceMin", unmasked, axes),
        add("ReduceMax", scores, axes),
        add("ReduceSum", codes, axes),
    ]


class Masks:
    """Finds the masks in a softmax's input, and takes them out of it."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._masked: set[Value] = set()
        self._parts, self._factor = (
            functools.cache(self._parts_of),
            functools.cache(self._factor_of),
        )
        for node in editor.graph:
            if node.op_type != "Softmax" and any(map(self._is_masked, node.inputs)):
                self._masked.update(filter(is_real, node.outputs))

    def _is_masked(self, value: Value) -> bool:
        known = constant(value) if is_real(value) else None
        return value in self._masked if known is None else bool(np.any(known <= MASKED))

    def rewrite(self, softmax: Node, floor: float) -> tuple[list[Value], list[Value], float]:
        """Returns the tensors of its scores and of its shares, and what the scores gained."""
        editor, old = self._editor, softmax.outputs[0]
        scores, conditions = self._parts(softmax.inputs[0])
        factors = [factor for factor in map(self._factor, conditions) if factor is not None]
        if scores is None or not conditions:
            return [softmax.inputs[0]], [old], 0
        if not factors:
            softmax.replace_input_with(0, scores)
            return [scores], [old], 0
        mask = functools.reduce(functools.partial(editor.add, "Mul"), factors)
        raised = editor.add("Add", scores, -floor, like=scores)
        masked = editor.add("Mul", raised, mask, like=old)
        shares = editor.like(softmax, masked)
        editor.replace(old, visible := editor.add("Mul", shares, mask))
        return [scores, raised, masked], [shares, visible], -floor

    def _parts_of(self, value: Value) -> tuple[Value | None, tuple[Value, ...]]:
        """Its finite part, or None if that is 0; and the conditions on which it is not masked."""
        editor = self._editor
        if not self._is_masked(value):
            known = constant(value)
            return (value if known is None or known.any() else None), ()
        if (known := constant(value)) is not None:
            finite = editor.value(np.where(known > MASKED, known, 0))
            return self._parts(finite)[0], (editor.value(known > MASKED),)
        if node := made_by(value, "Add"):
            (a, first), (b, second) = map(self._parts, node.inputs)
            total = b if a is None else a if b is None else editor.add("Add", a, b, like=value)
            return total, first + second
        for place in (1, 2) if (node := made_by(value, "Where")) else ():
            if (other := constant(node.inputs[3 - place])) is not None and (other <= MASKED).all():
                finite, more = self._parts(node.inputs[place])
                holds = node.inputs[0] if place == 1 else editor.add("Not", node.inputs[0])
                return finite, (*more, holds)
        allowed = editor.add("Greater", value, MASKED)
        return editor.add("Where", allowed, value, 0.0, like=value), (allowed,)

    def _factor_of(self, condition: Value) -> Value | None:
        """As 0 or 1, in as few operators as an NPU needs. None if it always holds."""
        editor = self._editor
        if (known := constant(condition)) is not None:
            return None if known.all() else editor.value(known.astype(np.float32))
        if node := made_by(condition, "And"):
            a, b = map(self._factor, node.inputs)
            return b if a is None else a if b is None else editor.add("Mul", a, b)
        if (node := made_by(condition, "GatherND")) and _is_reshape(node):
            return editor.add("Reshape", self._factor(node.inputs[0]), list(condition.shape))
        if (node := made_by(condition, *_MOVES)) and (x := self._factor(node.inputs[0])):
            return editor.add(node.op_type, x, *node.inputs[1:])
        if (node := made_by(condition, "Cast")) and node.inputs[0].is_graph_input():
            condition = node.inputs[0]
        return editor.add("Cast", condition, to=ir.DataType.FLOAT)


def _is_reshape(gather: Node) -> bool:
    """Whether it takes each value once, in order, as transformers does to build its masks."""
    shape, places = gather.inputs[0].shape, constant(gather.inputs[1])
    if places is None or shape is None or not shape.is_static() or attribute(gather, "batch_dims"):
        return False
    return bool(np.array_equal(places.reshape(-1, places.shape[-1]), [*np.ndindex(*shape)]))
