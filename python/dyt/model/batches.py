"""The user's batches and example inputs: their checks, device, rows and greatest length."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dyt.common.torch_internals import uncompiled

Batch = Mapping[str, Any]
Example = Batch | tuple[Any, ...] | Tensor  # the forms of `example_inputs`
# A norm, and how often it has run before in this forward pass.
Call = tuple[nn.Module, int]

_BATCH_FIRST = {
    *("input_ids", "attention_mask", "token_type_ids", "pixel_values", "input_values"),
    *("decoder_input_ids", "decoder_attention_mask"),
}


def check_model(model: object, name: str = "model") -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, but is {type(model).__name__}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError(f"{name} has parameters on the meta device; load its weights first")


def checked(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, of which there must be at least one."""
    expected = "batches must be an iterable of dicts of keyword arguments, such as [{'x': tensor}]"
    if isinstance(batches, (Mapping, Tensor, str)) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(f"{expected}, but is {type(batches).__name__}")
    empty = True
    for batch in batches:
        if not isinstance(batch, Mapping):
            raise TypeError(f"{expected}, but it gave {type(batch).__name__}")
        empty = False
        yield batch
    if empty:
        raise ValueError("batches is empty; pass at least one batch")


def keyword_inputs(model: object, example: Example | None) -> Mapping[str, Any] | None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if example is None or isinstance(example, Mapping):
        return example
    if not isinstance(example, (Tensor, tuple)):
        raise TypeError(
            "example_inputs must be a tensor, a tuple of arguments or a dict of keyword arguments "
            f"for the model, got {type(example).__name__}"
        )
    values = (example,) if isinstance(example, Tensor) else example
    parameters = inspect.signature(_unwrapped(model).forward).parameters.values()
    names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    if len(values) > len(names):
        raise TypeError(
            f"example_inputs has {len(values)} arguments, but the model's forward names only "
            f"{names}; pass a dict of keyword arguments"
        )
    return dict(zip(names, values, strict=False))


def required_inputs(model: object, example: Example) -> Mapping[str, Any]:
    if (inputs := keyword_inputs(model, example)) is None:
        raise TypeError("example_inputs must be a tensor, a tuple or a dict, but is None")
    return inputs


def _unwrapped(model: nn.Module) -> nn.Module:
    """These wrappers pass on whatever they are given."""
    is_parallel = isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    inner = model.get_submodule("module") if is_parallel else uncompiled(model)
    return model if inner is model else _unwrapped(inner)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def sent_to(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """The batch, with its tensors on the model's device."""
    device = device_of(model)
    return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()}


def few_examples(batch: Batch, places: Tensor) -> Batch:
    """A cheaper batch, if examples are known to be the first axis; else the batch itself."""
    sizes = {len(x) if isinstance(x, Tensor) and x.dim() > 1 else 0 for x in batch.values()}
    if batch.keys() <= _BATCH_FIRST and len(sizes) == 1 and min(sizes) > len(places):
        return {key: x[places.to(x.device)] for key, x in batch.items()}
    return batch


def token_rows(x: Tensor, shape: tuple[int, ...], channels_first: bool) -> Tensor:
    """A norm's input or output, with its normalised axes made into one last axis."""
    if channels_first:
        return x.flatten(1, len(shape)).movedim(1, -1)
    return x.flatten(-len(shape))


def position_limit(model: nn.Module, half: Literal["encoder", "decoder"] = "encoder") -> int:
    """0 if the model states no limit. Each half of an encoder-decoder may have its own."""
    config = getattr(model, "config", None)
    if half in getattr(config, "sub_configs", ()) and hasattr(model, half):
        return position_limit(getattr(model, half), half)
    own = getattr(config, "max_target_positions", None) if half == "decoder" else None
    positions = own or getattr(config, "max_position_embeddings", None) or 0
    # RoBERTa and its kin count positions from after their padding index.
    embeddings = getattr(getattr(model, "base_model", model), "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return max(positions - (0 if padding is None else padding + 1), 0)
