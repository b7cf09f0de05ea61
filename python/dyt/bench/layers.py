"""The layer alone, called from Python as a model calls it."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from dyt._core.layer import set_huge_pages
from dyt.bench import peers
from dyt.bench.results import Row, compare
from dyt.common.timing import Job
from dyt.edits.adoption import adopt
from dyt.functional import add_dyt, dyt
from dyt.layer import DyT
from dyt.ops import dispatch

DTYPES = (torch.float32, torch.bfloat16)
SHAPES = ((1, 768), (1, 4096), (197, 768), (2048, 768), (4096, 4096))
# Examples, tokens and channels in DiT-S/2, DiT-B/2 and DiT-XL/2, the last at 512 x 512.
MODULATED = ((2, 256, 384), (8, 256, 768), (8, 1024, 1152))
# ConvNeXt-T's four stages, for 8 images of 224 x 224.
IMAGES = ((8, 96, 56, 56), (8, 192, 28, 28), (8, 384, 14, 14), (8, 768, 7, 7))
ROUNDS = 15

_TRAIN_FROM = 100_000  # elements; below it autograd's own cost hides the layer's
_HUGE_PAGES_FROM = 32 << 20  # bytes
_SMALL_PAGES = "dyt, small pages"
_PER_CHANNEL = "dyt, per channel"
_PYTHON_NODE = "dyt, Python node"
_NORMS = ("LayerNorm", "RMSNorm", "compiled LayerNorm", "compiled RMSNorm")
_SPEEDUPS = {
    "fastest norm": ("dyt", _NORMS),
    "fastest norm, small pages": (_SMALL_PAGES, _NORMS),
    "fastest norm, Python node": (_PYTHON_NODE, _NORMS),
    "fastest norm, per channel": (_PER_CHANNEL, _NORMS),
    "LayerNorm": ("dyt", ["LayerNorm"]),
    "four-line": ("dyt", ["four-line"]),
    "four-line, adopted": ("adopted", ["four-line"]),
    "compiled four-line": ("dyt", ["compiled four-line"]),
    "ONNX Runtime": ("dyt", ["ONNX Runtime"]),
}


def _name(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _on_small_pages(job: Job) -> Job:
    def run() -> None:
        before = set_huge_pages(False)
        try:
            job()
        finally:
            set_huge_pages(before)

    return run


def _with_python_node(job: Job) -> Job:
    def run() -> None:
        built, dispatch.node_apply = dispatch.node_apply, None
        try:
            job()
        finally:
            dispatch.node_apply = built

    return run


def _step(call: Callable[[Tensor], Tensor], inputs: list[Tensor], dy: Tensor) -> object:
    return torch.autograd.grad(call(inputs[0]), inputs, dy)


def against_norms(shape: tuple[int, int], dtype: torch.dtype, *, train: bool, full: bool) -> Row:
    width = shape[-1]
    x, dy = torch.randn(shape, dtype=dtype, requires_grad=train), torch.randn(shape, dtype=dtype)
    modules = {
        "dyt": DyT(width),
        _PER_CHANNEL: DyT(width, init_shift=0.0, per_channel=True),
        "LayerNorm": nn.LayerNorm(width),
        "RMSNorm": nn.RMSNorm(width),
    }
    if not train:
        modules["four-line"] = peers.FourLineDyT(width)

    def job(call: Callable[[Tensor], Tensor], module: nn.Module) -> Job:
        return partial(_step, call, [x, *module.parameters()], dy) if train else partial(call, x)

    with torch.set_grad_enabled(train):
        jobs = {name: job(module.to(dtype), module) for name, module in modules.items()}
        if full:
            torch.compiler.reset()
            for name in list(modules)[2:]:
                jobs[f"compiled {name}"] = job(peers.compiled(modules[name], x), modules[name])
        if not train:
            adopt(adopted := peers.FourLineDyT(width).to(dtype))
            jobs["adopted"] = job(adopted, adopted)
        if full and not train and dtype == torch.float32 and peers.installed("onnx", "onnxruntime"):
            jobs["ONNX Runtime"] = peers.onnx_layer_norm(x)
        if train and dispatch.node_apply:
            jobs[_PYTHON_NODE] = _with_python_node(jobs["dyt"])
        if x.nbytes >= _HUGE_PAGES_FROM:
            jobs[_SMALL_PAGES] = _on_small_pages(jobs["dyt"])
        suite = "forward + backward" if train else "forward"
        return compare(suite, _name(shape), dtype, jobs, _SPEEDUPS, ROUNDS)


def against_adaln(shape: tuple[int, ...], dtype: torch.dtype, *, train: bool, full: bool) -> Row:
    """The scale and the shift are two of the six slices that a DiT's block projects."""
    x, dy = torch.randn(shape, dtype=dtype, requires_grad=train), torch.randn(shape, dtype=dtype)
    slices = torch.randn(shape[0], 1, 6 * shape[-1], dtype=dtype).chunk(6, dim=-1)
    scale, shift = (each.detach().requires_grad_(train) for each in slices[:2])
    alpha = torch.tensor(0.5, dtype=dtype, requires_grad=train)
    norm = peers.ModulatedNorm()

    def job(call: Callable[..., Tensor], *own: Tensor) -> Job:
        if not train:
            return partial(call, x, scale, shift)
        return lambda: torch.autograd.grad(call(x, scale, shift), [x, scale, shift, *own], dy)

    with torch.set_grad_enabled(train):
        jobs = {"dyt": job(lambda x, scale, shift: dyt(x, alpha, 1 + scale, shift), alpha)}
        jobs["LayerNorm"] = job(norm)
        if full:
            torch.compiler.reset()
            jobs["compiled LayerNorm"] = job(peers.compiled(norm, x, scale, shift))
        speedups = {name: ("dyt", [name]) for name in list(jobs)[1:]}
        suite = "adaLN, forward + backward" if train else "adaLN, forward"
        return compare(suite, _name(shape), dtype, jobs, speedups, ROUNDS)


