"""What folds, what does not, and that the output stays. The oracle is the model before."""

import copy
import logging
import types
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from model_zoo import noise
from torch import nn
from torch.nn.utils import parametrizations, prune

import dyt

WIDTH = 6
X = noise(2, WIDTH, WIDTH)  # square, so that a wrong axis would raise no error
pytestmark = pytest.mark.filterwarnings("ignore:no DyT could be folded")


def trained_dyt(shape=WIDTH, **options):
    layer = dyt.DyT(shape, **options)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    return layer


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def bare():
    return linear(bias=False)


class Net(nn.Module):
    """`then(self, y, x)` is what becomes of the output y of `norm`."""

    def __init__(self, then=lambda m, y, x: m.a(y), **parts):
        super().__init__()
        self.then = then
        for name, part in ({"norm": trained_dyt(), "a": linear()} | parts).items():
            setattr(self, name, part)
        self.eval()

    def forward(self, x):
        return self.then(self, self.norm(x), x)


def changed(module, change):
    change(module)
    return module


def packed():
    return nn.MultiheadAttention(WIDTH, 2, batch_first=True)


def image_net(convolution):
    return Net(
        lambda m, y, x: m.a(y[..., None].expand(-1, -1, -1, 3)),
        norm=trained_dyt(channels_first=True),
        a=convolution,
    )


def with_gain():
    return changed(dyt.DyT(WIDTH, elementwise_affine=False), lambda layer: layer.start_at(0.7, 3))


FOLDS = {
    "two readers": lambda: Net(lambda m, y, x: x + m.a(y) * m.b(y), b=linear()),
    "no bias": lambda: Net(a=bare()),
    "gain": lambda: Net(norm=with_gain()),
    "erf": lambda: Net(norm=trained_dyt(squash="erf")),
    "shift": lambda: Net(norm=trained_dyt(init_shift=1.0)),
    "layer called twice": lambda: Net(lambda m, y, x: m.a(m.norm(m.a(y)))),
    "functional": lambda: Net(lambda m, y, x: F.linear(y, m.a.weight, m.a.bias)),
    "matmul": lambda: Net(lambda m, y, x: y @ m.a.weight, norm=trained_dyt(bias=False), a=bare()),
    "addmm": lambda: Net(lambda m, y, x: torch.addmm(m.a.bias, y.flatten(0, 1), m.a.weight)),
    "cast": lambda: Net(lambda m, y, x: m.a(y.double()), a=linear().double()),
    "dropout": lambda: Net(
        lambda m, y, x: m.a(m.b(y)), norm=trained_dyt(bias=False), b=nn.Dropout(inplace=True)
    ),
    "dropout of nothing": lambda: Net(lambda m, y, x: m.a(m.b(y)), b=nn.Dropout(0)),
    "a reader for larger batches": lambda: Net(
        lambda m, y, x: m.b(y) if len(x) > 2 else m.a(y), b=linear()
    ),
    "only its form is read": lambda: Net(lambda m, y, x: m.a(y) + torch.ones_like(y).type_as(y)),
    "two axes": lambda: Net(
        lambda m, y, x: m.a(y.flatten(1)),
        norm=trained_dyt((WIDTH, WIDTH)),
        a=nn.Linear(WIDTH * WIDTH, 3),
    ),
    "channels first": lambda: Net(lambda m, y, x: m.a(y.mT), norm=trained_dyt(channels_first=True)),
    "convolution": lambda: image_net(nn.Conv2d(WIDTH, 4, 2, stride=2, bias=False)),
    "self-attention": lambda: Net(lambda m, y, x: m.a(y, y, y)[0], a=packed()),
    "queries alone": lambda: Net(lambda m, y, x: m.a(y, x, x)[0], a=packed()),
    "keys and values alone": lambda: Net(lambda m, y, x: m.a(x, y, y)[0], a=packed()),
    "two layers, one packed weight": lambda: Net(
        lambda m, y, x: m.a(y, m.b(x), x)[0], a=packed(), b=trained_dyt()
    ),
}


@pytest.mark.parametrize("make", FOLDS.values(), ids=FOLDS)
def test_it_folds_and_other_inputs_give_the_same_output(make):
    model, other = make(), 3 * torch.randn(5, WIDTH, WIDTH)
    before = copy.deepcopy(model)
    assert dyt.fold(model, {"x": X}) is model
    for layer in model.modules():
        if isinstance(layer, dyt.DyT):
            assert set(layer.state_dict()) <= {"alpha", "shift"}
    with torch.no_grad():
        torch.testing.assert_close(model(other), before(other), rtol=1e-5, atol=1e-5)


@dataclass
class Result:
    logits: torch.Tensor
    state: object


class Raised(dyt.DyT):
    def forward(self, x):
        return super().forward(x) + 1


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base_layer, self.lora_A, self.lora_B = linear(), bare(), bare()

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


