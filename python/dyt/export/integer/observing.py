"""Runs a graph in ONNX Runtime, and hands over summaries of tensors from inside it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dyt.export.comparison import open_session
from dyt.export.editing import Array, Editor, Value
from dyt.export.torch_export import save


def observed(
    model: Any,
    values: Sequence[Value],
    summarise: Callable[[Editor, Value], Sequence[Value]],
    batches: Iterable[Mapping[str, Array]],
) -> list[list[list[Array]]]:
    """For each value, for each of its summaries, an array from each batch.

    A summary's nodes run right after their value's, so that no large tensor is kept.
    """
    editor, graph, summaries = Editor(model), model.graph, []
    count = len(graph.outputs)
    for value in values:
        last = graph[-1]
        summaries.append(summarise(editor, value))
        added = []
        while graph[-1] is not last:
            graph.remove(node := graph[-1])
            added.append(node)
        graph.insert_after(value.producer() or graph[0], added[::-1])
    with tempfile.TemporaryDirectory() as folder:
        graph.outputs.extend(summary for each in summaries for summary in each)
        save(model, file := Path(folder, "model.onnx"))
        while len(graph.outputs) > count:
            graph.outputs.pop()
        editor.tidy()
        session = open_session(file, keeps_order=True)
        found = [_without_outputs(session.run(None, dict(batch)), count) for batch in batches]
    arrays = zip(*found, strict=True)
    return [[list(next(arrays)) for _ in each] for each in summaries]


def _without_outputs(arrays: list[Array], count: int) -> list[Array]:
    if any(np.isnan(output).any() or np.isposinf(output).any() for output in arrays[:count]):
        raise ValueError("the model's outputs are NaN or infinite on the data")
    return arrays[count:]
