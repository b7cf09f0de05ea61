"""Running a model on the user's batches, with hooks on its norms."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dyt.common.modes import isolated_eval
from dyt.model.snapshot import restoring_state

Batch = Mapping[str, Any]
# A norm, and how often it has run before in this forward pass.
Call = tuple[nn.Module, int]

_BATCH_FIRST = {
    *("input_ids", "attention_mask", "token_type_ids", "pixel_values", "input_values"),
    *("decoder_input_ids", "decoder_attention_mask"),
}
_watched: ContextVar[object] = ContextVar("watched")


def check_model(model: object, name: str = "model") -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, but is {type(model).__name__}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError(f"{name} has parameters on the meta device; load its weights first")


def checked(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, of which there must be at least one."""
    expected = "batches must be an iterable of dicts of keyword arguments, such as [{'x': tensor}]"
    if isinstance(batches, (Mapping, Tensor, str)) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(f"{expected}, but is {type(batches).__name__}")
    empty = True
    for batch in batches:
        if not isinstance(batch, Mapping):
            raise TypeError(f"{expected}, but it gave {type(batch).__name__}")
        empty = False
        yield batch
    if empty:
        raise ValueError("batches is empty; pass at least one batch")


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def sent_to(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """The batch, with its tensors on the model's device."""
    device = device_of(model)
    return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()}


def run(model: nn.Module, batch: Batch) -> Any:
    inputs = sent_to(model, batch)
    uses_cache = getattr(getattr(model, "config", None), "use_cache", False)
    if uses_cache and "use_cache" in inspect.signature(model.forward).parameters:
        inputs.setdefault("use_cache", False)
    return model(**inputs)


class _Unfused(TorchFunctionMode):
    """torch.nn's fused encoder skips its norms and their hooks, unless a mode is active."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


def run_watched(model: nn.Module, batch: Batch) -> Any:
    """As `run`, where hooks on the norms must fire."""
    fuses = any(isinstance(module, nn.TransformerEncoderLayer) for module in model.modules())
    with _Unfused() if fuses else contextlib.nullcontext():
        return run(model, batch)


@contextlib.contextmanager
def inspecting(model: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients. Whatever a forward pass does to the model is undone."""
    with restoring_state(model), isolated_eval(model):
        yield


@contextlib.contextmanager
def watching(
    norms: Iterable[nn.Module],
    see: Callable[[Call, Tensor], None] = lambda *_: None,
    replace: Callable[[Call, Tensor, Tensor], Tensor] | None = None,
) -> Iterator[None]:
    """Hooks for one forward pass. `see` gets each input, and `replace` each input and output.

    They sit out any other pass that is watched meanwhile: inside this one, or while it is paused.
    """
    counts: Counter[nn.Module] = Counter()

    def before(norm: nn.Module, _: nn.Module, args: Any, kwargs: Any) -> None:
        if _watched.get(counts) is counts:
            counts[norm] += 1
            see((norm, counts[norm] - 1), (*args, *kwargs.values())[0])

    def after(norm: nn.Module, _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
        if replace is None or _watched.get(counts) is not counts:
            return y
        return replace((norm, counts[norm] - 1), (*args, *kwargs.values())[0], y)

    with contextlib.ExitStack() as hooks:
        hooks.callback(_watched.reset, _watched.set(counts))
        for norm in norms:
            first, last = functools.partial(before, norm), functools.partial(after, norm)
            hooks.enter_context(norm.register_forward_pre_hook(first, with_kwargs=True))
            hooks.enter_context(norm.register_forward_hook(last, with_kwargs=True, prepend=True))
        yield


def few_examples(batch: Batch, places: Tensor) -> Batch:
    """A cheaper batch, if examples are known to be the first axis; else the batch itself."""
    sizes = {len(x) if isinstance(x, Tensor) and x.dim() > 1 else 0 for x in batch.values()}
    if batch.keys() <= _BATCH_FIRST and len(sizes) == 1 and min(sizes) > len(places):
        return {key: x[places.to(x.device)] for key, x in batch.items()}
    return batch


def token_rows(x: Tensor, shape: tuple[int, ...], channels_first: bool) -> Tensor:
    """A norm's input or output, with its normalised axes made into one last axis."""
    if channels_first:
        return x.flatten(1, len(shape)).movedim(1, -1)
    return x.flatten(-len(shape))