class ReadsOnAnotherPath(Net):
    def forward(self, x, fused=None):
        return x * self.norm.weight if fused else self.a(self.norm(x))


class MultipliesOnAnotherPath(Net):
    def forward(self, x, raw=None):
        return x @ self.a.weight if raw else self.a(self.norm(x))


class ReturnsFeatures(Net):
    def forward(self, x, features=False):
        return self.norm(x) if features else self.a(self.norm(x))


class Masked(Net):
    def forward(self, x, mask=None):
        y = self.norm(x)
        return self.a(y if mask is None or mask.all() else y * mask[..., None])


def huge():
    model = Net(a=bare())
    nn.init.constant_(model.norm.alpha, 1e-4)
    nn.init.constant_(model.norm.weight, 6e4)
    nn.init.constant_(model.a.weight, 2)
    return model


def tie(model):
    model.b.weight = model.a.weight


def hooked(module):
    return changed(module, lambda module: module.register_forward_hook(lambda *_: None))


def pruned(module):
    return prune.identity(module, "weight")


def with_idle_twin(shared):
    """The twin does not run, and has one part in common with the network that does."""
    used = Net()
    twin = Net(**{shared: getattr(used, shared)})
    return Net(lambda m, y, x: y, norm=used, a=twin)


def experts(model, y, x):
    return F.linear(y, model.b[0]) + model.a(y)


STAYS = {
    "residual": (lambda: Net(lambda m, y, x: y + m.a(y)), "reads its output (add)"),
    "scaled": (lambda: Net(lambda m, y, x: m.a(2 * y)), "reads its output (mul)"),
    "written to": (lambda: Net(lambda m, y, x: m.a(y.relu_())), "reads its output (relu_)"),
    "padded": (lambda: Net(lambda m, y, x: m.a(F.pad(y, (0, 0, 0, 0)))), "reads its output (pad)"),
    "to integers": (lambda: Net(lambda m, y, x: m.a(y.int().float())), "reads its output (to)"),
    "compared": (lambda: Net(lambda m, y, x: m.a(y) * (y > 0)), "reads its output (gt)"),
    "dropout that is on": (lambda: Net(lambda m, y, x: m.a(F.dropout(y))), "(dropout)"),
    "dropout in training": (
        lambda: Net(lambda m, y, x: m.a(m.b(y)), b=nn.Dropout()),
        "drops its bias",
    ),
    "read only in training": (
        lambda: Net(lambda m, y, x: m.a(y + 1 if m.training else y)),
        "(add)",
    ),
    "masked only when padded": (Masked, "(mul)"),
    "returned under a flag": (ReturnsFeatures, "returns"),
    "too large for float16": (huge, "a.weight would overflow in float16"),
    "returned": (lambda: Net(lambda m, y, x: {"logits": m.a(y), "state": y[:, 0]}), "returns"),
    "returned in an object": (lambda: Net(lambda m, y, x: Result(m.a(y), y)), "is kept"),
    "stored": (lambda: Net(lambda m, y, x: setattr(m, "last", y) or m.a(y)), "is kept"),
    "unread": (lambda: Net(lambda m, y, x: m.a(x)), "nothing reads"),
    "mixes tokens": (lambda: Net(lambda m, y, x: m.a(y.mT)), "whole and in order"),
    "wrong layout": (lambda: Net(norm=trained_dyt(channels_first=True)), "whole and in order"),
    "rolled": (lambda: Net(lambda m, y, x: m.a(y.roll(1, -1))), "whole and in order"),
    "sliced": (lambda: Net(lambda m, y, x: m.a(y[..., :3]), a=nn.Linear(3, 3)), "whole"),
    "is the weight": (lambda: Net(lambda m, y, x: y @ y[0] + m.a(x)), "as a weight"),
    "other input": (lambda: Net(lambda m, y, x: m.a(y) + m.a(x)), "also serves another"),
    "other DyT": (
        lambda: Net(lambda m, y, x: m.a(y) + m.a(m.b(x)), b=trained_dyt()),
        "also serves another",
    ),
    "bias used twice": (lambda: Net(lambda m, y, x: m.a(y) + m.a.bias), "a.bias also serves"),
    "one of two calls": (lambda: Net(lambda m, y, x: m.a(y) + m.norm(x)), "(add)"),
    "tied": (lambda: changed(Net(b=nn.Embedding(WIDTH, WIDTH)), tie), "a.weight is tied to b."),
    "no place for the bias": (lambda: Net(lambda m, y, x: F.linear(y, m.a.weight)), "has no bias"),
    "dtype of its weight": (
        lambda: Net(lambda m, y, x: m.a(y.to(m.norm.weight.dtype))),
        "reads its weight",
    ),
    "its weight on another path": (ReadsOnAnotherPath, "reads its weight"),
    "the linear's on another path": (MultipliesOnAnotherPath, "may also read a.weight"),
    "branch not taken": (
        lambda: Net(lambda m, y, x: m.b(y) if len(x) > 9 else m.a(y), b=linear()),
        "b.weight took no part",
    ),
    "also in a part that did not run": (lambda: with_idle_twin("norm"), "a.a.weight took no part"),
    "linear also in such a part": (lambda: with_idle_twin("a"), "several modules share"),
    "expert not chosen": (
        lambda: Net(experts, norm=trained_dyt(bias=False), b=nn.Parameter(noise(2, WIDTH, WIDTH))),
        "a part of b took no part",
    ),
    "padded convolution": (lambda: image_net(nn.Conv2d(WIDTH, 4, 3, padding=1)), "(conv2d)"),
    "grouped convolution": (lambda: image_net(nn.Conv2d(WIDTH, 4, 1, groups=2)), "(conv2d)"),
    "hooked": (lambda: Net(norm=hooked(trained_dyt())), "has a hook"),
    "hooked linear": (lambda: Net(a=hooked(linear())), "has a hook"),
    "pruned": (lambda: Net(norm=pruned(trained_dyt())), "pruned"),
    "parametrised linear": (lambda: Net(a=parametrizations.weight_norm(linear())), "computed"),
    "subclass": (lambda: Net(norm=Raised(WIDTH)), "forward of its own"),
    "adapter": (lambda: Net(a=Adapted()), "adapter"),
}


