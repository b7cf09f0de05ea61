"""Task: what a kind of model is for. Converting, distilling, `rank`, `eval` and export all ask it.

A task says how a record of the user's data becomes the model's input, what built-in text can stand
in for that data, and what the model's users read from its output. The core has the measures.
"""

from __future__ import annotations

import functools
import itertools
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from dyt._core.measures import MOST_HELD_OUT, Kind
from dyt.data.example import Example, TextColumns
from dyt.model.batches import Batch, sent_to
from dyt.model.outputs import Output, read_output, with_all_tokens
from dyt.model.runner import Runner
from dyt.tasks import losses
from dyt.tasks.builtin_text import BuiltinText
from dyt.tasks.encoding import Encoded, Encoder, Processing
from dyt.tasks.texts import TextEncoder

# The pooled embedding is what users read, so it counts for more than the tokens behind it.
POOLED_WEIGHT = 2


@dataclass(frozen=True)
class Answer:
    """What a model gave for a batch, as the core's measures take it."""

    kind: Kind
    values: Tensor  # examples x tokens x features
    scored: Tensor  # examples x tokens
    texts: list[str] | None = None  # that it wrote


class StressCase(NamedTuple):
    name: str
    batch: Encoded
    is_ordinary: bool = True


class Sample(NamedTuple):
    """An input, and what each model made of it, if that can be put in words."""

    input: str
    original: str = ""
    converted: str = ""


