"""Hands a PyTorch model to the core's converter. See Model in src/convert/model.hpp."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from dyt._core import converter as core
from dyt._core.converter import Unsuitable
from dyt._core.graph import Linear, Stream, lies_on_a_stream
from dyt.common.errors import trying_input
from dyt.common.modes import isolated_eval, unfused
from dyt.layer import DyT
from dyt.model.batches import Batch, device_of, few_examples
from dyt.model.dummy_inputs import comes_from
from dyt.model.norms import Norm
from dyt.model.outputs import rms_change
from dyt.model.recorder import Recorder, Slot, record
from dyt.model.runner import Runner, inspecting
from dyt.model.snapshot import Snapshot
from dyt.trained.fast_products import Algebra, fast_products
from dyt.trained.fitting.applying import bias_of, install, new_layer
from dyt.trained.fitting.fit_batches import MAX_BATCHES, Data, with_more_text, within_memory
from dyt.trained.fitting.importance import sensitivities
from dyt.trained.fitting.lockstep import Pass, Replay
from dyt.trained.fitting.passes import FirstOutputs, PassDiverged, Passes, Route, follow

# How the passes run. Each is tried if the one before it fails, and takes longer.
Running = Literal["together", "by their own routes", "again for each norm"]

# How far a stream's last output may be from what the core worked out, and more for 16 bits.
_TOLERANCE, _ROUNDINGS = 0.1, 40


class Memory(Protocol):
    """The results of a run's regressions by number, from which an interrupted one goes on."""

    def get(self, number: int, /) -> Tensor | None: ...
    def __setitem__(self, number: int, result: Tensor, /) -> None: ...


