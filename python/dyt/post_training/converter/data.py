"""Chooses the batches for the fit, and adds the kinds of text that they are short of."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, looking, run_watched
from dyt.analysis.checking import guessing
from dyt.analysis.positions import position_limit
from dyt.common.tensors import tensors_in

MAX_BATCHES = 128
# The fit holds about 25 values for each channel of each token, which this keeps to 3 GB. But a
# wide model needs some tokens for each channel, whatever they take.
_MAX_VALUES, _FEWEST_TOKENS_A_CHANNEL = 29_000_000, 8
_FEW_TOKENS = 4096
_LONGEST = 2048
# For each kind of added text: its length, and how many of the user's tokens call for one of its.
_SHORT = ((1, 24), (4, 12), (12, 12))
_ODD, _ODD_SHARE = 32, 24
_LONG_SHARE = 4
_WITH_TEXT = {"attention_mask", "token_type_ids", "labels", "use_cache"}


class Data(NamedTuple):
    batches: list[Batch]
    few: list[int]  # the places of those that stand for all


def within_memory(batches: Iterable[Batch], first_tokens: int, width: int) -> Data:
    """`first_tokens` is how many the first batch has on its streams."""
    most = max(_MAX_VALUES // width, _FEWEST_TOKENS_A_CHANNEL * width)
    chosen: list[Batch] = []
    tokens, first_size = 0.0, 0
    for batch in batches:
        size = max(sum(x.numel() for x in tensors_in(dict(batch))), 1)
        first_size = first_size or size
        if chosen and tokens + first_tokens * size / first_size > most:
            break
        tokens += first_tokens * size / first_size
        chosen.append(batch)
    stride = max(math.ceil(tokens / max(_FEW_TOKENS, 4 * width)), 1)
    return Data(chosen, list(range(0, len(chosen), stride)))


def with_more_text(model: nn.Module, data: Data, table_sizes: Sequence[int]) -> Data:
    """For a stream that starts from these tables, if its batches are token ids and little else."""
    key, *others = {key for batch in data.batches for key in batch.keys() - _WITH_TEXT} or {""}
    given = [batch.get(key) for batch in data.batches]
    texts = [x for x in given if isinstance(x, Tensor) and x.dim() == 2]
    if others or len(texts) < len(given) or texts[0].is_floating_point():
        return data
    masks = [batch.get("attention_mask") for batch in data.batches]
    real = (
        ids[mask != 0] if isinstance(mask, Tensor) and mask.shape == ids.shape else ids
        for ids, mask in zip(texts, masks, strict=True)
    )
    tokens = torch.cat([ids.flatten().cpu() for ids in real])
    vocabulary, *rest = sorted(table_sizes, key=lambda size: size <= tokens.max())
    if (tokens_table := getattr(model, "get_input_embeddings", None)) is not None:
        with guessing():
            vocabulary = len(tokens_table().weight)
    positions = min(position_limit(model) or min(rest, default=0), _LONGEST)
    batches, few = list(data.batches), list(data.few)
    longest = max(ids.shape[1] for ids in texts)
    for rows, shown in _more_text(tokens, longest, vocabulary, positions):
        with guessing(), looking(model):  # A model may take only one length.
            run_watched(model, {key: rows[:1, : 2 * longest]})
            few += [len(batches)] if shown else []
            parts = [rows[:shown], *rows[shown:].split(max(_FEW_TOKENS // rows.shape[1], 1))]
            batches += [{key: part} for part in parts if len(part)]
    return Data(batches, few)


def _more_text(
    tokens: Tensor, longest: int, vocabulary: int, positions: int
) -> Iterator[tuple[Tensor, int]]:
    """Each kind, and how many of its rows the choice of a basis has to see."""
    random = torch.Generator().manual_seed(0)

    def windows(length: int, share: int) -> Tensor:
        count = max(len(tokens) // (share * length), 2)
        starts = torch.randint(len(tokens), (count, 1), generator=random)
        return tokens[(starts + torch.arange(length)) % len(tokens)]

    def anything(like: Tensor) -> Tensor:
        return torch.randint(vocabulary, like.shape, generator=random)

    # A position that the fit never saw gets the wrong offset.
    if longest < positions:
        yield windows(positions, _LONG_SHARE), 1
    # Rare tokens and repeats, on which the fit would otherwise be a guess.
    odd = windows(min(_ODD, longest), _ODD_SHARE)
    odd[::2] = anything(odd[::2])
    for number, row in enumerate(odd[1::2]):
        row.copy_(row[torch.arange(len(row)) % (number % 4 + 1)])
    yield odd, 0
    # A text's first tokens are unlike the rest, and each text has only a few.
    for length, share in _SHORT:
        short = windows(min(length, longest), share)
        short[::2, 0] = anything(short[::2, 0])
        yield short, 32 if length == 1 else 0