class Task:
    """This base class knows nothing of the model's purpose, and goes by the shape of its output."""

    name = "unknown"
    columns = TextColumns("one")
    # What `--data` should hold, and whether the built-in text is as good.
    wanted_data = "examples like those that the model will meet"
    suits_builtin_text = False
    most_held_out = MOST_HELD_OUT

    def __init__(self, model: nn.Module, processing: Processing) -> None:
        """`model` is the original."""
        self.model: Any = model
        self.processing = processing

    # From examples to inputs

    @functools.cached_property
    def encoder(self) -> Encoder:
        if self.processing.modality == "text":
            return TextEncoder(self.model, self.processing)
        from dyt.tasks import media  # which needs the command line's packages

        is_audio = self.processing.modality == "audio"
        return (media.AudioEncoder if is_audio else media.PictureEncoder)(
            self.model, self.processing
        )

    @property
    def text_encoder(self) -> TextEncoder:
        assert isinstance(self.encoder, TextEncoder)
        return self.encoder

    @property
    def takes_prompts(self) -> bool:
        return self.processing.modality == "text" and not self.encoder.joins_examples

    def limited_to(self, tokens: int) -> Task:
        """The same task, with texts that the tokenizer truncates to this length."""
        limit = min(tokens, self.processing.token_limit)
        return type(self)(self.model, replace(self.processing, token_limit=limit))

    def examples_from(self, records: Sequence[Example]) -> list[Example]:
        """The user's records as the model's inputs, with no labels."""
        examples = [replace(record, label=None) for record in records]
        if self.columns.count == "each" and self.processing.modality == "text":
            examples = [replace(each, texts=(text,)) for each in examples for text in each.texts]
        return self.encoder.units(list(self._with_prompts(examples, self._prompts_for(examples))))

    def _prompts_for(self, examples: Sequence[Example]) -> Sequence[str]:
        """All of the model's, unless the data shows which are used, by having some already."""
        prompts = self.processing.prompts
        known = tuple(filter(None, prompts))
        if known and len(prompts) > 1 and any(each.texts[0].startswith(known) for each in examples):
            return prompts[:1]
        return prompts

    def _with_prompts(
        self, examples: Iterable[Example], prompts: Sequence[str]
    ) -> Iterator[Example]:
        """Each text gets one of them, and always the same, unless it has one already."""
        known = self.processing.prompts
        for example in examples:
            if not any(known):
                yield example
                continue
            first, *others = example.texts
            prompt = max((p for p in known if first.startswith(p)), key=len, default="")
            texts = (first.removeprefix(prompt) or first, *others)
            prompt = prompt or prompts[zlib.crc32(first.encode()) % len(prompts)]
            yield replace(example, texts=texts, prompt=prompt)

    def builtin_examples(self, seed: int) -> Iterator[Example]:
        """To fit on, without end."""
        encoder = self.text_encoder
        texts = BuiltinText().varied(encoder.tokenizer, encoder.vocabulary, seed)
        return self._from_texts(texts, self._usually_pairs)

    def builtin_held_out(self) -> list[Example]:
        return list(self._from_texts(BuiltinText().held_out, self._usually_pairs))

    @property
    def _usually_pairs(self) -> bool:
        return self.columns.count == "pair"

    def _from_texts(self, texts: Iterable[str], in_pairs: bool) -> Iterator[Example]:
        examples = _made_up_pairs(texts) if in_pairs else (Example((text,)) for text in texts)
        return self._with_prompts(examples, self._builtin_prompts)

    @property
    def _builtin_prompts(self) -> Sequence[str]:
        return self.processing.prompts

    def batches(self, examples: Iterable[Example], *, to_fit: bool = False) -> Iterator[Encoded]:
        return map(self.complete, self.encoder.batches(examples, to_fit=to_fit))

    def complete(self, batch: Encoded) -> Encoded:
        """Adds what the task needs beyond the encoded examples."""
        return batch

    def stress_cases(self, like: Example) -> Iterator[StressCase]:
        """Inputs of this form that held-out examples may lack, on which none may run away."""
        if self.processing.modality == "text":
            prose = BuiltinText().held_out
            cases = {"one word": ["The", "river"], "its longest input": [" ".join(prose)]}
            for name, texts in cases.items():
                examples = self._from_texts(texts, in_pairs=len(like.texts) > 1)
                yield from (StressCase(name, batch) for batch in self.batches(examples))

    # From outputs to answers

    def answer(self, model: nn.Module, batch: Encoded, *, writes: bool = True) -> Answer:
        """Runs the model. With `writes`, one that generates text does so, which takes longer."""
        answer = self.answer_in(self.read(Runner(model).run(batch.inputs), batch.inputs))
        if batch.scored is None:
            return answer
        extra = answer.scored.shape[1] - batch.scored.shape[1]  # A file may have a fixed length.
        scored = nn.functional.pad(batch.scored, (0, extra)).to(answer.scored.device)
        return replace(answer, scored=answer.scored & scored)

    def read(self, output: Any, inputs: Batch) -> Output:
        """The part of the model's output that its users read, after its head if it has one."""
        head = self.processing.head
        name = head.output_name if head else "sentence_embedding"
        if isinstance(output, Mapping) and name in output:
            values = output[name]
        elif head:
            values = head(output, sent_to(self.model, inputs), self._prompt_length(inputs))
        else:
            return read_output(output, self.model, inputs)
        values = values.float().reshape(len(values), 1, -1)
        if name != "scores":
            return with_all_tokens("states", values)
        return with_all_tokens("logits" if values.shape[-1] > 1 else "values", values)

    def _prompt_length(self, inputs: Batch) -> int:
        """All texts of a batch have the same prompt."""
        if not any(self.processing.prompts):
            return 0
        first = inputs["input_ids"][0].tolist()
        starts = map(self.text_encoder.prompt_ids, self.processing.prompts)
        # The prompt's last token may have merged with the text's first.
        sure = ((len(ids), ids[: max(len(ids) - 1, 2)]) for ids in starts)
        return max((length for length, ids in sure if ids == first[: len(ids)]), default=0)

    def answer_in(self, output: Output) -> Answer:
        if output.kind == "states":
            output = with_all_tokens("states", self.embeddings(output))
        return Answer(self.kind_of(output), output.values, output.real)

    def kind_of(self, output: Output) -> Kind:
        _, tokens, features = output.values.shape
        if output.kind == "states":
            return Kind.EMBEDDING
        if output.kind == "logits":
            return Kind.CLASSES if tokens == 1 else Kind.DISTRIBUTION
        return Kind.SCORE if tokens == features == 1 else Kind.VALUES

    def embeddings(self, states: Output) -> Tensor:
        """Examples x embeddings x features: the one that users read, then any class token."""
        return states.mean()[:, None]

    def targets(self, inputs: Batch) -> Tensor | None:
        """Each token's right class, where the inputs say it. A negative one does not count."""
        return None

    def loss(self, ours: Any, theirs: Any, inputs: Batch) -> Tensor:
        """What distilling minimises, from what the two models returned."""
        return self._error(self.read(ours, inputs), self.read(theirs, inputs))

    def _error(self, ours: Output, theirs: Output) -> Tensor:
        wanted = theirs.values.to(ours.values.device)
        if ours.kind == "logits":
            return losses.divergence(ours.values, wanted)[ours.real].mean()
        error = losses.unexplained_variance(ours.values, wanted, ours.real)
        if ours.kind == "states":
            pooled = losses.cosine_error(self.embeddings(ours), self.embeddings(theirs))
            return error + POOLED_WEIGHT * pooled
        return error

    # For the report

    @property
    def class_names(self) -> list[str]:
        names = getattr(getattr(self.model, "config", None), "id2label", None) or {}
        return [str(names[number]) for number in sorted(names, key=int)]

    def in_words(self, batch: Encoded, row: int, answer: Answer, numbers: list[int]) -> str:
        """One example's answer. `numbers` is what the core read from it, such as its classes."""
        if answer.texts is not None:
            return answer.texts[row]
        if answer.kind is Kind.SCORE:
            return f"{float(answer.values[row]):.3f}"
        if answer.kind in (Kind.CLASSES, Kind.LABELS):
            names = dict(enumerate(self.class_names))
            return ", ".join(names.get(number, str(number)) for number in numbers) or "none"
        return ""

    def samples(self, model: nn.Module) -> list[Sample]:
        """Outputs to show beside those of the held-out examples."""
        return []

    # With labels

    decodes_labels = False  # whether its decoder reads them, in place of its own text

    def label_columns(self) -> TextColumns:
        """What a record with a label holds. Raises if the task takes no labels."""
        raise ValueError(
            f"a {type(self.model).__name__} is scored without --label; for more, use dyt.evaluate"
        )

    def mapped_labels(self, given: Sequence[Any]) -> list[Any]:
        """Each as the measure takes it, or None if it is hidden. Raises if one cannot be used."""
        return list(map(str, given))

    def labelled_batches(self, examples: Sequence[Example]) -> Iterator[Encoded]:
        """A label is for the usual prompt."""
        return self.batches(self._with_prompts(examples, self.processing.prompts[:1]))


def _made_up_pairs(texts: Iterable[str]) -> Iterator[Example]:
    """Each text after a few words: its own, or half of the time those of the text before it."""
    rng = random.Random(0)
    ahead, behind = itertools.tee(texts)
    for text, before in zip(ahead, itertools.chain([None], behind), strict=False):
        words = (rng.choice([text, before]) or text).split()
        start = rng.randrange(len(words))
        yield Example((" ".join(words[start : start + rng.randint(2, 8)]), text))
