"""dyt.adopt: runs other people's DyT modules on our kernel.

Each module gets a subclass with another `forward`, and so keeps its parameters, attributes and
hooks. It is pickled as its own class, so that the file opens without dyt.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dyt.analysis.checking import Trial, require, rounding_error, trials_for
from dyt.analysis.examples import Example, keyword_inputs
from dyt.analysis.other_dyts import Match, recognise
from dyt.analysis.recognition import could_be_norm, fingerprint
from dyt.analysis.snapshot import all_or_nothing
from dyt.common.dtypes import mixes
from dyt.common.tables import Table
from dyt.common.torch_internals import PARAMETERS, forward_hooks_of, forward_pre_hooks_of
from dyt.layer import DyT
from dyt.ops.dispatch import apply

_BASE, _MATCH = "_dyt_adopted_from", "_dyt_match"


@dataclass(frozen=True, repr=False)
class Adoption:
    """The result of `dyt.adopt`, which prints as a table."""

    adopted: tuple[str, ...]
    left: dict[str, str]  # by its name, why each module is only nearly a DyT

    def __repr__(self) -> str:
        rows = [(name, "runs on dyt's kernel") for name in self.adopted]
        rows += [(name, f"left alone: {reason}") for name, reason in self.left.items()]
        total = f"Adopted {len(self.adopted)} of {len(rows)} modules that look like a DyT."
        rows = [(name or "the model", outcome) for name, outcome in rows]
        return str(Table(("name", "outcome"), rows, ["", total], numeric=False))


def adopt(model: nn.Module, example_inputs: Example | None = None) -> Adoption:
    """Runs a model's own DyT modules on dyt's kernel, in place.

    A module is taken if its values and gradients are those of `weight * squash(alpha * x + shift)
    + bias`, with tanh, erf or hardtanh, whatever its class and the names of its parameters. It
    stays the same object, with the same parameters under the same keys, so optimizers and
    checkpoints go on working. Its own `forward` still gets any call that the kernel would answer
    otherwise, and all calls once you change one of its settings.

    Args:
        model: Any module, or such a layer itself.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. With them,
            the whole model's output is compared before and after.

    Returns:
        A report to print. `adopted` has the modules' names, and `left` the reason for each module
        that is only nearly a DyT.

    Raises:
        ValueError: The output on `example_inputs` changed. The model is then as it was.

    Examples:
        >>> import torch, dyt
        >>> class Mine(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.a = torch.nn.Parameter(torch.tensor(0.5))
        ...         self.gamma = torch.nn.Parameter(torch.ones(8))
        ...
        ...     def forward(self, x):
        ...         return self.gamma * torch.tanh(self.a * x)
        >>> dyt.adopt(torch.nn.Sequential(torch.nn.Linear(8, 8), Mine())).adopted
        ('1',)
    """
    example = keyword_inputs(model, example_inputs)
    found = _survey(model)
    matches = {name: match for name, match in found.items() if isinstance(match, Match)}
    trials = trials_for(model, model, example) if example is not None and matches else []
    with all_or_nothing(model):
        for name, match in matches.items():
            module = model.get_submodule(name)
            vars(module)[_MATCH] = match
            base: Any = getattr(module, _BASE, type(module))
            module.__class__ = _subclass(base)
        require(trials, functools.partial(_judge, model), "adopting")
    return Adoption(tuple(matches), {k: v for k, v in found.items() if isinstance(v, str)})


def _survey(model: nn.Module) -> dict[str, Match | str]:
    """The innermost modules that are a DyT, or nearly one."""
    known: dict[Hashable, Match | str | None] = {}
    found: dict[str, Match | str] = {}
    taken: set[nn.Module] = {module for module in model.modules() if isinstance(module, DyT)}
    for name, module in reversed(list(model.named_modules())):
        if hasattr(module, _BASE):
            result: Match | str | None = vars(module)[_MATCH]
        elif taken.isdisjoint(module.modules()) and could_be_norm(module):
            if (key := fingerprint(module)) not in known:
                known[key] = recognise(module)
            result = known[key] and (_obstacle(module) or known[key])
        else:
            continue
        if result:
            found[name] = result
            taken.add(module)
    return dict(reversed(found.items()))


def _obstacle(module: nn.Module) -> str | None:
    if "forward" in vars(module):
        return "its forward has been replaced; adopt it before other tools wrap it"
    parts = [part for part in module.modules() if part is not module]
    if any(forward_hooks_of(part) or forward_pre_hooks_of(part) for part in parts):
        return "a part of it has a hook, which would no longer run"
    return None


def _judge(model: nn.Module, trial: Trial) -> str | None:
    change = trial.change()
    return (
        None if change <= rounding_error(model) else f"the output moved by {change:.2g} of its size"
    )


@functools.cache
def _subclass(base: Any) -> Any:
    @functools.wraps(base.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        y = _on_our_kernel(module, args[0]) if is_plain else None
        return base.forward(module, *args, **kwargs) if y is None else y

    def set_attribute(module: nn.Module, name: str, value: Any) -> None:
        old = vars(module).get(name, value)
        is_setting = isinstance(old, (bool, int, float, str, tuple, type(None)))
        is_new_tensor = old is None and isinstance(value, Tensor)
        if name != "training" and name[0] != "_" and is_setting and (is_new_tensor or old != value):
            object.__setattr__(module, "__class__", base)  # It may compute something else now.
        base.__setattr__(module, name, value)

    def reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
        state = {key: value for key, value in module.__getstate__().items() if key != _MATCH}
        return object.__new__, (base,), state

    def deep_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
        twin = memo[id(module)] = object.__new__(type(module))
        twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
        return twin

    members: dict[str, Any] = {
        "forward": forward,
        "__setattr__": set_attribute,
        "__reduce_ex__": reduce,
    }
    members["__deepcopy__"] = getattr(base, "__deepcopy__", deep_copy)
    naming = {"__module__": base.__module__, "__qualname__": base.__qualname__, _BASE: base}
    return type(base)(base.__name__, (base,), members | naming)


def _on_our_kernel(module: nn.Module, x: Tensor) -> Tensor | None:
    """None for an input on which the module is not known to be a DyT."""
    # This is written for its overhead, which is as much as a small call's arithmetic.
    squash, names, shape, layouts, dtypes = module.__dict__[_MATCH]
    own = module.__dict__[PARAMETERS]
    found = []
    for name in names:  # A comprehension would be one more call.
        found.append(name and (own[name] if name in own else _tensor(module, name)))
    alpha, weight, bias, shift = found
    given, real, sizes = x.dtype, alpha.dtype, None if x.is_nested else x.shape
    dtype = dtypes.get((given, real))
    if dtype is None or sizes is None or not (dtype is real or mixes(dtype, real)):
        return None
    is_on_cpu = x.is_cpu
    for other in found:
        if other is not None and not (
            other.dtype is real and (other.is_cpu if is_on_cpu else other.device == x.device)
        ):
            return None
    first = None
    for layout in layouts.get(len(sizes), ()):
        start = 1 if layout else len(sizes) - len(shape)
        if sizes[start : start + len(shape)] == shape:
            if first is not None:
                return None
            first = layout
    if first is None:
        return None
    if weight is not None and weight.dim() != len(shape):
        weight = weight.reshape(shape)
    if bias is not None and bias.dim() != len(shape):
        bias = bias.reshape(shape)
    form = (shape or (sizes[-1],), first, squash)
    x = x if given is dtype else x.to(dtype)
    # Eager code keeps its input's order in memory, and what follows may count on that.
    if x.is_contiguous() or (first and x.movedim(1, -1).is_contiguous()):
        return apply(x, alpha, weight, bias, shift, form)
    if x.dim() > 2 + len(shape[1:]) and not first and x.transpose(-3, -2).is_contiguous():
        return apply(x.transpose(-3, -2), alpha, weight, bias, shift, form).transpose(-3, -2)
    return None


def _tensor(module: nn.Module, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module
