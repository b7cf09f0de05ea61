"""Traces one or more forward passes, and collects each norm's calls, role and depth."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dyt._core import graph as core
from dyt._core.graph import Op
from dyt.common.errors import trying_input
from dyt.common.tensors import tensors_in
from dyt.common.torch_internals import schema_of
from dyt.model.dummy_inputs import Attempt, for_block, for_model, is_library_model
from dyt.model.norm_calls import Line, calling_line
from dyt.model.operators import Operands
from dyt.model.recorder import Operation, Recorder, Recording, reals_in
from dyt.model.runner import inspecting

OFF_STREAM = ("branch_output", "inner", "query_key")  # whose input may rightly start near 0
_PRODUCTS = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu")
_LARGE = 1 << 18  # elements of an operand


class Call(NamedTuple):
    """The input shape and the arguments of one call of a norm."""

    shape: tuple[int, ...]
    changes_dtype: bool
    keywords: tuple[str, ...]
    input_count: int


class EmbeddingGroup(NamedTuple):
    """The core's group, with the modules and the parameters in place of their ids."""

    tables: list[nn.Module]  # those of tokens first
    has_bare_tokens: bool  # No nn.Embedding returns them.
    is_rescaled: bool
    positions: list[tuple[Tensor, set[nn.Module]]]  # each with the modules that ran as it was added
    norms: set[nn.Module]


@contextlib.contextmanager
def explaining_failure(inputs: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"the model failed on example_inputs (keys {list(inputs)}), which must be the "
            f"arguments of its forward: {type(error).__name__}: {error}"
        ) from error


class Tracer:
    def __init__(self, watched: Iterable[nn.Module]) -> None:
        self._watched = set(watched)
        self.calls: dict[nn.Module, list[Call]] = {}  # in order of execution
        self.roles: dict[nn.Module, str] = {}
        self.positions: dict[nn.Module, int] = {}
        self.passes: list[Attempt] = []  # those that ran a whole model or tower
        self.covered: set[nn.Module] = set()  # the norms inside a model that was traced whole
        self.read_from_outside: set[nn.Module] = set()
        self.embedding_groups: list[EmbeddingGroup] = []
        self.fed_by_tokens: set[nn.Module] = set()
        self.inline_norms: list[Line] = []
        self.failure: str | None = None  # of the first made-up input that did not fit

    def run_example(self, model: nn.Module, inputs: Mapping[str, Any]) -> None:
        with explaining_failure(inputs):
            recorder = _trace(model, inputs, self._watched)
        self._absorb(recorder)
        self.passes.append((model, dict(inputs)))
        self.covered |= self._watched

    def run_made_up(self, model: nn.Module) -> None:
        """Traces each library model on made-up inputs, then each block that was not reached."""
        parts = [module for module in model.modules() if is_library_model(module)]
        for part in parts:
            for entry, attempts in enumerate(for_model(part)):
                known = set(self.calls)
                if self._try(part, attempts):  # Only the first way in is meant to reach all of it.
                    reach = self.calls.keys() - known if entry else part.modules()
                    self.covered |= self._watched.intersection(reach)
        lists = (m for part in parts for m in part.modules() if isinstance(m, nn.ModuleList))
        for blocks in dict.fromkeys(lists):
            for block in blocks:
                if block is not None and block not in self._watched:
                    self._try(block, for_block(block), is_block=True)

    def _try(self, part: nn.Module, attempts: Iterable[Attempt], *, is_block: bool = False) -> bool:
        inside = self._watched.intersection(part.modules())
        if inside <= self.calls.keys() or (is_block and not inside.isdisjoint(self.calls)):
            return False
        for function, inputs in attempts:
            with trying_input() as rejections, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                recorder = _trace(part, inputs, inside, function)
            if rejections:
                self.failure = self.failure or rejections[0]
            else:
                self._absorb(recorder)
                self.passes += [] if is_block else [(function, inputs)]
                return True
        return False

    def _absorb(self, recorder: _CallRecorder) -> None:
        found = core.find_roles(recorder.graph)
        if self.calls.keys().isdisjoint(recorder.calls):
            self.embedding_groups += [_group(g, recorder.recording) for g in found.embedding_groups]
            self.inline_norms += [recorder.lines[node] for node in found.inline_norms]
        for norm in found.norms:
            module = recorder.recording.modules[norm.module]
            self.roles.setdefault(module, norm.role)
            self.calls.setdefault(module, recorder.calls[module])
            self.positions.setdefault(module, norm.depth)
            if norm.reads_tokens:
                self.fed_by_tokens.add(module)
        self.read_from_outside |= recorder.read_from_outside