@pytest.mark.parametrize(("make", "reason"), STAYS.values(), ids=STAYS)
def test_it_is_left_alone_with_the_reason(make, reason):
    model = make()
    before = copy.deepcopy(model.state_dict())
    assert reason in next(iter(dyt.plan_fold(model, {"x": X}))).reason
    with pytest.warns(UserWarning, match="no DyT could be folded"):
        dyt.fold(model, {"x": X})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


# Each step, and whether it leaves the channels last and their values alone.
STEPS = {
    "batch last but one": (lambda y: y.transpose(0, 1), True),
    "contiguous": (lambda y: y.contiguous(), True),
    "all rows as one": (lambda y: y.reshape(1, -1, WIDTH), True),
    "every other token": (lambda y: y[:, ::2], True),
    "picked": (lambda y: y[torch.tensor([0, -1, 0])], True),
    "rolled tokens": (lambda y: y.roll(1, 1), True),
    "heads and back": (lambda y: y.unflatten(-1, (2, 3)).mT.contiguous().mT.flatten(-2), True),
    "wide and back": (lambda y: y.double().float(), True),
    "shuffled": (lambda y: y.unflatten(-1, (2, 3)).mT.flatten(-2), False),
    "reversed": (lambda y: y[..., torch.arange(WIDTH).flip(0)], False),
    "shifted": (lambda y: y + 1, False),
}


