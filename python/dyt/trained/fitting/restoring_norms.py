"""dyt.restore_norms: takes a model with a carried scale back to its norms and its basis."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.modes import ignoring_default_device
from dyt.common.tensors import Model
from dyt.edits import carried, carrier_guard
from dyt.edits.carried import StreamLayout, Weights, matrix_of, transform
from dyt.edits.entrance import BASIS
from dyt.hub.updating import replace_norms, update_records
from dyt.model.batches import check_model
from dyt.model.norms import find_norms
from dyt.model.snapshot import all_or_nothing

# In version 3, a neuron that was taken over writes the offset alone, so less than this share of it
# is left after decoding.
_ONLY_OFFSET = 1e-3


@ignoring_default_device()
def restore_norms(model: Model) -> Model:
    """Puts the norms back into a model that `dyt.calibrate` converted with `method="carrier"`.

    The result is an ordinary model again, which you can fine-tune, give adapters, and convert once
    more. It computes about what the original did, but its weights are not the original's: they keep
    what the conversion refitted, and in a pre-norm model each norm's weight and bias stay in the
    layers that read it.

    Args:
        model: It is changed in place. It may have been saved and loaded since the conversion.

    Returns:
        The model.

    Raises:
        ValueError: The model has no carried scale.

    Examples:
        >>> import torch, dyt
        >>> block = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)
        >>> model = torch.nn.TransformerEncoder(block, 2, torch.nn.LayerNorm(32), False)
        >>> model = dyt.calibrate(model, [{"src": torch.randn(16, 32, 32)}], method="carrier")
        >>> type(dyt.restore_norms(model).norm).__name__
        'LayerNorm'
    """
    check_model(model)
    layouts = carried.layouts_in(model)
    if not layouts:
        raise ValueError(
            'restore_norms takes the model that dyt.calibrate converted with method="carrier", '
            f"but this {type(model).__name__} has no carried scale, or is only a part of one"
        )
    with all_or_nothing(model), torch.no_grad():
        for part, layout in layouts.items():
            carrier_guard.unguard(part)
            norms: dict[str, nn.Module] = {}
            for stream in layout["streams"]:
                carried.resize_blocks(part, stream, -1)
                restore = _restore_post_norm if stream.get("form") == "post_norm" else _restore
                norms |= restore(part, stream)
            replace_norms(part, norms)
        update_records(model)
    return model


def _restore(model: nn.Module, stream: StreamLayout) -> dict[str, nn.Module]:
    basis: Any = model.get_submodule(f"{stream['norms'][0]}.{BASIS}")
    encode = basis.encode.double()
    if "form" in stream:  # Rounding may have let some of the offset's direction in.
        centring = torch.eye(len(encode)).to(encode) - 1 / len(encode)
        decode = torch.linalg.pinv(centring @ encode, rtol=1e-9) @ centring
    else:
        decode = basis.decode.double()
    for weights in stream["writers"]:
        columns = matrix_of(model, weights).T
        before = columns.norm(dim=1)
        transform(columns, decode.T, out=columns)
        if weights["bias"]:
            bias = model.get_parameter(weights["bias"])[None]
            transform(bias, decode.T, out=bias)
        for feeder in () if "form" in stream else stream["gates"].get(weights["weight"], ()):
            spare = (columns @ encode.T.to(columns)).norm(dim=1) < _ONLY_OFFSET * before
            matrix_of(model, feeder)[spare] = 0
            model.get_parameter(str(feeder["bias"]))[spare] = 0
    last = stream["norms"][-1]
    if "form" in stream:
        readers = iter(stream["readers"])
        for name, (_, count) in zip(stream["norms"], stream["counts"], strict=True):
            own = list(itertools.islice(readers, count))
            if name == last and stream["has_exit"]:
                path = f"{last}.{carried.EXIT}"
                own = [{"weight": f"{path}.weight", "transposed": False, "bias": f"{path}.bias"}]
            gains = model.get_parameter(f"{name}.weight").double()
            _read_without(model, own, gains / gains[0], _at_rest(model.get_submodule(name)))
    for weights in stream["readers"]:
        transform(matrix_of(model, weights), encode, out=matrix_of(model, weights))

    ones = basis.encode.new_ones(len(encode))
    norms = {
        name: _with_values(norm, ones, 0 * ones)
        for name, norm in zip(stream["norms"], basis.norms, strict=True)
    }
    for name in stream["kept"]:
        delattr(model.get_submodule(name), carried.AIM)
    if not stream["has_exit"]:
        return norms
    layer: Any = model.get_submodule(f"{last}.{carried.EXIT}")
    weight = (layer.weight * decode).sum(dim=1) / decode.square().sum(dim=1)
    norms[last] = _with_values(basis.norms[-1], weight.to(ones), layer.bias)
    return norms


def _restore_post_norm(model: nn.Module, stream: StreamLayout) -> dict[str, nn.Module]:
    """With no offset, a DyT gave its norm's output times the next stage's scales, plus a bias."""
    basis: Any = model.get_submodule(f"{stream['norms'][0]}.{BASIS}")
    writers, readers = iter(stream["writers"]), iter(stream["readers"])
    scales = basis.scales.double()

    for stage, name in enumerate(stream["norms"][:-1]):
        scale = scales[stage + 1]
        constant = _at_rest(model.get_submodule(name)) - scale * basis.biases[stage]
        _read_without(model, itertools.islice(readers, stream["counts"][stage][1]), scale, constant)
        decode = torch.diag(1 / scale) - torch.outer(1 / scale, 1 / scale) / (1 / scale).sum()
        for weights in itertools.islice(writers, stream["counts"][stage + 1][0]):
            bias = model.get_parameter(str(weights["bias"]))
            bias.copy_(decode @ (bias + constant))
            transform(matrix_of(model, weights).T, decode.T, out=matrix_of(model, weights).T)
            constant = 0 * constant
    affines = zip(stream["norms"], basis.norms, basis.weights, basis.biases, strict=True)
    return {name: _with_values(norm, weight, bias) for name, norm, weight, bias in affines}


def _at_rest(layer: Any) -> Tensor:
    """What a DyT gives for an input of zeros."""
    shift = 0 if layer.shift is None else layer.shift.double().tanh()
    return layer.bias.double() + layer.weight * shift  # type: ignore[no-any-return]


def _read_without(
    model: nn.Module, readers: Iterable[Weights], scale: Tensor, constant: Tensor
) -> None:
    """They were given scale * x + constant, and from now on will be given x."""
    for weights in readers:
        model.get_parameter(str(weights["bias"])).add_(
            matrix_of(model, weights).double() @ constant
        )
        matrix_of(model, weights).mul_(scale)


def _with_values(original: nn.Module, weight: Tensor, bias: Tensor) -> nn.Module:
    """A copy of the norm. In a model that was loaded, the original has no values."""
    hooks = {id(table): type(table)() for table in carrier_guard.hook_tables(original)}
    module = copy.deepcopy(original, hooks).to_empty(device=weight.device).to(weight.dtype).eval()
    for parameter in module.parameters():
        parameter.fill_(1)
    (norm,) = find_norms(nn.Sequential(module))
    for name, own in norm.parameter_names.items():  # Some norms add 1 to their weight.
        wanted = weight if name == "weight" else bias
        module.get_parameter(own).add_(wanted - getattr(norm, name))
    return module
