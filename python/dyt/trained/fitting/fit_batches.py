"""Chooses the batches for the fit, and adds the kinds of text that they are short of."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dyt._core import converter as core
from dyt.common.errors import trying_quietly
from dyt.common.tensors import tensors_in
from dyt.model.batches import Batch
from dyt.model.positions import position_limit
from dyt.model.runner import Runner

MAX_BATCHES = 128
_WITH_TEXT = {"attention_mask", "token_type_ids", "labels", "use_cache"}


class Data(NamedTuple):
    batches: list[Batch]
    few: list[int]  # the places of those that stand for all


def within_memory(batches: Iterable[Batch], first_tokens: int, width: int) -> Data:
    """`first_tokens` is how many the first batch has on its streams."""
    most = core.most_tokens(width)
    chosen: list[Batch] = []
    tokens, first_size = 0.0, 0
    for batch in batches:
        size = max(sum(x.numel() for x in tensors_in(dict(batch))), 1)
        first_size = first_size or size
        if chosen and tokens + first_tokens * size / first_size > most:
            break
        tokens += first_tokens * size / first_size
        chosen.append(batch)
    stride = core.stride_of_few(round(tokens), width)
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
        with trying_quietly():
            vocabulary = len(tokens_table().weight)
    positions = position_limit(model) or min(rest, default=0)
    batches, few = list(data.batches), list(data.few)
    longest = max(ids.shape[1] for ids in texts)
    more = core.more_texts(tokens.tolist(), longest, vocabulary, positions)
    for length, kind in itertools.groupby(more, lambda each: each.length):
        # A model may take only one length.
        if Runner(model).accepts({key: tokens[None, :1].repeat(1, min(length, 2 * longest))}):
            for each in kind:
                few += [len(batches)] if each.is_among_few else []
                batches.append({key: torch.tensor(each.ids).view(-1, length)})
    return Data(batches, few)
