"""Runs a graph in ONNX Runtime, and hands over tensors from inside it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dyt.onnx.comparison import open_session
from dyt.onnx.editing import Array, Value
from dyt.onnx.tracing import save


def observed(
    model: Any, values: Sequence[Value], batches: Iterable[Mapping[str, Array]]
) -> Iterator[list[Array]]:
    """For each batch, the arrays of these values."""
    if not values:
        return
    outputs = model.graph.outputs
    count = len(outputs)
    with tempfile.TemporaryDirectory() as folder:
        outputs.extend([value for value in dict.fromkeys(values) if not value.is_graph_output()])
        try:
            save(model, Path(folder, "model.onnx"))
        finally:
            while len(outputs) > count:
                outputs.pop()
        session = open_session(Path(folder, "model.onnx"))
        for batch in batches:
            yield session.run([value.name for value in values], dict(batch))
