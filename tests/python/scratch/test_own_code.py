"""Models as researchers write them: norms that are calls, bare positions, their own start."""

import copy
import pickle

import pytest
import torch
import transformers
from model_zoo import noise, tokens
from model_zoo_text import TEXT_MODELS
from plain_models import PlainModel
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dyt

IDS = tokens() % 12


def norm(x):
    return functional.rms_norm(x, (x.size(-1),))


def modulated(x, scale):
    return functional.layer_norm(x, x.shape[-1:]) * scale


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.down = nn.Linear(16, 48), nn.Linear(16, 32), nn.Linear(32, 16)
        self.gamma = nn.Parameter(torch.full([16], 0.5))

    def forward(self, x):
        q, k, v = self.qkv(norm(x)).chunk(3, dim=-1)
        x = x + functional.scaled_dot_product_attention(norm(q), norm(k), v)
        return x + checkpoint(self.__feed, x, use_reentrant=False)

    def __feed(self, x):
        return self.down(self.up(functional.layer_norm(x, [16], weight=self.gamma)).relu())


class Net(nn.Module):
    def __init__(self, positions="parameter"):
        super().__init__()
        self.tokens, self.block, self.last = nn.Embedding(12, 16), Block(), nn.RMSNorm(16)
        nn.init.normal_(self.tokens.weight, std=0.02)
        rows = 0.02 * noise(8, 16)
        self.positions = {
            "parameter": nn.Parameter(rows[None]),
            "table": nn.Embedding.from_pretrained(rows, freeze=False),
        }[positions]

    def forward(self, ids):
        rows = getattr(self.positions, "weight", self.positions)
        return self.last(self.block(self.tokens(ids) + rows[..., : ids.shape[1], :]))


def by_hand(net):
    """What a converted Net computes, from its state dict."""
    state, block = net.state_dict(), net.block

    def squash(name, x):
        gain = state.get(f"{name}.gain", state.get(f"{name}.weight"))
        return gain * torch.tanh(state[f"{name}.alpha"] * x)

    rows = state.get("positions", state.get("positions.weight"))[..., :6, :]
    [tokens_scale, positions_scale] = [x for key, x in state.items() if key.endswith(".scale")]
    assert tokens_scale == positions_scale == pytest.approx(50, rel=0.2)
    x = tokens_scale * (state["tokens.weight"][IDS] + rows)
    q, k, v = block.qkv(squash("block.called_norm_1", x)).chunk(3, dim=-1)
    x = x + functional.scaled_dot_product_attention(norm(q), norm(k), v)
    x = x + block.down(block.up(0.5 * squash("block.called_norm_0", x)).relu())
    return squash("last", x)


@pytest.mark.parametrize("positions", ["parameter", "table"])
def test_calls_of_norms_are_replaced_and_bare_positions_are_scaled(positions):
    net = Net(positions)
    roles = [row.role for row in dyt.plan(net, IDS)]
    assert roles == ["attention", "query_key", "query_key", "feed_forward", "final"]
    assert type(net.block) is Block

    dyt.convert(net, (IDS,))
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    for version in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net)), compiled):
        torch.testing.assert_close(version(IDS), by_hand(net))
    net(IDS).square().sum().backward()
    assert all(parameter.grad.any() for parameter in net.parameters())
    assert not dyt.check(net, IDS)
    assert type(Net().block) is Block


def test_a_state_dict_from_before_positions_were_scaled_keeps_them_unscaled():
    state = dyt.convert(Net(), IDS).state_dict()
    del state["dyt_scale_positions.scale"]
    net = dyt.convert(Net(), IDS)
    net.load_state_dict(state)
    assert net.dyt_scale_positions.scale == 1


def test_such_a_model_of_transformers_saves_and_loads(tmp_path):
    class Own(transformers.PreTrainedModel):
        config_class = transformers.GPT2Config

        def __init__(self, config):
            super().__init__(config)
            self.net = Net()
            self.post_init()

        def forward(self, input_ids):
            return norm(self.net(input_ids))

    model = dyt.convert(Own(transformers.GPT2Config()), IDS)
    model.net.dyt_scale_positions.scale.data /= 2
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(dyt.from_pretrained(tmp_path, model_class=Own)(IDS), model(IDS))


