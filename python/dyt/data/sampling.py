"""A language model writes its own training text, which covers whatever it knows."""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dyt.common.dtypes import fast_dtype
from dyt.data.builtin_text import BuiltinText

LENGTH = 128
_PROMPT_TOKENS = 3
_CHAT_EVERY = 4


def opening_ids(tokenizer: Any) -> list[int]:
    """The token that this tokenizer puts before every text, if it has one."""
    first: list[int] = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def sample_text(
    model: Any,
    tokenizer: Any,
    *,
    seconds: float,
    length: int = LENGTH,
    seed: int = 0,
    progress: Callable[[float], None] = lambda _: None,
) -> Tensor:
    """Rows of `length` token ids: one small round, and as many more as fit in the time."""
    started = time.monotonic()
    writer = copy.deepcopy(model).to(fast_dtype(model.device))
    writer.generation_config = type(model.generation_config)()  # no penalties, and no end token
    writer.generation_config.pad_token_id = 0
    text = BuiltinText()
    openings, questions = text.varied(tokenizer, seed), text.natural(seed)
    draw = _Draw(torch.Generator(model.device).manual_seed(seed), lambda: progress(elapsed()))

    def elapsed() -> float:
        return time.monotonic() - started

    def prompt(chat: bool) -> list[int]:
        if chat:
            turn = [{"role": "user", "content": next(questions)[:80]}]
            ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)
            return list(ids["input_ids"][: length - 1])
        ids = tokenizer(next(openings), add_special_tokens=False)["input_ids"]
        return [*opening_ids(tokenizer), *ids[:_PROMPT_TOKENS]]

    rounds, rows = [], 16
    for number in itertools.count(1):
        before = elapsed()
        chat = bool(tokenizer.chat_template) and number % _CHAT_EVERY == 2
        rounds.append(_continue(writer, [prompt(chat) for _ in range(rows)], length, draw))
        # Larger rounds cost less a row, so this estimate errs on the safe side.
        affordable = int(rows * (seconds - elapsed()) / (elapsed() - before))
        rows = min(affordable, 2 * rows if number == 1 else 128)
        if rows < 16:
            break
    return torch.cat(rounds)


def _continue(model: Any, prompts: list[list[int]], length: int, draw: _Draw) -> Tensor:
    longest = max(map(len, prompts))
    gaps = [longest - len(prompt) for prompt in prompts]
    ids = torch.tensor([[0] * gap + prompt for gap, prompt in zip(gaps, prompts, strict=True)])
    mask = torch.arange(longest) >= torch.tensor(gaps)[:, None]
    written = model.generate(
        input_ids=ids.to(model.device),
        attention_mask=mask.long().to(model.device),
        max_new_tokens=length - longest + max(gaps),
        logits_processor=[draw],
        use_cache=True,
    )
    return torch.stack([row[gap:][:length] for gap, row in zip(gaps, written.cpu(), strict=True)])


class _Draw:
    """Samples with one random number a row; `generate`'s own sampling takes one a word."""

    def __init__(self, generator: torch.Generator, tick: Callable[[], None]) -> None:
        self._generator = generator
        self._tick = tick

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        self._tick()
        cumulative = scores.softmax(dim=-1).cumsum_(dim=-1)
        points = torch.rand(len(scores), 1, generator=self._generator, device=scores.device)
        chosen = torch.searchsorted(cumulative, points * cumulative[:, -1:])
        return scores.scatter_(1, chosen.clamp_(max=scores.shape[1] - 1), torch.inf)