@settings(max_examples=50)
@given(
    paths=st.lists(st.lists(st.sampled_from(list(STEPS)), max_size=4), min_size=1, max_size=3),
    biases=st.tuples(st.booleans(), st.booleans()),
    squash=st.sampled_from(["tanh", "erf", "sigmoid"]),
)
def test_any_paths_keep_the_output_and_harmless_ones_fold(paths, biases, squash):
    def then(model, y, x):
        outputs = []
        for path, reader in zip(paths, model.a, strict=True):
            z = y
            for step in path:
                z = STEPS[step][0](z)
            outputs.append(reader(z))
        return outputs

    readers = nn.ModuleList(linear(bias=biases[0]) for _ in paths)
    model = Net(then, norm=trained_dyt(bias=biases[1], squash=squash), a=readers)
    other = torch.randn(3, 5, WIDTH)
    before = model(other)
    dyt.fold(model, {"x": X})
    torch.testing.assert_close(model(other), before, rtol=1e-5, atol=1e-5)
    if all(STEPS[step][1] for path in paths for step in path):
        assert model.norm.weight is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_are_computed_wide_and_rounded_once(dtype):
    model = Net(norm=trained_dyt(64), a=nn.Linear(64, 64, dtype=dtype))
    scale, offset, weight, bias = (p.double() for p in list(model.parameters())[1:])
    dyt.fold(model, {"x": noise(2, 64).to(dtype)})
    assert torch.equal(model.a.weight, (weight * scale).to(dtype))
    assert torch.equal(model.a.bias, (bias + weight @ offset).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bias_that_cancels_a_saturated_channel_stays_so_that_a_later_cast_is_right(dtype):
    model, x = Net().to(dtype), X.to(dtype, copy=True)
    with torch.no_grad():
        x[..., 0], model.norm.weight[0], model.norm.bias[0] = 50, 100, -100
    before = copy.deepcopy(model).bfloat16()(x.bfloat16())
    assert "cancels" in next(iter(dyt.plan_fold(model, {"x": x}))).reason
    assert torch.equal(dyt.fold(model, {"x": x}).bfloat16()(x.bfloat16()), before)


@pytest.mark.parametrize("bias", [False, True])
def test_training_mode_gives_the_same_output_through_dropout(bias):
    model = Net(lambda m, y, x: m.a(m.b(y)), norm=trained_dyt(bias=bias), b=nn.Dropout()).train()
    outputs = []
    for version in copy.deepcopy(model), dyt.fold(model, {"x": X}):
        torch.manual_seed(1)
        outputs.append(version(X))
    torch.testing.assert_close(*outputs)
    assert (model.norm.weight is None) != bias


def test_an_optimizer_from_before_the_fold_is_refused_and_a_new_one_trains():
    model = Net()
    stale = torch.optim.SGD(model.parameters(), 0.01)
    loss = dyt.fold(model, {"x": X})(X).square().mean()
    loss.backward()
    with pytest.raises(ValueError, match="build it again"):
        stale.step()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert model(X).square().mean() < loss


def fails_if_folded(model, y, x):
    assert model.norm.elementwise_affine
    return model.a(y)


def reads_outside_pytorch(model, y, x):
    return model.a(y) + torch.tensor(y.tolist())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Net(fails_if_folded, a=bare()), "failed its check on the example.*AssertionError"),
        (lambda: Net(reads_outside_pytorch, a=bare()), "changed the output"),
        (lambda: Net(lambda m, y, x: m.a(y) * torch.nan), "no finite tensor"),
        (lambda: Net(lambda m, y, x: types.SimpleNamespace(z=m.a(y))), "no finite tensor"),
    ],
)
def test_after_a_failure_the_model_is_as_it_was(make, message):
    model = make()
    parameters, before = list(map(id, model.parameters())), copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        dyt.fold(model, {"x": X.to(model.a.weight.dtype)})
    assert list(map(id, model.parameters())) == parameters
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in before.modules()]
    assert model.norm.elementwise_affine


def test_what_cannot_be_folded_at_all_gets_a_clear_error():
    sharded = changed(Net(), lambda model: setattr(model.a, "_is_fsdp_managed_module", True))
    for model, inputs, message in [
        (linear(), {"input": X}, "has no DyT"),
        (Net().to("meta"), {"x": X}, "meta device"),
        (sharded, {"x": X}, "fold first, then distribute"),
        (Net(), None, "pass example_inputs"),
        (Net(), {"z": X}, "failed on example_inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            dyt.fold(model, inputs)
    with pytest.raises(TypeError, match="dict of keyword arguments"):
        dyt.fold(Net(), [X])


@pytest.mark.filterwarnings("error")
def test_the_plan_and_the_log_say_what_folds_and_a_second_fold_changes_nothing(caplog):
    model = Net(lambda m, y, x: m.b(m.a(y)), b=trained_dyt())
    table = "norm  into a.weight\nb     left alone: the model returns its output\n\n1 of 2 DyT"
    assert str(dyt.plan_fold(model, {"x": X})).startswith(table)
    with caplog.at_level(logging.INFO, "dyt"):
        once = copy.deepcopy(dyt.fold(model, {"x": X}).state_dict())
    assert table in caplog.text
    torch.testing.assert_close(dyt.fold(model, {"x": X}).state_dict(), once, rtol=0, atol=0)


@pytest.mark.parametrize("setting", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes_inputs_and_a_model_that_shares_the_weights_are_left_as_they_were(setting):
    model = Net(lambda m, y, x: m.a(y) + x.mul_(2), a=linear().requires_grad_(False)).train()
    twin = copy.deepcopy(model, {id(p): p for p in model.parameters()})
    x, before = X.clone(), twin(X.clone())
    with setting():
        dyt.fold(model, {"x": x})
    assert model.norm.weight is None
    assert torch.equal(x, X)
    assert torch.equal(twin(X.clone()), before)
    assert (model.a.training, model.a.weight.requires_grad) == (True, False)
    assert not model.a.weight.is_inference()


def test_weights_that_lie_in_one_buffer_fold_apart():
    model = Net(lambda m, y, x: m.a(y) + m.b(x), b=linear())
    model.b.weight, model.a.weight = map(nn.Parameter, noise(2, WIDTH, WIDTH))
    before = model(X)
    assert dyt.fold(model, {"x": X}).norm.weight is None
    torch.testing.assert_close(model(X), before)


def test_a_layer_put_by_hand_into_a_fused_encoder_is_folded():
    block = nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True, norm_first=True)
    block.norm1 = trained_dyt(eps=1e-5)
    with torch.no_grad():
        before = block.eval()(X)
        assert dyt.fold(block, {"src": X}).norm1.weight is None
        torch.testing.assert_close(block(X), before)
