"""Chooses the batches for the fit, and adds the kinds of text that they are short of."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, looking, run_watched
from dyt.analysis.checking import guessing
from dyt.analysis.padding import Padding
from dyt.analysis.positions import position_limit
from dyt.post_training.carrier.importance import trust
from dyt.post_training.carrier.passes import Passes, Sample
from dyt.post_training.carrier.streams import Stream

MAX_BATCHES = 128
# The fit holds a few activations of each token, so this bounds its memory.
_MAX_TOKENS = 98_304
_MAX_VALUES = 768 * _MAX_TOKENS  # A narrower model gets more.
_USUAL_TOKENS = 4096
_LONGEST = 2048
# For each kind of added text: its length, and how many of the user's tokens call for one of its.
_SHORT, _SHORT_SHARE = 4, 6
_ODD, _ODD_SHARE = 32, 24
_LONG_SHARE = 3
_WITH_TEXT = {"attention_mask", "labels", "use_cache"}


class Data(NamedTuple):
    samples: list[Sample]
    usual: int  # how many come first, and stand for all in medians
    statistics: list[Sample]  # from which the basis is chosen


class _Text(NamedTuple):
    key: str
    vocabulary: int
    positions: int  # the most that the model takes, or 0 if unknown


def arrange(
    model: nn.Module, streams: list[Stream], batches: list[Batch], tick: Callable[[], None]
) -> dict[Stream, Data]:
    """`tick` is called after each backward pass, since together they take minutes."""
    padding = Padding(model, {norm.module: norm for stream in streams for norm in stream.norms})
    most = max(_MAX_TOKENS, _MAX_VALUES // max(stream.width for stream in streams))
    with_entrance = [stream for stream in streams if stream.entrance is not None]
    samples, counts, total = [], dict.fromkeys(streams, 0.0), 0
    for batch in batches:
        sample, real = Sample(batch, {}), padding.of(batch)
        if with_entrance:
            sample = sample._replace(trust=trust(model, with_entrance, batch))
            tick()
        for stream in streams:
            with looking(model), Passes(model, stream, [sample]).stages() as stages:
                (stop,) = next(stages)
                shape, indices = tuple(stop.stream.shape[:-1]), list(stop.inputs.items())
            if (flags := real((stream.norms[0].module, 0), shape)) is not None:
                sample.real[stream] = flags
            total += len(stop.trust)
            counts[stream] += float(stop.trust.square().sum() / stop.trust.max().square())
        samples.append(sample)
        if total >= most:
            break
    data = {stream: _usual_first(samples, count) for stream, count in counts.items()}
    tables = [(ids, writer.linear.matrix.shape[1]) for writer, ids in indices]
    text = _text_in(model, batch, tables)
    if text is None or any(sample.batch.keys() - _WITH_TEXT != {text.key} for sample in samples):
        return data
    samples, count, usual = data[streams[0]]
    added: list[Sample] = []
    for rows in _more_text(text, samples, streams[0]):
        with guessing(), looking(model):  # A model may take only one length.
            run_watched(model, {text.key: rows[:1]})
            # In two parts at least, since the fit disturbs every other batch.
            parts = rows.chunk(max(rows.numel() // _USUAL_TOKENS, 2))
            added += [Sample({text.key: part}, {}) for part in parts]
    short = [s.batch[text.key][:32, :2] for s in added if s.batch[text.key].shape[1] == _SHORT]
    firsts = [Sample({text.key: rows}, {}) for rows in short[:1]]
    # A table of positions has directions that only long texts show.
    longest = max(samples + added, key=lambda sample: sample.batch[text.key].shape[1])
    is_seen = any(s.batch[text.key].shape[1] == longest.batch[text.key].shape[1] for s in usual)
    far = [] if is_seen else [Sample({text.key: longest.batch[text.key][:2]}, {})]
    return dict.fromkeys(streams, Data(samples + added, count, usual + firsts + far))


def _usual_first(samples: list[Sample], tokens: float) -> Data:
    """`tokens` counts each by its weight, as a share of the greatest."""
    stride = math.ceil(tokens / _USUAL_TOKENS)
    usual = samples[::stride]
    others = [sample for i, sample in enumerate(samples) if i % stride]
    return Data(usual + others, len(usual), usual)


def _text_in(model: nn.Module, batch: Batch, tables: list[tuple[Tensor, int]]) -> _Text | None:
    """`tables` has the indices that each was given, and its size."""
    for key in batch.keys() - _WITH_TEXT:
        given = batch[key]
        if isinstance(given, Tensor) and given.dim() == 2:
            ours = [size for ids, size in tables if torch.equal(ids.cpu(), given.cpu())]
            others = [size for ids, size in tables if not torch.equal(ids.cpu(), given.cpu())]
            positions = position_limit(model) or min(others, default=0)
            if ours:
                return _Text(key, ours[0], min(positions, _LONGEST))
    return None


def _more_text(text: _Text, samples: list[Sample], stream: Stream) -> Iterator[Tensor]:
    random = torch.Generator().manual_seed(0)
    given = [sample.batch[text.key].cpu() for sample in samples]
    real = (sample.real.get(stream, slice(None)) for sample in samples)
    ids = torch.cat([rows.flatten()[flags] for rows, flags in zip(given, real, strict=True)])
    longest = max(rows.shape[1] for rows in given)

    def windows(share: int, length: int) -> Tensor:
        count = max(len(ids) // (share * length), 2)
        starts = torch.randint(len(ids), (count, 1), generator=random)
        return ids[(starts + torch.arange(length)) % len(ids)]

    def anything(like: Tensor) -> Tensor:
        return torch.randint(text.vocabulary, like.shape, generator=random)

    # A position that the fit never saw gets the wrong offset.
    if longest < text.positions:
        yield windows(_LONG_SHARE, text.positions)
    # Rare tokens and repeats, on which the fit would otherwise be a guess.
    odd = windows(_ODD_SHARE, min(_ODD, longest))
    odd[::2] = anything(odd[::2])
    for number, row in enumerate(odd[1::2]):
        row.copy_(row[torch.arange(len(row)) % (number % 4 + 1)])
    yield odd
    # A text's first token is unlike the rest, and each text has only one.
    short = windows(_SHORT_SHARE, min(_SHORT, longest))
    short[::2, 0] = anything(short[::2, 0])
    yield short