def host_time() -> Row:
    """Forward and backward with next to no arithmetic, which is what a fast GPU waits for."""
    return replace(against_norms((1, 64), torch.float32, train=True, full=False), suite="host")


@torch.no_grad()
def channels_first(shape: tuple[int, ...], dtype: torch.dtype, *, channels_last: bool) -> Row:
    from timm.layers import LayerNorm2d

    x = torch.randn(shape, dtype=dtype)
    if channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    jobs: dict[str, Job] = {
        "dyt": partial(DyT(shape[1], channels_first=True, dtype=dtype), x),
        "LayerNorm2d": partial(LayerNorm2d(shape[1]).to(dtype), x),
    }
    case = f"{_name(shape)}, {'NHWC' if channels_last else 'NCHW'}"
    speedups = {"LayerNorm2d": ("dyt", ["LayerNorm2d"])}
    return compare("channels first", case, dtype, jobs, speedups, ROUNDS)


@torch.no_grad()
def fused_add(shape: tuple[int, int], dtype: torch.dtype) -> Row:
    x, residual = torch.randn(2, *shape, dtype=dtype)
    layer = DyT(shape[-1], dtype=dtype)
    jobs: dict[str, Job] = {
        "add_dyt": partial(add_dyt, x, residual, layer.alpha, layer.weight, layer.bias),
        "add, dyt": lambda: layer(x + residual),
    }
    jobs |= {f"{name}, small pages": _on_small_pages(job) for name, job in jobs.items()}
    speedups = {
        "add, then dyt": ("add_dyt", ["add, dyt"]),
        "add, then dyt, small pages": ("add_dyt, small pages", ["add, dyt, small pages"]),
    }
    return compare("add_dyt", _name(shape), dtype, jobs, speedups, ROUNDS)


def comparisons(*, full: bool) -> Iterator[Callable[[], Row]]:
    """`full` adds the host's time, compiled peers, ONNX Runtime, adaLN, images and `add_dyt`."""
    if full:
        yield host_time
    for dtype in DTYPES:
        for shape in SHAPES:
            yield partial(against_norms, shape, dtype, train=False, full=full)
            if shape[0] * shape[1] >= _TRAIN_FROM:
                yield partial(against_norms, shape, dtype, train=True, full=full)
        if full:
            for tokens, train in itertools.product(MODULATED, (False, True)):
                yield partial(against_adaln, tokens, dtype, train=train, full=full)
            yield partial(fused_add, SHAPES[-1], dtype)
        if full and peers.installed("timm"):
            for image in IMAGES:
                yield partial(channels_first, image, dtype, channels_last=False)
                yield partial(channels_first, image, dtype, channels_last=True)
