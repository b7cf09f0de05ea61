"""The simulation computes what the model does, up to rounding, and can be trained."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from trained_models import build

import dyt
from dyt.cli.export.inputs import find_inputs
from dyt.integer.boosts import Boost
from dyt.integer.grids import Range, rounded_rows
from dyt.integer.scales import Scales
from dyt.integer.simulation import Simulation
from dyt.post_training.outliers import penalising

pytestmark = pytest.mark.filterwarnings("ignore")


def relative_error(found, wanted):
    return float((found - wanted).detach().norm() / wanted.detach().norm())


def simulated(model, batch, trained=()):
    simulation = Simulation(model.eval(), batch, trained)
    simulation.calibrate([batch])
    return simulation


@settings(max_examples=30, deadline=None, derandomize=True)
@given(power=st.integers(-12, 4), zero=st.integers(0, 255), bits=st.sampled_from([8, 16]))
def test_rounding_is_pytorchs(power, zero, bits):
    step = 2.0**power
    x = (torch.randn(500) * step * 2**bits).requires_grad_()
    ours = Range(step, zero, bits).round(x)
    theirs = torch.fake_quantize_per_tensor_affine(x, step, zero, 0, 2**bits - 1)
    assert torch.equal(ours, theirs)
    (ours,), (theirs,) = (torch.autograd.grad(y.sum(), x) for y in (ours, theirs))
    is_at_an_end = ((x / step + zero - (2**bits - 1) / 2).abs() - (2**bits - 1) / 2).abs() <= 0.5
    assert torch.equal(ours[~is_at_an_end], theirs[~is_at_an_end])


def test_weights_round_by_row_as_in_pytorch():
    weight = torch.randn(6, 40) * torch.logspace(-3, 2, 6)[:, None]
    steps, zeros = weight.abs().amax(dim=1) / 127, torch.zeros(6, dtype=torch.int32)
    wanted = torch.fake_quantize_per_channel_affine(weight, steps, zeros, 0, -127, 127)
    torch.testing.assert_close(rounded_rows(weight), wanted)


def gpt2():
    sizes = {"vocab_size": 32, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


@pytest.mark.parametrize("family", ["bert", "llama", "t5", "vit", "wav2vec2", "gpt2"])
def test_a_model_is_simulated_at_other_sizes(family):
    model = dyt.convert(gpt2() if family == "gpt2" else build(family)[0]).eval()
    for layer in model.modules():
        if isinstance(layer, dyt.DyT) and layer.bias is not None:
            nn.init.normal_(layer.bias, std=0.3)
            layer.weight.data *= torch.rand_like(layer.weight) + 0.5
    inputs = find_inputs(model)
    simulation, other = Simulation(model, inputs.make()), inputs.make(1.3)
    simulation.calibrate([other])
    first = {name: x[:1] for name, x in other.items()}
    assert 1e-4 < relative_error(simulation(**first)[0], model(**first)[0]) < 0.1


def test_padding_does_not_reach_real_tokens():
    model = dyt.convert(build("bert")[0])
    ids, mask = torch.randint(3, 32, (4, 12)), torch.ones(4, 12, dtype=torch.long)
    mask[1:, 5:] = 0
    simulation = simulated(model, {"input_ids": ids, "attention_mask": mask})
    padded = simulation(input_ids=ids, attention_mask=mask)[0][1:, :5]
    cut = simulation(input_ids=ids[1:, :5], attention_mask=mask[1:, :5])[0]
    assert relative_error(padded, cut) < 0.01


class Outlying(nn.Module):
    """Channel 0 of its stream is 40 times the others, and nothing reads it."""

    def __init__(self, **options):
        super().__init__()
        self.first, self.second, self.last = (nn.Linear(32, 32) for _ in range(3))
        self.layer = dyt.DyT(32, init_alpha=0.02, **options)
        self.first.weight.data[0] *= 40
        self.last.weight.data[:, 0] = 0
        nn.init.zeros_(self.last.bias)

    def forward(self, x):
        return self.last(self.layer(self.first(x) + self.second(x)))


def test_small_channels_keep_their_precision_beside_an_outlier():
    model, batch = Outlying(), {"x": torch.randn(64, 8, 32)}
    simulation = simulated(model, batch)
    evened = relative_error(simulation(**batch), model(**batch))
    plain = {name: Boost(*torch.ones(2, 32)) for name in simulation.scales.boosts}
    simulation.calibrate([batch], Scales(plain))
    assert evened < 0.05 < 0.2 < relative_error(simulation(**batch), model(**batch))


@pytest.mark.parametrize("options", [{"init_shift": 0.4}, {"squash": "erf"}, {"squash": "isru"}])
def test_other_forms_of_the_layer(options):
    model = nn.Sequential(nn.Linear(8, 8), dyt.DyT(8, **options), nn.Linear(8, 8))
    model[1].alpha.data *= -1
    batch = {"input": torch.randn(64, 8)}
    assert relative_error(simulated(model, batch)(**batch), model(**batch)) < 0.03


def test_gradients_are_nearly_those_of_the_model():
    model, batch = Outlying(), {"x": torch.randn(64, 8, 32)}
    trained = [model.second.weight, model.layer.weight, model.layer.alpha, model.last.weight]
    simulation = simulated(model, batch, trained)
    ours, theirs = (
        torch.autograd.grad(m(**batch).square().sum(), trained) for m in (simulation, model)
    )
    ours, theirs = ([*found[:3], found[3][:, 1:]] for found in (ours, theirs))
    assert max(map(relative_error, ours, theirs)) < 0.15


def test_activations_that_overflow_are_refused():
    with pytest.raises(ValueError, match="NaN or infinite"):
        simulated(Outlying(), {"x": torch.full((2, 3, 32), torch.nan)})


def test_only_a_tokens_outlying_value_is_penalised():
    layer = nn.Linear(8, 8, bias=False)
    nn.init.eye_(layer.weight)
    x = torch.ones(20, 8)
    x[3, 5] = 50
    x.requires_grad_()
    with penalising(layer) as penalty:
        layer(x)
    (gradient,) = torch.autograd.grad(penalty(), x)
    assert gradient.nonzero().tolist() == [[3, 5]]
    assert gradient[3, 5] > 0
