"""Hands a module's input to a Python function, in eager mode and from inside a compiled graph."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.torch_internals import has_loaded_compiler, is_in_backward, unseen

Listener = Callable[[nn.Module, Tensor | None], None]

_hooks: weakref.WeakValueDictionary[int, Hook] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _listen(x: Tensor | None, number: Tensor, order: Tensor) -> None:
    if hook := _hooks.get(int(number)):
        hook.hear(x)


@functools.cache
def _define_operator() -> object:
    """It claims to write to `order`, so that the compiler neither drops nor reorders the calls."""
    return torch.library.custom_op("dyt::listen", _listen, mutates_args=["order"])


class Hook:
    """A forward pre-hook. In a copy or a pickle of the model it does nothing."""

    def __init__(
        self, listener: Listener | None = None, module: Any = None, order: Any = None
    ) -> None:
        self._listener, self._module, self._order = listener, module, order
        self._number = torch.tensor(next(_numbers), device="cpu")
        _hooks[int(self._number)] = self

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._listener is None or not module.training:
            return
        given = [*args, *kwargs.values()]
        x = given[0] if given and isinstance(given[0], Tensor) else None
        if torch.compiler.is_compiling():
            torch.ops.dyt.listen(None if x is None else x.detach(), self._number, self._order)
        else:
            self.hear(None if x is None else torch.func.debug_unwrap(x))

    def hear(self, x: Tensor | None) -> None:
        # A checkpoint runs its part again in the backward pass, and counts the operations.
        if self._listener is not None and not is_in_backward():
            with unseen(), torch.no_grad():
                self._listener(self._module, x)

    def __reduce__(self) -> tuple[type[Hook], tuple[()]]:
        return Hook, ()


def listen(pairs: Sequence[tuple[nn.Module, Listener]]) -> contextlib.ExitStack:
    """Calls each listener before its module runs in training mode, until the result is closed."""
    _define_operator()
    hooks, order = contextlib.ExitStack(), torch.zeros(1, device="cpu")
    for module, listener in pairs:
        hook = Hook(listener, module, order)
        hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
    if has_loaded_compiler():  # Code that is compiled already would miss new hooks.
        torch.compiler.reset()
    return hooks
