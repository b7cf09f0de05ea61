"""Norms are told by what they compute, and whatever DyT cannot replace is listed."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model_zoo import noise
from torch import nn
from torch.nn import functional

import dyt
from dyt.edits.replacement import make_dyt
from dyt.model.norms import find_norms


class Disguised(nn.Module):
    """Any plain norm, under names that say nothing."""

    def __init__(self, width, *, centres=True, axis=-1, offset=0.0, parameters=2):
        super().__init__()
        self.centres, self.axis, self.offset = centres, axis, offset
        self.second = nn.Parameter(torch.zeros(width)) if parameters > 1 else None
        self.first = nn.Parameter(torch.full((width,), 1 - offset)) if parameters else None

    def forward(self, x):
        x = x.movedim(self.axis, -1)
        x = x - x.mean(-1, keepdim=True) if self.centres else x
        x = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        x = x if self.first is None else x * (self.first + self.offset)
        return (x if self.second is None else x + self.second).movedim(-1, self.axis)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@settings(max_examples=40)
@given(
    width=st.integers(2, 9),
    centres=st.booleans(),
    axis=st.sampled_from([-1, 1]),
    offset=st.sampled_from([0.0, 1.0]),
    parameters=st.integers(0, 2),
)
def test_any_plain_norm_is_mirrored_even_where_all_axes_are_equally_long(width, **form):
    source = Disguised(width, **form)
    with torch.no_grad():
        for parameter in source.parameters():
            parameter.uniform_(-1, 1)
    x = noise(width, width, width, width)
    (norm,) = find_norms(nn.Sequential(source), {"input": x})
    assert norm.kind == ("layernorm" if source.centres else "rmsnorm")
    assert norm.eps == pytest.approx(1e-6, rel=0.1)

    layer = make_dyt(norm, alpha=0.7)
    expected = torch.tanh(0.7 * x).movedim(source.axis, -1)
    if source.first is not None:
        expected = expected * (source.first + source.offset)
    if source.second is not None:
        expected = expected + source.second
    torch.testing.assert_close(layer(x), expected.movedim(-1, source.axis))
    assert len(list(layer.parameters())) == 1 + form["parameters"]


def test_a_textbook_norm_with_the_unbiased_deviation_is_a_layernorm():
    class Textbook(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.ones(1, 1, 6)), nn.Parameter(torch.zeros(1, 1, 6))

        def forward(self, x):
            return self.a * (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 1e-6) + self.b

    (norm,) = find_norms(nn.Sequential(Textbook()))
    assert (norm.kind, norm.normalized_shape, norm.skip_reason) == ("layernorm", (6,), None)


def test_a_norm_over_several_axes_keeps_them():
    model = dyt.convert(nn.Sequential(nn.LayerNorm((3, 5)), nn.RMSNorm((3, 5))))
    assert [layer.weight.shape for layer in model] == [(3, 5), (3, 5)]


def test_a_class_that_picks_its_axis_by_rank_is_read_per_instance():
    class ByRank(nn.LayerNorm):
        def forward(self, x):
            axis = 1 if x.ndim == 4 else -1
            return super().forward(x.movedim(axis, -1)).movedim(-1, axis)

    model = nn.Sequential(ByRank(4), nn.Flatten(1, 2), ByRank(4))
    norms = find_norms(model, {"input": noise(2, 4, 4, 4)})
    assert [norm.channels_first for norm in norms] == [True, False]


@pytest.mark.parametrize(
    "module",
    [nn.Softmax(-1), nn.Tanh(), nn.Identity(), nn.PReLU(8), nn.Dropout(), Lambda(torch.sign)],
    ids=lambda module: type(module).__name__,
)
def test_what_does_not_normalise_is_no_norm(module):
    assert find_norms(nn.Sequential(module)) == []


def test_a_layernorm_subclass_that_does_not_normalise_is_no_norm():
    class Disabled(nn.LayerNorm):
        def forward(self, x):
            return x * self.weight

    assert find_norms(nn.Sequential(Disabled(8))) == []


def test_a_module_that_is_only_named_like_a_norm_is_listed_and_left():
    class FancyRMSNorm(nn.Linear):
        pass

    (row,) = dyt.plan(nn.Sequential(FancyRMSNorm(8, 8)))
    assert "despite its name" in row.reason


def test_groupnorm_with_one_group_is_not_taken_for_a_layernorm():
    by_function = Lambda(lambda x: functional.group_norm(x, 1))
    norms = find_norms(nn.Sequential(nn.GroupNorm(1, 8), by_function))
    assert [norm.kind for norm in norms] == ["groupnorm", "other"]
    assert all(norm.skip_reason for norm in norms)


@pytest.mark.parametrize("name", ["LayerNormAct", "LayerNormAct2d", "BatchNormAct2d"])
def test_a_norm_with_a_fused_activation_is_listed_and_cannot_be_opted_in(name):
    import timm.layers

    model = nn.Sequential(getattr(timm.layers, name)(8), nn.LayerNorm(8))
    assert "fused activation" in dyt.plan(model).rows[0].reason
    with pytest.raises(ValueError, match="include takes in 0, which cannot become a DyT"):
        dyt.convert(model, include="0")
    assert type(dyt.convert(model)[0]).__name__ == name


class OptionalGate(nn.RMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate.sigmoid())


class Parent(nn.Module):
    def __init__(self, norm, use):
        super().__init__()
        self.norm, self.use = norm, use

    def forward(self, x):
        return self.use(self.norm, x)


@pytest.mark.parametrize(
    ("norm", "use", "reason"),
    [
        (OptionalGate(8), lambda norm, x: norm(x, x), "second input (gate)"),
        (nn.LayerNorm(8), lambda norm, x: norm(input=x), "keyword input"),
        (nn.LayerNorm(8), lambda norm, x: x * norm.weight, "reads"),
        (Disguised(8, parameters=0), lambda norm, x: (norm(x), norm(x[..., :4])), "widths"),
    ],
)
def test_a_norm_used_in_a_way_that_dyt_cannot_follow_is_listed_with_the_reason(norm, use, reason):
    (row,) = dyt.plan(Parent(norm, use), {"x": noise(2, 3, 8)})
    assert reason in row.reason


def test_an_optional_gate_counts_unless_a_trace_shows_that_it_is_unused():
    model = Parent(OptionalGate(8), lambda norm, x: norm(x))
    assert "gate" in dyt.plan(model).rows[0].reason
    assert dyt.plan(model, {"x": noise(2, 3, 8)}).rows[0].reason is None


def test_a_parent_that_would_use_the_weight_on_a_gpu_keeps_its_norm():
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.fused, self.plain = nn.RMSNorm(8), nn.RMSNorm(8)

        def kernel(self, x):
            return functional.rms_norm(x, (8,), self.fused.weight)

        def forward(self, x):
            x = self.kernel(x) if x.is_cuda else self.fused(x)
            return self.plain(x.to(self.plain.weight.dtype))

    fused, plain = dyt.plan(Fused(), {"x": noise(2, 3, 8)})
    assert "parent reads its weight" in fused.reason
    assert plain.reason is None


def test_a_functional_norm_that_cannot_be_replaced_is_an_error_unless_it_is_excluded():
    model = Parent(nn.LayerNorm(8), lambda norm, x: functional.layer_norm(norm(x), (8,)))
    with pytest.raises(ValueError, match=r"test_recognition\.py:\d+ cannot become a DyT"):
        dyt.convert(model, {"x": noise(2, 3, 8)})
    assert "in no norm module" in str(dyt.plan(model, {"x": noise(2, 3, 8)}, exclude="calls"))
