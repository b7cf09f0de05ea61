"""What turns examples into a model's batches, whatever they hold."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from dyt.data.example import Example
from dyt.model.batches import Batch, device_of

Item = TypeVar("Item")


class Head(Protocol):
    """The modules that a sentence-transformers model runs after its transformer."""

    @property
    def output_name(self) -> str: ...
    def __call__(self, output: Any, batch: Batch, prompt_length: int, /) -> Tensor: ...


@dataclass(frozen=True)
class Processing:
    """What goes before and after a model. Where the user makes the batches, it is all unknown."""

    modality: str | None = None  # "text", "image" or "audio"
    preprocessor: Any = None  # a tokenizer, an image processor or a feature extractor
    decoder: Any = None  # turns the model's tokens into text
    head: Head | None = None
    token_limit: int = 0
    prompts: tuple[str, ...] = ("",)  # that go before a text; the usual one first
    lower_case: bool = False


@dataclass(frozen=True)
class Encoded:
    """A batch, and what is known of it that the model is not given."""

    inputs: Batch
    examples: Sequence[Example] = ()
    tokenised: Sequence[Any] = field(default=(), repr=False)  # a fast tokenizer's encodings
    scored: Tensor | None = None  # the tokens whose output counts, if not all real ones do
    written: list[str] | None = None  # what the original wrote


class Encoder(ABC):
    held_out: int  # the most examples that a report needs
    joins_examples = False  # whether a row of a batch may hold several, or a part of one

    def __init__(self, model: nn.Module, processing: Processing) -> None:
        self.model, self.processing = model, processing
        # On a CPU many small steps teach more than a few large ones.
        self.batch_factor = 1 if device_of(model).type in ("cpu", "meta") else 8

    @abstractmethod
    def key(self, example: Example) -> str:
        """Examples with the same key are all fitted on, or all held out."""

    def units(self, examples: Sequence[Example]) -> list[Example]:
        """The user's records as distinct examples, ready to be split."""
        return list(dict.fromkeys(examples))

    @abstractmethod
    def pieces(self, examples: Sequence[Example]) -> list[Example]:
        """Each cut into parts that the model takes whole."""

    @abstractmethod
    def batches(self, examples: Iterable[Example], *, to_fit: bool = False) -> Iterator[Encoded]:
        """The order may change, and `examples` may have no end."""


def groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])
