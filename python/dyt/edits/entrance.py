"""Puts the start of a residual stream into its carried form: its basis, and each token's offset."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.torch_internals import PARAMETERS, is_exporting

BASIS, TABLE = "dyt_basis", "table"
# A table's row in the basis: this many of its first channels, its term of sigma squared, and 1.
CHECKED = 2
_TOLERANCE = 2**-6  # of those channels, which may have been rounded to bfloat16 a few times
_LEAST_RATIO = 0.7  # Below 1 the DyT's steepest slope is too flat for the token, by this factor.


class StreamEntrance:
    """A pre-hook of the stream's first block. With none, or if post-norm, of its first DyT.

    A token's sigma is looked up, as one number for each table, if the input is seen to be the sum
    of the rows that were converted. Any other input is measured: a patch, `inputs_embeds`, or the
    row of a new token.
    """

    def __init__(
        self, first: nn.Module, is_centred: bool, eps: float, tables: Sequence[nn.Module]
    ) -> None:
        self.first, self.is_centred, self.eps, self.tables = first, is_centred, eps, list(tables)
        self.lookups: dict[int, tuple[Tensor, bool]] = {}  # and whether each was being traced
        self.are_tables_trusted = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lookups": {}}  # They would tell of the last text.

    def forget(self, *_: object) -> None:
        """The model's pre-hook. Rows that were looked up outside it may have been changed since."""
        self.lookups = {}

    def look_up(self, table: nn.Module, args: Any, kwargs: Any, _: object) -> None:
        """A table's forward hook. It runs the table once more, on the rows in the basis."""
        if table not in self.tables:
            return
        number = self.tables.index(table)
        rows = getattr(getattr(self.first, BASIS), f"{TABLE}{number}")
        if len(rows) != len(table.weight):  # type: ignore[arg-type]
            if not _is_traced():  # It matches no input.
                self.lookups[number] = torch.full_like(rows[0], torch.nan), False
        elif self.lookups.get(number, (None, False))[1]:  # as GPT-2 does for token types
            self.lookups[len(self.tables)] = self.lookups[number]  # One too many, so it measures.
        elif type(table) is nn.Embedding:
            indices = args[0] if args else kwargs["input"]
            self.lookups[number] = nn.functional.embedding(indices, rows), _is_traced()
        elif not torch.compiler.is_dynamo_compiling():  # Its arguments may not be its indices.
            twin: Any = copy.copy(table)
            vars(twin)[PARAMETERS], twin.max_norm = {"weight": rows}, None
            self.lookups[number] = type(table).forward(twin, *args, **kwargs), _is_traced()

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # At a DyT, only a write to x reaches the residual connection too.
        if module is self.first and hasattr(getattr(module, BASIS), "encode"):
            return with_first_argument(lambda x: x.copy_(self._enter(x)), args, kwargs)
        return with_first_argument(self._enter, args, kwargs)

    def _enter(self, x: Tensor) -> Tensor:
        basis = getattr(self.first, BASIS)
        alpha, gain, shift = basis.aim.to(torch.promote_types(x.dtype, torch.float32))
        offset = offset_for(self._ratios(x, alpha * gain), alpha, shift)
        signal = nn.functional.linear(x, basis.encode) if hasattr(basis, "encode") else x
        return (signal + offset).to(x.dtype)

    def _ratios(self, x: Tensor, slope: Tensor) -> Tensor:
        """Each token's sigma, times the DyT's steepest slope."""

        def measured() -> Tensor:
            wide = x.to(slope.dtype)
            centred = wide - wide.mean(dim=-1, keepdim=True) if self.is_centred else wide
            return slope * sigma_of(centred, self.eps)

        lookups, self.lookups, is_traced = self.lookups, {}, _is_traced()
        found = [rows.to(slope.dtype) for rows, traced in lookups.values() if traced == is_traced]
        is_whole = len(found) == len(self.tables) and all(_broadcasts(rows, x) for rows in found)
        if not (found and is_whole and self.are_tables_trusted):
            return measured()
        # A table may multiply its rows by a constant, which the column of ones shows.
        first, *others = (rows[..., :-1] / rows[..., -1:] for rows in found)
        total = sum(others, first)
        ratios = total[..., CHECKED:].clamp(min=0).sqrt()
        if is_traced:  # A trace cannot compare values.
            return ratios
        size = sum((rows[..., :CHECKED].abs() for rows in others), first[..., :CHECKED].abs())
        is_same = (x[..., :CHECKED] - total[..., :CHECKED]).abs() <= _TOLERANCE * size
        if not torch.compiler.is_compiling() and torch.equal(is_same, torch.ones_like(is_same)):
            return ratios
        is_known, sigmas = is_same.all(dim=-1, keepdim=True), measured()
        if not torch.compiler.is_compiling() and (~is_known & (sigmas < _LEAST_RATIO)).any():
            raise RuntimeError(
                "a new or edited token's row is far smaller than any that this model's carried "
                "scale was fitted on, as a mean of rows often is. Give it the size of the other "
                "rows; or call dyt.restore_norms(model), and convert again"
            )
        return ratios.where(is_known, sigmas)

    def are_tables_intact(self) -> bool:
        """Whether no row was edited since the conversion, which a trace cannot check as it runs.

        If one was, an export turns `are_tables_trusted` off. Its eager calls then measure too, and
        so agree with the trace: with several tables, a lookup is only close to the measured sigma.
        """
        for number, table in enumerate(self.tables):
            stored = getattr(getattr(self.first, BASIS), f"{TABLE}{number}")[:, :CHECKED].float()
            rows = table.get_parameter("weight")[:, :CHECKED].float()
            if len(rows) == len(stored):
                factor = (stored / rows).nanmedian()
                if not torch.allclose(factor * rows, stored, _TOLERANCE, 1e-6):
                    return False
        return True


def with_first_argument(
    change: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """What a pre-hook returns to change a module's first argument, positional or not."""
    if args:
        return (change(args[0]), *args[1:]), kwargs
    name = next(iter(kwargs))
    return args, kwargs | {name: change(kwargs[name])}


def _is_traced() -> bool:
    """For a file, which is not checked again. torch.compile's graph has the check in it."""
    return is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call, unused-ignore]


def _broadcasts(rows: Tensor, x: Tensor) -> bool:
    sizes = zip(rows.shape[-2::-1], x.shape[-2::-1], strict=False)
    return rows.dim() <= x.dim() and all(ours == theirs or ours == 1 for ours, theirs in sizes)


def sigma_of(centred: Tensor, eps: float) -> Tensor:
    return (centred.square().mean(dim=-1, keepdim=True) + eps).sqrt()


def offset_for(ratio: Tensor, alpha: Tensor, shift: Tensor) -> Tensor:
    """What takes a token to where a DyT's slope is its steepest over `ratio`. See carrier.h."""
    ratio = ratio.clamp(min=1.04)
    # acosh(sqrt(ratio)), in operators that every runtime has
    return ((ratio.sqrt() + (ratio - 1).sqrt()).log() - shift) / alpha
