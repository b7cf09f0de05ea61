"""Gives a sentence-transformers model its embedding as one more output."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dyt.analysis.batches import run
from dyt.cli.source import Source


class Pooled(nn.Module):
    def __init__(self, model: nn.Module, modules: nn.Module) -> None:
        super().__init__()
        self.model, self.after, self.config = model, modules, getattr(model, "config", None)

    def forward(self, **batch: Tensor) -> dict[str, Any]:
        output = run(self.model, batch)
        return {**output, "sentence_embedding": self.after(output, batch)}


def pooled(model: nn.Module, modules: nn.Module | None) -> nn.Module:
    return model if modules is None else Pooled(model, modules)


def pooling_in(folder: Path) -> nn.Module | None:
    if not (listing := folder / "modules.json").is_file():
        return None
    from transformers import AutoTokenizer

    from dyt.cli.sentence_modules import SentenceModules

    source = Source(str(folder))
    modules = SentenceModules(source, listing).float().eval()
    modules.measure_prompt(source.read(AutoTokenizer))
    return modules if modules.after else None
