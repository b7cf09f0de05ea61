"""An adopted module computes what its own forward would, on any branch and after any edit."""

import copy
import itertools

import pytest
import torch
from torch import nn

import dyt

C = 6


# Run afresh for each twin, so that they share no class, global or closure.
EDITABLE = """
import types
import torch
from torch import nn

ENABLED, SETTINGS, squash = True, {"skip": []}, torch.tanh

def make():
    is_open = True

    def finish(module, y, with_bias=True):
        return y + module.bias if with_bias and module.bias is not None else y

    class Mine(nn.Module):
        enabled = True

        def __init__(self):
            super().__init__()
            self.alpha = nn.Parameter(torch.tensor([0.5]))
            self.affine = nn.Module()
            self.affine.weight = nn.Parameter(torch.linspace(1, 2, 6))
            self.bias = nn.Parameter(torch.linspace(-1, 1, 6))
            self.after, self._on, self.config = None, True, types.SimpleNamespace(mode="dyt")

        def forward(self, x):
            if not (self.enabled and self._on and ENABLED and is_open) or len(SETTINGS["skip"]):
                return x
            if self.config.mode != "dyt" or not self.training or getattr(self, "halves", False):
                x = x / 2
            y = finish(self, self.affine.weight * squash(self.alpha * x))
            return y if self.after is None else self.after(y)

    def close():
        nonlocal is_open
        is_open = False

    return Mine, finish, close

Mine, finish, close = make()
m = Mine()
"""
EDITS = [
    "m.enabled = False",
    "Mine.enabled = False",
    "m._on = False",
    "vars(m)['_on'] = False",
    "m.halves = True",
    "m.config.mode = 'half'",
    "m.eval()",
    "ENABLED = False",
    "SETTINGS['skip'].append(1)",
    "squash = torch.erf",
    "squash = torch.sin",
    "len = lambda _: 1",
    "close()",
    "finish.__defaults__ = (False,)",
    "finish.__code__ = (lambda module, y, with_bias: -y).__code__",
    "Mine.forward = lambda self, x: -x",
    "Mine.alpha = property(lambda self: torch.tensor(2.0))",
    "vars(m)['alpha'] = torch.tensor(2.0)",
    "Mine.__getattr__ = lambda *a: None if a[1] == 'bias' else nn.Module.__getattr__(*a)",
    "m.bias = None",
    "m.bias = nn.Parameter(torch.ones(5, 1))",
    "m.alpha.data = torch.linspace(1, 2, 6)",
    "m.affine = nn.LayerNorm(6)",
    "m.after = nn.Hardtanh()",
    "m.after = nn.Identity(); m.after.register_forward_hook(lambda _, x, y: y / 2)",
    "nn.utils.parametrize.register_parametrization(m, 'alpha', nn.Softplus())",
    "import torch.nn.utils.prune as prune; prune.l1_unstructured(m, 'bias', 3)",
]


@pytest.mark.parametrize("edit", EDITS)
def test_after_an_edit_it_computes_what_its_twin_does(edit, kernel_calls):
    ours, theirs, x = {}, {}, torch.randn(2, 5, C)
    for scope in (ours, theirs):
        exec(EDITABLE, scope)
    dyt.adopt(ours["m"])
    before = ours["m"](x)
    assert len(kernel_calls) == 1
    for scope in (ours, theirs):
        exec(edit, scope)
    assert not torch.allclose(theirs["m"](x), before, atol=1e-3)
    for _ in range(2):  # The first call finds no guard that holds.
        torch.testing.assert_close(ours["m"](x), theirs["m"](x))


def plain(m, x):
    return m.w * torch.tanh(m.alpha * x)


def forgiving(m, x):
    try:
        x = x**3
    except Exception:
        return plain(m, x)
    return plain(m, x)


def in_place(m, x):
    x *= m.alpha
    return m.w * x.tanh()


BRANCHES = {
    "length": lambda m, x: plain(m, x if x.shape[-2] < 64 else x / 2),
    "batch": lambda m, x: plain(m, x) if len(x) < 3 else x,
    "size": lambda m, x: plain(m, x) if x.size(0) < 3 else x,
    "rank": lambda m, x: plain(m, x) if x.dim() < 3 else -x,
    "dtype": lambda m, x: plain(m, x) if x.dtype == torch.float32 else -x,
    "grad mode": lambda m, x: plain(m, x) if torch.is_grad_enabled() else x,
    "requires grad": lambda m, x: -x if x.requires_grad else plain(m, x),
    "values": lambda m, x: plain(m, x) if x.max() < 50 else x,
    "alpha's value": lambda m, x: plain(m, x) if m.alpha else x,
    "identity": lambda m, x: -x if m.w is m.w else plain(m, x),
    "clamp": lambda m, x: m.w * torch.erf(m.alpha * nn.functional.hardtanh(x, -2, 2)),
    "wide clamp": lambda m, x: m.w * nn.functional.hardtanh(m.alpha * x, -9, 9),
    "caught": forgiving,
    "in place": in_place,
    "reordered": lambda m, x: m.w[[1, 0, 2, 3, 4, 5]] * torch.tanh(m.alpha * x),
    "rounded": lambda m, x: plain(m, x.to(torch.bfloat16)).to(x.dtype),
}


