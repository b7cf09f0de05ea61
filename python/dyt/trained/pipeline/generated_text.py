"""Has a language model write the text that it is fitted on, and keeps that for a resumed run."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dyt.common.progress import stage
from dyt.common.workspace import SAMPLES, Workspace
from dyt.model.batches import Batch
from dyt.tasks.dataset import epochs
from dyt.tasks.language import LanguageModelling
from dyt.tasks.sampling import LENGTH, Writer, sample_text
from dyt.tasks.texts import WINDOWS
from dyt.trained.pipeline.checkpoints import load_tensors, save_tensors

_ROUND = 48 * LENGTH  # tokens that are written at once
_FEWEST_ROWS = 8


class GeneratedText:
    def __init__(self, workspace: Workspace, task: LanguageModelling, seed: int) -> None:
        self._workspace, self._model, self._encoder = workspace, task.model, task.encoder
        self.length, self._seed = min(LENGTH, task.processing.token_limit), seed
        self._saved, _ = load_tensors(workspace, SAMPLES)

    def stream(self, seed: int) -> Iterator[Batch]:
        """Batches of all that was written, without end."""
        written = (rows[:, len(self._encoder.opening) :] for _, rows in sorted(self._saved.items()))
        pieces = epochs([row for rows in written for row in rows.tolist()], seed)
        return (batch.inputs for batch in self._encoder.windows(pieces, WINDOWS))

    def to_fit(self, tokens: int) -> Tensor:
        """Each step of writing reads all the weights, so a little text comes as shorter rows."""
        length = self.length if tokens > _ROUND else min(self.length, LENGTH // 2)
        return self.by_count("fit", math.ceil(tokens / length), length)

    def by_count(self, purpose: str, rows: int, length: int | None = None) -> Tensor:
        writer, length = Writer(self._model, self._encoder.tokenizer), length or self.length
        names = [f"{purpose} {number}" for number in range(math.ceil(rows * length / _ROUND))]
        size = max(math.ceil(rows / len(names)), _FEWEST_ROWS)
        done_before = len(self._saved.keys() & set(names)) / len(names)
        with stage(f"Writing text to {purpose} on", done_before) as update:
            for done, name in enumerate(names):

                def progress(share: float, done: int = done) -> None:
                    update((done + share) / len(names))

                if name not in self._saved:
                    self._keep(name, writer.write(size, length, (self._seed, name), progress))
        return torch.cat([self._saved[name] for name in names])

    def by_time(self, purpose: str, seconds: float) -> None:
        if purpose in self._saved:
            return
        with stage(f"Writing text to {purpose} on") as update:
            rows = sample_text(
                self._model,
                self._encoder.tokenizer,
                seconds=seconds,
                length=self.length,
                seed=self._seed,
                progress=lambda elapsed: update(elapsed / seconds),
            )
        self._keep(purpose, rows)

    def _keep(self, name: str, rows: Tensor) -> None:
        self._saved[name] = rows
        save_tensors(self._workspace, SAMPLES, self._saved)
