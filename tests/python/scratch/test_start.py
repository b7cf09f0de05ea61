"""The start that convert gives: live, well conditioned, and never at a trained model's cost."""

import copy

import pytest
import torch
from model_zoo import from_transformers, noise, tiny_llama, tokens
from torch import nn

import dyt

pytestmark = pytest.mark.filterwarnings("error::UserWarning:dyt")


def gradient_of_matrices(model, batch):
    model.zero_grad()
    model(**batch).loss.backward()
    return torch.stack([p.grad.norm() for p in model.parameters() if p.ndim > 1]).norm()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_deep_t5_starts_with_gradients_like_those_of_its_norms(device):
    sizes = {"vocab_size": 64, "d_model": 64, "d_ff": 256, "d_kv": 16, "num_heads": 4}
    sizes |= {"num_layers": 12, "decoder_start_token_id": 0}
    original = from_transformers("T5ForConditionalGeneration", **sizes).eval()
    with torch.device(device):
        model = dyt.convert(from_transformers("T5ForConditionalGeneration", **sizes).eval())
    if device == "meta":
        model.to_empty(device="cpu").tie_weights()
    model.load_state_dict({k: v for k, v in original.state_dict().items() if v.ndim > 1}, False)
    batch = {"input_ids": tokens(16), "labels": tokens(16)}
    assert 0.2 < gradient_of_matrices(model, batch) / gradient_of_matrices(original, batch) < 5


def test_a_stack_with_large_branches_gets_the_gains_of_its_norms():
    layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True, norm_first=True)
    original = nn.TransformerEncoder(layer, 8, nn.LayerNorm(64), enable_nested_tensor=False)
    x, direction = noise(2, 4, 16, 64)
    slopes = [
        torch.autograd.grad(model(x.requires_grad_()), x, direction)[0].norm()
        for model in (original, dyt.convert(copy.deepcopy(original), {"src": x.detach()}))
    ]
    assert slopes[1] / slopes[0] < 3


class PostNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.norm = nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(x + self.branch(x))


def test_a_post_norm_stack_of_the_users_own_keeps_its_signal_with_no_example():
    model = dyt.convert(nn.Sequential(*(PostNorm() for _ in range(24))))
    assert 0.3 < model(noise(64, 16)).std(0).mean() < 3


class NeedsUnitSphere(PostNorm):
    """Past 5 tokens it takes a root that only a normalised input keeps real."""

    def __init__(self):
        super().__init__()
        self.last = nn.LayerNorm(16)

    def forward(self, x):
        y = super().forward(x)
        room = 1.001 - y.square().mean(-1, keepdim=True)
        return self.last(y + room.sqrt() if x.shape[1] > 5 else y)


def test_a_start_that_fails_on_unlike_inputs_is_undone():
    model = NeedsUnitSphere()
    with pytest.raises(ValueError, match=r"a greater length.*input of last has the std nan"):
        dyt.convert(model, {"x": noise(4, 5, 16)})
    assert type(model.norm) is type(model.last) is nn.LayerNorm


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_trained_model_is_refused_unless_the_user_insists(has_weights):
    norm = nn.LayerNorm(64, elementwise_affine=has_weights)
    model, x = nn.Sequential(nn.Linear(64, 64), norm, nn.Linear(64, 64)), noise(32, 64)
    dyt.convert(copy.deepcopy(model))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        (model(x) - 4 * x[:, :1]).square().mean().backward()
        optimizer.step()
    with pytest.raises(ValueError, match=r"looks trained.*dyt\.calibrate.*allow_trained"):
        dyt.convert(model)
    assert model[1] is norm
    assert isinstance(dyt.convert(model, allow_trained=True)[1], dyt.DyT)


class TokenModel(nn.Module):
    def __init__(self, std):
        super().__init__()
        self.table, self.mix, self.std = nn.Embedding(64, 32), nn.Linear(32, 32), std
        self.first, self.last = nn.LayerNorm(32), nn.LayerNorm(32, elementwise_affine=False)
        self.unused = nn.LayerNorm(32)
        self.initialise()

    def initialise(self):
        nn.init.normal_(self.table.weight, std=self.std)
        self.mix.reset_parameters()

    def forward(self, ids):
        x = self.table(ids)
        return self.last(x + self.mix(self.first(x)))


@pytest.mark.parametrize("std", [1.0, 0.02])
def test_the_meta_device_gives_the_same_keys_and_embeddings_of_rms_1(std):
    real = dyt.convert(TokenModel(std), {"ids": tokens()})
    with torch.device("meta"):
        model = TokenModel(std)
    dyt.convert(model, {"ids": tokens()}).to_empty(device="cpu").initialise()
    assert model.state_dict().keys() == real.state_dict().keys()
    for each in real, model:
        assert each.table(torch.arange(64)).std().item() == pytest.approx(1, rel=0.1)


def test_a_norm_that_did_not_run_is_converted_with_slope_1():
    layer = dyt.convert(TokenModel(1.0), {"ids": tokens()}).unused
    torch.testing.assert_close(layer(0.01 * noise(3, 32)), 0.01 * noise(3, 32))
    kept = dyt.convert(TokenModel(1.0), {"ids": tokens()}, exclude="unknown")
    assert (type(kept.unused), type(kept.first)) == (nn.LayerNorm, dyt.DyT)


class Modulated(nn.Module):
    """A block with adaLN and an output layer, both zeroed, as in DiT."""

    def __init__(self):
        super().__init__()
        self.first, self.last = (nn.LayerNorm(16, elementwise_affine=False) for _ in range(2))
        self.modulation, self.head = nn.Linear(4, 48), nn.Linear(16, 32)
        self.branch = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        for parameter in *self.modulation.parameters(), *self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x, condition):
        scale, shift, gate = self.modulation(condition).chunk(3, -1)
        return self.head(self.last(x + gate * self.branch(self.first(x) * (1 + scale) + shift)))


def test_a_zero_initialised_adaln_trains_as_well_as_with_norms():
    x, condition = noise(256, 20).split([16, 4], -1)
    wanted, original = (x * condition[:, :1]).repeat(1, 2), Modulated()
    losses = []
    for model in original, dyt.convert(copy.deepcopy(original), {"x": x, "condition": condition}):
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(80):
            optimizer.zero_grad()
            loss = (model(x, condition) - wanted).square().mean()
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    assert losses[1] < min(1.2 * losses[0], wanted.var() / 3)


def test_planning_leaves_bigbirds_sparse_attention_on():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    blocks = {"num_hidden_layers": 1, "block_size": 4, "num_random_blocks": 1, "sep_token_id": 3}
    model = from_transformers("BigBirdModel", vocab_size=64, **sizes, **blocks).eval()
    before = model(tokens(64))[0]
    dyt.plan(model)
    assert torch.equal(model(tokens(64))[0], before)
    assert dyt.convert(model).attention_type == "block_sparse"


def test_planning_leaves_no_scale_or_hook_behind():
    model = tiny_llama()
    before = [(name, set(vars(m)), len(m._forward_hooks)) for name, m in model.named_modules()]
    dyt.plan(model)
    assert [(n, set(vars(m)), len(m._forward_hooks)) for n, m in model.named_modules()] == before
