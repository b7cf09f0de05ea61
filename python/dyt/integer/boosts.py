"""Evens out the channels of the residual stream, so that one range suits them all.

A DyT's alpha suits its few outlying channels, and leaves the others on a short, straight piece of
the tanh, a few codes wide. There tanh(k * u) / k is nearly tanh(u). So each small channel is stored
k times larger, which the layers that write it and read it absorb.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from dyt.analysis.batches import Batch
from dyt.integer.grids import TABLE_LIMITS
from dyt.integer.tracing import Trace, is_float, name_of, shape_of

# A boosted channel's largest value on the tanh. More would bend it, and less leaves it noisy.
_REACH = 0.5
_MOST = 32.0
_ROWS = 256  # of each batch, on which the gains are fitted


class Boost(NamedTuple):
    """The DyT computes `gain * tanh(factor * u)` in place of `tanh(u)`, by channel."""

    factor: Tensor
    gain: Tensor


class Stream(NamedTuple):
    """Sums that feed each other, and so share their factors."""

    sums: set[fx.Node]
    tanhs: list[fx.Node]


def streams_in(trace: Trace) -> list[Stream]:
    streams: list[Stream] = []
    for tanh in trace.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        if (x := stream_under(tanh, trace)) is not None:
            sums = set(_sums(x, trace))
            joined = [stream for stream in streams if stream.sums & sums]
            streams = [stream for stream in streams if stream not in joined]
            tanhs = [*(node for stream in joined for node in stream.tanhs), tanh]
            streams.append(Stream(sums.union(*(stream.sums for stream in joined)), tanhs))
    return streams


def stream_under(tanh: Any, trace: Trace) -> Any:
    """The x of `tanh(x * alpha)`, if it has channels that its writers can scale."""
    if name_of(tanh.args[0]) != "mul":
        return None
    x, alpha = tanh.args[0].args
    alpha = trace.tensors.get(alpha)
    if alpha is None or alpha.numel() != 1 or alpha.item() <= 0:
        return None
    fits = name_of(x) in ("add", "linear", "embedding") and isinstance(shape_of(x)[-1], int)
    return x if fits else None


def _sums(x: fx.Node, trace: Trace) -> Iterable[fx.Node]:
    waiting = [x]
    while waiting:
        node = waiting.pop()
        is_sum = name_of(node) == "add" and is_float(node) and not node.kwargs
        if is_sum and node not in trace.constants and shape_of(node)[-1] == shape_of(x)[-1]:
            yield node
            waiting += node.all_input_nodes


@torch.no_grad()
def choose_boosts(trace: Trace, batches: Iterable[Batch]) -> dict[str, Boost]:
    streams = streams_in(trace)
    recorder = _Recorder(trace, [tanh for stream in streams for tanh in stream.tanhs])
    for batch in batches:
        recorder.run(*trace.arguments(batch))
    boosts = {}
    for stream in streams:
        largest = torch.stack([x for tanh in stream.tanhs for x in recorder.largest[tanh]]).amax(0)
        factor = (_REACH / largest).clamp(1, _MOST)
        for tanh in stream.tanhs:
            u = torch.cat(recorder.rows[tanh])
            boosted = (factor * u).clamp(*TABLE_LIMITS["tanh"]).tanh()
            gain = (u.tanh() * boosted).sum(0) / boosted.square().sum(0)
            boosts[trace.names[tanh]] = Boost(factor, gain.where(gain.isfinite(), 1 / factor))
    return boosts


class _Recorder(fx.Interpreter):
    def __init__(self, trace: Trace, tanhs: list[fx.Node]) -> None:
        super().__init__(nn.Module(), graph=trace.graph)
        self.rows: dict[fx.Node, list[Tensor]] = {tanh: [] for tanh in tanhs}
        self.largest: dict[fx.Node, list[Tensor]] = {tanh: [] for tanh in tanhs}

    def run_node(self, n: fx.Node) -> Any:
        if n in self.rows:
            u = self.env[n.all_input_nodes[0]]
            u = u.reshape(-1, u.shape[-1])
            self.largest[n].append(u.abs().amax(dim=0))
            self.rows[n].append(u[:: len(u) // _ROWS | 1].clone())
        return super().run_node(n)
