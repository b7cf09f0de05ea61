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
from dyt.common.modes import overriding
from dyt.tasks.builtin_text import BuiltinText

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


def vocabulary_size(model: Any, tokenizer: Any) -> int:
    """A tokenizer may have tokens that the model's table lacks, and the other way round."""
    config = model.config.get_text_config(encoder=model.config.is_encoder_decoder or None)
    return int(min(len(tokenizer), getattr(config, "vocab_size", len(tokenizer))))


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
        self._vocabulary = vocabulary_size(model, tokenizer)

    def write(
        self, rows: int, length: int, seed: object, progress: Callable[[float], None]
    ) -> Tensor:
        """Rows of token ids. `progress` is given the share done."""
        number = random.Random(str(seed)).getrandbits(60)
        prompts = [prompt[: length - 1] for prompt in itertools.islice(self._prompts(number), rows)]
        steps = itertools.count(1)
        device, generator = self._model.device, torch.Generator().manual_seed(number)
        draw = _Draw(prompts, generator, lambda: progress(next(steps) / length))
        dtype = fast_dtype(device)
        with (
            _plainly(self._model),
            torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        ):
            ids = torch.tensor([p[: min(map(len, prompts))] for p in prompts], device=device)
            written: Tensor = self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=length - ids.shape[1],
                logits_processor=[draw],
                use_cache=True,
            )
        return written.cpu()

    def _prompts(self, seed: int) -> Iterator[list[int]]:
        tokenizer, rng = self._tokenizer, random.Random(seed)
        openings = self._text.varied(tokenizer, self._vocabulary, seed)
        questions = self._text.natural(seed)
        for kind in itertools.cycle(("words", "chat", "token", "other")):
            if kind == "chat" and tokenizer.chat_template:
                turn = [{"role": "user", "content": next(questions)[:80]}]
                options = {"add_generation_prompt": True, "return_dict": True}
                yield list(tokenizer.apply_chat_template(turn, **options)["input_ids"])
            elif kind == "token":
                yield [*self._opening, rng.randrange(self._vocabulary)]
            else:
                text = rng.choice(_OTHER_OPENINGS) if kind == "other" else next(openings)
                ids = tokenizer(text, add_special_tokens=False)["input_ids"]
                yield [*self._opening, *(ids if kind == "other" else ids[:_PROMPT_TOKENS])] or [0]


def _plainly(model: Any) -> contextlib.AbstractContextManager[None]:
    """No penalties, and no end token."""
    return overriding("generation_config", {model: type(model.generation_config)(pad_token_id=0)})


def continuation(model: Any, ids: list[int], count: int) -> list[int]:
    """The `count` likeliest tokens after `ids`, one by one, with no three of them twice."""
    given = torch.tensor([ids], device=model.device)
    options = {"max_new_tokens": count, "no_repeat_ngram_size": 3, "use_cache": True}
    with _plainly(model):
        written = model.generate(given, attention_mask=torch.ones_like(given), **options)
    return list(written[0, len(ids) :].tolist())


class _Draw:
    """Samples with one random number a row; `generate`'s own sampling takes one a word.

    A row whose prompt is longer than the others' is first given the rest of it. Padding the prompts
    on the left would take some rows past the model's last position.
    """

    def __init__(
        self, prompts: list[list[int]], generator: torch.Generator, tick: Callable[[], None]
    ) -> None:
        self._prompts, self._generator, self._tick = prompts, generator, tick

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._tick()
        cumulative = scores.softmax(dim=-1).cumsum_(dim=-1)
        points = torch.rand(len(scores), 1, generator=self._generator).to(scores.device)
        drawn = torch.searchsorted(cumulative, points * cumulative[:, -1:])
        place = ids.shape[1]
        given = drawn.new_tensor([prompt[place : place + 1] or [-1] for prompt in self._prompts])
        chosen = torch.where(given < 0, drawn, given)
        return scores.scatter_(1, chosen.clamp_(max=scores.shape[1] - 1), torch.inf)
