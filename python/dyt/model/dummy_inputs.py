"""Makes up small example inputs for models of transformers, timm and torch.nn.

They are guesses from argument names, configs and first layers. The caller tries them in turn.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.tensors import tensors_in

Inputs = dict[str, Any]
Attempt = tuple[Callable[..., object], Inputs]
Shape = tuple[int, ...]

_SIDE = 4  # of a grid of patches
_TOKENS = _SIDE * _SIDE
_TORCH_TRANSFORMERS = (
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SEQUENCES = ("hidden_states", "inputs_embeds", "query_embeds", "inputs", "past_values")
# Integer arguments that describe a signal of _TOKENS patches, by the end of their name.
_INTEGER_ARGUMENTS: dict[str, list[Any]] = {
    "grid_thw": [[1, _SIDE, _SIDE]],
    "spatial_shapes": [[_SIDE, _SIDE]],
    "merge_sizes": [1],
    "cu_seqlens": [0, _TOKENS],
    "bbox": [[[0] * 4] * _TOKENS],
}


def comes_from(module: nn.Module, package: str, class_name: str | None = None) -> bool:
    """`isinstance`, for a package that may not be installed."""
    return any(
        base.__module__.partition(".")[0] == package and class_name in (None, base.__name__)
        for base in type(module).__mro__
    )


def is_library_model(module: nn.Module) -> bool:
    return (
        comes_from(module, "transformers", "PreTrainedModel")
        or (comes_from(module, "timm") and hasattr(module, "forward_features"))
        or isinstance(module, _TORCH_TRANSFORMERS)
    )


def argument_names(function: Callable[..., object]) -> list[str]:
    return list(inspect.signature(function).parameters)


def for_model(model: nn.Module) -> Iterator[Iterator[Attempt]]:
    """Yields the inputs to try for `forward`, then for each method like `get_image_features`.

    Those that reach most of the model come first.
    """
    names = argument_names(model.forward)
    if isinstance(model, _TORCH_TRANSFORMERS):
        width = next(m.embed_dim for m in model.modules() if isinstance(m, nn.MultiheadAttention))
        names = [name for name in names if name in ("src", "tgt", "memory")]
        yield iter([(model, {name: _random_input(model, (_SIDE, _SIDE, width)) for name in names})])
    elif not comes_from(model, "transformers", "PreTrainedModel"):
        yield ((model, {names[0]: _random_input(model, shape)}) for shape in _timm_shapes(model))
    else:
        yield ((model, inputs) for inputs in _for_transformers(model, model.forward))
        # A multimodal model wants a placeholder token for each patch, but these methods do not.
        for method in ("get_image_features", "get_audio_features"):
            if function := getattr(model, method, None):
                yield zip(itertools.repeat(function), _for_transformers(model, function))


def for_block(block: nn.Module) -> Iterator[Attempt]:
    """Yields the inputs to try for one residual block on its own.

    The block runs twice, so that a norm at its end is seen to feed the next.
    """
    names = argument_names(block.forward)
    vectors = (len(p) for p in block.parameters() if p.ndim == 1)
    widths = dict.fromkeys([*_input_widths(block)[:1], *itertools.islice(vectors, 1)])
    head = next(filter(None, (getattr(m, "head_dim", None) for m in block.modules())), 2)

    def twice(**inputs: Any) -> object:
        return block(**inputs | {names[0]: tensors_in(block(**inputs))[0]})

    for width in widths if names else ():
        grid = (_SIDE, _SIDE)
        for shape in (1, _TOKENS, width), (_TOKENS, width), (1, width, _TOKENS), (1, *grid, width):
            inputs = {
                **_other_arguments(block, block.forward),
                names[0]: _random_input(block, shape),
            }
            if "position_embeddings" in names:
                turn = _random_input(block, (*shape[:-1], head))
                yield twice, inputs | {"position_embeddings": (turn, turn)}
            yield twice, inputs


def _device(model: nn.Module) -> torch.device:
    devices = [parameter.device for parameter in model.parameters()] or [torch.device("cpu")]
    return next((device for device in devices if device.type == "meta"), devices[0])


def _random_input(model: nn.Module, shape: Shape) -> Tensor:
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise.to(_device(model), dtype)


def _integers(model: nn.Module, values: list[Any]) -> Tensor:
    """An integer input, never on the meta device, since the model's code may branch on it."""
    device = _device(model)
    return torch.tensor(values, device="cpu" if device.type == "meta" else device)


