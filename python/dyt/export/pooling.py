"""Gives a sentence-transformers model its embedding, or its scores, as one more output."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from dyt.common.errors import UserError
from dyt.hub.loaded_model import load_task
from dyt.model.runner import Runner


class Pooling(NamedTuple):
    modules: Any
    prompt: str | None = None  # If it is left out of pooling, the file is for this one alone.
    prompt_length: int = 0


class Pooled(nn.Module):
    def __init__(self, model: nn.Module, pooling: Pooling) -> None:
        super().__init__()
        self.model, self.after, self._prompt_length = model, pooling.modules, pooling.prompt_length
        self.config = getattr(model, "config", None)

    def forward(self, **batch: Tensor) -> dict[str, Any]:
        output = Runner(self.model).run(batch)
        return {**output, self.after.output_name: self.after(output, batch, self._prompt_length)}


def pooled(model: nn.Module, pooling: Pooling | None) -> nn.Module:
    return model if pooling is None else Pooled(model, pooling)


def pooling_in(folder: Path, prompt: str | None) -> Pooling | None:
    task = load_task(str(folder), prompt) if (folder / "modules.json").is_file() else None
    if task is None or task.processing.head is None:
        return None
    modules: Any = task.processing.head
    if not modules.load_weights().leaves_out_prompt:
        return Pooling(modules)
    usual, *others = task.processing.prompts
    if others and not usual:
        names = ", ".join(name for name, text in modules.prompts.items() if text)
        raise UserError(
            "the model leaves its prompt out of pooling, so a file can serve only one prompt; name "
            f"it with --prompt ({names}), or pass --prompt '' for none"
        )
    return Pooling(modules, usual, len(task.text_encoder.prompt_ids(usual)))
