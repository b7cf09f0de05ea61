"""dyt.control: the oracle is what the layers of a converted twin hand on."""

import copy
import pickle

import pytest
import torch
from model_zoo import first_tensor, tiny_llama, tokens
from torch import nn
from torch.nn import functional

import dyt


class Weightless(nn.Module):
    """A block with a norm that has no weight, and one that is a call."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64, elementwise_affine=False)
        self.up, self.down, self.head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        x = x + self.down(self.up(self.norm(x)).relu())
        return self.head(functional.rms_norm(x, x.shape[-1:]))


class OffsetNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(64))

    def forward(self, x):
        return (1 + self.weight) * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def with_norm(norm):
    model = Weightless()
    model.norm = norm
    return model


def rms_into(model, names, *inputs):
    sizes = {}
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, name=name: sizes.update({name: args[0].square().mean().sqrt().item()})
        )
    model(*inputs)
    return sizes


@pytest.mark.parametrize(
    "build", [Weightless, lambda: with_norm(nn.LayerNorm(64)), lambda: with_norm(OffsetNorm())]
)
def test_each_norm_hands_on_what_its_dyt_would(build):
    model, x = build(), torch.randn(8, 5, 64)
    converted = dyt.convert(copy.deepcopy(model), x)
    assert dyt.control(model, x) is model
    assert not any(isinstance(module, dyt.DyT) for module in model.modules())
    once = model(x)
    assert torch.equal(pickle.loads(pickle.dumps(dyt.control(model, x)))(x), once)
    wanted = rms_into(converted, ["up", "head"], x)
    assert min(wanted.values()) > 3
    # The bend of tanh takes up to a sixth of a DyT's output.
    assert rms_into(model, ["up", "head"], x) == pytest.approx(wanted, rel=0.25)


@pytest.mark.parametrize("recipe", ["auto", "llm"])
def test_a_language_model_gets_the_same_embeddings_and_is_loaded_whole(recipe, tmp_path):
    model = tiny_llama().eval()
    converted = dyt.convert(copy.deepcopy(model), recipe=recipe)
    plain = model.get_input_embeddings()(tokens())
    scaled = dyt.control(model, recipe=recipe).get_input_embeddings()(tokens())
    assert torch.equal(scaled, converted.get_input_embeddings()(tokens()))
    assert scaled.std() > 3 * plain.std()
    model.save_pretrained(tmp_path)
    restored = dyt.from_pretrained(tmp_path)
    assert torch.equal(first_tensor(restored(tokens())), first_tensor(model(tokens())))


def test_a_dit_keeps_its_gains_through_saving(tmp_path):
    from diffusers import DiTTransformer2DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 4}
    model = DiTTransformer2DModel(num_embeds_ada_norm=3, **sizes).eval()
    inputs = (torch.randn(2, 4, 4, 4), torch.tensor([1, 9]), torch.tensor([0, 2]))
    plain, wanted = model(*inputs).sample, dyt.control(model, inputs)(*inputs).sample
    assert wanted.std() > 2 * plain.std()
    model.save_pretrained(tmp_path)
    assert torch.equal(dyt.from_pretrained(tmp_path)(*inputs).sample, wanted)


def test_on_the_meta_device_the_gain_outlasts_the_models_own_initialisation():
    with torch.device("meta"):
        block = nn.TransformerEncoderLayer(64, 4, norm_first=True)
    dyt.control(block).to_empty(device="cpu").norm1.reset_parameters()
    assert block.norm1(torch.randn(9, 64)).std().item() == pytest.approx(4, rel=0.01)


def test_a_trained_or_a_converted_model_is_refused_and_left_as_it_is():
    model, x = with_norm(nn.LayerNorm(64)), torch.randn(2, 5, 64)
    with pytest.raises(ValueError, match="has not been converted"):
        dyt.control(dyt.convert(copy.deepcopy(model), x), x)
    nn.init.normal_(model.norm.weight)
    before = model(x)
    with pytest.raises(ValueError, match="looks trained"):
        dyt.control(model, x)
    assert type(model) is Weightless
    assert torch.equal(model(x), before)
