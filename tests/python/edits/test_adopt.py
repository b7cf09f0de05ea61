"""dyt.adopt: the oracle is always the module's own forward, on a copy that was not adopted."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import dyt

C = 6
COLUMN = (slice(None), None, None)
# Each has its parameters' shapes, and what it computes.
KINDS = {
    "four lines": (
        {"alpha": (1,), "weight": (C,), "bias": (C,)},
        lambda m, x: torch.tanh(m.alpha * x) * m.weight + m.bias,
    ),
    "gamma and beta": (
        {"beta": (1, 1, C), "gamma": (1, 1, C), "a": ()},
        lambda m, x: torch.addcmul(m.beta, m.gamma, (x * m.a).tanh()),
    ),
    "no bias": ({"alpha": (1,), "weight": (C,)}, lambda m, x: m.weight * (m.alpha * x).tanh()),
    "alpha alone": ({"alpha": (1,)}, lambda m, x: (m.alpha * x).tanh()),
    "erf": (
        {"s": (1,), "alpha": (1,), "w": (C,), "b": (C,)},
        lambda m, x: m.w * torch.erf(m.alpha * x + m.s) + m.b,
    ),
    "casts back": (
        {"alpha": (1,), "w": (C,)},
        lambda m, x: (m.w * (m.alpha * x.float()).tanh()).to(x.dtype),
    ),
    "image, permuted": (
        {"alpha": (1,), "w": (C,)},
        lambda m, x: (m.w * (m.alpha * x.permute(0, 2, 3, 1)).tanh()).permute(0, 3, 1, 2),
    ),
    "hardtanh": (
        {"alpha": (1,), "w": (C,)},
        lambda m, x: m.w * nn.functional.hardtanh(m.alpha * x),
    ),
    "per channel": (
        {"alpha": (C,), "s": (1, C), "w": (C,)},
        lambda m, x: m.w * (m.alpha * x + m.s).tanh(),
    ),
    "per channel, image": ({"alpha": (C, 1, 1)}, lambda m, x: (m.alpha * x).tanh()),
    "offsets": (
        {"alpha": (1,), "w": (C,)},
        lambda m, x: (1 + m.w) * ((m.alpha + 0.5) * x).tanh(),
    ),
    "offset after a cast": (
        {"alpha": (C,), "w": (C,)},
        lambda m, x: ((1.0 + m.w.float()) * (m.alpha * x.float()).tanh()).type_as(x),
    ),
    "image": (
        {"alpha": (1,), "weight": (C,), "bias": (C,)},
        lambda m, x: (m.alpha * x).tanh() * m.weight[COLUMN] + m.bias[COLUMN],
    ),
}
_AFFINE = {"alpha": (1,), "w": (C,)}
NEARLY = {
    "along the channels": ({"alpha": (C, 1), "w": (C,)}, lambda m, x: m.w * (m.alpha * x).tanh()),
    "calls exp": (_AFFINE, lambda m, x: m.w * (m.alpha.exp() * x).tanh()),
    "calls clamp": (_AFFINE, lambda m, x: m.w * (m.alpha * x.clamp(-1e6, 1e6)).tanh()),
    "calls dropout": (
        _AFFINE,
        lambda m, x: m.w * nn.functional.dropout((m.alpha * x).tanh(), 1e-9, m.training),
    ),
    "values or gradients": (_AFFINE, lambda m, x: m.w * (1 + m.alpha * x).tanh()),
    "calls detach": (_AFFINE, lambda m, x: m.w * (m.alpha.detach() * x).tanh()),
    "are not those": (_AFFINE, lambda m, x: 1.001 * m.w * (m.alpha * x).tanh()),
    "from one call to the next": (
        _AFFINE,
        lambda m, x: (setattr(m, "calls", m.calls + 1), m.w * (m.alpha * x).tanh())[1],
    ),
}


class Theirs(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls = kind, 0
        for name, shape in (KINDS | NEARLY)[kind][0].items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape)))

    def forward(self, x, times=1):
        y = (KINDS | NEARLY)[self.kind][1](self, x)
        return y if times == 1 else times * y


def pair(kind):
    torch.manual_seed(0)
    theirs = Theirs(kind)
    ours = copy.deepcopy(theirs)
    assert dyt.adopt(ours).adopted == ("",)
    return ours, theirs


def with_gradients(module, x):
    y = module(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])


@pytest.mark.parametrize("kind", KINDS)
def test_a_dyt_runs_on_the_kernel_with_the_same_values_and_gradients(kind, kernel_calls):
    (ours, theirs), x = pair(kind), torch.randn(2, C, C, C)
    torch.testing.assert_close(
        with_gradients(ours, x), with_gradients(theirs, x), rtol=1e-4, atol=1e-4
    )
    assert len(kernel_calls) == 1


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(KINDS)),
    st.lists(st.sampled_from([1, 2, C]), min_size=0, max_size=5),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int64]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.randoms(use_true_random=False),
)
def test_any_input_gets_the_answer_or_the_error_that_it_did(kind, sizes, dtype, own, random):
    ours, theirs = (copy.deepcopy(module).to(own) for module in PAIRS[kind])
    x = torch.randn(sizes).to(dtype).permute(random.sample(range(len(sizes)), len(sizes)))
    try:
        wanted = theirs(x)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            ours(x)
        return
    found = ours(x)
    torch.testing.assert_close(found, wanted, rtol=0.03, atol=0.03)
    assert found.is_contiguous() == wanted.is_contiguous()


PAIRS = {kind: pair(kind) for kind in KINDS}


@pytest.mark.parametrize("reason", NEARLY)
def test_what_is_only_nearly_a_dyt_is_left_with_the_reason(reason):
    model = nn.Sequential(nn.Linear(C, C), Theirs(reason), nn.Tanh(), nn.LayerNorm(C), dyt.DyT(C))
    report = dyt.adopt(model, torch.randn(2, C))
    assert (report.adopted, list(report.left), type(model[1])) == ((), ["1"], Theirs)
    assert reason in str(report)


def test_an_optimizer_a_checkpoint_and_a_hook_from_before_go_on_working(kernel_calls):
    model, x, seen = (
        nn.Sequential(nn.Linear(C, C), Theirs("gamma and beta")),
        torch.randn(2, 3, C),
        [],
    )
    other, saved = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizers = {each: torch.optim.SGD(each.parameters(), 0.1) for each in (model, other)}
    model[1].register_forward_hook(lambda *_: seen.append(1))
    dyt.adopt(model)
    for each, optimizer in optimizers.items():
        each(x).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), other.state_dict())
    model.load_state_dict(saved)
    assert len(seen) == len(kernel_calls) == 1


def test_queries_keep_their_order_in_memory(kernel_calls):
    (ours, theirs), sliced = pair("no bias"), torch.randn(2, 5, 9, C)[:, :, 3:6]
    for q in (sliced, sliced.transpose(1, 2), sliced.contiguous().transpose(1, 2)):
        torch.testing.assert_close(ours(q), theirs(q), check_stride=True)
    assert len(kernel_calls) == 3


MODULATIONS = {
    "indexed": (lambda t, a, b: t * (1 + a[:, None]) + b.unsqueeze(1), (5, C), (C,)),
    "with an axis for the tokens": (lambda t, a, b: torch.addcmul(b, t, a), (5, C), (1, C)),
    "image": (lambda t, a, b: (a + 1).view(-1, C, 1, 1) * t, (C, 2, 3), (C,)),
}


class Modulated(nn.Module):
    def __init__(self, modulate):
        super().__init__()
        self.alpha, self.modulate = nn.Parameter(torch.tensor([0.5])), modulate
        self.register_buffer("width", torch.zeros(C))

    def forward(self, x, scale, shift):
        return self.modulate(torch.tanh(self.alpha * x), scale, shift)


@pytest.mark.parametrize("name", MODULATIONS)
def test_a_weight_and_a_bias_for_each_example_stay_on_the_kernel_for_any_batch(name, kernel_calls):
    modulate, shape, own = MODULATIONS[name]
    ours, theirs = Modulated(modulate), Modulated(modulate)
    assert dyt.adopt(ours).adopted == ("",)
    for batch in range(1, 21):
        x, both = torch.randn(batch, *shape), torch.randn(batch, 2, *own, requires_grad=True)
        outputs = [module(x, *both.unbind(1)) for module in (ours, theirs)]
        torch.testing.assert_close(*((y, torch.autograd.grad(y, both, x)) for y in outputs))
    assert len(kernel_calls) == 20


def test_values_for_each_token_are_not_taken_for_those_of_each_example():
    theirs = Modulated(MODULATIONS["with an axis for the tokens"][0])
    dyt.adopt(ours := copy.deepcopy(theirs))
    for shape in ((3, 1, C), (3, C), (3, 3, C), (1, 3, C), (3, 1, 1), (C,), ()):
        arguments = torch.randn(3, 3, C), torch.randn(shape), torch.randn(shape)
        torch.testing.assert_close(ours(*arguments), theirs(*arguments))


def test_other_arguments_and_a_changed_setting_go_to_its_own_forward():
    (ours, theirs), x = pair("four lines"), torch.randn(2, C)
    torch.testing.assert_close(ours(x, times=3), theirs(x, times=3))
    ours.kind = theirs.kind = "no bias"
    torch.testing.assert_close(ours(x), theirs(x))


def test_a_copy_stays_adopted_a_pickle_needs_no_dyt_and_it_compiles(kernel_calls):
    (ours, theirs), x = pair("four lines"), torch.randn(2, C)
    assert dyt.adopt(ours, x).adopted == ("",)
    kernel_calls.clear()
    torch.testing.assert_close(copy.deepcopy(ours)(x), theirs(x))
    assert kernel_calls
    stored = pickle.dumps(ours)
    assert b"dyt" not in stored
    torch.testing.assert_close(pickle.loads(stored)(x), theirs(x))
    torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(x), theirs(x))


def test_a_model_whose_output_moves_is_put_back(monkeypatch):
    monkeypatch.setattr("dyt.edits.adoption.apply", lambda x, *_: x.clone())
    model = nn.Sequential(Theirs("no bias"))
    with pytest.raises(ValueError, match="nothing was changed: the output moved"):
        dyt.adopt(model, torch.randn(64, C))
    assert type(model[0]) is Theirs


def test_a_first_call_in_a_checkpoint_or_a_transform_is_like_any_other():
    x = torch.randn(3, C, requires_grad=True)
    for run in (
        lambda m: torch.autograd.grad(checkpoint(m, x, use_reentrant=False).sum(), x),
        lambda m: torch.func.vmap(m)(x),
        lambda m: torch.func.grad(lambda x: m(x).sum())(x),
        lambda m: torch.export.export(m, (x,)).module()(x),
    ):
        torch.testing.assert_close(*map(run, pair("four lines")))
