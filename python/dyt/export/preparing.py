"""Has the core prepare a float graph for a static int8 quantiser, and runs it for the core."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dyt._core import export as core
from dyt.export.comparison import open_session
from dyt.export.editing import editing
from dyt.export.torch_export import save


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


class Preparation:
    """Call it on an exported model. Afterwards `result` knows what a quantiser should be told."""

    tracing = PlainAttention
    result: core.Preparation

    def __init__(self, batches: Sequence[Mapping[str, Any]], is_for_int8: bool) -> None:
        self.batches, self._is_for_int8 = batches, is_for_int8

    def __call__(self, model: Any) -> None:
        with editing(model) as graph:
            core.simplify(graph, np.matmul)
        if not self._is_for_int8:
            self.finish(model)

    def finish(self, model: Any) -> None:
        """For int8 it follows the float graph's check, which tries inputs unlike the batches."""
        softmaxes = self.observe(model, core.watch_softmaxes)
        with editing(model) as graph:
            self.result = core.Preparation(graph, softmaxes, self._is_for_int8)

    def observe(self, model: Any, watch: Callable[[core.Graph], None]) -> dict[str, list[float]]:
        """Runs the batches in ONNX Runtime, with the outputs that `watch` adds."""
        own = [value.name for value in model.graph.outputs]
        with tempfile.TemporaryDirectory() as folder:
            with editing(watched := model.clone()) as graph:
                watch(graph)
            save(watched, file := Path(folder, "model.onnx"))
            # Each summary then runs right after its value is made, so no large tensor is kept.
            session = open_session(file, keeps_order=True)
            found: dict[str, list[float]] = {}
            for batch in self.batches:
                for port, x in zip(
                    session.get_outputs(), session.run(None, dict(batch)), strict=True
                ):
                    if port.name not in own:
                        found.setdefault(port.name, []).append(float(x))
                    elif np.isnan(x).any() or np.isposinf(x).any():
                        raise ValueError("the model's outputs are NaN or infinite on the data")
        return found
