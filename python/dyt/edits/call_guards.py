"""Runs a Python function on proxies, and compiles what it read into a guard.

The function gets nothing but proxies and immutable values: as its arguments, its globals, its
builtins and its closure. So it has no effect, and all that it learns passes through `Trace.read`.
While those reads give the same values, it would take the same path and make the same calls.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
from collections.abc import Callable, Iterator
from types import CellType, EllipsisType, FunctionType, MethodType, NoneType
from typing import Any, NoReturn

import torch
from torch import nn

from dyt.common.torch_internals import PARAMETERS, only_runs_forward, parameters_of

_CONSTANTS = (bool, int, float, str, NoneType, EllipsisType, torch.dtype, torch.device)
_READERS = (len, isinstance, getattr, hasattr)
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF")
# These would pass the proxies by, or catch their errors.
_UNSEEN = ("IS_OP", "IMPORT_", "MATCH_", "MAKE_FUNCTION", "PUSH_EXC_INFO", "SETUP_FINALLY")
_READS = {
    "getitem": "{}[{}]",
    "bool": "bool({})",
    "len": "len({})",
    "contains": "{1} in {0}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "or": "{} | {}",
}
_OPERATORS = (
    *("getattribute", "setattr", "delattr", "call", "iter", "hash", "repr", "format", *_READS),
    *("add", "radd", "iadd", "mul", "rmul", "imul", "sub", "rsub", "truediv", "ior"),
)
_STATEFUL = "it changes from one call to the next"


class Proxy:
    """Hands each operation on it to its trace. Any other operator is a TypeError."""

    def __init__(self, trace: Trace) -> None:
        object.__setattr__(self, "trace", trace)


def _operate(proxy: Proxy, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return object.__getattribute__(proxy, "trace").operate(name, proxy, *args, **kwargs)


for _name in _OPERATORS:
    setattr(Proxy, f"__{_name}__", functools.partialmethod(_operate, _name))


def is_constant(value: Any) -> bool:
    if type(value) is slice:
        value = (value.start, value.stop, value.step)
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


class Trace:
    """One run. `arguments` are the proxies of the guard's arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.refusal: str | None = None
        self.names: set[str] = set()  # that the code which was entered mentions
        self.lines: list[str] = []  # of the guard
        self._constants: dict[str, Any] = {}
        self._variables: dict[int, tuple[str, Any, Proxy]] = {}  # by the proxy's id
        self.arguments = [self.proxy(value, f"a{i}") for i, value in enumerate(arguments)]

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = reason
        raise NotImplementedError(reason)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Arbitrary code, on proxies.
            self.refusal = self.refusal or f"dyt cannot follow it ({error})"

    def proxy(self, value: Any, name: str = "") -> Proxy:
        """`name` is the variable that holds the value in the guard, if one does."""
        proxy = Proxy(self)
        self._variables[id(proxy)] = name, value, proxy
        return proxy

    def value(self, proxy: Any) -> Any:
        return self._variables[id(proxy)][1] if type(proxy) is Proxy else proxy

    def read(self, template: str, *operands: Any) -> Any:
        """Evaluates an expression, as the guard will. Gives a constant, or else a proxy."""
        if not all(type(each) is not Proxy or self._variables[id(each)][0] for each in operands):
            self.refuse("it inspects a tensor that it has computed")
        values = {f"v{i}": self.value(operand) for i, operand in enumerate(operands)}
        value = eval(template.format(*values), values)
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {self._source(template, operands)}")
        if type(value) in (bool, NoneType, torch.dtype):
            self._require(f"{name} is {{}}", value)
        elif is_constant(value):
            self._require(f"type({name}) is {{}} and {name} == {{}}", type(value), value)
        else:
            self._require(f"type({name}) is {{}}", type(value))
            return self.proxy(value, name)
        return value

    def pin(self, proxy: Proxy) -> Any:
        """The object itself, which must then stay the same."""
        self._require("{} is {}", proxy, value := self.value(proxy))
        return value

    def operate(self, name: str, proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        if name == "call":
            return self.call(proxy, *args, **kwargs)
        if name == "iter" and isinstance(self.value(proxy), (tuple, list)):
            return iter([self.read("{}[{}]", proxy, i) for i in range(self.read("len({})", proxy))])
        if name in ("setattr", "delattr"):
            self.refuse(_STATEFUL)
        if name == "getattribute":
            return self._attribute_of(proxy, *args)
        if name not in _READS or not all(type(x) is Proxy or is_constant(x) for x in args):
            self.refuse(f"it also calls {name}")
        return self.read(_READS[name], proxy, *args)

    def call(self, proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        function = self.value(proxy)
        if isinstance(function, nn.Module):
            if not self.read("{}({})", only_runs_forward, proxy):
                self.refuse("a part of it has a hook, which would no longer run")
            return self._sandboxed(self.read("type({}).forward", proxy))(proxy, *args, **kwargs)
        if type(function) is MethodType:
            parts = self.read("{}.__func__", proxy), self.read("{}.__self__", proxy)
            return self.call(*parts, *args, **kwargs)
        if type(function) is FunctionType and not function.__globals__.get(
            "__name__", ""
        ).startswith("torch."):
            return self._sandboxed(proxy)(*args, **kwargs)
        if function is setattr:
            self.refuse(_STATEFUL)
        if function not in _READERS or kwargs:
            self.refuse(f"it also calls {getattr(function, '__name__', type(function).__name__)}")
        self.pin(proxy)
        return self.read(f"{function.__name__}({', '.join(['{}'] * len(args))})", *args)

    def guard(self, template: str, *operands: Any) -> Callable[..., Any]:
        """A function that repeats the reads, and gives this expression; None if one differs."""
        body = "\n  ".join([*self.lines, f"return {self._source(template, operands)}"])
        names = ", ".join(f"a{i}" for i in range(len(self.arguments)))
        exec(f"def guard({names}):\n try:\n  {body}\n except Exception: pass", self._constants)
        guard: Callable[..., Any] = self._constants["guard"]
        return guard

    def _attribute_of(self, proxy: Proxy, name: str) -> Any:
        owner = self.value(proxy)
        kind: Any = type(owner)
        if isinstance(getattr(kind, name, None), property):  # The real call would run it again.
            self.refuse(f"it computes {name} in a property")
        is_usual = getattr(kind, "__getattr__", None) is nn.Module.__getattr__
        tables = [vars(each) for each in kind.mro() if each not in (nn.Module, object)]
        if not (is_usual and name in parameters_of(owner)) or any(
            name in t for t in (vars(owner), *tables)
        ):
            return self.read("getattr({}, {})", proxy, name)
        # The usual way to a parameter takes a microsecond, so check that it would lead here.
        self._require("type({0}) is {1} and {1}.__getattr__ is {2}", proxy, kind, kind.__getattr__)
        self._require("{} not in {}.__dict__", name, proxy)
        for table in tables:
            self._require("{} not in {}", name, table)
        return self.read(f"{{}}.{PARAMETERS}[{{}}]", proxy, name)

    def _sandboxed(self, proxy: Proxy) -> FunctionType:
        function = self.pin(proxy)
        code = function.__code__
        self._require("{}.__code__ is {}", proxy, code)
        self.names.update(code.co_names)
        for before, step in itertools.pairwise(dis.get_instructions(code)):
            if step.opname in _WRITES:
                self.refuse(_STATEFUL)
            is_with_constant = before.opname == "LOAD_CONST" and not step.is_jump_target
            if step.opname.startswith(_UNSEEN) and not (
                step.opname == "IS_OP" and is_with_constant
            ):
                self.refuse("it has a try, an import, a match, an inner function or an `a is b`")

        def look_up(name: str) -> Any:
            is_global = name in function.__globals__
            if not is_global:
                self._require("{} not in {}", name, function.__globals__)
            return self.read(
                "{}[{}]", function.__globals__ if is_global else function.__builtins__, name
            )

        cells = [CellType(self.read("{}.cell_contents", c)) for c in function.__closure__ or ()]
        twin = FunctionType(code, _Globals(look_up), closure=tuple(cells))
        if function.__defaults__:
            twin.__defaults__ = tuple(self.read("{}.__defaults__", proxy))
        twin.__kwdefaults__ = {
            key: self.read("{}.__kwdefaults__[{}]", proxy, key)
            for key in function.__kwdefaults__ or ()
        }
        return twin

    def _require(self, template: str, *operands: Any) -> None:
        if (line := f"if not ({self._source(template, operands)}): return") not in self.lines:
            self.lines.append(line)

    def _source(self, template: str, operands: tuple[Any, ...]) -> str:
        """No text of the user's gets into the source: each value goes by a name."""
        names = []
        for operand in operands:
            if type(operand) is Proxy:
                names.append(self._variables[id(operand)][0])
            else:
                names.append(f"c{id(operand)}")
                self._constants[names[-1]] = operand
        return template.format(*names)
