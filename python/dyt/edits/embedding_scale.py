"""The learned scalar by which a language model's embeddings are multiplied on their way in.

It is a hook on the lookup. Scaling the table would scale tied logits too, and a wrapper would
rename the table and break the tie. scaled_tables.py keeps it there when the table is replaced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dyt._core import recipe
from dyt.common.hooks import EDIT_HOOKS
from dyt.common.tensors import storage_of
from dyt.common.torch_internals import children_of, forward_hooks_of

ATTRIBUTE = "dyt_scale"
KEY = f"{ATTRIBUTE}.scale"
_SAMPLED_ROWS = 1024


class EmbeddingScale(nn.Module):
    """Multiplies by the parameter `scale`.

    With `init_scale=None` it holds 0 until the first forward pass, which replaces a 0 with the
    recipe's value for the token table as it is then. So a checkpoint wins, however it is loaded.
    """

    is_pending = False
    tokens: list[nn.Module] | None = None  # in a list, so that the table is no submodule
    _shards: tuple[Tensor, ...] = ()

    def __init__(self, init_scale: float | None, like: Tensor) -> None:
        super().__init__()
        EDIT_HOOKS.install()
        self.init_scale = init_scale
        dtype = like.dtype if like.is_floating_point() else None
        # FSDP2 rejects a 0-dim parameter.
        self.scale = nn.Parameter(torch.empty(1, device=like.device, dtype=dtype))
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        EDIT_HOOKS.install()
        super().__setstate__(state)

    def reset_parameters(self) -> None:
        self.is_pending = self.init_scale is None
        with torch.no_grad():
            self.scale.fill_(self.init_scale or 0.0)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_pending and not self.scale.is_meta:
            self.settle()
        return x * self.scale.to(x.dtype)

    def settle(self) -> None:
        """Gives a scale that is still 0 its starting value."""
        assert self.tokens is not None
        with torch.no_grad():
            table: Any = self.tokens[0].weight
            if not table.is_meta:  # as an offloaded one is
                whole = table.full_tensor() if _is_sharded(table) else table
                start = torch.ops.dyt.embedding_scale_start(whole)
                for values in (self.scale, *self._shards):
                    local = values.to_local() if _is_sharded(values) else values  # type: ignore[attr-defined]
                    local.copy_(torch.where(local == 0, start, local))
        self.is_pending = False

    def extra_repr(self) -> str:
        return "" if self.init_scale is None else f"init_scale={self.init_scale:g}"

    def __setattr__(self, name: str, value: Any) -> None:
        # During a forward pass FSDP2 shows a gathered copy, which it then throws away.
        if name == "scale" and self.tokens is not None and _is_sharded(value):
            self._shards = (value,)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> EmbeddingScale:
        # No model's own initialiser knows this module, so it must survive `to_empty` by itself.
        was_meta = self.scale.is_meta
        super()._apply(fn, recurse)
        if was_meta and not self.scale.is_meta:
            self.reset_parameters()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        earlier = [storage_of(value) for key, value in destination.items() if key.endswith(KEY)]
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A table may be registered twice, and save_pretrained refuses ties that it does not know.
        if not keep_vars and any(storage is storage_of(self.scale) for storage in earlier):
            destination[f"{prefix}scale"] = self.scale.detach().clone()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        given = state_dict.get(f"{prefix}scale")
        if isinstance(given, Tensor) and not (given.is_meta or _is_sharded(given)):
            if not given.any() and self.init_scale is not None:  # saved before its first pass
                given = state_dict[f"{prefix}scale"] = torch.full_like(given, self.init_scale)
            self.is_pending = self.init_scale is None and not given.any()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def settle_scales(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, EmbeddingScale) and module.is_pending:
            module.settle()


def _is_sharded(values: object) -> bool:
    return hasattr(values, "to_local")


def sampled_rms(table: Tensor) -> float:
    sample = table[:: max(len(table) // _SAMPLED_ROWS, 1)].float()
    return float(sample.square().mean().sqrt().nan_to_num(0, 0))


def _start(table: Tensor) -> Tensor:
    stream = recipe.Stream(table.shape[-1], 0, True, sampled_rms(table))
    return table.new_tensor(recipe.stream_scale("auto", stream), dtype=torch.float32)


@functools.cache  # which keeps the operator alive
def _define_operator() -> object:
    """An operator, so that a first forward pass under torch.compile needs no graph break."""
    operator = torch.library.custom_op("dyt::embedding_scale_start", _start, mutates_args=())
    operator.register_fake(lambda table: table.new_empty((), dtype=torch.float32))
    return operator


EDIT_HOOKS.add(_define_operator)


class ScaleHook:
    """The table's forward hook. It holds the scale, since quantisation copies hooks alone."""

    def __init__(self, scale: nn.Module, is_borrowed: bool = False) -> None:
        self.scale = scale
        self.is_borrowed = is_borrowed  # Another table has the scale as its submodule.

    def __call__(self, table: nn.Module, args: Any, output: Tensor) -> Any:
        # A replica of DataParallel has the original's hook, and a scale of its own.
        scale: Any = children_of(table).get(ATTRIBUTE, self.scale)
        return scale(output)


def hook_of(table: nn.Module) -> ScaleHook | None:
    hooks = forward_hooks_of(table)
    for key, hook in hooks.items():
        if hook is _scale_output and ATTRIBUTE in children_of(table):
            hook = hooks[key] = ScaleHook(table.get_submodule(ATTRIBUTE))
        if isinstance(hook, ScaleHook):
            return hook
    return None


def _scale_output(table: nn.Module, args: Any, output: Tensor) -> Any:
    """The hook that pickles of the first release name."""
    if ATTRIBUTE not in children_of(table):
        raise RuntimeError(
            "this model was pickled by an earlier dyt, and quantising its table dropped the "
            "embedding scale; load its state dict into a newly converted model, and quantise that"
        )
    return getattr(table, ATTRIBUTE)(output)
