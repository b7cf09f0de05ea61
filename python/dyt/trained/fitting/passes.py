"""Runs each batch twice, side by side, from norm to norm. See Passes in src/convert/model.hpp.

One pass is the original model's, and gives the target. The other runs with the layers that have
been fitted so far, and gives the input that the next DyT will really get. Both are paused at each
norm (see lockstep.py), while the core reads their rows and fits that norm.

A `Route` is the order in which a batch calls the norms. Batches may take different routes, so the
passes wait until all that will reach a norm have done so. A pass that leaves its route raises
`PassDiverged`, and the caller then starts the passes again for each norm instead of pausing them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dyt._core import converter as core
from dyt.common.tensors import storage_of
from dyt.common.torch_internals import TorchDispatchMode, name_of
from dyt.layer import DyT
from dyt.model.batches import Batch, Call
from dyt.model.norms import Norm
from dyt.model.operators import operands_of
from dyt.model.padding import RealTokens
from dyt.model.recorder import Recording
from dyt.model.runner import Runner
from dyt.trained.fast_products import fast_products
from dyt.trained.fitting.lockstep import Pass, Replay

Norms = Mapping[nn.Module, Norm]
# What each norm is meant to give on the first batch's first real tokens, and which those are.
FirstOutputs = dict[nn.Module, tuple[Tensor, Tensor | None]]
_Stop = tuple[Call, Tensor]
_Paused = Pass[_Stop] | Replay[_Stop]

_CHECKED_TOKENS = 256  # of the first batch, whose outputs are kept to check the result by


class PassDiverged(Exception):
    """A pass left its route, or paused passes have met through a tensor kept on a module."""


@dataclass
class Route:
    """What the original does on one batch: its calls of norms, in order."""

    batch: Batch
    real: RealTokens
    # The shape of each call's input, and a few of its values. None if the calls are only a guess.
    calls: dict[Call, tuple[torch.Size, Tensor] | None]
    sensitivities: Mapping[nn.Module, Tensor] = field(default_factory=dict)


def follow(runner: Runner, route: Route) -> None:
    route.calls = {}

    def see(call: Call, x: Tensor) -> None:
        route.calls[call] = x.shape, _sample_values(x)

    runner.inspect(route.batch, see)


def _sample_values(x: Tensor) -> Tensor:
    """About 128 values, by which to notice that a paused pass has been corrupted."""
    return x.flatten()[:: x.numel() // 257 * 2 + 1].float().clone()


class _Pair:
    """The two passes of one batch."""

    def __init__(self, route: Route) -> None:
        self.route, self.ahead = route, dict(route.calls)  # `ahead` of the original
        self.outputs: dict[Call, Tensor] = {}  # of its real tokens
        self.operands: dict[object, Tensor] = {}  # by the storage of the weight
        self.real: dict[Call, Tensor | None] = {}
        self.original: _Paused
        self.converted: _Paused

    def original_input(self, call: Call) -> Tensor:
        while call in self.ahead:
            _advance(self.original)
            if self.original.stop is None or self.original.stop[0] not in self.ahead:
                raise PassDiverged
            at, x = self.original.stop
            if (known := self.ahead.pop(at)) and isinstance(self.original, Pass):
                shape, values = known
                if shape != x.shape or not _sample_values(x).allclose(
                    values, 1e-3, 1e-4, equal_nan=True
                ):
                    raise PassDiverged
        assert self.original.stop
        return self.original.stop[1]

    def input(self, call: Call) -> Tensor:
        """Only the original's tokens are known to be real, so they stand in for any others."""
        assert self.converted.stop
        x, known = self.converted.stop[1], self.route.calls[call]
        return x if known is None or known[0] == x.shape else self.original_input(call)


def _advance(paused: _Paused) -> None:
    try:
        paused.advance()
    except Exception as error:  # Alone, the batch may run well.
        if isinstance(paused, Pass):
            raise PassDiverged from error
        raise


