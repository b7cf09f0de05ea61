"""Writes the converted folder, and checks that it loads."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dyt._core.measures import TITLES
from dyt.common.errors import UserError
from dyt.common.files import write_json
from dyt.hub.loaded_model import LoadedModel
from dyt.hub.loading import from_pretrained
from dyt.hub.origin import RECORD
from dyt.model.batches import Batch, few_examples
from dyt.model.outputs import largest_change, read_output
from dyt.model.runner import Runner
from dyt.report import figures
from dyt.tasks.verdict import Verdict
from dyt.trained.pipeline.card import model_card
from dyt.trained.pipeline.privacy import remove_paths
from dyt.trained.probing import probe

_RELOAD_TOLERANCE = 1e-3
_PICTURE_BATCHES = 2  # of two examples each


def save(
    folder: Path,
    model: Any,
    original: LoadedModel,
    record: dict[str, Any],
    verdict: Verdict,
    batches: Sequence[Batch],
) -> None:
    few = [few_examples(batch, torch.arange(2)) for batch in batches[:_PICTURE_BATCHES]]
    curves = probe(original.model, few)
    figure = figures.overview_figure(curves, original.title)
    (folder / "s-curves.png").write_bytes(figures.png(figure))
    # A run that names no task is of a release that had other measures.
    runs = (run for run in (*record["earlier"], record) if run.get("task"))
    histories = [run["history"] for run in runs if run["history"]]
    if histories:
        measure = TITLES[record["quality"][record["saved"]]["measure"]]
        figure = figures.history_figure(histories, measure, original.title)
        (folder / "quality.png").write_bytes(figures.png(figure))
    write_json(folder / RECORD, record)
    model.save_pretrained(folder)
    original.save_processing(folder)
    facts = {"is_embedder": original.sentence_modules is not None, "has_picture": bool(histories)}
    card = model_card(record, verdict, original.title, **facts)
    (folder / "README.md").write_text(card, "utf-8")
    remove_paths(folder)
    _check_reload(model, folder, few_examples(few[0], torch.arange(1)))


@torch.no_grad()
def _check_reload(model: nn.Module, folder: Path, batch: Batch) -> None:
    loaded = from_pretrained(folder).to(model.device)
    ours, theirs = (read_output(Runner(m).run(batch), m, batch).values for m in (model, loaded))
    if largest_change(theirs, ours) > _RELOAD_TOLERANCE or not theirs[ours.isnan()].isnan().all():
        raise UserError("the saved model does not load as it was saved, so none was written")


def checkpoint_bytes(model: nn.Module) -> int:
    """A checkpoint holds a tied weight once."""
    return sum(tensor.nbytes for tensor in set(model.state_dict(keep_vars=True).values()))
