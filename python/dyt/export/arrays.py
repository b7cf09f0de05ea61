"""Saves the user's examples as a model's inputs, for programs that have no tokenizer."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dyt.common.files import write_json
from dyt.common.workspace import Workspace
from dyt.data.example import DataOptions
from dyt.data.reading import Found
from dyt.hub.checkpoint import source_named
from dyt.hub.loaded_model import load, load_task
from dyt.hub.opening import read_for
from dyt.tasks.dataset import Dataset
from dyt.tasks.task import Task

VERSION, MARKER = 1, "inputs.json"
MOST_EXAMPLES, _MOST_BYTES = 4096, 10**9


def read_and_save(
    model: str, data: DataOptions, folder: Path | None, overwrite: bool
) -> tuple[Found, dict[str, Any] | None]:
    """The work of `dyt data --model`. With a `folder`, it also returns the shapes saved there."""
    if folder is None:
        return _read(load_task(model), data), None
    inputs = [data.path, Path(model)]
    with Workspace(folder, marker=MARKER, overwrite=overwrite, inputs=inputs) as workspace:
        task = load(source_named(model), torch.device("cpu"), copies=1).task
        found = _read(task, data)
        shapes = _save_arrays(Dataset(task, found.examples), workspace.result)
        workspace.publish()
    return found, shapes


def _read(task: Task, data: DataOptions) -> Found:
    found = read_for(task, data, "train")
    assert found is not None
    found.check_media()
    return found


def _save_arrays(dataset: Dataset, folder: Path) -> dict[str, Any]:
    """Writes NAME.npy for each input. Of too many examples it takes a fixed random choice."""
    parts: dict[str, list[Tensor]] = defaultdict(list)
    size = 0
    for batch in dataset.everything(MOST_EXAMPLES):
        inputs = {name: x for name, x in batch.inputs.items() if isinstance(x, Tensor)}
        for prefix in ("", "decoder_"):  # Rows of other batches may be longer.
            if (ids := inputs.get(f"{prefix}input_ids")) is not None:
                inputs.setdefault(f"{prefix}attention_mask", torch.ones_like(ids))
        size += sum(x.nbytes for x in inputs.values())
        if parts and size > _MOST_BYTES:
            break
        for name, x in inputs.items():
            parts[name].append(x.cpu())
    shapes = {}
    for name, tensors in parts.items():
        np.save(folder / f"{name}.npy", array := _joined(tensors))
        shapes[name] = list(array.shape)
    write_json(folder / MARKER, {"version": VERSION, "shapes": shapes})
    return shapes


def _joined(tensors: list[Tensor]) -> Any:
    """Along the first axis. Each other one is padded at its end with zeros."""
    largest = np.max([x.shape for x in tensors], axis=0)
    ends = ([(0, 0), *((0, more) for more in (largest - x.shape)[1:])] for x in tensors)
    return np.concatenate([np.pad(x.numpy(), end) for x, end in zip(tensors, ends, strict=True)])
