"""Makes each call of `F.rms_norm` or `F.layer_norm` a call of a submodule, which DyT can replace.

The module gets a subclass whose methods are compiled again from their source, with
`self.called_norm_N(x)` in the place of the Nth call. That costs nothing when it runs, and
torch.compile and checkpointing see ordinary code. Pickles name `blank` in this file.
"""

from __future__ import annotations

import ast
import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from dyt.common.torch_internals import children_of
from dyt.model.norm_calls import is_norm, is_own_code, norm_calls, syntax_of
from dyt.model.norms import Norm, Survey
from dyt.model.recognition import Recogniser

PREFIX = "called_norm_"
_BASE, _AFFINE = "_dyt_base", "_dyt_affine"
CALLS = "calls"  # the word for `exclude`


class Site(NamedTuple):
    method: str
    place: str  # the file and the line's number
    callee: Any


class CalledNorm(nn.Module):
    """Stands for a call while a conversion is planned. The caller applies any weight and bias."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def forward(self, x: Tensor) -> Any:
        callee = self.site.callee
        return callee(x, x.shape[-1:]) if is_norm(callee) else callee(x)


def lift_calls(model: nn.Module) -> None:
    """Gives each call a `CalledNorm`. Afterwards `put_back_calls` must run."""
    recognise = Recogniser()
    for module in list(model.modules()):
        base: Any = getattr(type(module), _BASE, type(module))
        sites = _sites(base)
        if sites and recognise(module) is None:  # A norm of the user's own is replaced whole.
            for name, site in sites.items():
                children_of(module).setdefault(name, CalledNorm(site).train(module.training))
            module.__class__ = _subclass(base, frozenset(sites))


def put_back_calls(model: nn.Module) -> None:
    """Each call that got neither a DyT nor a scale becomes what it was."""
    for module in list(model.modules()):
        if base := getattr(type(module), _BASE, None):
            children = children_of(module)
            for name, child in list(children.items()):
                if isinstance(child, CalledNorm) and not children_of(child):
                    del children[name]
            module.__class__ = _subclass(base, frozenset(_sites(base).keys() & children.keys()))


def blank(base: type, names: frozenset[str]) -> Any:
    return object.__new__(_subclass(base, names))


def _methods(base: type) -> Iterator[tuple[str, Any, ast.FunctionDef]]:
    names = {name for each in base.__mro__ if is_own_code(each.__module__) for name in vars(each)}
    for name in sorted(name for name in names if not name.startswith("__")):
        function = inspect.getattr_static(base, name)
        if (syntax := syntax_of(function)) and syntax.args.args:
            yield name, function, syntax


def _numbered(base: type) -> Iterator[tuple[str, Site, ast.Call, Any, ast.FunctionDef]]:
    found = ((m, f, s, *call) for m, f, s in _methods(base) for call in norm_calls(f, s))
    for number, (method, function, syntax, call, callee) in enumerate(found):
        site = Site(method, f"{function.__code__.co_filename}:{call.lineno}", callee)
        yield f"{PREFIX}{number}", site, call, function, syntax


@functools.cache
def _sites(base: type) -> dict[str, Site]:
    return {name: site for name, site, *_ in _numbered(base)}


@functools.cache
def _subclass(base: type, names: frozenset[str]) -> type:
    if missing := names - _sites(base).keys():
        raise ValueError(
            f"the source of {base.__name__} no longer has the call of a norm that became "
            f"{min(missing)}; load the model with the code that it was converted with"
        )
    if not names:
        return base
    changed = {}
    for name, site, call, function, syntax in list(_numbered(base)):
        if name in names:
            _redirect(call, site.callee, syntax.args.args[0].arg, name)
            changed[site.method] = function, syntax

    def reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
        return blank, (base, names), module.__getstate__()

    members = {method: _compiled(*parts) for method, parts in changed.items()}
    naming = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    helpers = {_BASE: base, _AFFINE: staticmethod(_affine), "__reduce_ex__": reduce}
    return type(base)(base.__name__, (base,), members | naming | helpers)


def _redirect(call: ast.Call, callee: Any, self_name: str, name: str) -> None:
    def own(attribute: str) -> ast.expr:
        return ast.Attribute(ast.Name(self_name, ast.Load()), attribute, ast.Load())

    if not is_norm(callee):
        call.func = own(name)
        return
    has_bias = callee in (nn.functional.layer_norm, torch.layer_norm)
    order = ("input", "normalized_shape", "weight", "bias" if has_bias else "eps")
    given = dict(zip(order, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}
    affine = [given.get(part, ast.Constant(None)) for part in ("weight", "bias")]
    call.func, call.keywords = own(_AFFINE), []
    call.args = [ast.Call(own(name), [given["input"]], []), *affine]


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = x if weight is None else x * weight
    return (y if bias is None else y + bias).to(x.dtype)


def _compiled(function: Any, syntax: ast.FunctionDef) -> Callable[..., Any]:
    """The function with this body. The scopes round it keep its closure and private names."""
    free = [name for name in function.__code__.co_freevars if name != "__class__"]
    holder = [*function.__qualname__.split(".")[:-1][-1:], "_"][0]
    scopes: Any = ast.parse(f"def _({', '.join(free)}):\n class {holder.strip('<>')}: pass")
    syntax.decorator_list, scopes.body[0].body[0].body = [], [syntax]
    code = compile(ast.fix_missing_locations(scopes), function.__code__.co_filename, "exec")
    for _ in range(3):
        code = [each for each in code.co_consts if isinstance(each, types.CodeType)][-1]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    new = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__, new.__annotations__ = function.__kwdefaults__, function.__annotations__
    return new


def has_called_norms(names: Collection[str]) -> bool:
    return any(name.rpartition(".")[2].startswith(PREFIX) for name in names)


def require_replaceable(found: Survey, reasons: dict[Norm, str | None]) -> None:
    for line in found.tracer.inline_norms:
        if line.is_replaceable:
            _refuse(
                line.place,
                "only a call in an undecorated method can be replaced, either direct or through a "
                "function of one argument that does nothing else, and its source must be in a file",
            )
    sites = {n: n.module.site for n in found.norms if isinstance(n.module, CalledNorm)}
    methods = {n: (n.name.rpartition(".")[0], site.method) for n, site in sites.items()}
    running = {methods[norm] for norm in sites if norm.module in found.tracer.calls}
    for norm, site in sites.items():
        if reasons[norm] == "excluded":
            continue
        if not found.tracer.passes:
            _refuse(site.place, "its width is unknown without example_inputs")
        if norm.module in found.tracer.calls and not norm.convertible:
            _refuse(site.place, str(norm.skip_reason))
        # Such as a `generate` that repeats the forward pass, and would go on normalising.
        if methods[norm] not in running and site.method != "forward":
            _refuse(site.place, f"the method {site.method} did not run on example_inputs")


def _refuse(place: str, reason: str) -> NoReturn:
    raise ValueError(
        f"the call of a norm at {place} cannot become a DyT: {reason}. Make it a module, such as "
        f"nn.RMSNorm, or leave all such calls as they are with exclude={CALLS!r}"
    )