class FrontEnd:
    """One model, with the norms to replace and those to keep. Its graph is recorded once."""

    def __init__(
        self, model: nn.Module, example: Batch, norms: Collection[Norm], kept: Collection[Norm]
    ) -> None:
        self._model, self._norms = model, {norm.module: norm for norm in (*norms, *kept)}
        self._kept = {norm.module for norm in kept}
        self._obstacle: str | None = None  # to rewriting any linear layer
        # The model may take gradients in its pass, or count on its batch size.
        with trying_input() as rejections:
            self._recording = record(model, few_examples(example, torch.arange(2)), self._norms)
        if rejections:
            self._recording = Recorder(model, self._norms).recording
            self._obstacle = f"tracing it raised {rejections[0]}"
        # Merging would drop the biases that its layers gain, and rename those on the stream.
        if any(comes_from(module, "peft") for module in model.modules()):
            self._obstacle = "it has an adapter; merge that first"
        self._runner = Runner(model, self._norms)
        # Of the conversion that is under way.
        self._passes: Passes | None = None
        self._written: dict[Slot, Tensor] = {}
        self._outputs: FirstOutputs = {}
        self._new_layer: Callable[[Norm, core.Dyt], DyT] | None = None

    def _for_core(self) -> list[core.Norm]:
        found = []
        for number, module in enumerate(self._recording.modules):
            if norm := self._norms.get(module):
                roles = module in self._kept, lies_on_a_stream(norm.role)
                is_centred = norm.kind == "layernorm"
                affine = norm.weight_and_bias()
                found.append(core.Norm(number, is_centred, norm.eps, *affine, *roles))
        return found

    def streams(self, carries: bool) -> list[Stream]:
        """Those that a method would rewrite. Raises Unsuitable if the carrier does not apply."""
        if self._obstacle:
            if carries:
                raise Unsuitable(self._obstacle)
            return []
        options = core.Options(carries, "tanh", None, True, False)
        return core.plan(self._recording.graph, self._for_core(), options)

    def convert(
        self,
        batches: Sequence[Batch],
        *,
        carries: bool = False,
        dtype: torch.dtype | None = None,
        squash: str = "tanh",
        uses_streams: bool = True,
        shrinks: bool = False,
        evens_channels: bool = False,
        refits: bool = True,
        progress: Callable[[int], None] = lambda _: None,
        memory: Memory | None = None,
    ) -> dict[nn.Module, DyT]:
        """Converts in place, and returns the new layer for each norm that the batches reach.

        It writes to no tensor that the model had, so a Snapshot can undo it, also after an error.
        """
        like = None if dtype is None else torch.empty(1, dtype=dtype, device="cpu")
        streams = self.streams(carries) if uses_streams else []
        options = core.Options(
            carries, squash, like, bool(streams), shrinks, evens_channels, refits
        )
        self._new_layer = functools.partial(new_layer, squash=squash)
        self._prepare(batches, streams, carries, lambda: progress(0))
        result = self._run(options, streams, progress, memory)
        layers = self._layers(result, squash)
        with torch.inference_mode(False), torch.no_grad():
            install(self._recording, self._norms, layers, self._written, result)
            self._check(result.streams, layers)
        self._written = {}
        return layers

    def curves_alone(self, batches: Sequence[Batch]) -> dict[nn.Module, DyT]:
        """For each norm, the DyT that fits it if all the others stay. It changes nothing."""
        self._new_layer = None
        self._prepare(batches, [], False, lambda: None)
        options = core.Options(False, "tanh", None, False, False)
        return self._layers(self._run(options, [], lambda _: None, None), "tanh")

    def _layers(self, result: core.Conversion, squash: str) -> dict[nn.Module, DyT]:
        modules = {self._recording.modules[n]: values for n, values in result.layers.items()}
        return {m: new_layer(self._norms[m], values, squash) for m, values in modules.items()}

    def _norms_on(self, streams: Sequence[Stream]) -> list[Norm]:
        ids = (norm.module for s in streams for stage in s.stages for norm in stage.norms)
        return [self._norms[self._recording.modules[number]] for number in ids]

    def _followed(self, batch: Batch) -> Route:
        route = Route(batch, self._runner.real_tokens(batch), {})
        follow(self._runner, route)
        return route

    def _size_of(self, route: Route, streams: list[Stream]) -> tuple[int, int]:
        """How many tokens it has on the streams, counted at the width of the widest, and that."""
        starts = (route.calls.get((self._norms_on([s])[0].module, 0)) for s in streams)
        width = max(stream.width for stream in streams)
        return sum(start[0].numel() for start in starts if start) // width, width

    def most_batches_like(self, batch: Batch, streams: list[Stream]) -> int:
        """That a fit of these streams holds in memory."""
        if not streams:
            return MAX_BATCHES
        tokens, width = self._size_of(self._followed(batch), streams)
        return core.most_tokens(width) // max(tokens, 1) + 1

    def _prepare(
        self,
        batches: Sequence[Batch],
        streams: list[Stream],
        carries: bool,
        tick: Callable[[], None],
    ) -> None:
        """`tick` is called after each backward pass, since together they take minutes."""
        model, first = self._model, self._followed(batches[0])
        data = Data(list(batches), [0, 1][: len(batches)])
        if streams:
            data = within_memory(batches, *self._size_of(first, streams))
        is_text = list(map(core.is_running_text, streams))
        if carries and is_text == [True]:
            data = with_more_text(model, data, [table.rows for table in streams[0].tables])
        self._few, self._routes = data.few, [first]
        for batch in data.batches[1:]:
            self._routes.append(
                Route(batch, self._runner.real_tokens(batch), dict.fromkeys(first.calls))
            )
        weighed = self._norms_on([s for s, text in zip(streams, is_text, strict=True) if not text])
        for route in self._routes if weighed else ():
            route.sensitivities = sensitivities(model, weighed, route.batch)
            tick()

    def _run(
        self,
        options: core.Options,
        streams: list[Stream],
        progress: Callable[[int], None],
        memory: Memory | None,
    ) -> core.Conversion:
        lone = self._norms.keys() - self._kept - {norm.module for norm in self._norms_on(streams)}
        ways: list[Running] = ["together", "by their own routes", "again for each norm"]
        arguments = Algebra(device_of(self._model)), self._recording.graph, self._for_core()
        self._memory = memory
        for self._way in ways[bool(lone) :]:
            self._written = {}
            if self._way != "together":
                for route in (r for r in self._routes if None in r.calls.values()):
                    follow(self._runner, route)
            with contextlib.suppress(PassDiverged), self._running():
                return core.convert(self, *arguments, options, progress)
            self._memory = None  # It may hold what disturbed passes gave.
        raise ValueError("the model calls other norms each time that it runs on the same batch")

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._snapshot = Snapshot(self._model)
        autocast = torch.autocast(device_of(self._model).type, enabled=False)
        # A paused pass has entered `unfused` too, so it must be closed before this one is left.
        with unfused():
            try:
                with autocast, isolated_eval(self._model):
                    yield
            finally:
                if self._passes:
                    self._passes.close()
                self._snapshot.restore()

    def _check(self, streams: list[Stream], layers: dict[nn.Module, DyT]) -> None:
        """The graph does not show every way in which a model can move its channels about."""
        if not streams:
            return
        found: dict[nn.Module, Tensor] = {}
        lasts = [self._norms_on([stream])[-1] for stream in streams]
        with inspecting(self._model), fast_products(self._model):
            for norm in lasts:
                layers.get(norm.module, norm.module).register_forward_hook(
                    lambda _, __, y, key=norm.module: found.update({key: y.clone()})
                )
            self._runner.run(self._routes[0].batch)
        for norm in lasts:
            expected, real = self._outputs[norm.module]
            rows = found[norm.module].flatten(0, -2).to(expected)
            rows = (rows if real is None else rows[real])[: len(expected)]
            change = rms_change(rows, expected) if rows.isfinite().all() else math.inf
            if change > _TOLERANCE + _ROUNDINGS * torch.finfo(norm.dtype).eps:
                raise Unsuitable(
                    f"the rewritten layers failed their check: the output of {norm.name} is off by "
                    f"{change:.2g} of its size, so the model does more than its graph shows"
                )

    # The core calls the rest.

    def start(self, is_few: bool, streams: list[Stream]) -> Passes:
        if self._passes:
            self._passes.close()
        model = self._model
        tapped = {table.weight: False for stream in streams for table in stream.tables}
        stages = (stage for stream in streams for stage in stream.stages)
        tapped |= {writer.linear.weight: True for stage in stages for writer in stage.writers}
        new_pass: Callable[..., Pass[object] | Replay[object]]
        if self._way == "again for each norm":
            new_pass = functools.partial(Replay, context=lambda: inspecting(model))
        else:
            context = self._snapshot.watching_writes
            new_pass = functools.partial(Pass, device=device_of(model), context=context)
        routes = [self._routes[place] for place in self._few] if is_few else self._routes
        self._passes = Passes(
            self._recording, self._norms, routes, tapped, new_pass, self._new_layer, self._outputs
        )
        return self._passes

    def read(self, parameter: int, values: Tensor) -> None:
        values.copy_(self._recording.parameters[parameter].values.view_as(values))

    def write(self, parameter: int, values: Tensor) -> None:
        slot = self._recording.parameters[parameter]
        self._written[slot] = values.view_as(slot.values).to(slot.values, copy=True)

    def write_layer(self, layer: Linear, values: core.Affine) -> None:
        slot = self._recording.parameters[layer.weight]
        weight = values.weight.T if layer.is_transposed else values.weight
        # A tensor of the core's cannot be resized, or shared with another process.
        self._written[slot] = weight.to(slot.values).clone(memory_format=torch.contiguous_format)
        self._written[bias_of(self._recording, layer)] = slot.values.new_tensor(values.bias)

    def remember(self, number: int, result: Tensor) -> None:
        if self._memory is not None:
            self._memory[number] = result

    def recall(self, number: int, result: Tensor) -> bool:
        known = None if self._memory is None else self._memory.get(number)
        if known is None or known.shape != result.shape:
            return False
        result.copy_(known)
        return True
