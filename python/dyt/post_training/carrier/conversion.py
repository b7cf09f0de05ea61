"""The carrier method, as the list of its steps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dyt._core import carrier
from dyt.analysis.batches import Batch, device_of, few_examples, looking, run_watched, sent_to
from dyt.analysis.checking import Trial, guessing, require, rounding_error, trials_for
from dyt.analysis.norms import Norm
from dyt.hub.record import replace_norms, update_records
from dyt.layer import DyT
from dyt.post_training.carrier import meter
from dyt.post_training.carrier.basis import Basis, choose_basis
from dyt.post_training.carrier.data import arrange
from dyt.post_training.carrier.fitting import Fit
from dyt.post_training.carrier.graph import Linear
from dyt.post_training.carrier.rewriting import bared, change_basis, untie
from dyt.post_training.carrier.streams import Stream, Unsuitable, find_streams, refuse
from dyt.post_training.products import fast_products
from dyt.surgery import carried
from dyt.surgery.added_bias import has_added_bias
from dyt.surgery.carrier_guard import guard

_EXAMPLE_LENGTH = 12
_NARROWEST_WIDTH = 4
_ON_STREAMS = ("attention", "mixer", "feed_forward", "final")


def plan(
    model: nn.Module, batch: Batch, norms: Sequence[Norm], kept: Sequence[Norm]
) -> list[Stream]:
    """The model's streams. Raises Unsuitable if the method does not apply; changes nothing."""
    if device_of(model).type == "mps":
        refuse("the exact steps need float64, which MPS lacks; convert on the CPU")
    with looking(model):
        example = _example(model, batch)
        try:
            streams = find_streams(model, example, norms)
        except Unsuitable:
            if not (on_streams := [norm for norm in kept if norm.role in _ON_STREAMS]):
                raise
            streams = find_streams(model, example, norms, on_streams)
    if not streams:
        refuse("no norm lies on a residual stream")
    if min(stream.width for stream in streams) < _NARROWEST_WIDTH:
        refuse(f"its stream has fewer than {_NARROWEST_WIDTH} channels")
    return streams


def carry(
    model: nn.Module,
    streams: list[Stream],
    batches: list[Batch],
    dtype: torch.dtype,
    progress: Callable[[int], None],
) -> None:
    """Converts in place. It writes to no tensor that the model had, so a Snapshot can undo it."""
    autocast = torch.autocast(device_of(model).type, enabled=False)
    with autocast, torch.inference_mode(False), torch.no_grad(), fast_products(model):
        _carry(model.eval(), streams, batches, dtype, progress)


def _carry(
    model: nn.Module,
    streams: list[Stream],
    batches: list[Batch],
    dtype: torch.dtype,
    progress: Callable[[int], None],
) -> None:
    forms = {stream: _form(stream, streams, dtype) for stream in streams}
    settings = {stream: _settings(forms[stream], dtype) for stream in streams}
    data = arrange(model, streams, batches, lambda: progress(0))
    for stream in (stream for stream in streams if forms[stream] == carrier.PLAIN):
        for writer in (writer for stage in stream.stages for writer in stage.writers):
            # GPT-2 and its kin gain nothing from spare neurons, and so keep them all.
            writer.block = writer.block if writer.block and writer.block.up else None
    bases = {s: choose_basis(model, s, data[s].statistics, settings[s]) for s in streams}
    with _without_dropped_directions(bases):
        trials = trials_for(model, model, _example(model, batches[0]))

    for stream, basis in bases.items():
        change_basis(stream, basis)
    if any(stream.entrance is None for stream in streams):
        untie(model)
    layers = {n.name: _blank_layer(n, settings[s].shift) for s in streams for n in s.replaced}
    replace_norms(model, layers)
    # The plain form for float32 is the one for float16.
    is_wide = dtype.itemsize > 2 and set(forms.values()) != {carrier.PLAIN}
    narrowest = "float32" if is_wide else "bfloat16" if dtype == torch.bfloat16 else "float16"
    layouts = [_layout(model, stream, basis) for stream, basis in bases.items()]
    layout: carried.Layout = {"dtype": narrowest, "streams": layouts}
    carried.attach(model, layout, {n.name: n.module for s in streams for n in s.replaced})
    for stream, basis in bases.items():
        _fill(model, stream, basis)

    with contextlib.ExitStack() as hooks:
        exact = {
            norm: hooks.enter_context(_as_exact_norm(layers[norm.name], basis, norm.eps))
            for stream, basis in bases.items()
            for norm in stream.replaced
        }
        _require_exact(model, trials)
        for stream, basis in bases.items():
            samples, usual, _ = data[stream]
            for stage in Fit(model, stream, basis, settings[stream]).run(samples, usual):
                for norm in stage.norms:
                    exact.pop(norm).remove()
                    progress(len(layers) - len(exact))
    guard(model, layout)
    update_records(model)


