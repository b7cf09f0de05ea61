"""The work of `dyt probe`: load a model, probe it, and write the report's folder."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dyt.common.files import write_json
from dyt.common.progress import stage
from dyt.common.workspace import Workspace
from dyt.data.example import DataOptions
from dyt.hub.checkpoint import source_named
from dyt.report.probe_results import Probe
from dyt.trained.probing import probe

_MARKER = "probe.json"
_COPIES_IN_MEMORY = 1.3


def probe_pretrained(
    model: str,
    data: DataOptions,
    output: Path | None,
    batches: int,
    device: str | None,
    overwrite: bool,
) -> tuple[Probe, dict[str, Any]]:
    """Returns the curves, and their probe.json."""
    with contextlib.ExitStack() as stack:
        workspace = output and stack.enter_context(
            Workspace(output, marker=_MARKER, overwrite=overwrite, inputs=[Path(model), data.path])
        )
        # This takes seconds to import, so a wrong output is refused first.
        from dyt.hub.opening import UserData, open_model

        subject = open_model(source_named(model), data, device, copies=_COPIES_IN_MEMORY)
        examples = UserData(subject.task, data).dataset.everything()
        chosen = (batch.inputs for batch in itertools.islice(examples, batches))
        result = probe(subject.model, _with_progress(chosen, batches))
        record = {**result.to_dict(), **subject.origin, "data": data.description}
        if workspace:
            from dyt.report.page import write_report

            write_json(workspace.result / _MARKER, record)
            with stage("Drawing") as update:
                write_report(
                    workspace.result,
                    result,
                    model=subject.title,
                    data=data.description,
                    token_name=subject.token_name if data.path is None else None,
                    progress=update,
                )
            workspace.publish()
    return result, record


def _with_progress(batches: Iterable[Any], most: int) -> Iterator[Any]:
    with stage("Probing") as update:
        for count, batch in enumerate(batches, 1):
            yield batch
            update(count / most)
