"""Runner: runs a model on the user's batches, and hands over the tokens that reach its norms.

`split` is the one way in which examples, or batches, are held out of a fit.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from dyt._core.padding import KnownLayouts
from dyt.common.errors import trying_quietly
from dyt.common.modes import isolated_eval, unfused
from dyt.model.batches import Batch, Call, sent_to, token_rows
from dyt.model.dummy_inputs import argument_names
from dyt.model.padding import RealTokens, real_tokens
from dyt.model.snapshot import restoring_state

See = Callable[[Call, Tensor], None]  # gets a layer's input
Replace = Callable[[Call, Tensor, Tensor], Tensor]  # gets its input and output, and gives an output

_tapped: ContextVar[object] = ContextVar("tapped")
Item = TypeVar("Item")


class Layer(Protocol):
    @property
    def normalized_shape(self) -> tuple[int, ...]: ...
    @property
    def channels_first(self) -> bool: ...


class Runner:
    """A model, and the norms or DyTs in it to tap. `layers` says where each has its channels."""

    def __init__(self, model: nn.Module, layers: Mapping[nn.Module, Layer] | None = None) -> None:
        self.model, self.layers = model, layers or {}
        self._padding = KnownLayouts()

    def run(self, batch: Batch, see: See | None = None, replace: Replace | None = None) -> Any:
        """One forward pass in the caller's modes, on the model's device and with no cache."""
        model, inputs = self.model, sent_to(self.model, batch)
        uses_cache = getattr(getattr(model, "config", None), "use_cache", False)
        if uses_cache and "use_cache" in argument_names(model.forward):
            inputs.setdefault("use_cache", False)
        taps = tapping(self.layers, see, replace) if see or replace else contextlib.nullcontext()
        with unfused(), taps:
            return model(**inputs)

    def inspect(self, batch: Batch, see: See | None = None, replace: Replace | None = None) -> Any:
        """The same in eval mode. Whatever the pass does to the model is undone."""
        with inspecting(self.model):
            return self.run(batch, see, replace)

    def accepts(self, batch: Batch) -> bool:
        """Whether the model runs on a batch that dyt made up."""
        with trying_quietly():
            self.inspect(batch)
            return True
        return False

    def tokens(self, call: Call, x: Tensor) -> Tensor:
        """A tapped layer's input or output, with its channels as one last axis."""
        layer = self.layers[call[0]]
        shape = layer.normalized_shape
        tokens = token_rows(x.detach(), shape, layer.channels_first)
        if tokens.shape[-1] != math.prod(shape):
            name = next(name for name, m in self.model.named_modules() if m is call[0])
            raise ValueError(f"{name} normalises {shape}, but a batch gave it {tuple(x.shape)}")
        return tokens

    def real_tokens(self, batch: Batch) -> RealTokens:
        """Tells, for each call of a tapped layer, which of the batch's tokens are not padding."""
        return real_tokens(self, self._padding, batch)


@contextlib.contextmanager
def inspecting(model: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients. Whatever a forward pass does to the model is undone."""
    with restoring_state(model), isolated_eval(model):
        yield


@contextlib.contextmanager
def tapping(
    norms: Iterable[nn.Module], see: See | None = None, replace: Replace | None = None
) -> Iterator[None]:
    """Hooks for one forward pass.

    They sit out any other pass that is tapped meanwhile: inside this one, or while it is paused.
    """
    counts: Counter[nn.Module] = Counter()

    def before(norm: nn.Module, _: nn.Module, args: Any, kwargs: Any) -> None:
        if _tapped.get(counts) is counts:
            counts[norm] += 1
            if see:
                see((norm, counts[norm] - 1), (*args, *kwargs.values())[0])

    def after(norm: nn.Module, _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
        if replace is None or _tapped.get(counts) is not counts:
            return y
        return replace((norm, counts[norm] - 1), (*args, *kwargs.values())[0], y)

    with contextlib.ExitStack() as hooks:
        hooks.callback(_tapped.reset, _tapped.set(counts))
        for norm in norms:
            first, last = functools.partial(before, norm), functools.partial(after, norm)
            hooks.enter_context(norm.register_forward_pre_hook(first, with_kwargs=True))
            hooks.enter_context(norm.register_forward_hook(last, with_kwargs=True, prepend=True))
        yield


def split(
    items: Sequence[Item], *, one_in: int, most: int, key: Callable[[Item], str] | None = None
) -> tuple[list[Item], list[Item]]:
    """The items to fit on, and those to hold out: `one_in` so many, at least 1 and at most `most`.

    Items with the same `key` count as one, and stay together. They are ordered by the keys' hashes,
    so few change sides when others come or go. With no key, the held-out items are evenly spaced.
    A lone item is not held out.
    """
    groups: dict[bytes | int, list[Item]] = {}
    for place, item in enumerate(items):
        name = hashlib.sha256(key(item).encode()).digest() if key else place
        groups.setdefault(name, []).append(item)
    names = sorted(groups)
    count = min(max(len(names) // one_in, 1), most, len(names) - 1)
    if count < 1:
        return list(items), []
    stride = 1 if key else len(names) // count
    held_out = names[stride - 1 :: stride][:count]
    fitted = sorted(groups.keys() - held_out)
    return [x for n in fitted for x in groups[n]], [x for n in held_out for x in groups[n]]
