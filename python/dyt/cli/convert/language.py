"""Tries a converted language model on unusual inputs, and lets it write beside its original."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, run
from dyt.analysis.outputs import divergence, read_output
from dyt.cli.models import Subject
from dyt.cli.progress import stage
from dyt.common.tables import Table, printable
from dyt.data.builtin_text import BuiltinText
from dyt.data.sampling import continuation, opening_ids

# For each kind of input, the divergence of its worst row; None if that is not finite.
Stress = dict[str, float | None]

_RUNAWAY = 1.0  # nats
_LENGTH, _LONGEST = 48, 2048
_ROWS_AT_ONCE = 128
_FIRST_TOKENS = 256  # A few in a hundred can fail, and take the whole text with them.
_CODE = """for (size_t i = 0; i + 1 < n; ++i) {
    if (a[i] > a[i + 1]) { std::swap(a[i], a[i + 1]); sorted = false; }
}
SELECT name, COUNT(*) FROM orders WHERE total >= 19.99 GROUP BY name;
"""
_SCRIPTS = (
    "Поезд пришёл на станцию поздно вечером, в пустой город.",
    "火车很晚才到站。没有人来接。駅には誰もいませんでした。",
    "وصل القطار متأخرا في المساء. ट्रेन देर रात स्टेशन पहुँची। 🚂🌙",
)
_PROMPTS = ("The best way to learn a language is", "In the middle of the night, the captain")
_WRITTEN, _COLUMN = 28, 46


@torch.no_grad()
def look_for_runaways(model: nn.Module, subject: Subject) -> Stress:
    cases, stress = dict(_unusual(subject.preprocessor, subject.token_limit)), Stress()
    with stage("Looking for runaways") as update:
        for name, batch in cases.items():
            ours, theirs = (read_output(run(m, batch), m, batch) for m in (model, subject.model))
            pieces = (output.values.split(_ROWS_AT_ONCE, dim=1) for output in (ours, theirs))
            by_token = torch.cat(list(map(divergence, *pieces)), dim=1)
            worst = float(theirs.mean_over_tokens(by_token).max())
            stress[name] = worst if math.isfinite(worst) else None
            update(len(stress) / len(cases))
    return stress


def with_stress(verdict: str, stress: Stress | None) -> str:
    """A model that runs away on any input is not close."""
    runs_away = any(value is None or value > _RUNAWAY for value in (stress or {}).values())
    return "fair" if verdict == "close" and runs_away else verdict


def _unusual(tokenizer: Any, limit: int) -> Iterator[tuple[str, Batch]]:
    opening, length = opening_ids(tokenizer), min(_LENGTH, limit)
    random = torch.Generator().manual_seed(1)

    def rows(*texts: str | list[int], length: int = length) -> Tensor:
        """Each text is repeated to the length."""
        ids = [_encode(tokenizer, text) if isinstance(text, str) else text for text in texts]
        return torch.tensor([(opening + row * (length // len(row) + 1))[:length] for row in ids])

    def anything(*shape: int) -> Tensor:
        return torch.randint(len(tokenizer), shape, generator=random)

    prose = " ".join(BuiltinText().held_out)
    yield "rare tokens", {"input_ids": rows(*anything(2, length).tolist())}
    yield "repeats", {"input_ids": rows(" the", " ha ha no")}
    yield "code", {"input_ids": rows(_CODE)}
    yield "other scripts", {"input_ids": rows(*_SCRIPTS)}
    yield "one token", {"input_ids": anything(_FIRST_TOKENS, 1)}
    mask = (torch.arange(length) < max(length // 2, 1)).long()[None]
    ids = rows(prose).where(mask > 0, tokenizer.pad_token_id or tokenizer.eos_token_id or 0)
    yield "padding on the right", {"input_ids": ids, "attention_mask": mask}
    left = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}
    yield "padding on the left", {k: x.roll(int((1 - mask).sum()), 1) for k, x in left.items()}
    longest = min(limit, _LONGEST)
    yield f"{longest:,} tokens", {"input_ids": rows(prose, length=longest)}


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]) or [0]


@dataclass(frozen=True)
class Continuation:
    prompt: str
    original: str
    converted: str

    def __str__(self) -> str:
        texts = (printable(" ".join(text.split())) for text in (self.original, self.converted))
        lines = zip_longest(*(textwrap.wrap(text, _COLUMN) for text in texts), fillvalue="")
        return f"{self.prompt} ...\n{Table(['original', 'DyT'], list(lines), numeric=False)}"


def continuations(model: nn.Module, subject: Subject) -> list[Continuation]:
    tokenizer, limit = subject.preprocessor, subject.token_limit

    def write(writer: nn.Module, prompt: str) -> str:
        ids = list(islice(opening_ids(tokenizer) + _encode(tokenizer, prompt), limit // 2))
        return str(tokenizer.decode(continuation(writer, ids, min(_WRITTEN, limit - len(ids)))))

    return [Continuation(p, write(subject.model, p), write(model, p)) for p in _PROMPTS]
