import copy
import itertools
import threading
import types

import carrier_models
import pytest
import torch
import transformers
from torch import nn
from trained_models import SIZE, Experts, Stack, batches

import dyt
from dyt.model.norms import find_norms
from dyt.trained.fitting.front_end import FrontEnd


def joined(data):
    return torch.cat([batch["x"] for batch in data])


def norm_outputs(model, x):
    outputs = []
    hooks = [n.register_forward_hook(lambda _, __, y: outputs.append(y)) for n in model.norms]
    model(x)
    for hook in hooks:
        hook.remove()
    return [y.detach().flatten(0, 1) for y in outputs]


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("squash", ["tanh", "erf", "sigmoid"])
def test_each_layer_gives_its_norms_mean_and_spread_in_the_converted_model(kind, squash):
    original, data = Stack(kind, depth=4), batches()
    model = copy.deepcopy(original)
    assert dyt.calibrate(model, data, squash=squash) is model
    assert all(type(layer) is dyt.DyT and layer.squash == squash for layer in model.norms)
    x = joined(data)
    for ours, theirs in zip(norm_outputs(model, x), norm_outputs(original, x), strict=True):
        torch.testing.assert_close(ours.mean(0), theirs.mean(0), atol=2e-3, rtol=0)
        torch.testing.assert_close(ours.std(0), theirs.std(0), atol=2e-3, rtol=0)


def test_it_is_far_closer_than_the_plain_swap_on_other_data():
    original, x = Stack(), joined(batches(seed=1))
    swapped = copy.deepcopy(original)
    for i, norm in enumerate(original.norms):
        swapped.norms[i] = dyt.DyT(16)
        swapped.norms[i].load_state_dict(norm.state_dict(), strict=False)
    calibrated = dyt.calibrate(copy.deepcopy(original), batches())
    errors = [(model(x) - original(x)).square().mean() for model in (calibrated, swapped)]
    assert errors[0] < 0.6 * errors[1]


def test_padding_and_massive_tokens_do_not_move_the_fit():
    x = joined(batches())
    expected = dyt.calibrate(Stack(depth=1), [{"x": x}]).state_dict()
    extended = torch.cat([x, torch.randn(16, 4, 16)], dim=1)
    extended[:, 12, 5] = 3000
    mask = (torch.arange(16) < 13).expand(16, 16)
    model = dyt.calibrate(Stack(depth=1), [{"x": extended, "attention_mask": mask}])
    torch.testing.assert_close(model.state_dict(), expected, rtol=0.02, atol=0.02)


def test_the_mean_that_layernorm_removes_goes_into_the_bias():
    model = nn.Sequential(nn.LayerNorm(64, elementwise_affine=False))
    x = torch.randn(512, 64, generator=torch.Generator().manual_seed(0)) + 4
    expected = model(x)
    assert (dyt.calibrate(model, [{"input": x}])(x) - expected).square().mean() < 0.05


def test_channels_first_norms_are_fitted_along_their_channels():
    from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm

    model = nn.Sequential(ConvNextLayerNorm(8, data_format="channels_first"))
    x = torch.randn(4, 8, 8, 8) + torch.arange(8.0).view(8, 1, 1)
    expected = model(x)
    assert (dyt.calibrate(model, [{"input": x}])(x) - expected).square().mean() < 0.05


def test_the_number_of_passes_does_not_grow_with_the_depth_or_with_endless_data():
    model, calls = Stack(depth=12), []
    model.linears[0].register_forward_hook(lambda *_: calls.append(1))
    dyt.calibrate(model, itertools.cycle(batches(1)))
    assert len(calls) <= 8 * 32  # one to look and two to fit, for two fits, and the checks


def test_a_shared_norm_stays_shared_and_kept_ones_stay():
    model = Stack(depth=3)
    model.norms[1] = model.norms[0]
    dyt.calibrate(model, batches(), keep="*.2")
    assert model.norms[0] is model.norms[1]
    assert [type(norm) for norm in model.norms] == [dyt.DyT, dyt.DyT, nn.LayerNorm]


def test_dtype_and_mode_are_kept():
    model = Stack().bfloat16().train()
    dyt.calibrate(model, [{"x": batch["x"].bfloat16()} for batch in batches()])
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_half_way_changes_nothing_and_leaves_no_thread(error):
    model, threads = Stack(depth=3), threading.active_count()
    norms = list(model.norms)

    def fail(done, _):
        if done == 2:
            raise error

    with pytest.raises(error):
        dyt.calibrate(model, batches(), progress=fail)
    assert list(model.norms) == norms
    assert not any(norm._forward_hooks or norm._forward_pre_hooks for norm in norms)
    assert threading.active_count() == threads