def _example(model: nn.Module, batch: Batch) -> Batch:
    """A small part of the batch, since the checks keep several copies of the logits."""
    few = sent_to(model, few_examples(batch, torch.arange(2)))
    if (ids := few.get("input_ids")) is not None:
        is_text = {k for k, x in few.items() if getattr(x, "shape", None) == ids.shape}
        short = {k: x[:, :_EXAMPLE_LENGTH].clone() if k in is_text else x for k, x in few.items()}
        with guessing(), looking(model):
            run_watched(model, short)
            return short
    return few


def _form(stream: Stream, streams: list[Stream], dtype: torch.dtype) -> int:
    if dtype.itemsize > 2 and meter.has_room(stream):
        return carrier.MEASURING
    return carrier.PLAIN if all(each.entrance is None for each in streams) else carrier.WIDE


def _settings(form: int, dtype: torch.dtype) -> carrier.Settings:
    return carrier.Settings(torch.empty(1, dtype=dtype, device="cpu"), form)


@contextlib.contextmanager
def _without_dropped_directions(bases: dict[Stream, Basis]) -> Iterator[None]:
    """The original as the exact steps leave it. For LayerNorm's plain form that is no change."""

    def project(kept: Tensor, _: nn.Module, args: tuple[Any, ...]) -> Any:
        return (args[0].double() @ kept.T).to(args[0])

    with contextlib.ExitStack() as hooks:
        for stream, basis in bases.items():
            hook = functools.partial(project, basis.decode @ basis.encode)
            for norm in stream.norms:
                hooks.enter_context(norm.module.register_forward_pre_hook(hook))
        yield


def _blank_layer(norm: Norm, shift: float) -> DyT:
    like = norm._neighbour
    layer = DyT(
        norm.normalized_shape, init_shift=shift, eps=norm.eps, device=like.device, dtype=like.dtype
    )
    return layer.requires_grad_(like.requires_grad).eval()


def _as_exact_norm(layer: DyT, basis: Basis, eps: float) -> torch.utils.hooks.RemovableHandle:
    """Until it is fitted, the layer gives what it ought to."""

    def divide(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        square = (args[0] @ basis.decode.T.to(args[0])).double().square().mean(-1, keepdim=True)
        return torch.mul(args[0], (square + eps).rsqrt().to(output))

    return layer.register_forward_hook(divide, prepend=True)


def _require_exact(model: nn.Module, trials: list[Trial]) -> None:
    tolerance = 3 * rounding_error(model)

    def judge(trial: Trial) -> str | None:
        if (change := trial.change()) <= tolerance:
            return None
        return f"the output moved by {change:.2g} of its size; rounding explains {tolerance:.1g}"

    try:
        require(trials, judge, "the exact change of basis")
    except ValueError as error:
        refuse(str(error))


def _layout(model: nn.Module, stream: Stream, basis: Basis) -> carried.StreamLayout:
    paths = {module: path for path, module in model.named_modules()}
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}

    def named(linear: Linear) -> carried.Weights:
        has_bias = linear.bias or has_added_bias(linear.weight.module)
        return {
            "weight": names[linear.weight.values],
            "transposed": linear.is_transposed,
            "bias": names[linear.offsets] if has_bias else None,
        }

    blocks = {w: w.block for w in basis.neurons if w.block}
    return {
        "norms": [norm.name for norm in stream.replaced],
        "kept": [stage.norms[0].name for stage in stream.stages if stage.is_kept],
        "has_exit": not stream.stages[-1].is_kept,
        "measuring": basis.spreads is not None,
        "centred": stream.is_centred,
        "eps": stream.norms[0].eps,
        "readers": [named(reader) for each in stream.readers.values() for reader, _ in each],
        "writers": [named(writer.linear) for stage in stream.stages for writer in stage.writers],
        "gates": {named(w.linear)["weight"]: list(map(named, b.layers)) for w, b in blocks.items()},
        "entrance": None if stream.entrance is None else paths[stream.entrance],
    }


def _fill(model: nn.Module, stream: Stream, basis: Basis) -> None:
    """Gives their values to the modules that `carried.attach` added."""
    first, last = stream.norms[0], stream.norms[-1]
    for name, buffer in model.get_submodule(f"{first.name}.{carried.BASIS}").named_buffers():
        buffer.copy_(getattr(basis, name))
    if stream.stages[-1].is_kept:
        return
    layer = model.get_submodule(f"{last.name}.{carried.EXIT}")
    layer.get_parameter("weight").copy_(bared(last, basis.decode))
    layer.get_parameter("bias").copy_(torch.zeros(()) if last.bias is None else last.bias)
