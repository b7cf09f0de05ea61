"""The paper's timing of LLaMA-7B: one sequence of 4,096 tokens, in bfloat16, with random weights.

The model is written out here, since a machine with a GPU may have PyTorch and little else.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from dyt.bench import peers
from dyt.bench.results import Row, compare
from dyt.common.timing import Job, clock_for
from dyt.layer import DyT

DTYPE = torch.bfloat16
ROUNDS = 7
# An estimate of training's bytes: weights, gradients and activations.
_BYTES_A_BLOCK, _BYTES_BESIDES = 1.8e9, 4e9


@dataclass(frozen=True)
class Sizes:
    blocks: int = 32
    width: int = 4096
    heads: int = 32
    hidden: int = 11008
    vocabulary: int = 32000
    tokens: int = 4096


SIZES = Sizes()


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False, dtype=DTYPE)
        self.heads = sizes.heads
        self.query, self.key, self.value, self.mix = (
            linear(sizes.width, sizes.width) for _ in range(4)
        )
        self.gate, self.up = (linear(sizes.width, sizes.hidden) for _ in range(2))
        self.down = linear(sizes.hidden, sizes.width)

    def forward(self, x: Tensor, norms: Iterator[nn.Module], cos: Tensor, sin: Tensor) -> Tensor:
        h = next(norms)(x)
        query, key, value = (
            project(h).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            _rotated(query, cos, sin), _rotated(key, cos, sin), value, is_causal=True
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        h = next(norms)(x)
        out: Tensor = x + self.down(functional.silu(self.gate(h)) * self.up(h))
        return out


class Llama(nn.Module):
    """A LLaMA whose norms are an argument, so that every variant reads the same weights."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width, dtype=DTYPE)
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.blocks))
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False, dtype=DTYPE)
        pairs = sizes.width // sizes.heads // 2
        angles = torch.outer(torch.arange(sizes.tokens), 1e4 ** (-torch.arange(pairs) / pairs))
        self.rotation = angles.cos().to(DTYPE), angles.sin().to(DTYPE)

    def forward(self, tokens: Tensor, norms: nn.ModuleList) -> Tensor:
        x, each = self.embedding(tokens), iter(norms)
        for block in self.blocks:
            x = block(x, each, *self.rotation)
        logits: Tensor = self.head(next(each)(x))
        return logits


def _unfused_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class _PlainRMSNorm(nn.Module):
    def __init__(self, width: int, compute: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.weight, self.compute = nn.Parameter(torch.ones(width)), compute

    def forward(self, x: Tensor) -> Tensor:
        return self.compute(x, self.weight)


def _variants(sizes: Sizes, device: torch.device) -> dict[str, nn.ModuleList]:
    compiled = torch.compile(_unfused_rms_norm, dynamic=False, fullgraph=True)
    makers: dict[str, Callable[[int], nn.Module]] = {
        "unfused RMSNorm": partial(_PlainRMSNorm, compute=_unfused_rms_norm),
        "RMSNorm": nn.RMSNorm,
        "compiled RMSNorm": partial(_PlainRMSNorm, compute=compiled),
        "four-line": partial(peers.FourLineDyT, bias=False),
        "dyt": partial(DyT, bias=False),
        "no layer": nn.Identity,
    }
    count = 2 * sizes.blocks + 1
    return {
        name: nn.ModuleList(make(sizes.width) for _ in range(count)).to(device, DTYPE)
        for name, make in makers.items()
    }


def that_fit(sizes: Sizes, memory: float) -> Sizes:
    """The same model, with fewer blocks if training it would need more bytes than these."""
    blocks = int((memory - _BYTES_BESIDES) / _BYTES_A_BLOCK)
    return replace(sizes, blocks=max(1, min(sizes.blocks, blocks)))


def comparisons(device: torch.device) -> Iterator[Callable[[], Row]]:
    sizes = SIZES
    if device.type == "cuda":
        sizes = that_fit(sizes, torch.cuda.mem_get_info(device)[0])

    @cache
    def model() -> Llama:
        with device:
            return Llama(sizes)

    def run(train: bool) -> Row:
        tokens = torch.randint(sizes.vocabulary, (1, sizes.tokens), device=device)

        def step(norms: nn.ModuleList) -> object:
            logits = model()(tokens, norms)
            if not train:
                return logits
            loss = functional.cross_entropy(logits[0].float(), tokens[0])
            return torch.autograd.grad(loss, [*model().parameters(), *norms.parameters()])

        jobs: dict[str, Job] = {
            name: partial(step, norms) for name, norms in _variants(sizes, device).items()
        }
        speedups = {
            "unfused RMSNorm": ("dyt", ["unfused RMSNorm"]),
            "fastest norm": ("dyt", ["unfused RMSNorm", "RMSNorm", "compiled RMSNorm"]),
            "four-line": ("dyt", ["four-line"]),
        }
        case = f"{'training' if train else 'inference'}, {sizes.blocks} blocks"
        with torch.set_grad_enabled(train):
            return compare("LLaMA-7B", case, DTYPE, jobs, speedups, ROUNDS, clock_for(device))

    for train in (False, True):
        yield partial(run, train)