def test_the_models_own_error_on_a_later_batch_reaches_the_caller():
    with pytest.raises(TypeError, match="unexpected keyword argument 'y'"):
        dyt.calibrate(Stack(), [*batches(1), {"y": None}])
    with pytest.raises(ValueError, match=r"a batch gave it \(4, 12, 5\)"):
        dyt.calibrate(Stack(), [*batches(1), *batches(1, width=5)])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"keep": "nothing"}, "keep='nothing'"), ({"keep": "*"}, "kept"), ({"squash": "x"}, "squash")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dyt.calibrate(Stack(), batches(), **options)


def test_a_converted_model_is_refused():
    with pytest.raises(ValueError, match="nothing to convert"):
        dyt.calibrate(dyt.calibrate(Stack(), batches()), batches())


def error(model, original, **inputs):
    return ((model(**inputs) - original(**inputs)).norm() / original(**inputs).norm()).item()


class Repeating(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)

    def forward(self, x):
        return torch.cat([self.norm(x * scale) for scale in (1, 2, 4)])


def test_a_norm_that_runs_several_times_is_fitted_to_every_call():
    x = joined(batches())
    found, right = dyt.calibrate(Repeating(), [{"x": x}])(x), Repeating()(x)
    torch.testing.assert_close(found.mean((0, 1)), right.mean((0, 1)), atol=0.01, rtol=0)
    assert found.std().item() == pytest.approx(right.std().item(), rel=0.06)


def test_a_block_that_runs_twelve_times_keeps_the_size_of_its_output():
    torch.manual_seed(1)
    config = transformers.AlbertConfig(
        vocab_size=32, embedding_size=8, initializer_range=0.1, **SIZE
    )
    original, ids = transformers.AlbertModel(config).eval(), torch.randint(32, (2, 8, 16))
    model = dyt.calibrate(copy.deepcopy(original), [{"input_ids": ids[0]}])
    assert 0.67 < model(ids[1])[0].std() / original(ids[1])[0].std() < 1.5


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large, self.last = (nn.LayerNorm(16) for _ in range(3))

    def forward(self, x):
        return self.last(3 * self.large(x) if x.std() > 20 else self.small(x))


def test_the_order_of_the_batches_changes_nothing_and_a_rare_branch_is_found():
    data = [*batches(150), {"x": batches(1)[0]["x"] * 20}]
    forward, backward = (dyt.calibrate(Branching(), order) for order in (data, data[::-1]))
    assert all(type(layer) is dyt.DyT for layer in forward.children())
    torch.testing.assert_close(forward.state_dict(), backward.state_dict(), rtol=0, atol=0)


def test_a_norm_after_two_branches_is_fitted_to_both():
    data = [*batches(2), *({"x": batch["x"] * 20} for batch in batches(2))]
    model = dyt.calibrate(Branching(), data)
    assert torch.cat([model(**b) for b in data]).std().item() == pytest.approx(1, abs=0.12)


def test_late_batches_count_as_much_as_early_ones():
    data = [{"input": batch["x"] + 4 * (i >= 40)} for i, batch in enumerate(batches(80))]
    model = dyt.calibrate(nn.Sequential(nn.LayerNorm(16)), iter(data))
    assert torch.cat([model(**batch) for batch in data]).mean().abs() < 0.2


def test_a_norm_that_no_batch_reaches_is_an_error_unless_kept():
    model = Branching()
    with pytest.raises(ValueError, match=r"no batch reaches large.*keep=\['large'\]"):
        dyt.calibrate(model, batches())
    assert type(model.small) is nn.LayerNorm
    assert type(dyt.calibrate(model, batches(), keep="large").small) is dyt.DyT


def test_the_idle_part_of_a_stock_model_stays_and_is_named(caplog):
    config = transformers.BertConfig(
        vocab_size=32, num_hidden_layers=1, is_decoder=True, add_cross_attention=True, **SIZE
    )
    model = dyt.calibrate(transformers.BertModel(config), [{"input_ids": torch.arange(32)[None]}])
    left = [name for name, module in model.named_modules() if type(module) is nn.LayerNorm]
    assert left == ["encoder.layer.0.crossattention.output.LayerNorm"]
    assert left[0] in caplog.text


def test_an_expert_that_gets_no_token_stays():
    model = dyt.calibrate(Experts(), [{"x": batch["x"].abs()} for batch in batches()])
    assert [type(expert) for expert in model.experts] == [nn.LayerNorm, dyt.DyT]


