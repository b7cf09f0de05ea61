"""What the carrier method needs of the command: more data, little memory, and a way to resume."""

from __future__ import annotations

import copy
import itertools
import math
from typing import Any

import torch
from torch import nn

import dyt
from dyt.analysis.batches import Batch
from dyt.cli.convert.checkpoints import load_tensors, save_tensors
from dyt.cli.models import Subject
from dyt.cli.progress import say, stage
from dyt.cli.workspace import FITTED, SAMPLES, Workspace
from dyt.common.files import flush
from dyt.data.datasets import Dataset, RunningText
from dyt.data.sampling import Writer

# The fit has about four unknowns for each channel of the stream, at each layer.
_TOKENS_A_CHANNEL, _MAX_TOKENS = 24, 65_536
_MEDIA_BATCHES = 32
# Rows that the model writes at once, and rows in a batch.
_ROUND, _BATCH = 48, 4


def carrier_batches(workspace: Workspace, subject: Subject, dataset: Dataset) -> list[Batch]:
    if subject.modality != "text":
        return list(itertools.islice(dataset.stream(seed=0), _MEDIA_BATCHES))
    tokens = min(
        _TOKENS_A_CHANNEL * subject.model.get_input_embeddings().embedding_dim, _MAX_TOKENS
    )
    if isinstance(dataset, RunningText) and dataset.wants_samples:
        rows = _own_text(workspace, subject, math.ceil(tokens / dataset.length), dataset.length)
        return [{"input_ids": ids} for ids in rows.split(_BATCH)]
    batches: list[Batch] = []
    for batch in dataset.stream(seed=0):
        batches.append(batch)
        if (tokens := tokens - batch["input_ids"].numel()) <= 0 and len(batches) > 2:
            break
    return batches


def _own_text(workspace: Workspace, subject: Subject, rows: int, length: int) -> torch.Tensor:
    """Each round is saved, so a run that is stopped writes none twice."""
    saved, _ = load_tensors(workspace, SAMPLES)
    writer = Writer(subject.model, subject.preprocessor)
    names = [f"round {number}" for number in range(math.ceil(rows / _ROUND))]
    size = max(math.ceil(rows / len(names)), 2 * _BATCH)
    with stage("Writing text to fit on", len(saved.keys() & set(names)) / len(names)) as update:
        for done, name in enumerate(names):

            def progress(share: float, done: int = done) -> None:
                update((done + share) / len(names))

            if name not in saved:
                saved[name] = writer.write(size, length, name, progress)
                save_tensors(workspace, SAMPLES, saved)
    return torch.cat([saved[name] for name in names])


def save_fitted(workspace: Workspace, model: Any) -> None:
    with workspace.writing(FITTED) as draft:
        model.save_pretrained(draft)
        for path in draft.iterdir():
            flush(path)


def load_fitted(workspace: Workspace, original: Any) -> nn.Module | None:
    if not (workspace.folder / FITTED).exists():
        return None
    say("Taking up the calibrated model that was saved")
    try:
        model: nn.Module = dyt.from_pretrained(workspace.folder / FITTED)
    except Exception as error:  # transformers and safetensors fail in many ways.
        raise workspace.damaged(FITTED) from error
    return model.to(original.device)


def sharing_weights(model: nn.Module) -> nn.Module:
    """A copy that takes no memory, for `calibrate`, which writes to no tensor that it is given."""
    views = {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, views)


def with_own_weights(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model
