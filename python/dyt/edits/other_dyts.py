"""Recognises other people's DyT modules by the operations of their `forward`, not by its values.

Values cannot show a clamp that they do not reach, or a branch that they do not take.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.dtypes import mixes
from dyt.common.torch_internals import unseen
from dyt.edits.call_guards import Proxy, Trace
from dyt.ops.checks import PLAIN_TYPES

_SQUASHES = ("tanh", "erf", "hardtanh")
_FUNCTIONS = {
    **{getattr(torch, name): name for name in ("tanh", "erf", "mul", "add", "addcmul")},
    nn.functional.tanh: "tanh",
    nn.functional.hardtanh: "hardtanh",
    torch.special.erf: "erf",
}
_CASTS = ("to", "type_as", "float", "double")
_VIEWS = ("__getitem__", "view", "reshape", "unsqueeze")
_MOVES = ("permute", "transpose", "movedim")
_DYT = re.compile(rf"mul (add )?({'|'.join(_SQUASHES)})( mul)?( add)?")
_OTHER_VALUES = "its values or gradients are not those of weight * tanh(alpha * x) + bias"
_NOT_ALONG_CHANNELS = "its weight and bias do not lie along the channels"
_MOST_OTHER_AXES, _STAND_IN_WIDTH = 4, 12

# The axes of x along which a parameter varies, with their sizes.
Place = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class _Term:
    """A tensor in `forward`: a view of a parameter, or x after some steps."""

    source: Proxy
    like: Tensor  # of its dtype and rank; for a parameter, of its shape too
    axes: tuple[int, ...] | None = None  # of x, in their present order; None for a parameter
    steps: tuple[tuple[str, Any, Place], ...] = ()  # each with the _Term of its parameter
    offset: tuple[torch.dtype, float] | None = None  # a constant that was added, in this dtype
    has_examples: bool = False  # whether its first axis is the batch, as in adaLN's modulation


class DyTTrace(Trace):
    """Follows `kind.forward(module, x, *others)`. It reads no tensor's values, and changes nothing.

    Attributes:
        refusal: Why this call is not a DyT's, or None.
        result: An expression for `guard`: alpha, weight, bias and shift as the kernel takes them,
            the form, and y's dtype. It is empty after a refusal.
    """

    def __init__(self, kind: type[nn.Module], module: nn.Module, x: Tensor, *others: Any) -> None:
        super().__init__(module, x, *others)
        self._terms: dict[int, _Term] = {}  # by the proxy's id
        self._x, given = x, self.arguments[1]
        self.result: tuple[Any, ...] = ("()",)
        with unseen(), self.following():
            if self.read("{}.is_nested", given):
                self.refuse("its input is nested")
            rank = self.read("{}.ndim", given)
            like = torch.empty([1] * rank, dtype=self._dtype(given), device="cpu")
            self._terms[id(given)] = _Term(given, like, tuple(range(rank)))
            arguments = [*self.arguments[:2], *map(self._argument, self.arguments[2:])]
            y = self.call(self.read("{}.forward", kind), *arguments)
            self._conclude(self._term(y))

    def operate(self, name: str, proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        if (
            not any(isinstance(self.value(each), Tensor) for each in (proxy, *args))
            or name == "call"
        ):
            return super().operate(name, proxy, *args, **kwargs)
        if name == "getattribute":
            return self._attribute(proxy, *args)
        names = {"rmul": "mul", "radd": "add", "getitem": "__getitem__"}
        return self._compute(names.get(name, name), proxy, *args)

    def call(self, proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        if self.value(proxy) in _FUNCTIONS:
            return self._compute(_FUNCTIONS[self.pin(proxy)], *args, **kwargs)
        return super().call(proxy, *args, **kwargs)

    def _argument(self, proxy: Proxy) -> Any:
        """A further argument. One guard serves every size of batch above 1."""
        tensor, x = self.value(read := self.read("{}", proxy)), self.arguments[1]
        is_batch = isinstance(tensor, Tensor) and self.read("{}.ndim", read) > 1
        if is_batch and self.read("{}.shape[0] == {}.shape[0] > 1", read, x):
            self.read("{}.shape[1:] == {}", read, tensor.shape[1:])
            like = torch.empty(tensor.shape, dtype=self._dtype(read), device="cpu")
            self._terms[id(read)] = _Term(read, like, has_examples=True)
        return read

    def _attribute(self, proxy: Proxy, name: str) -> Any:
        term = self._term(proxy)
        if name in ("dtype", "ndim", "dim"):
            return (lambda: term.like.ndim) if name == "dim" else getattr(term.like, name)
        if name == "shape":
            return self.read("{}.shape", proxy)
        if name == "size":
            shape = self.read("{}.shape", proxy)
            return lambda dim=None: shape if dim is None else shape[dim]
        if not callable(getattr(Tensor, name, None)):
            self.refuse(f"it also reads a tensor's {name}")
        return lambda *args, **kwargs: self._compute(name, proxy, *args, **kwargs)

    def _dtype(self, proxy: Proxy) -> Any:
        """Also requires the device of x."""
        tensor = self.value(proxy)
        self.read("{}.is_cpu" if self._x.is_cpu else "{}.device", proxy)
        dtype = self.read("{}.dtype", proxy)
        if (
            type(tensor) not in PLAIN_TYPES
            or tensor.device != self._x.device
            or not dtype.is_floating_point
        ):
            self.refuse("its tensors are not plain ones of floats, on one device")
        return dtype

    def _term(self, proxy: Any) -> _Term:
        if id(proxy) not in self._terms:
            if not isinstance(tensor := self.value(proxy), Tensor):
                self.refuse(_OTHER_VALUES)
            self.read("{}.shape == {}", proxy, tensor.shape)
            like = torch.empty(tensor.shape, dtype=self._dtype(proxy), device="cpu")
            self._terms[id(proxy)] = _Term(proxy, like)
        return self._terms[id(proxy)]

    def _compute(self, name: str, proxy: Proxy, /, *args: Any, **kwargs: Any) -> Proxy:
        term = self._term(proxy)
        if name in _CASTS:
            term = self._cast(term, name, *args, *kwargs.values())
        elif name in _VIEWS and term.axes is None:
            view = getattr(term.like, name)(*args, **kwargs)
            is_whole = view.is_contiguous() and view.numel() == term.like.numel()
            if not is_whole or (view.data_ptr(), view.dtype) != (
                term.like.data_ptr(),
                term.like.dtype,
            ):
                self.refuse(_OTHER_VALUES)
            term = replace(term, like=view)
        elif name in _MOVES and term.axes is not None:
            # Each axis is as long as its number.
            moved = getattr(torch.empty(term.axes, device="cpu"), name)(*args, **kwargs)
            term = replace(term, axes=tuple(moved.shape))
        elif name in _SQUASHES and not kwargs and args in ((), (-1, 1), (-1, 1, False)):
            term = replace(term, steps=(*term.steps, (name, None, ())))
        elif name == "add" and [*map(type, args)] in ([int], [float]) and not kwargs:
            if term.axes is not None or term.offset:
                self.refuse(_OTHER_VALUES)
            term = replace(term, offset=(term.like.dtype, args[0]))
        elif name in ("mul", "add") and not kwargs:
            term = self._combine(name, term, *map(self._term, args))
        elif name == "addcmul" and not kwargs:
            term = self._combine("add", term, self._combine("mul", *map(self._term, args)))
        else:
            self.refuse(f"it also calls {name}")
        if term.axes is None and term.steps:
            self.refuse(_OTHER_VALUES)
        self._terms[id(result := self.proxy(term.like))] = term
        return result

    def _cast(self, term: _Term, name: str, *args: Any) -> _Term:
        (target,) = args or ({"float": torch.float32, "double": torch.float64}[name],)
        dtype = target if type(target) is torch.dtype else self._term(target).like.dtype
        if torch.promote_types(dtype, self._x.dtype) != dtype:
            self.refuse(f"it rounds to {dtype}")
        return replace(term, like=term.like.to(dtype))

    def _combine(self, name: str, *terms: _Term) -> _Term:
        term, other = sorted(terms, key=lambda each: each.axes is None)
        if term.axes is None or other.axes is not None or other.like.ndim > len(term.axes):
            self.refuse(_OTHER_VALUES)
        sizes = zip(term.axes[len(term.axes) - other.like.ndim :], other.like.shape, strict=True)
        step = (name, other, tuple((axis, size) for axis, size in sizes if size != 1))
        like = term.like.to(torch.result_type(term.like, other.like))
        return replace(term, like=like, steps=(*term.steps, step))

    def _conclude(self, y: _Term) -> None:
        found = _DYT.fullmatch(" ".join(name for name, _, _ in y.steps))
        if not found or y.axes != tuple(range(self._x.ndim)):
            self.refuse(_OTHER_VALUES)
        middle = 2 if found[1] else 1
        inner, outer = (
            {name: (term, place) for name, term, place in part}
            for part in (y.steps[:middle], y.steps[middle + 1 :])
        )
        if any(term.has_examples for term, _ in inner.values()):
            self.refuse("its alpha or its shift differs by example")
        places = {place for _, place in inner.values() if place}
        places |= {self._without_batch(*each) for each in outer.values()}
        shape, channels_first = self._channels(y, places)
        terms = [term for term, _ in (*inner.values(), *outer.values())]
        dtypes = {t.offset[0] if t.offset else self.value(t.source).dtype for t in terms}
        if not all(mixes(y.like.dtype, dtype) for dtype in dtypes):
            self.refuse("the kernel does not mix its dtypes")

        ones = (1,) * (self._x.ndim - 1 - len(shape))
        by_example = (-1, *shape, *ones) if channels_first else (-1, *ones, *shape)
        templates, operands = [], []
        for each in (inner["mul"], outer.get("mul"), outer.get("add"), inner.get("add")):
            term, place = each or (None, ())
            wanted = by_example if term and term.has_examples else shape if place else None
            template, *values = self._operand(term, wanted) if term else ("None",)
            templates.append(template)
            operands += values
        form = (shape, channels_first, found[2])
        self.result = (", ".join([*templates, "{}, {}"]), *operands, form, y.like.dtype)

    def _without_batch(self, term: _Term, place: Place) -> Place:
        if term.has_examples and (place[:1] != ((0, len(self._x)),) or len(place) < 2):
            self.refuse(_NOT_ALONG_CHANNELS)
        return place[1:] if term.has_examples else place

    def _channels(self, y: _Term, places: set[Place]) -> tuple[tuple[int, ...], bool]:
        """The shape of the channels, and whether they come first."""
        rank = self._x.ndim
        place = min(places) if places else ((rank - 1, self.read("{}.shape[-1]", y.source)),)
        axes = tuple(axis for axis, _ in place)
        is_last = axes == tuple(range(rank - len(axes), rank))
        if len(places) > 1 or not axes or not (is_last or axes == tuple(range(1, 1 + len(axes)))):
            self.refuse(_NOT_ALONG_CHANNELS)
        if any(self.read("{}.shape[{}]", y.source, axis) != size for axis, size in place):
            self.refuse("its input has another width")
        return tuple(size for _, size in place), not is_last

    def _operand(self, term: _Term, shape: tuple[int, ...] | None) -> tuple[Any, ...]:
        """The template of an expression for a parameter in this shape, and its operands."""
        template, tensor = "{}", self.value(term.source)
        operands: list[Any] = [term.source]
        if term.offset and term.offset[0] != tensor.dtype:
            template, operands = "{}.to({})", [*operands, term.offset[0]]
        if term.offset:
            template, operands = f"({template} + {{}})", [*operands, term.offset[1]]
        given = (-1, *tensor.shape[1:]) if term.has_examples else tensor.shape
        if shape is not None and given != shape:
            template, operands = f"{template}.reshape({{}})", [*operands, shape]
        return template, *operands


def recognise(module: nn.Module) -> bool | str:
    """Whether it is a DyT on some input; or why it is only nearly one."""
    traces = []
    for arguments in _probes(module):
        traces.append(trace := DyTTrace(type(module), module, *arguments))
        if trace.refusal is None:
            return True
    forwards = (vars(kind).get("forward") for part in module.modules() for kind in type(part).mro())
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in filter(None, forwards))
    names = set().union(*(code.co_names for code in codes if code), *(t.names for t in traces))
    if not traces or names.isdisjoint(_SQUASHES):
        return False
    # The input that got furthest suits the module best.
    return str(max(traces, key=lambda trace: len(trace.lines)).refusal)


def _probes(module: nn.Module) -> Iterator[tuple[Tensor, ...]]:
    """Inputs of each rank, with channels last and first. Further arguments are modulations."""
    if tensors := [*module.parameters(), *module.buffers()]:
        largest = max(tensors, key=Tensor.numel)
        shape = [size for size in largest.shape if size > 1] or [_STAND_IN_WIDTH]
        empty = functools.partial(torch.empty, dtype=largest.dtype, device=largest.device)
        forward = inspect.unwrap(type(module).forward)
        required = getattr(getattr(forward, "__code__", None), "co_argcount", 0)
        others = required - 2 - len(getattr(forward, "__defaults__", None) or ())
        for count in range(_MOST_OTHER_AXES + 1):
            ones = [1] * (count - 1)
            layouts = [(empty(*[2] * count, *shape), empty(2, *ones, *shape))]
            if count > 1:
                layouts.append((empty(2, *shape, *[2] * (count - 1)), empty(2, *shape, *ones)))
            for x, modulation in layouts:
                yield x, *[modulation] * others
                if others > 0:
                    yield x, *[empty(2, *shape)] * others