class Remembering(Stack):
    def __init__(self, where):
        super().__init__()
        self.where, self.notes = where, types.SimpleNamespace()
        self.register_buffer("kept", torch.zeros(4, 12, 16), persistent=False)

    def forward(self, x):
        holder = {"local": types.SimpleNamespace(), "object": self.notes}.get(self.where, self)
        for norm, linear in zip(self.norms, self.linears, strict=True):
            if self.where == "buffer":
                self.kept.copy_(x)
            else:
                holder.kept = x
            x = linear(norm(x)) + holder.kept
        return x


@pytest.mark.parametrize("where", ["module", "object", "buffer"])
def test_a_tensor_kept_on_a_module_gives_the_fit_of_a_local_variable(where):
    found, right = (dyt.calibrate(Remembering(w), batches()) for w in (where, "local"))
    torch.testing.assert_close(found.state_dict(), right.state_dict())
    assert not found.kept.any()


def test_weights_that_a_forward_pass_rescales_are_put_back():
    config = transformers.RwkvConfig(
        vocab_size=32, hidden_size=16, num_hidden_layers=2, rescale_every=1
    )
    model = transformers.RwkvModel(config)
    before = {name: p.clone() for name, p in model.named_parameters() if "ln" not in name}
    for call in (dyt.probe, dyt.calibrate):
        call(model, [{"input_ids": torch.arange(16).view(2, 8)}])
        assert all(torch.equal(model.get_parameter(name), p) for name, p in before.items())
        assert not model.layers_are_rescaled


def test_the_plain_swap_is_returned_where_it_is_closer():
    class Faint(nn.Module):
        """Only a token whose mean passes 1 changes the output, and the swap gives none."""

        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(16)

        def forward(self, x):
            return 1 + (self.norm(x).mean(dim=-1, keepdim=True).abs() - 1).relu()

    x = joined(batches()).flatten(0, 1)
    x[0] += 1000
    model = dyt.calibrate(Faint(), [{"x": x}])
    assert error(model, Faint(), x=x) == 0
    assert model.norm.alpha == 0.5


def test_a_few_large_tokens_among_many_alike_do_not_come_out_too_large():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(32, generator=generator) + 0.02 * torch.randn(2, 400, 32, generator=generator)
    x[:, :12] = 6 * torch.randn(2, 12, 32, generator=generator)
    original = nn.Sequential(nn.LayerNorm(32))
    model = dyt.calibrate(copy.deepcopy(original), [{"input": x[0]}])
    swap = nn.Sequential(dyt.DyT(32))
    assert error(model, original, input=x[1]) < 0.6 * error(swap, original, input=x[1])


@pytest.mark.parametrize("family", ["bert", "gpt2", "vit"])
def test_curves_with_refitted_layers_give_an_ordinary_model_closer_than_curves_alone(family):
    data, original = carrier_models.batches(family), carrier_models.original(family)
    model = dyt.calibrate(carrier_models.original(family), data, method="curve")
    alone = carrier_models.original(family)
    FrontEnd(alone, data[0], find_norms(alone, data[0]), ()).convert(data, uses_streams=False)
    assert carrier_models.error(model, family) < 0.8 * carrier_models.error(alone, family)

    shapes = {name: p.shape for name, p in model.named_parameters() if "alpha" not in name}
    assert shapes == {name: p.shape for name, p in original.named_parameters()}
    states = (m(**data[0], output_hidden_states=True).hidden_states[1] for m in (model, original))
    assert torch.cosine_similarity(*states, dim=-1).mean() > 0.9
    model.train()(**data[0])[0].square().mean().backward()
    assert all(p.grad is not None for name, p in model.named_parameters() if "pooler" not in name)


def test_curves_leave_a_tied_table_as_it_is():
    config = transformers.BertConfig(vocab_size=32, num_hidden_layers=1, **SIZE)
    model = transformers.BertForMaskedLM(config)
    table = model.get_input_embeddings().weight.clone()
    dyt.calibrate(model, [{"input_ids": torch.randint(32, (8, 16))} for _ in range(3)])
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert torch.equal(model.get_input_embeddings().weight, table)


def test_a_model_that_cannot_be_recorded_gets_curves_alone():
    class FixedBatch(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = nn.Embedding(8, 16), nn.LayerNorm(16)

        def forward(self, input_ids):
            return self.norm(self.table(input_ids.view(4, 6)))

    data = [{"input_ids": torch.randint(8, (4, 6))} for _ in range(3)]
    assert type(dyt.calibrate(FixedBatch(), data).norm) is dyt.DyT
    with pytest.raises(ValueError, match="tracing it raised RuntimeError"):
        dyt.calibrate(FixedBatch(), data, method="carrier")