def _other_arguments(model: nn.Module, function: Callable[..., object]) -> Inputs:
    """Values for known integer arguments such as `grid_thw`, and None for other required ones."""
    inputs: Inputs = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if values := next((v for end, v in _INTEGER_ARGUMENTS.items() if name.endswith(end)), None):
            inputs[name] = _integers(model, values)
        elif (
            parameter.default is parameter.empty
            and parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        ):
            inputs[name] = None
    return inputs


def _pair(size: Any) -> Shape:
    return (*size, *size)[-2:] if isinstance(size, (tuple, list)) else (size, size)


def _input_channels(model: nn.Module) -> int:
    return next((m.in_channels for m in model.modules() if isinstance(m, _CONVOLUTIONS)), 3)


def _input_widths(model: nn.Module) -> list[int]:
    """The input widths of the first linear layer, and of the first convolution's flat patch."""
    linear = (m.in_features for m in model.modules() if isinstance(m, nn.Linear))
    patch = (math.prod(m.weight.shape[1:]) for m in model.modules() if isinstance(m, _CONVOLUTIONS))
    return [*itertools.islice(linear, 1), *itertools.islice(patch, 1)]


def _timm_shapes(model: nn.Module) -> list[Shape]:
    built_for = (getattr(module, "img_size", None) for module in model.modules())
    sizes = [next(filter(None, built_for), None)]
    sizes += [getattr(model, "pretrained_cfg", {}).get("input_size"), 224, 256, 32, 64]
    return list(dict.fromkeys((1, _input_channels(model), *_pair(s)) for s in sizes if s))


def _config_value(config: Any, *names: str) -> Any:
    """The first of `names` that is set in the config or, failing that, in a config inside it."""
    for name in names:
        if value := getattr(config, name, None):
            return value
    inner = (value for value in vars(config).values() if hasattr(value, "model_type"))
    return next(filter(None, (_config_value(part, *names) for part in inner)), None)


def _signal_shapes(model: nn.Module, name: str) -> list[Shape]:
    setting = functools.partial(_config_value, model.config)
    widths = _input_widths(model)
    patches: list[Shape] = [
        shape for w in reversed(widths) for shape in ((_TOKENS, w), (1, _TOKENS, w))
    ]
    if name.startswith("pixel_values"):
        of_timm = (setting("pretrained_cfg") or {}).get("input_size")
        size = _pair(setting("image_size", "img_size", "crop_size") or of_timm or 224)
        image = (setting("num_channels") or _input_channels(model), *size)
        return [(1, *image), (1, setting("num_frames", "frames_per_clip") or 2, *image), *patches]
    bins = setting("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    if name == "input_values":
        spectrogram = [(1, setting("max_length") or 64, bins)] if bins else []
        return [*spectrogram, (1, 4000), (1, _input_channels(model), 4000), *patches]
    if name == "input_features":
        frames = 2 * (setting("max_source_positions") or 32)
        return [(1, bins or 80, frames), *((1, 64, width) for width in (bins or 80, *widths))]
    return patches if name in _SEQUENCES else []


def _for_transformers(model: nn.Module, function: Callable[..., object]) -> Iterator[Inputs]:
    names = argument_names(function)
    vocabulary = _config_value(model.config, "vocab_size") or 2
    tokens = _integers(model, [[(3 + i) % vocabulary for i in range(_TOKENS)]])
    text = {name: tokens for name in names if name.endswith("input_ids")}
    common: Inputs = {"use_cache": False} if "use_cache" in names else {}
    if "decoder_input_ids" in text:
        common["decoder_input_ids"] = text.pop("decoder_input_ids")
    elif "encoder_hidden_states" in names and _config_value(model.config, "add_cross_attention"):
        shape: Shape = (1, _TOKENS, _config_value(model.config, "hidden_size"))
        common["encoder_hidden_states"] = _random_input(model, shape)
    others = _other_arguments(model, function)
    # Patches need placeholders among the tokens, so such a model is traced a tower at a time.
    has_placeholders = text and _config_value(model.config, "image_token_id", "audio_token_id")
    for name in () if has_placeholders else names:
        for shape in _signal_shapes(model, name) if not (text and name in _SEQUENCES) else ():
            yield {**others, **common, **text, name: _random_input(model, shape)}
    if text:
        yield {**common, **text}
        yield {**others, **common, **text}
