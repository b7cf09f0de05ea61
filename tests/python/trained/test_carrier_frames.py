"""A carried scale on a stream of patches or frames, which has no lookup table."""

import copy

import torch
from torch import nn

import dyt
from dyt.trained.fitting import front_end

WIDTH, FRAMES = 32, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH)
        self.branch = nn.Sequential(nn.LayerNorm(WIDTH), *layers)

    def forward(self, x):
        return x + self.branch(x)


class Encoder(nn.Module):
    def __init__(self, depth, heard=slice(None)):
        super().__init__()
        self.blocks, self.heard = nn.Sequential(*(Block() for _ in range(depth))), heard
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(self.blocks(x))[:, self.heard]


def frames(count):
    return (0.5 * torch.randn(count, FRAMES, 1)).exp() * torch.randn(count, FRAMES, WIDTH)


@torch.no_grad()
def error_after_fit(model, make):
    torch.manual_seed(1)
    batches, x = [{"x": make(16)} for _ in range(6)], make(32)
    converted = dyt.calibrate(copy.deepcopy(model), batches, method="carrier")
    return float((converted(x) - model(x)).norm() / model(x).norm())


@torch.no_grad()
def test_added_neurons_read_the_offset_whatever_the_signal():
    torch.manual_seed(0)
    model = dyt.calibrate(Encoder(depth=2).eval(), [{"x": frames(32)}], method="carrier")
    layer, first, activation, second = model.blocks[0].branch
    assert first.out_features == second.in_features == 128 + 8

    # Their sum can follow the offset closely enough to rescale it.
    offsets = 0.5 * torch.rand(500, 1) - 0.2
    signal = torch.randn(500, WIDTH) @ layer.dyt_basis.encode.T
    neurons = activation(first(layer(signal + offsets / layer.alpha)))[:, 128:]
    features = torch.cat([neurons, torch.ones(500, 1)], dim=1).double()
    fitted = features @ torch.linalg.lstsq(features, offsets.double(), driver="gelsd").solution
    assert (fitted - offsets).abs().max() < 0.01


def test_the_few_frames_that_the_output_depends_on_decide_the_fit(monkeypatch):
    def word_and_silence(count):
        x = frames(count)
        x[:, :2, :4] += 4
        return x

    torch.manual_seed(0)
    model = Encoder(depth=2, heard=slice(2)).eval()
    with torch.no_grad():
        for block in model.blocks:
            block.branch[-1].weight *= 4
    weighted = error_after_fit(model, word_and_silence)
    monkeypatch.setattr(front_end, "sensitivities", lambda *_: {})
    assert weighted < 0.9 * error_after_fit(model, word_and_silence)


def test_the_fit_leaves_no_gradient_and_no_parameter_frozen():
    model = Encoder(depth=2).eval()
    with torch.inference_mode():
        batches = [{"x": frames(8)} for _ in range(2)]
    dyt.calibrate(model, batches, method="carrier")
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
