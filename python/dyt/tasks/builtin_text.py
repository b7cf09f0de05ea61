"""Text that needs no download: a few sentences of our own, and Python's manual."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

from dyt.model.runner import split

_WORD = re.compile(r"[A-Za-z]+")
_ONE_IN, _MOST_HELD_OUT = 5, 96


def _sentences() -> list[str]:
    return resources.files("dyt.tasks").joinpath("prose.txt").read_text("utf-8").splitlines()


def _manual() -> list[str]:
    """The paragraphs of prose in `help()`, or none where a distribution has left them out."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        return []
    paragraphs = (" ".join(p.split()) for key in sorted(topics) for p in topics[key].split("\n\n"))
    return [
        paragraph
        for paragraph in dict.fromkeys(paragraphs)
        if 60 < len(paragraph) < 600
        and sum(c.isalpha() or c == " " for c in paragraph) > 0.92 * len(paragraph)
    ]


class BuiltinText:
    """`held_out` shares no sentence of ours, and no paragraph of the manual, with the rest."""

    def __init__(self) -> None:
        self.sentences, sentences = split(_sentences(), one_in=_ONE_IN, most=_MOST_HELD_OUT)
        self.paragraphs, manual = split(_manual(), one_in=_ONE_IN, most=_MOST_HELD_OUT, key=str)
        self.held_out = sentences + manual

    def natural(self, seed: int) -> Iterator[str]:
        """Passages without end."""
        rng = random.Random(seed)
        while True:
            if self.paragraphs and rng.random() < 0.3:
                yield rng.choice(self.paragraphs)
            else:
                yield " ".join(rng.sample(self.sentences, rng.choice([1, 1, 1, 2, 2, 3, 4, 8])))

    def varied(self, tokenizer: Any, vocabulary: int, seed: int) -> Iterator[str]:
        """The same, with words swapped for others from the whole of the model's vocabulary.

        The sentences keep their grammar and lose their sense. A student needs no sense, only
        inputs on which to copy its teacher, and so it meets every word, and no text twice.
        """
        rng = random.Random(seed)
        words = _words(tokenizer, vocabulary)

        def vary(text: str, share: float) -> str:
            def swap(match: re.Match[str]) -> str:
                # Short words carry the grammar.
                if not words or rng.random() >= share * (1 if len(match[0]) > 3 else 0.2):
                    return match[0]
                # Vocabularies list common words first.
                word = words[int(len(words) * rng.random() ** 2)]
                if rng.random() < 0.1:
                    word += rng.choice(words)[-rng.randint(1, 4) :]
                return word.capitalize() if match[0][0].isupper() else word

            return _WORD.sub(swap, text)

        return (vary(text, rng.random() ** 0.5) for text in self.natural(seed))


def _words(tokenizer: Any, vocabulary: int) -> list[str]:
    special = set(tokenizer.all_special_ids)
    ids = [[i] for i in range(vocabulary) if i not in special]
    words = (word.strip() for word in tokenizer.batch_decode(ids))
    return [word for word in dict.fromkeys(words) if word.isalnum() and len(word) > 1]
