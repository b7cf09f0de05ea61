"""The layer alone on a GPU: its kernels beside a copy, and the module beside its peers."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dyt._core import layer as kernel
from dyt.bench import peers
from dyt.bench.results import Row, compare
from dyt.common.timing import Job, clock_for
from dyt.layer import DyT

DTYPE = torch.bfloat16
LARGE, SMALL = (8192, 4096), (1024, 4096)
ROUNDS = 15


def case(shape: tuple[int, int]) -> str:
    return f"{shape[0]} x {shape[1]}"


def _turns(shape: tuple[int, int], device: torch.device) -> int:
    """How many inputs to cycle through, so that each has left the L2 cache before its reuse."""
    cache = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0
    return 2 + 4 * int(cache) // (shape[0] * shape[1] * DTYPE.itemsize)


def _inputs(shape: tuple[int, int], device: torch.device, *, train: bool) -> Iterator[Tensor]:
    draw = partial(torch.randn, shape, dtype=DTYPE, device=device, requires_grad=train)
    return itertools.cycle([draw() for _ in range(_turns(shape, device))])


def _replayed(job: Job, turns: int, device: torch.device) -> Job:
    """Captures `turns` calls of the job as CUDA graphs, so that the host's time is not counted."""
    if device.type != "cuda":
        return job
    graphs = [torch.cuda.CUDAGraph() for _ in range(turns)]
    pool = torch.cuda.graph_pool_handle()
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        job()  # compiles, and tries the kernels
        for graph in graphs:
            graph.capture_begin(pool)
            job()
            graph.capture_end()
    torch.cuda.synchronize(device)
    each = itertools.cycle(graphs)
    return lambda: next(each).replay()


@torch.no_grad()
def against_a_copy(shape: tuple[int, int], device: torch.device) -> Row:
    """Times the kernels beside a copy, without autograd, which takes longer than they do."""
    x = _inputs(shape, device, train=False)
    layer = DyT(shape[1], device=device, dtype=DTYPE)
    rest: Any = (layer.alpha, layer.weight, layer.bias, None, (shape[1:], False, "tanh"))
    jobs: dict[str, Job] = {
        "copy": lambda: next(x).clone(),
        "forward": lambda: kernel.forward(next(x), *rest),
        "backward": lambda: kernel.backward(next(x), next(x), *rest),
    }
    speedups = {name: (name, ["copy"]) for name in ("forward", "backward")}
    return compare("kernels", case(shape), DTYPE, jobs, speedups, ROUNDS, clock_for(device))


def _peers(width: int) -> dict[str, nn.Module]:
    modules = {
        "LayerNorm": nn.LayerNorm(width),
        "RMSNorm": nn.RMSNorm(width),
        "four-line": peers.FourLineDyT(width),
        "compiled four-line": peers.FourLineDyT(width),
    }
    modules["compiled four-line"].compile(dynamic=False, fullgraph=True)
    if peers.installed("liger_kernel"):
        from liger_kernel.transformers.dyt import LigerDyT

        modules["Liger"] = LigerDyT(width)
    return modules


def against_peers(
    shape: tuple[int, int], device: torch.device, *, train: bool, replay: bool = False
) -> Row:
    torch.compiler.reset()
    inputs, others = _inputs(shape, device, train=train), _peers(shape[1])

    def job(module: nn.Module) -> Job:
        parameters = list(module.to(device, DTYPE).parameters())

        def step() -> object:
            x = next(inputs)
            y = module(x)
            return torch.autograd.grad(y, [x, *parameters], next(inputs)) if train else y

        return step

    steps = {name: job(module) for name, module in {"dyt": DyT(shape[1]), **others}.items()}
    speedups = {"best peer": ("dyt", list(others))} | {name: ("dyt", [name]) for name in others}
    suite = "forward + backward" if train else "forward"
    with torch.set_grad_enabled(train):
        jobs = steps  # These also keep alive the tensors that the graphs read.
        if replay:
            suite += " in a graph"
            jobs = {k: _replayed(step, _turns(shape, device), device) for k, step in steps.items()}
        return compare(suite, case(shape), DTYPE, jobs, speedups, ROUNDS, clock_for(device))


def comparisons(device: torch.device) -> Iterator[Callable[[], Row]]:
    for shape in (LARGE, SMALL):
        yield partial(against_a_copy, shape, device)
        for replay, train in itertools.product((False, True), repeat=2):
            yield partial(against_peers, shape, device, train=train, replay=replay)
