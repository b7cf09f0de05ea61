"""The task of a causal language model: the next token."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dyt._core.measures import Kind
from dyt.data.example import Example, TextColumns
from dyt.model.batches import Batch
from dyt.model.outputs import Output
from dyt.tasks.builtin_text import BuiltinText
from dyt.tasks.encoding import Encoded, groups
from dyt.tasks.sampling import continuation
from dyt.tasks.task import Sample, StressCase, Task
from dyt.tasks.texts import RunningText

_LENGTH, _LONGEST = 48, 2048  # of the inputs of the stress tests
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
_WRITTEN = 28
_CHATS = 8


class LanguageModelling(Task):
    name = "language modelling"
    columns = TextColumns("each", "a language model")
    wanted_data = "text or conversations like those that the model will meet"
    suits_builtin_text = True

    @functools.cached_property
    def encoder(self) -> RunningText:
        return RunningText(self.model, self.processing)

    def builtin_examples(self, seed: int) -> Iterator[Example]:
        return (Example((text,)) for text in BuiltinText().natural(seed))

    def builtin_held_out(self) -> list[Example]:
        texts, tokenizer = BuiltinText().held_out, self.encoder.tokenizer
        chats = []
        for question, reply in groups(texts[: 2 * _CHATS] if tokenizer.chat_template else [], 2):
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            chat = tokenizer.apply_chat_template(turns, tokenize=False)
            chats.append(Example((chat,), is_chat=True))
        return [*chats, *(Example((text,)) for text in texts)]

    def kind_of(self, output: Output) -> Kind:
        return Kind.NEXT_TOKEN if output.kind == "logits" else super().kind_of(output)

    def targets(self, inputs: Batch) -> Tensor | None:
        ids = inputs.get("labels", inputs.get("input_ids"))
        if ids is None:
            return None
        if (mask := inputs.get("attention_mask")) is not None and mask.shape == ids.shape:
            ids = ids.masked_fill(mask.to(ids.device) == 0, -1)
        return nn.functional.pad(ids[:, 1:], (0, 1), value=-1)

    def stress_cases(self, like: Example) -> Iterator[StressCase]:
        encoder, limit = self.encoder, self.processing.token_limit
        length, random = min(_LENGTH, limit), torch.Generator().manual_seed(1)

        def rows(*texts: str | list[int], length: int = length) -> Tensor:
            """Each text is repeated to the length."""
            ids = [self._ids_of(text) if isinstance(text, str) else text for text in texts]
            repeated = (encoder.opening + row * (length // len(row) + 1) for row in ids)
            return torch.tensor([row[:length] for row in repeated])

        def case(name: str, ids: Tensor, is_ordinary: bool = True, **more: Tensor) -> StressCase:
            return StressCase(name, Encoded({"input_ids": ids, **more}), is_ordinary)

        def anything(*shape: int) -> Tensor:
            return torch.randint(encoder.vocabulary, shape, generator=random)

        prose = " ".join(BuiltinText().held_out)
        yield case("rare tokens", rows(*anything(2, length).tolist()), is_ordinary=False)
        yield case("repeats", rows(" the", " ha ha no"), is_ordinary=False)
        yield case("code", rows(_CODE))
        yield case("other scripts", rows(*_SCRIPTS))
        yield case("one token", anything(_FIRST_TOKENS, 1))
        mask = (torch.arange(length) < max(length // 2, 1)).long()[None]
        ids = rows(prose).where(mask > 0, encoder.pad_id)
        yield case("padding on the right", ids, attention_mask=mask)
        ids, mask = (x.roll(int((1 - mask).sum()), 1) for x in (ids, mask))
        positions = (mask.cumsum(1) - 1) * mask
        yield case("padding on the left", ids, attention_mask=mask, position_ids=positions)
        longest = min(limit, _LONGEST)
        yield case(f"{longest:,} tokens", rows(prose, length=longest))

    def _ids_of(self, text: str) -> list[int]:
        ids = self.encoder.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [i for i in ids if i < self.encoder.vocabulary] or [0]

    def samples(self, model: nn.Module) -> list[Sample]:
        limit = self.processing.token_limit

        def write(writer: nn.Module, prompt: str) -> str:
            ids = list(itertools.islice(self.encoder.opening + self._ids_of(prompt), limit // 2))
            written = continuation(writer, ids, min(_WRITTEN, limit - len(ids)))
            return str(self.encoder.tokenizer.decode(written))

        return [Sample(f"{p} ...", write(self.model, p), write(model, p)) for p in _PROMPTS]
