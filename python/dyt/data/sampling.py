"""A language model writes its own training text, which covers whatever it knows."""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dyt.common.dtypes import fast_dtype
from dyt.data.builtin_text import BuiltinText

LENGTH = 128
_PROMPT_TOKENS = 3
# Left to itself, a small model writes little but the news.
_OTHER_OPENINGS = (
    *("import os\nimport sys\n\ndef", "#include <stdio.h>\n\nint", "<div class=", '{\n  "name":'),
    *("class Reader:\n    def __init__(self", "Let x = 3 and y =", "| year | total |\n| 1987 |"),
    *("ACT I\n\nKING:\nWhat", "O gentle night,\nThou", '"Where have you been?" she', "Q: Why"),
    *("The town was founded in", "Abstract\n\nWe study", "Ingredients:\n- 2", "1. In the"),
    *("Es war einmal ein", "Il y a longtemps,", "En un pueblo de", "Это было", "今日は", "我们的"),
)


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

    def elapsed() -> float:
        return time.monotonic() - started

    writer, rounds, rows = Writer(model, tokenizer), [], 16
    for number in itertools.count(1):
        before = elapsed()
        rounds.append(writer.write(rows, length, (seed, number), lambda _: progress(elapsed())))
        # Larger rounds cost less a row, so this estimate errs on the safe side.
        affordable = int(rows * (seconds - elapsed()) / (elapsed() - before))
        rows = min(affordable, 2 * rows if number == 1 else 128)
        if rows < 16:
            break
    return torch.cat(rounds)


class Writer:
    """Samples from a language model, after openings that send it into all that it knows."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._text, self._opening = BuiltinText(), opening_ids(tokenizer)

    def write(
        self, rows: int, length: int, seed: object, progress: Callable[[float], None]
    ) -> Tensor:
        """Rows of token ids. `progress` is given the share done."""
        number = random.Random(str(seed)).getrandbits(60)
        prompts = [prompt[: length - 1] for prompt in itertools.islice(self._prompts(number), rows)]
        steps = itertools.count(1)
        generator = torch.Generator(self._model.device).manual_seed(number)
        draw = _Draw(generator, lambda: progress(next(steps) / length))
        dtype = fast_dtype(self._model.device)
        with (
            _plainly(self._model),
            torch.autocast(self._model.device.type, dtype, enabled=dtype != torch.float32),
        ):
            return _continue(self._model, prompts, length, draw)

    def _prompts(self, seed: int) -> Iterator[list[int]]:
        tokenizer, rng = self._tokenizer, random.Random(seed)
        openings, questions = self._text.varied(tokenizer, seed), self._text.natural(seed)
        for kind in itertools.cycle(("words", "chat", "token", "other")):
            if kind == "chat" and tokenizer.chat_template:
                turn = [{"role": "user", "content": next(questions)[:80]}]
                options = {"add_generation_prompt": True, "return_dict": True}
                yield list(tokenizer.apply_chat_template(turn, **options)["input_ids"])
            elif kind == "token":
                yield [*self._opening, rng.randrange(len(tokenizer))]
            else:
                text = rng.choice(_OTHER_OPENINGS) if kind == "other" else next(openings)
                ids = tokenizer(text, add_special_tokens=False)["input_ids"]
                yield [*self._opening, *(ids if kind == "other" else ids[:_PROMPT_TOKENS])] or [0]


@contextlib.contextmanager
def _plainly(model: Any) -> Iterator[None]:
    """No penalties, and no end token."""
    settings = model.generation_config
    model.generation_config = type(settings)(pad_token_id=0)
    try:
        yield
    finally:
        model.generation_config = settings


def continuation(model: Any, ids: list[int], count: int) -> list[int]:
    """The `count` likeliest tokens after `ids`, one by one, with no three of them twice."""
    given = torch.tensor([ids], device=model.device)
    options = {"max_new_tokens": count, "no_repeat_ngram_size": 3, "use_cache": True}
    with _plainly(model):
        written = model.generate(given, attention_mask=torch.ones_like(given), **options)
    return list(written[0, len(ids) :].tolist())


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
