"""What the fit needs of the command: enough data, little memory, and a way to resume."""

from __future__ import annotations

import copy
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.files import flush
from dyt.common.progress import say
from dyt.common.tensors import tensors_in
from dyt.common.workspace import FITTED, REGRESSIONS, Workspace
from dyt.hub.loading import from_pretrained
from dyt.model.batches import Batch, few_examples
from dyt.tasks.dataset import Dataset
from dyt.trained.fitting.calibration import FitPreview
from dyt.trained.fitting.fit_batches import MAX_BATCHES
from dyt.trained.pipeline.checkpoints import load_tensors, save_tensors
from dyt.trained.pipeline.generated_text import GeneratedText

_MAX_TOKENS = 65_536
_FEWEST_BATCHES = 3
_TRACED = 16  # tokens
_BATCH = 4  # rows of the model's own text


def small_example(batch: Batch) -> Batch:
    """For tracing, which is done several times."""
    few = few_examples(batch, torch.arange(2))
    return {"input_ids": few["input_ids"][:, :_TRACED]} if few.keys() == {"input_ids"} else few


def fitted_batches(
    dataset: Dataset, seed: int, preview: FitPreview, generated_text: GeneratedText | None
) -> list[Batch]:
    if dataset.task.processing.modality != "text":
        epoch = dataset.epoch(seed)
        first = next(epoch)
        count = min(preview.examples // len(tensors_in(dict(first))[0]), MAX_BATCHES - 1)
        return [first, *itertools.islice(epoch, count)]
    tokens = min(preview.tokens, _MAX_TOKENS)
    if generated_text:
        return [{"input_ids": ids} for ids in generated_text.to_fit(tokens).split(_BATCH)]
    batches: list[Batch] = []
    # An example that came twice would be on both sides of a regression's own held-out split.
    for batch in dataset.stream(seed) if dataset.is_builtin else dataset.epoch(seed):
        batches.append(batch)
        tokens -= batch["input_ids"].numel()
        if tokens <= 0 and len(batches) >= _FEWEST_BATCHES:
            break
    return batches or [next(dataset.stream(seed))]


class Regressions:
    """The result of each regression, in a file of its own, so that an interrupted fit goes on."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        (workspace.folder / REGRESSIONS).mkdir(exist_ok=True)

    def get(self, number: int, /) -> Tensor | None:
        return load_tensors(self._workspace, f"{REGRESSIONS}/{number}")[0].get("result")

    def __setitem__(self, number: int, result: Tensor, /) -> None:
        save_tensors(self._workspace, f"{REGRESSIONS}/{number}", {"result": result})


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
        model: nn.Module = from_pretrained(workspace.folder / FITTED)
    except (ValueError, OSError) as error:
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
