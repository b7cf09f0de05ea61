"""Writes the converted folder with its model card, and checks that it loads."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCardData
from torch import nn

from dyt._core.measures import TITLES
from dyt.common.errors import UserError
from dyt.common.files import write_json
from dyt.common.tables import Table
from dyt.hub.loaded_model import LoadedModel
from dyt.hub.loading import from_pretrained
from dyt.hub.origin import RECORD
from dyt.model.batches import Batch, few_examples
from dyt.model.outputs import largest_change, read_output
from dyt.model.runner import Runner
from dyt.report import figures
from dyt.report.result_tables import STAGES, quality_table, stress_table, timing_table
from dyt.tasks.verdict import Verdict
from dyt.trained.pipeline.privacy import remove_paths
from dyt.trained.probing import probe

_RELOAD_TOLERANCE = 1e-3
_PICTURE_BATCHES = 2  # of two examples each
_CARD = """# {title} with Dynamic Tanh

In this model {replaced} norms are replaced by Dynamic Tanh (DyT), and {kept} stay. It was made by
`dyt convert` {version}, by the method `{method}` and {steps:,} steps of distillation on {data}.
`conversion.json` has the settings, and fingerprints of the original and the data. The original's
licence applies.

Loading it needs the Python package dyt, and transformers 5:

```python
import dyt

model = dyt.from_pretrained(folder)
```

Auto classes, `pipeline` and `SentenceTransformer` load it with `trust_remote_code=True`.{limits}

## Quality

It does not compute quite what the original does. Measured in {dtype} against the original, on
examples that it was not fitted on, the verdict is **{verdict}**: {reason}.
The column "{saved}" is this model.

{tables}
{picture}
![Each norm of the original: its output against its input](s-curves.png)
{timing}"""
_CARRIED = """

It is for inference. To train or edit it, call `dyt.restore_norms`."""
_INT8 = """

It is prepared for static int8 quantisation, as by `dyt export --int8`. The folder holds float32,
and the figures below have no rounding in them."""
_PICTURE = "\n![Held-out quality against steps](quality.png)\n"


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
    card = _model_card(record, verdict, original.title, **facts)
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


def _model_card(
    record: dict[str, Any], verdict: Verdict, title: str, *, is_embedder: bool, has_picture: bool
) -> str:
    """It has only what conversion.json has, so it is public."""
    facts = ModelCardData(
        base_model=record["model"] if record["revision"] else None,
        library_name="sentence-transformers" if is_embedder else "transformers",
        tags=["dyt"],
    )
    timing = record["timing"]
    body = _CARD.format(
        title=f"`{title}`",
        replaced=len(record["replaced"]),
        kept=len(record["kept"]),
        version=record["versions"]["dyt"],
        steps=sum(run["steps"] or 0 for run in (*record["earlier"], record)),
        limits=_CARRIED if record["method"] == "carrier" else _INT8 * record["int8"],
        saved=STAGES[record["saved"]],
        tables="\n\n".join(
            map(_markdown, [quality_table(record["quality"]), *stress_table(verdict)])
        ),
        timing=f"\n## Speed\n\n{_markdown(timing_table(timing))}\n" if timing else "",
        reason=_escaped(record["reason"]),
        picture=_PICTURE if has_picture else "",
        **{key: record[key] for key in ("method", "data", "dtype", "verdict")},
    )
    return f"---\n{facts.to_yaml()}\n---\n\n{body}"


def _markdown(table: Table) -> str:
    rows = [[_escaped(name), *cells] for name, *cells in table.rows]
    return "\n\n".join([Table(table.header, rows).markdown(), *map(_escaped, table.notes)])


def _escaped(text: str) -> str:
    """It may quote a prompt, or name one of the user's modules."""
    return re.sub(r"[^\w\s.,:;%'\"±-]", r"\\\g<0>", text)
