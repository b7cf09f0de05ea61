"""Every architecture of the zoo, from plan to checkpoint."""

import copy

import pytest
import torch
import transformers
from model_zoo import GATED, QK, STEM, first_tensor
from model_zoo_plans import places, require_as_stored, scales
from model_zoo_signal import SIGNAL_MODELS
from model_zoo_text import TEXT_MODELS

import dyt
from dyt.edits.replacement import make_dyt
from dyt.hub.updating import replace_norms
from dyt.model.norms import survey

ZOO = TEXT_MODELS | SIGNAL_MODELS
each_model = pytest.mark.parametrize("specimen", ZOO.values(), ids=ZOO)


def run(model, specimen):
    return first_tensor(model(**specimen.inputs))


def named_like_norms(model):
    """In these models, though not in all, a class's name gives a norm away."""
    return {
        name
        for name, module in model.named_modules()
        if "Norm" in type(module).__name__
        and not any(module.children())
        and not type(module).__name__.startswith(("_Weight", "GlobalResponse"))
    }


@pytest.mark.parametrize("family", ZOO)
def test_every_norm_is_found_with_its_role(family):
    specimen = ZOO[family]
    model = specimen.build()
    rows = dyt.plan(model, specimen.example)
    require_as_stored(f"{family} scales", scales(rows))
    expected = {name: specimen.role_of(name) for name in named_like_norms(model)}
    assert {r.name: r.role if r.norm.convertible else GATED for r in rows} == expected
    left_alone = {name for name, role in expected.items() if role in (QK, STEM, GATED)}
    assert {row.name for row in rows if row.reason} == left_alone


class Renormalised(torch.nn.Module):
    """A DyT's weight, bias and axis, around the normalisation that it replaced."""

    def __init__(self, layer, kind):
        super().__init__()
        self.layer, self.kind, self.weight, self.eps = layer, kind, layer.weight, layer.eps

    def forward(self, x):
        x = x.movedim(1, -1) if self.layer.channels_first else x
        x = x - x.mean(-1, keepdim=True) if self.kind == "layernorm" else x
        x = x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt()
        x = x if self.layer.weight is None else x * self.layer.weight
        x = x if self.layer.bias is None else x + self.layer.bias
        return x.movedim(-1, 1) if self.layer.channels_first else x


@pytest.mark.parametrize("family", ZOO)
def test_nothing_but_the_normalisation_changes(family):
    specimen = ZOO[family]
    model = specimen.build()
    with torch.no_grad():
        for name in named_like_norms(model):
            for parameter in model.get_submodule(name).parameters():
                parameter.uniform_(0.5, 1.5)
    before = run(model, specimen)
    found = survey(model, specimen.example)
    require_as_stored(f"{family} norms", places(found))
    norms = [norm for norm in found.norms if norm.convertible and norm.kind != "groupnorm"]
    replace_norms(model, {n.name: Renormalised(make_dyt(n, alpha=1), n.kind) for n in norms})
    torch.testing.assert_close(run(model, specimen), before, rtol=1e-4, atol=1e-4)


@each_model
def test_the_converted_model_gets_gradients_and_survives_saving(specimen, tmp_path):
    model = dyt.convert(specimen.build(), specimen.example)
    output = run(model, specimen)
    (output * torch.randn_like(output)).sum().backward()
    for name, layer in model.named_modules():
        if isinstance(layer, dyt.DyT):
            assert layer.alpha.grad.isfinite().all(), name
            assert layer.alpha.grad.any(), name

    if hasattr(model, "save_pretrained"):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.01 * torch.rand_like(parameter)
        model.save_pretrained(tmp_path)
        restored = dyt.from_pretrained(tmp_path)
    else:
        restored = copy.deepcopy(model)
    assert type(restored) is type(model)
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(run(restored, specimen), run(model, specimen), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("given", [torch.contiguous_format, torch.channels_last])
def test_a_convnext_hands_on_the_memory_format_that_its_norms_did(given, tmp_path):
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    model, x = transformers.ConvNextModel(config), torch.randn(2, 3, 16, 16).to(memory_format=given)

    def strides(model):
        return [states.stride() for states in model(x, output_hidden_states=True).hidden_states]

    wanted = strides(model)
    dyt.convert(model).save_pretrained(tmp_path)
    assert strides(model) == strides(dyt.from_pretrained(tmp_path)) == wanted
