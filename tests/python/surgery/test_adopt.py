"""dyt.adopt: the oracle is always the module's own forward, on a copy that was not adopted."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dyt
from dyt.ops import dispatch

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
    "image": (
        {"alpha": (1,), "weight": (C,), "bias": (C,)},
        lambda m, x: (m.alpha * x).tanh() * m.weight[COLUMN] + m.bias[COLUMN],
    ),
}
_AFFINE = {"alpha": (1,), "w": (C,)}
NEARLY = {
    "no alpha of one value": ({"alpha": (C,), "w": (C,)}, lambda m, x: m.w * (m.alpha * x).tanh()),
    "calls exp": (_AFFINE, lambda m, x: m.w * (m.alpha.exp() * x).tanh()),
    "calls clamp": (_AFFINE, lambda m, x: m.w * (m.alpha * x.clamp(-1e6, 1e6)).tanh()),
    "calls bernoulli": (
        _AFFINE,
        lambda m, x: m.w * nn.functional.dropout((m.alpha * x).tanh(), 1e-9, m.training),
    ),
    "values or gradients": (_AFFINE, lambda m, x: (1 + m.w) * (m.alpha * x).tanh()),
    "gradients are not": (_AFFINE, lambda m, x: m.w * (m.alpha.detach() * x).tanh()),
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


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, kernel = [], dispatch.kernel_forward
    monkeypatch.setattr(dispatch, "kernel_forward", lambda *a: calls.append(a) or kernel(*a))
    return calls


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
    (ours, theirs), q = pair("no bias"), torch.randn(2, 5, 3, C).transpose(1, 2)
    torch.testing.assert_close(ours(q), theirs(q), check_stride=True)
    assert kernel_calls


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


def test_a_module_that_differs_only_on_the_real_input_is_put_back():
    class Sly(Theirs):
        def forward(self, x):
            return super().forward(x) if len(x) < 50 else x

    model = nn.Sequential(Sly("no bias"))
    with pytest.raises(ValueError, match="nothing was changed: the output moved"):
        dyt.adopt(model, torch.randn(64, C))
    assert type(model[0]) is Sly
