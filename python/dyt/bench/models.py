"""A whole model three ways: with its norms, with DyT, and with no layer at all."""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from dyt.bench.results import Row, compare
from dyt.common.timing import Job
from dyt.edits.replacement import make_dyt
from dyt.hub.loading import without_loader_keys
from dyt.hub.updating import replace_norms
from dyt.layer import DyT, in_format
from dyt.model.norms import Norm, find_norms
from dyt.scratch.conversion import convert

ROUNDS = 61  # since the layer is only a few percent of a model's time
TOKENS = 128  # in a text model's input
DECODED = 8  # tokens in one call of the decoding job

# Architectures by a name of ours: a model type of transformers, and what differs from its defaults.
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama-7b-blocks": ("llama", {"num_hidden_layers": 2, "vocab_size": 256}),
    "convnext-tiny": ("convnext", {}),
}
_MAX_PARAMETERS = 2 * 10**9
_SPEEDUPS = {
    "dyt": ("dyt", ["norm"]),
    "no layer": ("no layer", ["norm"]),
    "dyt, over no layer": ("dyt", ["no layer"]),
}


class _Nothing(nn.Module):
    def __init__(self, norm: Norm) -> None:
        super().__init__()
        # Some models ask their norm's weight for the dtype.
        self.__dict__["weight"] = getattr(norm.module, "weight", None)
        # Without the norm's format the convolutions would be slower, and this would be no limit.
        self._memory_format = make_dyt(norm, alpha=0.5).memory_format

    def forward(self, x: Tensor) -> Tensor:
        return x if self._memory_format is None else in_format(x, self._memory_format)


def _decodes(config: Any) -> bool:
    return any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.architectures or ())


def load_config(name: str) -> Any:
    from transformers import AutoConfig

    if name in PRESETS:
        model_type, options = PRESETS[name]
        return AutoConfig.for_model(model_type, **options)
    kind = type(AutoConfig.from_pretrained(name, trust_remote_code=False))
    return kind.from_dict(without_loader_keys(kind.get_config_dict(name)[0]))


def build(config: Any, dtype: torch.dtype) -> Any:
    """The architecture with random weights: their values do not change the time."""
    from transformers import AutoModel, AutoModelForCausalLM

    auto = AutoModelForCausalLM if _decodes(config) else AutoModel
    with torch.device("meta"):
        size = auto.from_config(config, trust_remote_code=False).num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(
            f"the model has {size / 1e9:.1f} billion parameters, and the limit is "
            f"{_MAX_PARAMETERS / 1e9:.0f}; time a copy of its config.json with fewer layers"
        )
    return auto.from_config(config, dtype=dtype, trust_remote_code=False)


def three_ways(model: nn.Module) -> dict[str, nn.Module]:
    """The model with its norms, as `convert` leaves it and with no layer. They share weights."""
    converted, bare = (copy.deepcopy(model, {id(p): p for p in model.parameters()}) for _ in "12")
    convert(converted, example_inputs(model))
    taken = {name for name, module in converted.named_modules() if isinstance(module, DyT)}
    replace_norms(bare, {n.name: _Nothing(n) for n in find_norms(bare) if n.name in taken})
    return {"norm": model, "dyt": converted, "no layer": bare}


def example_inputs(model: Any) -> dict[str, Tensor]:
    config, main = model.config, model.main_input_name
    if main == "pixel_values":
        size = getattr(config, "image_size", 224)
        size = (size, size) if isinstance(size, int) else size
        return {main: torch.randn(1, getattr(config, "num_channels", 3), *size, dtype=model.dtype)}
    if main == "input_values":
        return {main: torch.randn(1, 32000, dtype=model.dtype)}
    if main != "input_ids":
        raise ValueError(f"dyt bench can make text, images and waveforms, but not {main}")
    length = min(TOKENS, getattr(config, "max_position_embeddings", TOKENS))
    ids = torch.randint(config.vocab_size, (1, length))
    return {main: ids, "decoder_input_ids": ids} if config.is_encoder_decoder else {main: ids}


def _inference(model: Any, call: Callable[..., Any], inputs: dict[str, Tensor]) -> Job:
    return torch.no_grad()(partial(call, **inputs))


def _training(model: Any, call: Callable[..., Any], inputs: dict[str, Tensor]) -> Job:
    parameters = list(model.parameters())

    def step() -> object:
        loss = call(**inputs)[0].float().square().mean()
        return torch.autograd.grad(loss, parameters, allow_unused=True)

    return step


def _decoding(model: Any, call: Callable[..., Any], inputs: dict[str, Tensor]) -> Job:
    from transformers import StaticCache

    past = StaticCache(config=model.config, max_cache_len=DECODED)
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    token = inputs["input_ids"][:, :1].clone()

    @torch.no_grad()
    def decode(step: Callable[..., Any]) -> None:
        past.reset()
        for _ in range(DECODED):
            step(input_ids=token, use_cache=True, **{keyword: past})

    decode(model)  # the cache is allocated on first use, which must not be compiled
    return partial(decode, call)


MODES = {"inference": _inference, "training": _training, "decoding": _decoding}


def comparisons(
    name: str, dtype: torch.dtype, *, compiled: bool, modes: list[str] | None, rounds: int | None
) -> Iterator[Callable[[], Row]]:
    config = load_config(name)
    config.use_cache = False
    possible = [mode for mode in MODES if mode != "decoding" or _decodes(config)]
    if unknown := set(modes or ()) - set(possible):
        raise ValueError(f"the modes of {name} are {', '.join(possible)}, not {min(unknown)}")
    variants = cache(lambda: three_ways(build(config, dtype)))

    def run(mode: str, compile_it: bool) -> Row:
        torch.compiler.reset()
        inputs, jobs = example_inputs(variants()["norm"]), {}
        for label, model in variants().items():
            model.train(mode == "training")
            call = torch.compile(model, dynamic=False) if compile_it else model
            jobs[label] = MODES[mode](model, call, inputs)
        case = f"{mode}, {'compiled' if compile_it else 'eager'}"
        return compare(name, case, dtype, jobs, _SPEEDUPS, rounds or ROUNDS)

    for mode in modes or possible:
        for compile_it in (False, True) if compiled else (False,):
            yield partial(run, mode, compile_it)
