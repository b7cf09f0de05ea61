"""Decides which DyTs can be folded, and says why the others cannot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from dyt._core.graph import Product
from dyt.common.modes import ignoring_default_device
from dyt.common.tables import Table
from dyt.common.torch_internals import (
    children_of,
    forward_hooks_of,
    forward_pre_hooks_of,
    parameters_of,
)
from dyt.edits.carried import layouts_in
from dyt.edits.embedding_scale import ATTRIBUTE
from dyt.edits.replacement import refuse_if_distributed
from dyt.layer import DyT
from dyt.model.batches import Example, keyword_inputs
from dyt.model.checking import Trial
from dyt.model.dummy_inputs import comes_from
from dyt.model.norms import NOT_RUN
from dyt.model.readers import Findings
from dyt.model.regions import is_ordinary
from dyt.model.weight_readers import weight_reader
from dyt.trained.folding.finding_readers import observe
from dyt.trained.folding.scalars import gain_obstacles, scale_obstacles

NOTHING_TO_MOVE = "it has no weight or bias"
_HARMLESS_GROWTH = 2  # one bit


@dataclass(frozen=True)
class FoldRow:
    """One DyT or scalar: the weights that it folds into, or the reason why it is left alone."""

    name: str
    into: tuple[str, ...]
    reason: str | None


@dataclass(frozen=True, repr=False)
class FoldPlan:
    """The result of `dyt.plan_fold`. It iterates over one row a DyT, and prints as a table."""

    rows: tuple[FoldRow, ...]
    scalars: tuple[FoldRow, ...]  # each embedding scale, and the gain of each DyT that stays

    def __iter__(self) -> Iterator[FoldRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        cells = [
            (row.name, f"left alone: {row.reason}" if row.reason else f"into {', '.join(row.into)}")
            for row in (*self.rows, *self.scalars)
        ]
        count = sum(row.reason is None for row in self.rows)
        return str(
            Table((), cells, ["", f"{count} of {len(self)} DyT layers fold."], numeric=False)
        )


@ignoring_default_device()
def plan_fold(model: nn.Module, example_inputs: Example | None = None) -> FoldPlan:
    """Lists the DyT layers that `dyt.fold` would fold, and why the others would stay.

    A DyT folds into `nn.Linear`, transformers' `Conv1D`, the projections of
    `nn.MultiheadAttention`, a convolution with no padding or groups, and `F.linear`, `addmm` or `@`
    with a parameter. Views, copies and casts may lie between. It stays if:

    - anything else reads its output, such as a residual connection or a padding mask, or the model
      returns or stores that output, as it does the final norm's;
    - a reader is shared, as a tied head is, or takes only some channels or another axis;
    - it has a bias, and dropout follows or a reader has no place for one;
    - other code reads its weight or a reader's, or a branch beside it did not run;
    - it or a reader is hooked, parametrised, pruned, quantised or under LoRA;
    - folding would overflow float16, or more than double the rounding error. That happens where a
      calibrated layer's bias cancels a large weight on a saturated channel.

    The `gain` of a DyT that stays becomes that layer's weight. An embedding scale folds into its
    table, unless the table is tied to an output layer or read by other code, does more than look
    rows up and scale them, or would overflow float16.

    Args:
        model: It is not changed.
        example_inputs: As for `dyt.fold`.

    Returns:
        A plan that prints as a table, and iterates over rows with `name`, `into` and `reason`.
        Those are the DyTs; its `scalars` has such a row for each of these gains and scales.

    Raises:
        ValueError: The model has no DyT, is distributed or has no values, or `example_inputs` is
            needed.

    Examples:
        >>> import torch, dyt
        >>> model = torch.nn.Sequential(dyt.DyT(4), torch.nn.Linear(4, 2))
        >>> [row.into for row in dyt.plan_fold(model, {"input": torch.randn(3, 4)})]
        [('1.weight',)]
    """
    inputs = keyword_inputs(model, example_inputs)
    check_foldable(model)
    return decide(model, *observe(model, inputs))


def check_foldable(model: nn.Module) -> None:
    refuse_if_distributed(model, "fold")
    if not any(isinstance(module, DyT) for module in model.modules()):
        raise ValueError(
            f"{type(model).__name__} has no DyT to fold; use dyt.convert or dyt.calibrate first"
        )
    if name := next((name for name, p in model.named_parameters() if p.is_meta), None):
        raise ValueError(
            f"{name} is on the meta device or offloaded, and folding needs its values; load the "
            "model's weights first"
        )


def decide(model: nn.Module, findings: Findings, trials: Sequence[Trial]) -> FoldPlan:
    rules = _FoldRules(model, findings)
    rows = []
    for name, layer in model.named_modules():
        if isinstance(layer, DyT):
            reason = next(rules.obstacles(layer), None)
            weights = () if reason else (weight.name for weight, _ in findings.regions(layer))
            rows.append(FoldRow(name, tuple(dict.fromkeys(weights)), reason))
    staying = {row.name for row in rows if row.reason}
    scalars = []
    for name, module in model.named_modules():
        if name in staying and module.gain is not None:
            scalar, reason = "gain", next(gain_obstacles(model, name), None)
        elif ATTRIBUTE in children_of(module):
            scalar, reason = ATTRIBUTE, next(scale_obstacles(model, name, findings, trials), None)
        else:
            continue
        prefix = f"{name}." if name else ""
        scalars.append(FoldRow(prefix + scalar, () if reason else (f"{prefix}weight",), reason))
    return FoldPlan(tuple(rows), tuple(scalars))


class _FoldRules:
    """Yields the reasons why a DyT cannot be folded.

    Take only the first: each check assumes that the earlier ones passed.
    """

    def __init__(self, model: nn.Module, findings: Findings) -> None:
        self._model, self._findings = model, findings
        self._paths: dict[nn.Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            self._paths.setdefault(module, []).append(name)
        self._carried = {
            part.get_submodule(name)
            for part, layout in layouts_in(model).items()
            for stream in layout["streams"]
            for name in stream["norms"]
        }

    def obstacles(self, layer: DyT) -> Iterator[str]:
        findings, found = self._findings, self._findings.of(layer)
        if layer.weight is None and layer.bias is None and layer.gain is None:
            yield NOTHING_TO_MOVE
        if layer in self._carried:
            yield "its scale is carried in the stream, and its bias keeps the offset small"
        own = [parameters_of(layer).get(name, 0) for name in ("weight", "bias")]
        if type(layer).forward is not DyT.forward:
            yield "it has a forward of its own"
        if not all(p is None or (isinstance(p, nn.Parameter) and is_ordinary(p)) for p in own):
            yield "its weight or bias is parametrised, pruned or quantised"
        if _is_hooked(layer):
            yield "it has a hook, which may read its output"
        if found.obstacle:
            yield found.obstacle
        if not found.has_run:
            yield NOT_RUN
        if reader := self._weight_reader(layer, values_only=False):
            yield f"{reader} reads its weight or bias"
        if not found.products:
            yield "nothing reads its output on the example"
        for product in found.products:
            yield from self._product_obstacles(layer, product)
        holders = {findings.modules[holder] for holder in found.holders} | self._parents(layer)
        for holder in sorted(holders, key=self._paths.__getitem__):
            for name, parameter in holder.named_parameters(self._paths[holder][0]):
                if id(parameter) not in findings.operands:
                    yield f"{name} took no part in the example, and may read it on other inputs"
        yield from self._precision_obstacles(layer)

    def _precision_obstacles(self, layer: DyT) -> Iterator[str]:
        """Checks rounding and overflow in 16 bits, since the model may be cast later."""
        # The layer rounds after it adds its bias, and a folded one before.
        if (factor := max(self._findings.cancellations.get(layer, [1]))) > _HARMLESS_GROWTH:
            yield f"its bias cancels its output, so rounding errors would grow {factor:.0f}-fold"
        scale = layer.gain if layer.weight is None else layer.weight
        for region, _ in self._findings.regions(layer):
            weight = region.of(self._model.get_parameter(region.name).detach())
            largest = weight.abs().transpose(0, 1).flatten(1).amax(dim=1).float()
            if scale is not None and (largest * scale.flatten().to(largest)).half().isinf().any():
                yield f"{region.name} would overflow in float16"

    def _parents(self, module: nn.Module) -> set[nn.Module]:
        return {owner(self._model, path) for path in self._paths[module]}

    def _weight_reader(self, module: nn.Module, *, values_only: bool) -> str | None:
        found = (
            weight_reader(self._model, n, values_only=values_only) for n in self._paths[module]
        )
        return next(filter(None, found), None)

    def _product_obstacles(self, layer: DyT, product: Product) -> Iterator[str]:
        findings = self._findings
        if reason := findings.readers.obstacle_to(product, self._obstacle_in_owner):
            yield reason
        biases = () if layer.bias is None else product.biases or ()
        for name in (findings.parameters[r.parameter] for r in (*product.weights, *biases)):
            module = owner(self._model, name)
            is_caller = module is findings.modules[product.caller]
            if is_caller and (reader := self._weight_reader(module, values_only=True)):
                yield f"{reader} may also read {name}"

    def _obstacle_in_owner(self, parameter: int) -> str | None:
        name = self._findings.parameters[parameter]
        module = owner(self._model, name)
        if len(self._parents(module)) > 1:
            return f"{name} belongs to a layer that several modules share"
        if any(part == "base_layer" or part.startswith("lora_") for part in name.split(".")):
            return f"{name} belongs to an adapter; merge that first"
        if _is_hooked(module) or comes_from(module, "torch", "ScriptModule"):
            return f"the module of {name} has a hook, or is scripted"
        return None


def owner(model: nn.Module, name: str) -> nn.Module:
    """The module that holds the named parameter or module."""
    return model.get_submodule(name.rpartition(".")[0])


def _is_hooked(module: nn.Module) -> bool:
    is_hooked = bool(forward_hooks_of(module) or forward_pre_hooks_of(module))
    return is_hooked or "forward" in vars(module)