class Branching(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.alpha, self.w = nn.Parameter(torch.tensor([0.5])), nn.Parameter(torch.arange(1.0, 7))
        self.function = function

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize("name", BRANCHES)
def test_every_branch_and_clamp_is_kept(name):
    ours, theirs = Branching(BRANCHES[name]), Branching(BRANCHES[name])
    dyt.adopt(ours)
    options = [(2, C), (2, 100, C), (70, C)], [1, 100], [torch.float32, torch.float64], [0.5, 0]
    for sizes, size, dtype, alpha in itertools.product(*options):
        for records in (True, False):
            x, results = size * torch.randn(sizes, dtype=dtype), []
            for module in (ours, theirs):
                module.to(dtype).alpha.data.fill_(alpha)
                with torch.set_grad_enabled(records):
                    given = x.clone().requires_grad_(records).clone()
                    results.append((module(given), given))
            torch.testing.assert_close(*results)


def test_many_lengths_and_both_modes_stay_on_the_kernel(kernel_calls):
    def checked(m, x):
        assert x.shape[-1] == C
        return plain(m, x)

    dyt.adopt(module := Branching(checked))
    for length in range(1, 41):
        module.train(length % 2 == 0)(torch.randn(length, C))
    assert len(kernel_calls) == 40


class WithFlag(nn.Module):
    def __init__(self, channels_last):
        super().__init__()
        self.channels_last, self.alpha = channels_last, nn.Parameter(torch.rand(1))
        self.weight, self.bias = nn.Parameter(torch.randn(C)), nn.Parameter(torch.randn(C))

    def forward(self, x):
        x = torch.tanh(self.alpha * x)
        if self.channels_last:
            return x * self.weight + self.bias
        return x * self.weight[:, None, None] + self.bias.view(1, -1, 1, 1)


def test_a_flag_for_the_layout_stays_on_the_kernel_when_it_is_flipped(kernel_calls):
    theirs, x = WithFlag(False), torch.randn(2, C, C, C)
    dyt.adopt(ours := copy.deepcopy(theirs))
    for flag in (False, True, False):
        ours.channels_last = theirs.channels_last = flag
        torch.testing.assert_close(ours(x), theirs(x))
    assert len(kernel_calls) == 3


def test_every_call_in_the_autoencoder_of_diffusers_runs_on_the_kernel(kernel_calls):
    from diffusers.models.autoencoders.autoencoder_same import TransformerBlock

    theirs, x = TransformerBlock(16, dim_heads=8), torch.randn(2, 5, 16)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours = copy.deepcopy(theirs)
    assert len(dyt.adopt(ours).adopted) == 4
    torch.testing.assert_close(ours(x), theirs(x))
    assert len(kernel_calls) == 6  # two of the stream, two of queries and two of keys


class WithChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha, self.weight = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.randn(C))
        self.squash = nn.Tanh()

    def forward(self, x):
        return self.weight * self.squash(self.alpha * x)


@pytest.mark.parametrize(
    ("edit", "calls"),
    [
        (lambda m: None, 1),
        (lambda m: setattr(m, "squash", nn.Hardtanh()), 1),
        (lambda m: setattr(m, "squash", nn.Hardtanh(-2, 2)), 0),
        (lambda m: setattr(m.squash, "forward", torch.sin), 0),
        (lambda m: m.squash.register_forward_hook(lambda _, __, y: y / 2), 0),
    ],
)
def test_a_squash_that_is_a_submodule_is_followed_through_edits(edit, calls, kernel_calls):
    ours, x = WithChild(), 3 * torch.randn(2, 5, C)
    twin = copy.deepcopy(ours)
    assert dyt.adopt(nn.Sequential(ours), x).adopted == ("0",)
    kernel_calls.clear()
    for module in (ours, twin):
        edit(module)
    torch.testing.assert_close(ours(x), twin(x))
    assert len(kernel_calls) == calls
