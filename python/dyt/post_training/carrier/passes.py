"""Forward passes that stop at each norm of a stream, and keep what its writers were given."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, Call, device_of, run, watching
from dyt.analysis.products import operands_of
from dyt.common.modes import unfused
from dyt.common.tensors import storage_of
from dyt.common.torch_internals import TorchDispatchMode, name_of
from dyt.post_training.carrier.graph import lookup_in
from dyt.post_training.carrier.streams import Stage, Stream, Writer, refuse
from dyt.post_training.lockstep import Pass
from dyt.post_training.products import fast_products


class Sample(NamedTuple):
    batch: Batch
    real: dict[Stream, Tensor]  # for each stream that has padding, a flag for each token
    trust: Mapping[Stage, Tensor] = {}  # where it was measured, a factor on each token's error


@dataclass
class Stop:
    """A pass that waits in front of a norm."""

    norm: nn.Module
    stream: Tensor  # the norm's input itself, so a write to it goes on with the pass
    real: Tensor | slice  # the tokens that are not padding
    trust: Tensor  # a factor on the error of each of those
    inputs: dict[Writer, Tensor] = field(default_factory=dict)  # indices, for a table

    def rows(self) -> Tensor:
        return self.stream.flatten(0, -2)[self.real].float()

    def features(self, writers: Sequence[Writer]) -> Tensor:
        """The writers' inputs side by side, with a row for each token, padding included."""
        shape, parts = self.stream.shape[:-1], []
        for writer in writers:
            x = self.inputs[writer]
            if x.shape[:-1].numel() != shape.numel():
                refuse("a layer that writes to the stream sees other tokens than the next norm")
            if writer.term.is_swapped:
                x = x.reshape(*shape[::-1], -1).transpose(0, 1)
            parts.append(x.reshape(shape.numel(), -1))
        return (torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]).float()


class Passes:
    """One pass for each sample. They run in turn."""

    def __init__(
        self, model: nn.Module, stream: Stream, samples: Sequence[Sample], skips_kept: bool = False
    ) -> None:
        self._model, self._stream = model, stream
        stages = [stage for stage in stream.stages if not (skips_kept and stage.is_kept)]
        self._norms = {model.get_submodule(stage.norms[0].name): stage for stage in stages}
        writers = (writer for stage in stages for writer in stage.writers)
        # Weights are written in place while the passes wait, so their storages stay the same.
        self._writers = {storage_of(w.linear.weight.values): w for w in writers}
        self._passes = [
            Pass[Stop](functools.partial(self._run, sample), device_of(model), torch.inference_mode)
            for sample in samples
        ]

    @contextlib.contextmanager
    def stages(self) -> Iterator[Iterator[list[Stop]]]:
        """For each stage in turn, where the passes wait. None runs further than it is asked to."""
        with unfused(), torch.inference_mode(), contextlib.ExitStack() as stack:
            for each in self._passes:
                stack.callback(each.close)
            yield map(self._advance, self._norms)

    def _advance(self, norm: nn.Module) -> list[Stop]:
        stops = []
        for each in self._passes:
            if each.stop:  # What it has kept takes most of the memory.
                each.stop.inputs.clear()
                each.stop.stream = torch.empty(0)
            each.advance()
            if each.stop is None or each.stop.norm is not norm:
                refuse("its norms do not run in the same order on every batch")
            stops.append(each.stop)
        return stops

    def _run(self, sample: Sample, pause: Callable[[Stop], None]) -> None:
        inputs: dict[Writer, Tensor] = {}

        def see(call: Call, x: Tensor) -> None:
            real = sample.real.get(self._stream)
            if real is not None and len(real) != x.shape[:-1].numel():
                refuse("the number of tokens changes along the stream")
            chosen = slice(None) if real is None else real.to(x.device)
            trust = sample.trust.get(self._norms[call[0]], torch.ones(x.shape[:-1].numel()))
            pause(Stop(call[0], x, chosen, trust.to(x.device)[chosen], inputs))

        keeping = _KeepingInputs(self._writers, inputs)
        with watching(self._norms, see), fast_products(self._model), keeping:
            run(self._model, sample.batch)


class _KeepingInputs(TorchDispatchMode):
    def __init__(self, writers: dict[object, Writer], inputs: dict[Writer, Tensor]) -> None:
        super().__init__()
        self._writers, self._inputs = writers, inputs

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        operands = lookup_in(name, args) or operands_of(func, name, args, kwargs)
        if operands and (writer := self._writers.get(storage_of(operands[1]))):
            self._inputs[writer] = operands[0]
        return func(*args, **kwargs)