class Modulated(Net):
    def forward(self, ids):
        return modulated(super().forward(ids), 2)


class Generating(Net):
    def generate(self, x):
        return norm(x)


@pytest.mark.parametrize(
    ("kind", "function"), [(Modulated, modulated), (Generating, Generating.generate)]
)
def test_a_call_that_cannot_be_replaced_is_named_by_its_line(kind, function):
    net, line = kind(), function.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"test_own_code\.py:{line} cannot become a DyT"):
        dyt.convert(net, IDS)
    assert (type(net), type(net.block), type(net.last)) == (kind, Block, nn.RMSNorm)
    assert "test_own_code.py" in " ".join(dyt.plan(net, IDS, exclude="calls").notes)
    assert type(dyt.convert(net, IDS, exclude="calls").block) is Block


def test_an_example_of_another_type_or_with_too_many_arguments_is_refused():
    with pytest.raises(TypeError, match="a tensor, a tuple of arguments or a dict"):
        dyt.plan(Net(), [IDS])
    with pytest.raises(TypeError, match=r"2 arguments.*\['ids'\]"):
        dyt.plan(Net(), (IDS, IDS))


def starts_of(model):
    return {k: x for k, x in model.state_dict().items() if "norm" in k or "scale" in k}


@pytest.mark.parametrize("affine", [True, False])
def test_check_finds_a_later_initialisation_and_restart_mends_it(affine):
    late = dyt.convert(PlainModel(std=1.0, affine=affine), IDS)
    late.initialise(0.02)
    wanted = PlainModel(affine=affine)
    wanted.load_state_dict(late.state_dict(), strict=False)
    if affine:
        for layer in (wanted.norm, wanted.final):
            layer.reset_parameters()
    assert [finding.kind for finding in dyt.check(late, IDS)] == ["start_undone"]
    parameters = list(late.parameters())
    assert not dyt.check(dyt.restart(late, IDS), IDS)
    assert all(a is b for a, b in zip(parameters, late.parameters(), strict=True))
    torch.testing.assert_close(
        starts_of(late), starts_of(dyt.convert(wanted, IDS)), rtol=0.1, atol=0
    )


def test_restart_gives_a_model_that_was_built_with_dyt_the_recipe():
    from timm.models import VisionTransformer

    def vit(**options):
        torch.manual_seed(0)
        return VisionTransformer(16, 8, embed_dim=32, depth=2, num_heads=2, **options)

    built = dyt.restart(vit(norm_layer=dyt.DyT))
    torch.testing.assert_close(starts_of(built), starts_of(dyt.convert(vit())), rtol=1e-3, atol=0)
    with pytest.raises(ValueError, match=r"call dyt\.convert"):
        dyt.restart(vit())


def test_queries_start_at_rms_1_as_behind_their_norm():
    model, sizes = dyt.convert(TEXT_MODELS["qwen3"].build(), tokens(), include="query_key"), []
    layer = model.model.layers[0].self_attn.q_norm
    layer.register_forward_hook(lambda _, x, y: sizes.append(y.square().mean().sqrt().item()))
    model(tokens())
    assert sizes == [pytest.approx(1, abs=0.1)]


def test_a_high_rate_cannot_turn_a_small_alpha_round_and_leaves_a_plain_one_free():
    started, plain = dyt.convert(TEXT_MODELS["llama"].build()).model.norm, dyt.DyT(4)
    wanted = started.init_alpha * 0.9**3
    for layer in (copy.deepcopy(started), started):
        optimizer = torch.optim.Adam([layer.alpha, plain.alpha], lr=0.04)
        for _ in range(3):
            layer.alpha.grad, plain.alpha.grad = torch.ones(1), torch.ones(1)
            optimizer.step()
        assert layer.alpha.item() == pytest.approx(wanted)
    assert plain.alpha.item() == pytest.approx(0.5 - 6 * 0.04)


def test_check_takes_several_optimizers():
    model = dyt.convert(PlainModel(), IDS)
    matrices, rest = (group["params"] for group in dyt.param_groups(model, 0))
    optimizers = [torch.optim.SGD(matrices), torch.optim.Adam(rest)]
    assert not dyt.check(model, IDS, optimizers)
    assert [finding.kind for finding in dyt.check(model, IDS, optimizers[:1])] == [
        "not_in_optimizer"
    ]
