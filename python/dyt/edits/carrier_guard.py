"""Raises an error at each use that would silently ruin a model whose streams carry a scale.

Between a stream's entrance and its exit, the offset is many times the signal, in a basis of its
own. So dropout, an optimizer's step, and any weights that were made for the original destroy it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dyt.common.dtypes import HALF_DTYPES
from dyt.common.hooks import EDIT_HOOKS
from dyt.common.modes import overriding
from dyt.common.torch_internals import (
    children_of,
    forward_hooks_of,
    forward_pre_hooks_of,
    load_pre_hooks_of,
    on_each_assignment,
    parameters_of,
)
from dyt.edits.carried import EXIT, LAYOUT, Entrance, KeptNorm, Layout, leave
from dyt.edits.entrance import BASIS, StreamEntrance

GUARD = "dyt_guard"
_PLACE = "_dyt_carried"
# A stream of version 3 has its offsets in its lookup tables.
_NOT_FROM_TABLES = ("inputs_embeds", "decoder_inputs_embeds")
_RESIZE = "resize_token_embeddings"
INTERMEDIATES = ("forward_intermediates", "get_intermediate_layers")  # timm's
_STATES = "the states between its blocks are not in the original's basis"


def refuse(what: str, remedy: str = "do that") -> NoReturn:
    raise RuntimeError(
        f'{what}: this model was converted with method="carrier", which keeps each token\'s scale '
        f"in a residual stream with a basis of its own. Call dyt.restore_norms(model), {remedy}, "
        'and call dyt.calibrate again; or convert with method="curve", which has no such limit'
    )


class Guard(nn.Module):
    """A submodule of the first layer that a cast reaches, so that none has changed if it raises."""

    # As older pickles have them.
    has_tables = True  # that hold offsets, as in version 3
    depth: int | None = None

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.is_distilling = self.has_token_types = False
        self.training = False
        # Each rewritten module's path, and the shape of its weight; each list of blocks' length.
        self.shapes: dict[str, torch.Size | None] = {}
        self.lengths: dict[str, int] = {}
        self.heads: list[str] = []  # other modules to which a lookup table could be tied

    def extra_repr(self) -> str:
        return f"narrowest={self.dtype}"

    def check_dtype(self, dtype: torch.dtype, what: str) -> None:
        if dtype.is_floating_point and torch.finfo(dtype).eps > torch.finfo(self.dtype).eps:
            raise RuntimeError(
                f"{what} would ruin this model, whose carried scale needs the precision of "
                f"{self.dtype}. What this release converts runs in 16 bits too"
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Guard:
        dtype = fn(torch.zeros(1, dtype=self.dtype, device="cpu")).dtype
        self.check_dtype(dtype, f"a cast to {dtype}")
        return self

    def check_model(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """The model's pre-hook. It finds the edits that no other hook reports."""
        for name in _NOT_FROM_TABLES if self.has_tables else ():
            if kwargs.get(name) is not None:
                refuse(f"{name} needs the original's basis", "use it")
        # GPT-2 looks these up in its table of tokens, and so would add a token's offset twice.
        has_types = kwargs.get("token_type_ids") is not None
        if has_types and self.has_tables and not self.has_token_types:
            refuse("token_type_ids was not part of the conversion", "use it")
        check_arguments(model, args, kwargs)
        if self.depth not in (None, _depth_of(model)):
            refuse("the config has another number of blocks", "change the blocks")
        if torch.compiler.is_compiling():
            return
        for path, length in self.lengths.items():
            if (blocks := _at(model, path)) is None or len(children_of(blocks)) != length:
                refuse(f"blocks were added to {path} or taken out", "change the blocks")
        weights = set()
        for path, shape in self.shapes.items():
            module = _at(model, path)
            if module is None or vars(module).get(_PLACE) != path:
                refuse(f"{path} was replaced", "replace it")
            if shape is not None:
                weight = parameters_of(module).get("weight")
                is_plain = type(weight) in (nn.Parameter, Tensor)
                if weight is None or not is_plain or weight.shape != shape or id(weight) in weights:
                    refuse(f"the weight of {path} was tied, resized, quantised or wrapped")
                weights.add(id(weight))
        for path in self.heads:
            if id(getattr(_at(model, path), "weight", None)) in weights:
                refuse(f"the weight of {path} was tied to a lookup table", "tie it")

    def check_state(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """The pre-hook of load_state_dict. Weights that come without a basis are the original's."""
        has_basis = any(key.startswith(prefix) and BASIS in key for key in state)
        if not has_basis and any(f"{prefix}{path}.weight" in state for path in self.shapes):
            refuse("the state dict has no carried scale", "load it into the original")
        for path in self.shapes:
            if (weight := state.get(f"{prefix}{path}.".removeprefix(".") + "weight")) is not None:
                self.check_dtype(weight.dtype, f"weights in {weight.dtype}")

    def check_stream(self, layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        """The forward hook of a stream's first and last DyT."""
        if layer.training:
            refuse("it is in training mode (to run it, call model.eval())", "train")
        self.check_dtype(output.dtype, f"running in {output.dtype}")
        device = output.device.type
        if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
            self.check_dtype(torch.get_autocast_dtype(device), "autocast")
        if torch.compiler.is_compiling():
            return
        if device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            self.check_dtype(torch.float16, "TF32, which has the precision of float16,")
        if output.requires_grad and not self.is_distilling:
            output.register_hook(_refuse_backward)


_OURS = (Entrance, StreamEntrance, KeptNorm, Guard)


def check_arguments(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """The pre-hook of the model and of its first block, since a call of `forward` skips hooks."""
    if wants_hidden_states(module, kwargs):
        refuse(f"output_hidden_states is set, but {_STATES}", "use it")


def wants_hidden_states(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    by_config = getattr(getattr(module, "config", None), "output_hidden_states", False)
    return bool(kwargs.get("output_hidden_states", by_config))


def _depth_of(model: nn.Module) -> int | None:
    return getattr(getattr(model, "config", None), "num_hidden_layers", None)


def _at(module: Any, path: str) -> nn.Module | None:
    """As get_submodule, several times faster."""
    for name in path.split(".") if path else ():
        module = None if module is None else children_of(module).get(name)
    return module  # type: ignore[no-any-return]


def _refuse_backward(_: Tensor) -> None:
    refuse("an optimizer's step would disturb the scale, so backward is off", "train")


def _refuse_resizing(*_: Any, **__: Any) -> None:
    refuse("a new token's row would lack its offset", "resize the table")


def _refuse_intermediates(*_: Any, **__: Any) -> None:
    refuse(_STATES, "read them")


def guard(model: nn.Module, layout: Layout) -> None:
    """Marks the model as converted, and puts it in eval mode."""
    EDIT_HOOKS.install()
    watcher = Guard(getattr(torch, layout["dtype"]))
    watcher.depth = _depth_of(model)
    watcher.has_tables = any("form" not in s and s["entrance"] is None for s in layout["streams"])
    for stream in layout["streams"]:
        if stream["entrance"]:
            block = model.get_submodule(stream["entrance"])
            block.register_forward_pre_hook(check_arguments, with_kwargs=True)
        weight = model.get_parameter(stream["writers"][-1]["weight"]).detach()
        for dtype in (weight.dtype, *HALF_DTYPES):  # A file may have rounded them.
            if dtype == weight.dtype or (not weight.is_meta and weight.to(dtype).eq(weight).all()):
                watcher.check_dtype(dtype, f"loading it in {dtype}")
        for layer in map(model.get_submodule, (stream["norms"][0], stream["norms"][-1])):
            layer.register_forward_hook(watcher.check_stream)
        watcher.shapes |= dict.fromkeys([*stream["norms"], *stream["kept"]])
        if stream["has_exit"]:  # It reads the offset too.
            path = f"{stream['norms'][-1]}.{EXIT}"
            watcher.shapes[path] = model.get_parameter(f"{path}.weight").shape
        for weights in (*stream["readers"], *stream["writers"]):
            path, _, name = weights["weight"].rpartition(".")
            shape = model.get_parameter(weights["weight"]).shape
            watcher.shapes[path] = shape if name == "weight" else None
    watcher.has_token_types = any("type" in path for path in watcher.shapes)
    tables = {
        watcher.shapes[path]
        for path, module in model.named_modules()
        if path in watcher.shapes and isinstance(module, nn.Embedding)
    }
    for path, module in model.named_modules():
        if path in watcher.shapes:
            vars(module)[_PLACE] = path
        elif isinstance(module, nn.Linear) and module.weight.shape in tables:
            watcher.heads.append(path)
        elif isinstance(module, (nn.ModuleList, nn.Sequential)) and any(
            inner.startswith(f"{path}.") for inner in watcher.shapes
        ):
            watcher.lengths[path] = len(module)
        if hasattr(module, _RESIZE) and watcher.has_tables:
            vars(module)[_RESIZE] = _refuse_resizing
    for name in filter(lambda name: hasattr(model, name), INTERMEDIATES):
        vars(model)[name] = _refuse_intermediates
    next(_in_order_of_casting(model)).add_module(GUARD, watcher)
    model.register_forward_pre_hook(watcher.check_model, with_kwargs=True)
    model.register_load_state_dict_pre_hook(watcher.check_state)
    vars(model)[LAYOUT] = layout
    model.eval()


def _in_order_of_casting(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _in_order_of_casting(child)
    if any(p is not None for p in parameters_of(module).values()):
        yield module


def unguard(model: nn.Module) -> None:
    """Takes out all that `guard` put in, and the hooks of `carried.attach`."""
    for module in list(model.modules()):
        children_of(module).pop(GUARD, None)
        for name in (_PLACE, _RESIZE, LAYOUT, *INTERMEDIATES):
            vars(module).pop(name, None)
        for table in hook_tables(module):
            for key, hook in list(table.items()):
                hook = getattr(hook, "hook", hook)  # load_state_dict wraps its hooks
                if hook in (leave, check_arguments) or isinstance(
                    getattr(hook, "__self__", hook), _OURS
                ):
                    del table[key]


def hook_tables(module: nn.Module) -> list[Any]:
    return [forward_pre_hooks_of(module), forward_hooks_of(module), load_pre_hooks_of(module)]


def allowing_backward(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    return overriding("is_distilling", {m: True for m in model.modules() if isinstance(m, Guard)})


def _on_assignment(owner: nn.Module, name: str, new: nn.Module | None) -> None:
    """Runs before any module gets a submodule. Only this sees an adapter that is merged at once."""
    old = children_of(owner).get(name)
    path = None if old is None else vars(old).get(_PLACE)
    # DataParallel's replicas have the mark.
    if path is not None and (new is None or vars(new).get(_PLACE) != path):
        refuse(f"{path} cannot be replaced, or get an adapter")


EDIT_HOOKS.add(on_each_assignment, _on_assignment)
