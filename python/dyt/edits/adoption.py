"""dyt.adopt: runs other people's DyT modules on our kernel.

Each module gets a subclass with another `forward`, and so keeps its parameters, attributes and
hooks. It is pickled as its own class, so that the file opens without dyt.

A call goes to the kernel only behind a guard, which reads all that the module's own `forward`
would read, and finds it as it was in a trace that showed a DyT.
"""

from __future__ import annotations

import copy
import functools
import itertools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from dyt.common.dtypes import rounding_error
from dyt.common.tables import Table
from dyt.common.torch_internals import has_no_call_hook, is_tracing
from dyt.edits.other_dyts import DyTTrace, recognise
from dyt.layer import DyT
from dyt.model.batches import Example, keyword_inputs
from dyt.model.checking import Trial, require, trials_for
from dyt.model.recognition import could_be_norm
from dyt.model.snapshot import all_or_nothing
from dyt.ops.checks import PLAIN_TYPES
from dyt.ops.dispatch import apply

_BASE, _GUARDS = "_dyt_adopted_from", "_dyt_guards"
_MOST_GUARDS = 16  # for one module; further kinds of call go to its own forward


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

    A module is taken if its `forward` computes `weight * squash(alpha * x + shift) + bias` and
    nothing else, with tanh, erf or hardtanh, whatever its class and the names of its parameters.
    Alpha and the shift may have a value for each channel. The weight and the bias may be further
    positional arguments, with values for each example as in adaLN. Any of the four may be stored
    as an offset from a constant, as in `1 + weight`.

    The module stays the same object, with the same parameters under the same keys, so optimizers
    and checkpoints go on working. Its own `forward` still gets any call in which it would compute
    something else, as on another branch or after an edit.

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
    adopted = tuple(name for name, reason in found.items() if reason is None)
    trials = trials_for(model, model, example) if example is not None and adopted else []
    with all_or_nothing(model):
        for module in map(model.get_submodule, adopted):
            if not hasattr(module, _BASE):
                kind: Any = type(module)
                module.__class__ = _subclass(kind)
        require(trials, functools.partial(_judge, model), "adopting")
    return Adoption(adopted, {name: reason for name, reason in found.items() if reason})


def _survey(model: nn.Module) -> dict[str, str | None]:
    """The innermost modules that are a DyT, and with a reason those that are nearly one."""
    found: dict[str, str | None] = {}
    taken: set[nn.Module] = {module for module in model.modules() if isinstance(module, DyT)}
    for name, module in reversed(list(model.named_modules())):
        if not (taken.isdisjoint(module.modules()) and could_be_norm(module)):
            continue
        if result := hasattr(module, _BASE) or recognise(module):
            if "forward" in vars(module) and not hasattr(module, _BASE):
                result = "its forward has been replaced; adopt it before other tools wrap it"
            found[name] = result if isinstance(result, str) else None
            taken.add(module)
    return dict(reversed(found.items()))


def _judge(model: nn.Module, trial: Trial) -> str | None:
    change = trial.change()
    return (
        None if change <= rounding_error(model) else f"the output moved by {change:.2g} of its size"
    )


@functools.cache
def _subclass(base: Any) -> Any:
    @functools.wraps(base.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_plain = args and not kwargs and type(args[0]) in PLAIN_TYPES
        # A compiler fuses the module's own operations, and has guards of its own.
        if is_plain and not is_dynamo_compiling() and not is_tracing():
            y = _on_our_kernel(base, module, args)
            if y is not None:
                return y
        return base.forward(module, *args, **kwargs)

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # As in DyT: nn.Module's own way to `forward` takes longer than one token's arithmetic.
        if not is_dynamo_compiling() and has_no_call_hook(module):
            return module.forward(*args, **kwargs)
        return base.__call__(module, *args, **kwargs)

    def reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
        state = {key: value for key, value in module.__getstate__().items() if key != _GUARDS}
        return object.__new__, (base,), state

    def deep_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
        twin = memo[id(module)] = object.__new__(type(module))
        twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
        return twin

    members: dict[str, Any] = {"forward": forward, "__reduce_ex__": reduce}
    members["__deepcopy__"] = getattr(base, "__deepcopy__", deep_copy)
    if base.__call__ is nn.Module.__call__:
        members["__call__"] = call
    naming = {"__module__": base.__module__, "__qualname__": base.__qualname__, _BASE: base}
    return type(base)(base.__name__, (base,), members | naming)


def _on_our_kernel(base: Any, module: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
    """None for a call in which the module is not known to be a DyT."""
    # This is written for its overhead, which is as much as a small call's arithmetic.
    guards = module.__dict__.get(_GUARDS, ())
    for count, guard in guards:
        if count == len(args) and (found := guard(module, *args)) is not None:
            break
    else:
        # No guard is ever dropped, so that a checkpoint's second pass goes the way of its first.
        if len(guards) == _MOST_GUARDS:
            return None
        trace = DyTTrace(base, module, *args)
        module.__dict__[_GUARDS] = (*guards, (len(args), guard := trace.guard(*trace.result)))
        found = guard(module, *args)
    if not found:
        return None
    alpha, weight, bias, shift, form, dtype = found
    shape, first, _ = form
    x = args[0] if args[0].dtype is dtype else args[0].to(dtype)
    # Eager code keeps its input's order in memory, and what follows may count on that.
    if x.is_contiguous() or _is_in_order(x) or (first and x.movedim(1, -1).is_contiguous()):
        return apply(x, alpha, weight, bias, shift, form)
    # Attention's heads. A batch axis must stay first, for a weight with values for each example.
    if x.dim() > 2 + (len(args) > 1) and len(shape) == 1 and not first:
        heads = x.transpose(-3, -2)
        if _is_in_order(heads):
            return apply(heads, alpha, weight, bias, shift, form).transpose(-3, -2)
    return None


def _is_in_order(x: Tensor) -> bool:
    """Whether it is contiguous but for gaps, as a slice of a fused projection is."""
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    return all(outer > inner for outer, inner in itertools.pairwise([*strides, 0]))