class Passes:
    def __init__(
        self,
        recording: Recording,
        norms: Norms,
        routes: Sequence[Route],
        tapped: Mapping[int, bool],
        new_pass: Callable[..., _Paused],
        new_layer: Callable[[Norm, core.Dyt], DyT] | None,
        first_outputs: FirstOutputs,
    ) -> None:
        """`tapped` has the weights whose operands are kept, and whether each is a writer's.

        With no `new_layer` the norms all stay, so that each is fitted to the original's input.
        """
        self._model, self._recording, self._norms = recording.modules[0], recording, norms
        self._runner = Runner(self._model, norms)
        self._ids = {module: number for number, module in enumerate(recording.modules)}
        self._storages = {p: storage_of(recording.parameters[p].values) for p in tapped}
        self._tapped = {self._storages[p]: is_writer for p, is_writer in tapped.items()}
        self._new_layer, self._first_outputs = new_layer, first_outputs
        self._layers: dict[nn.Module, DyT] = {}
        self._to_come = collections.Counter(call for route in routes for call in route.calls)
        self._pairs = [_Pair(route) for route in routes]
        for pair in self._pairs:
            pair.original = new_pass(functools.partial(self._run_original, pair))
            pair.converted = new_pass(functools.partial(self._run_converted, pair))
        self._waiting = self._here = self._pairs  # at this stop; of those, on their routes
        self._call: Call

    def close(self) -> None:
        for pair in self._pairs:
            pair.original.close()
            pair.converted.close()
        self._pairs = self._waiting = self._here = []

    def _run_original(self, pair: _Pair, pause: Callable[[_Stop], None]) -> None:
        with fast_products(self._model):
            self._runner.run(pair.route.batch, lambda call, x: pause((call, x)))

    def _run_converted(self, pair: _Pair, pause: Callable[[_Stop], None]) -> None:
        def replace(call: Call, x: Tensor, y: Tensor) -> Tensor:
            if call not in pair.outputs:
                return self._layers[call[0]](x) if call[0] in self._layers else y
            is_read_again = isinstance(pair.converted, Replay)
            rows = pair.outputs[call] if is_read_again else pair.outputs.pop(call)
            if (real := pair.real[call]) is None:
                return rows.to(y, copy=is_read_again).view(y.shape)
            flat = y.reshape(-1, y.shape[-1])
            return flat.index_put((real.to(y.device),), rows.to(y)).view(y.shape)

        with (
            fast_products(self._model),
            _KeepingOperands(self._tapped, pair.operands)
            if self._tapped
            else contextlib.nullcontext(),
        ):
            self._runner.run(pair.route.batch, lambda call, x: pause((call, x)), replace)

    def advance(self) -> core.Stop | None:
        if self._to_come.total() <= 0:  # What is left, such as a vocabulary's head, is of no use.
            return None
        for pair in self._waiting:
            _advance(pair.converted)
        stops = {pair: pair.converted.stop[0] for pair in self._pairs if pair.converted.stop}
        counts = collections.Counter(stops.values())
        is_guessed = any(None in pair.route.calls.values() for pair in self._pairs)
        if is_guessed and counts and list(counts.values()) != [len(self._pairs)]:
            raise PassDiverged
        if not counts:
            return None
        # Where batches take different branches, wait until they have all come to a norm.
        self._call = call = min(counts, key=lambda call: self._to_come[call] - counts[call])
        self._waiting = [pair for pair, at in stops.items() if at == call]
        # The original's pass may have gone another way, as when a router chose another expert.
        self._here = [pair for pair in self._waiting if call in pair.ahead]
        self._to_come[call] -= len(self._here)
        self._shapes, self._sizes = [], []
        for pair in self._here:
            shape = self._runner.tokens(call, pair.input(call)).shape[:-1]
            pair.real[call] = real = pair.route.real(call, tuple(shape))
            self._shapes.append(shape)
            self._sizes.append(shape.numel() if real is None else int(real.sum()))
        is_last = self._to_come[call] <= 0 and self._to_come[call[0], call[1] + 1] <= 0
        first = self._sizes[0] if self._here[:1] == self._pairs[:1] else 0
        examples = sum(shape[0] if shape else 1 for shape in self._shapes)
        return core.Stop(self._ids[call[0]], is_last, sum(self._sizes), first, examples)

    def _fill(self, rows: Tensor, tokens: Callable[[_Pair, torch.Size], Tensor]) -> None:
        start = 0
        for pair, shape, size in zip(self._here, self._shapes, self._sizes, strict=True):
            if start < len(rows):
                values, real = tokens(pair, shape).reshape(-1, rows.shape[1]), pair.real[self._call]
                rows[start : start + size] = values if real is None else values[real]
            start += size

    def input(self, rows: Tensor) -> None:
        self._fill(rows, lambda pair, _: self._runner.tokens(self._call, pair.input(self._call)))

    def original_input(self, rows: Tensor) -> None:
        self._fill(
            rows, lambda pair, _: self._runner.tokens(self._call, pair.original_input(self._call))
        )

    def operand(self, weight: int, is_swapped: bool, rows: Tensor) -> None:
        storage = self._storages[weight]

        def tokens(pair: _Pair, shape: torch.Size) -> Tensor:
            x = pair.operands.pop(storage, torch.empty(0))
            if not self._tapped[storage] and x.numel() and x.numel() != shape.numel():
                x = x.expand(shape) if x.shape[-1] in (1, shape[-1]) else x  # positions
            if x.numel() != shape.numel() * rows.shape[1]:
                raise core.Unsuitable(
                    "a layer that writes to the stream sees other tokens than the next norm"
                )
            return x.reshape(*shape[::-1], -1).transpose(0, 1) if is_swapped else x

        self._fill(rows, tokens)

    def sensitivities(self) -> Tensor:
        known = [pair.route.sensitivities.get(self._call[0], torch.empty(0)) for pair in self._here]
        if [len(each) for each in known] != [shape.numel() for shape in self._shapes]:
            return torch.empty(0)
        rows = torch.empty(sum(self._sizes), 1)
        self._fill(rows, lambda pair, _: pair.route.sensitivities[self._call[0]])
        return rows

    def set_layer(self, norm: int, values: core.Dyt) -> None:
        module = self._recording.modules[norm]
        if self._new_layer:
            self._layers[module] = self._new_layer(self._norms[module], values)

    def set_output(self, rows: Tensor) -> None:
        if self._here != self._pairs:
            raise core.Unsuitable(f"not every batch reaches {self._norms[self._call[0]].name}")
        for pair, part in zip(self._here, rows.split(self._sizes), strict=True):
            pair.outputs[self._call] = part
        first = self._pairs[0]
        sample = first.outputs[self._call][:_CHECKED_TOKENS].clone()
        self._first_outputs[self._call[0]] = sample, first.real[self._call]


class _KeepingOperands(TorchDispatchMode):
    """Keeps what some weights are applied to. The core makes the writers' products itself."""

    def __init__(self, tapped: Mapping[object, bool], operands: dict[object, Tensor]) -> None:
        super().__init__()
        self._tapped, self._operands = tapped, operands

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name in ("embedding", "index") and storage_of(args[0]) in self._tapped:
            self._operands[storage_of(args[0])] = args[1] if name == "embedding" else args[1][0]
        elif operands := operands_of(func, name, args, kwargs):
            x, weight = operands.x, operands.weight
            if self._tapped.get(storage_of(weight)):
                self._operands[storage_of(weight)] = x
                return x.new_zeros(*x.shape[:-1], len(weight))
        return func(*args, **kwargs)