def _group(group: core.EmbeddingGroup, recording: Recording) -> EmbeddingGroup:
    _, modules, parameters = recording
    tokens_first = sorted(group.embeddings, key=lambda each: not each.looks_up_tokens)
    added = (positions for each in group.embeddings for positions in each.positions)
    return EmbeddingGroup(
        [modules[each.module] for each in tokens_first if each.module is not None],
        any(each.looks_up_tokens and each.module is None for each in tokens_first),
        any(each.is_rescaled for each in tokens_first),
        [(parameters[p.parameter].values, {modules[m] for m in p.running}) for p in added],
        {modules[norm] for norm in group.norms},
    )


def _trace(
    model: nn.Module,
    inputs: Mapping[str, Any],
    norms: Collection[nn.Module],
    stand_in: Callable[..., object] | None = None,
) -> _CallRecorder:
    """Runs `model(**inputs)` in eval mode, where the model may still take gradients.

    With `stand_in` the inputs are made up: it is called in the model's place, and since no value
    matters then, large products are skipped.
    """
    recorder = _CallRecorder(model, norms, inputs, _DryRun(skips_products=stand_in is not None))
    with inspecting(model), recorder.watching():
        (model if stand_in is None else stand_in)(**inputs)
    return recorder


class _CallRecorder(Recorder):
    """Also notes what only Python shows: a norm's arguments, and lines of the model's source."""

    def __init__(
        self, model: nn.Module, norms: Collection[nn.Module], inputs: object, executor: _DryRun
    ) -> None:
        super().__init__(model, norms, inputs)
        self.calls: dict[nn.Module, list[Call]] = {}
        self.read_from_outside: set[nn.Module] = set()
        self.lines: dict[int, Line] = {}  # by node
        self._executor = executor
        self._norm_of = {id(p): norm for norm in norms for p in norm.parameters()}

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        super().leave(module, args, kwargs, output)
        if module in self.norms and not self.open_norms:
            for x, y in zip(reals_in((args, kwargs))[:1], reals_in(output), strict=False):
                narrows = y.dtype.itemsize < x.dtype.itemsize
                call = Call(tuple(x.shape), narrows, tuple(kwargs), len(args) + len(kwargs))
                self.calls.setdefault(module, []).append(call)

    def execute(self, operation: Operation) -> Any:
        func, name, op, args, kwargs = operation
        if not self.open_norms and op not in (Op.BLANK, Op.FILL):
            read = self._norm_of.keys() & map(id, reals_in((args, kwargs)))
            self.read_from_outside.update(self._norm_of[parameter] for parameter in read)
        return self._executor(func, name, args, kwargs)

    def add(self, operation: Operation, operands: Operands | None, result: Any) -> int:
        node = super().add(operation, operands, result)
        if operation.op in (Op.INLINE_NORM, Op.INVERSE_ROOT):
            self.lines[node] = calling_line()
        return node


def _map(tree: Any, function: Callable[[Tensor], Any]) -> Any:
    if isinstance(tree, (tuple, list)):
        return tuple(_map(item, function) for item in tree)
    return function(tree) if isinstance(tree, Tensor) else tree


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype


def _like(tensor: Tensor, device: torch.device | str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


class _DryRun:
    """Runs an operator cheaply, since a trace needs its shapes and not its values."""

    def __init__(self, *, skips_products: bool) -> None:
        self._skips_products = skips_products
        self._results: dict[object, Any] = {}

    def __call__(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in(args)
        if any(type(t) not in (Tensor, torch.nn.Parameter) or t.is_sparse for t in tensors):
            return op(*args, **kwargs)
        if any(tensor.is_meta for tensor in tensors):
            answer = _dummy_result(name, args, kwargs)
            return self._on_meta(op, args, kwargs) if answer is None else answer
        if self._skips_products and name in _PRODUCTS and max(map(Tensor.numel, tensors)) > _LARGE:
            shapes = self._on_meta(op, args, kwargs)
            return _map(shapes, lambda shape: _like(shape, tensors[0].device).zero_())
        return op(*args, **kwargs)

    def _on_meta(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an operator on the meta device, with a cache, since meta kernels are slow Python."""
        is_pure = not schema_of(op).is_mutable and not op.is_view and not tensors_in(kwargs)
        key = (op, repr(_map(args, _layout)), repr(kwargs)) if is_pure else None
        if key in self._results:
            return _map(self._results[key], lambda tensor: _like(tensor, "meta"))
        if schema_of(op).is_mutable and not tensors_in(args)[0].is_meta:
            return args[0]  # There is nothing to write into a real tensor.
        result = op(*_map(args, lambda t: t if t.is_meta else _like(t, "meta")), **kwargs)
        if is_pure and op is not torch.ops.aten._unsafe_view.default:
            self._results[key] = result
        return result


def _dummy_result(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """A dummy result for an operator that needs values, such as `item`; None for any other."""
    if name == "_local_scalar_dense":
        return False if args[0].dtype == torch.bool else 0
    if name == "equal":
        return False
    if name == "nonzero":
        return torch.empty(1, args[0].ndim, dtype=torch.long, device="meta")
    if name == "_to_copy" and (device := kwargs.get("device")) and device.type != "meta":
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype), device=device)
    return None
