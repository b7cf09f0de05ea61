"""Recognises other people's DyT modules by running a copy, whatever their class and their names."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from dyt.analysis.recognition import on_a_side_bench, randomised_copy
from dyt.common.dtypes import HALF_DTYPES
from dyt.common.torch_internals import TorchDispatchMode, name_of
from dyt.ops.formula import formula

_SQUASHES = {"tanh", "erf", "hardtanh"}
_ARITHMETIC = {"mul", "add", "addcmul"}
_MOVES = {
    *("alias", "clone", "detach", "expand", "permute", "select", "slice", "squeeze", "t"),
    *("transpose", "unsqueeze", "view", "_unsafe_view", "_to_copy"),
}
_ROLES = ("alpha", "weight", "bias", "shift")
_DTYPES = (torch.float32, *HALF_DTYPES, torch.float64)
_MOST_OTHER_AXES, _STAND_IN_WIDTH = 4, 12


class Match(NamedTuple):
    """What a module computes."""

    squash: str
    names: tuple[str | None, ...]  # of its alpha, weight, bias and shift
    shape: tuple[int, ...]  # empty if it takes any width
    layouts: dict[int, tuple[bool, ...]]  # by the input's rank: each channels_first that it takes
    dtypes: dict[tuple[torch.dtype, torch.dtype], torch.dtype]  # of x and alpha, to that of y


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.names.append(name_of(func))
        return func(*args, **(kwargs or {}))


def recognise(module: nn.Module) -> Match | str | None:
    """The match; or why the module is only nearly a DyT; or None if it is nothing like one."""
    with on_a_side_bench():
        twin = _Twin(module)
        if not twin.values:
            return None
        probes = [(first, x) for first, x in twin.probes() if twin.run(x) is not None]
        if not probes:
            return None
        x = probes[0][1]
        names, before = twin.operations(x), twin.settings()
        if not (squashes := _SQUASHES.intersection(names)):
            return None
        if others := sorted(set(names) - squashes - _ARITHMETIC - _MOVES):
            return f"it also calls {', '.join(others)}"
        if twin.operations(x) != names or twin.settings() != before:
            return "it changes from one call to the next"
        return twin.match(min(squashes), probes)


class _Twin:
    """A copy with random values in float64, negative ones too."""

    def __init__(self, module: nn.Module) -> None:
        self._module = randomised_copy(module)
        tensors = itertools.chain(module.named_parameters(), module.named_buffers())
        self.values = {name: _random(*tensor.shape) for name, tensor in tensors}
        largest = max(self.values.values(), key=Tensor.numel, default=torch.empty(()))
        self._shape = tuple(size for size in largest.shape if size > 1)

    def probes(self) -> Iterator[tuple[bool, Tensor]]:
        """With channels last and first. No other axis is as long as one of the channels'."""
        shape = self._shape or (_STAND_IN_WIDTH,)
        sizes = [size for size in (2, 3, 5, 4, 7, 6, 9, 8) if size not in shape]
        for count in range(_MOST_OTHER_AXES + 1):
            yield False, _random(*sizes[:count], *shape)
            if count > 1 and len(self._shape) == 1:
                yield True, _random(sizes[0], *shape, *sizes[1:count])

    def run(self, x: Tensor, values: dict[str, Tensor] | None = None) -> Tensor | None:
        with contextlib.suppress(Exception):  # Arbitrary code, on a guessed input.
            y = functional_call(self._module, values or self.values, (given := x.clone(),))
            if isinstance(y, Tensor) and y.shape == x.shape and torch.equal(given, x):
                return y
        return None

    def operations(self, x: Tensor) -> list[str]:
        """In training and in eval mode."""
        seen = _Operations()
        with seen, contextlib.suppress(Exception):
            for is_training in (True, False):
                functional_call(self._module.train(is_training), self.values, (x.clone(),))
        return seen.names

    def settings(self) -> str:
        return repr([vars(each) for each in self._module.modules()])

    def match(self, squash: str, probes: list[tuple[bool, Tensor]]) -> Match | str:
        scalars = [name for name, values in self.values.items() if values.numel() == 1]
        vectors = [name for name in self.values if name not in scalars]
        if not scalars:
            return "it has no alpha of one value, as a parameter or a buffer"
        if len(scalars) > 2 or len(vectors) > 2:
            return f"it has more than an alpha, a weight, a bias and a shift: {[*self.values]}"
        orders = (itertools.permutations([*each, None, None][:2]) for each in (scalars, vectors))
        for (alpha, shift), (weight, bias) in itertools.product(*orders):
            names = (alpha, weight, bias, shift)
            if alpha and (fits := [p for p in probes if self._computes(squash, names, *p)]):
                ranks = itertools.groupby(fits, lambda probe: probe[1].dim())
                layouts = {rank: tuple(first for first, _ in group) for rank, group in ranks}
                # Where it does something else with a layout, a square input could mean either.
                for first, x in probes:
                    if first not in layouts.get(x.dim(), ()):
                        layouts.pop(x.dim(), None)
                if layouts:
                    return Match(squash, names, self._shape, layouts, self._dtypes(fits[0][1]))
        return f"its values or gradients are not those of weight * {squash}(alpha * x) + bias"

    @torch.enable_grad()
    def _computes(self, squash: str, names: tuple[str | None, ...], first: bool, x: Tensor) -> bool:
        if any(
            values.numel() not in (1, math.prod(self._shape)) for values in self.values.values()
        ):
            return False
        values = {name: each.clone().requires_grad_() for name, each in self.values.items()}
        inputs, dy = [x.clone().requires_grad_(), *values.values()], _random(*x.shape)
        operands: Any = [
            name and values[name].reshape(self._shape if role in ("weight", "bias") else ())
            for role, name in zip(_ROLES, names, strict=True)
        ]
        ours = formula(inputs[0], *operands, (self._shape, first, squash))  # type: ignore[call-arg]
        wanted = [ours, *torch.autograd.grad(ours, inputs, dy)]
        for is_training in (True, False):
            self._module.train(is_training)
            if (y := self.run(inputs[0], values)) is None or not y.requires_grad:
                return False
            found = [y, *torch.autograd.grad(y, inputs, dy, materialize_grads=True)]
            # The module may round to float32 on the way.
            if any((a - b).norm() > 1e-5 * b.norm() for a, b in zip(found, wanted, strict=True)):
                return False
        return True

    def _dtypes(self, x: Tensor) -> dict[tuple[torch.dtype, torch.dtype], torch.dtype]:
        """Eager code widens a 16-bit input beside float32 weights, where a norm does not."""
        found = {}
        for theirs, own in itertools.product(_DTYPES, repeat=2):
            y = self.run(x.to(theirs), {name: each.to(own) for name, each in self.values.items()})
            if y is not None and y.dtype in (theirs, torch.promote_types(theirs, own)):
                found[theirs, own] = y.dtype
        return found


def _random(*sizes: int) -> Tensor:
    signs = 1 - 2 * torch.randint(2, sizes, dtype=torch.float64)
    return signs * (0.3 + torch.rand(sizes, dtype=torch.float64))
