"""A small GPT in the style of the nanoGPT speedruns, whose norms are calls of `F.rms_norm`."""

from __future__ import annotations

import torch
from corpora import WINDOW
from torch import Tensor, nn
from torch.nn import functional

_HEAD = 32  # channels
_LARGEST_LOGIT = 30


def norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:])


def _rotated(x: Tensor) -> Tensor:
    speeds = 1024 ** -torch.linspace(0, 1, _HEAD // 2, device=x.device)
    angles = torch.arange(WINDOW, device=x.device)[: x.shape[2], None] * speeds
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos + b * sin, b * cos - a * sin], -1)


def _zeroed(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), _zeroed(width, width)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), _zeroed(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(norm(x)).unflatten(-1, (3, -1, _HEAD)).permute(2, 0, 3, 1, 4)
        q, k = _rotated(norm(q)), _rotated(norm(k))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        y: Tensor = x + self.down(self.up(norm(x)).relu().square())
        return y


class GPT(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        width = max(width, _HEAD)
        self.tokens, self.head = nn.Embedding(256, width), _zeroed(width, 256)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))

    def forward(self, input_ids: Tensor) -> Tensor:
        logits = self.head(norm(self.blocks(norm(self.tokens(input_ids)))))
        return _LARGEST_LOGIT * torch.tanh(logits / _LARGEST_LOGIT)
