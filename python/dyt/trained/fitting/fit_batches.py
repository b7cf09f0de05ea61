"""Chooses the batches for the fit, whatever their order, and adds the kinds of text they lack."""

from __future__ import annotations

import hashlib
import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dyt._core import converter as core
from dyt.common.errors import trying_quietly
from dyt.common.tensors import tensors_in
from dyt.model.batches import Batch, checked, position_limit
from dyt.model.runner import Runner

_MAX_READ = 2048  # of an iterable that has no length, and so may have no end
MAX_BATCHES = 128
_WITH_TEXT = {"attention_mask", "token_type_ids", "labels", "use_cache"}


def all_of(batches: Iterable[Batch]) -> Iterator[Batch]:
    return itertools.islice(checked(batches), max(operator.length_hint(batches), _MAX_READ))


def draw(batches: Iterable[Batch], count: int) -> tuple[Batch, list[Batch]]:
    """The first batch, and the sample: one of each kind, then those with the lowest hashes."""
    rest = all_of(batches)
    first = dict(next(rest))
    lowest: list[tuple[bytes, Batch]] = []
    kinds: dict[Hashable, tuple[bytes, Batch]] = {}
    for batch in itertools.chain([first], rest):
        kind = _kind(batch)
        entry = (_digest(batch, kind), dict(batch))
        kinds[kind] = min(kinds.get(kind, entry), entry, key=_first)
        kinds = dict(sorted(kinds.items(), key=lambda item: item[1][0])[: count // 2])
        lowest = sorted([*lowest, entry], key=_first)[:count]
    leading = list(kinds.values())
    others = [entry for entry in lowest if not any(entry is other for other in leading)]
    return first, [batch for _, batch in (leading + others)[:count]]


_first = operator.itemgetter(0)


def _kind(batch: Batch) -> Hashable:
    """Batches with other arguments, or other options, may take other branches."""

    def describe(value: object) -> object:
        if isinstance(value, Tensor):
            return value.dim(), value.dtype
        return value if isinstance(value, (bool, int, str)) else type(value)

    return tuple((key, describe(batch[key])) for key in sorted(batch))


def _digest(batch: Batch, kind: Hashable) -> bytes:
    digest = hashlib.sha256(repr(kind).encode())
    for x in tensors_in(dict(sorted(batch.items()))):
        if x.layout == torch.strided and not x.is_nested:
            values = x.detach().flatten()
            digest.update(repr(values[:: len(values) // 1024 + 1].tolist()).encode())
    return digest.digest()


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
