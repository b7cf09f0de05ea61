"""What a conversion keeps, and how it fails."""

import copy
import logging
import pickle
import warnings

import pytest
import torch
from model_zoo import first_tensor, noise, tiny_llama, tokens
from model_zoo_signal import SIGNAL_MODELS, torch_encoder
from model_zoo_text import TEXT_MODELS
from torch import nn

import dyt
from dyt.edits.record import describe
from dyt.edits.replacement import make_dyt
from dyt.hub.updating import replace_norms
from dyt.model.norms import find_norms


def layers_of(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, dyt.DyT)}


def snapshot(model):
    modules = [
        (name, id(m), m.training, len(m._forward_hooks)) for name, m in model.named_modules()
    ]
    values = {name: value.tolist() for name, value in model.state_dict().items()}
    return modules, values, str(getattr(model, "config", None)), torch.get_rng_state().tolist()


def test_planning_changes_nothing():
    plain = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), nn.LayerNorm(8)).train()
    for model, example in (plain, {"input": noise(4, 8)}), (tiny_llama().train(), None):
        before = snapshot(model)
        dyt.plan(model, example)
        assert snapshot(model) == before


def test_a_second_conversion_changes_nothing():
    model = dyt.convert(tiny_llama())
    before = snapshot(model)
    assert dyt.convert(model, recipe="llm") is model
    assert snapshot(model) == before


def test_a_second_conversion_can_add_layers_but_not_another_scale():
    model = dyt.convert(TEXT_MODELS["qwen3"].build())
    embeddings = model.model.embed_tokens(tokens())
    dyt.convert(model, include="query_key")
    assert isinstance(model.model.layers[0].self_attn.q_norm, dyt.DyT)
    assert torch.equal(model.model.embed_tokens(tokens()), embeddings)


def test_a_failed_conversion_changes_nothing():
    model = tiny_llama()
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"alpha for model\.norm must be positive"):
        dyt.convert(model, alpha=lambda norm: -1 if norm.role == "final" else 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning):
            dyt.convert(model, alpha=0.5)
    with pytest.raises(ValueError, match="no submodule named 'absent'"):
        replace_norms(model, {"model.norm": dyt.DyT(32), "absent": dyt.DyT(32)})
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(4, 4), "no module of it is a LayerNorm"),
        (nn.Sequential(nn.BatchNorm2d(4)), r"76\.2 to 68\.9"),
        (nn.LayerNorm(4), "it is the whole model"),
    ],
)
def test_nothing_to_convert_is_an_error_that_says_why(model, message):
    with pytest.raises(ValueError, match=f"nothing to convert.*{message}"):
        dyt.convert(model)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"recipe": "lm"}, ValueError, "recipe must be one of"),
        ({"squash": "relu"}, ValueError, "squash"),
        ({"example_inputs": "text"}, TypeError, "dict of keyword arguments"),
        ({"example_inputs": {"ids": tokens()}}, ValueError, r"failed on example_inputs.*'ids'"),
        ({"exclude": "modle.norm"}, ValueError, "matches no norm"),
        ({"include": nn.LayerNorm}, TypeError, "include takes roles"),
        ({"alpha": {"attn": 1.0}}, ValueError, "among the roles"),
        ({"alpha": float("nan")}, ValueError, "positive and finite"),
        ({"alpha": "0.5"}, TypeError, "must be a number"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        dyt.convert(tiny_llama(), **arguments)


def test_the_plan_prints_a_row_for_each_norm():
    lines = [
        line.split()
        for line in str(dyt.plan(TEXT_MODELS["qwen3"].build(), recipe="llm")).splitlines()
    ]
    assert lines[0][:4] == ["name", "kind", "role", "alpha_0"]
    assert lines[1][:4] == ["model.layers.0.input_layernorm", "rmsnorm", "attention", "1"]
    assert lines[2][1:5] == ["rmsnorm", "query_key", "left", "alone:"]
    assert lines[9][:3] == ["model.norm", "rmsnorm", "final"]


def test_conversion_logs_what_auto_chose(caplog):
    with caplog.at_level(logging.INFO, logger="dyt"):
        dyt.convert(tiny_llama())
    assert "recipe auto. auto chose these values because the input is a sequence" in caplog.text


@pytest.mark.parametrize(
    "exclude", ["final", "model.norm", ["*.norm"], lambda norm: norm.role == "final"]
)
def test_norms_can_be_excluded_by_role_name_or_function(exclude):
    model = dyt.convert(tiny_llama(), exclude=exclude)
    assert len(layers_of(model)) == 4
    assert not isinstance(model.model.norm, dyt.DyT)


def test_excluding_a_module_excludes_the_norms_inside_it():
    model = dyt.convert(tiny_llama(), exclude="model.layers")
    assert list(layers_of(model)) == ["model.norm"]


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)])
def test_other_kinds_of_norm_can_be_opted_in_and_are_channels_first(norm):
    kinds = ["batchnorm", "groupnorm", "instancenorm"]
    model = dyt.convert(nn.Sequential(norm), recipe="vision", include=kinds)
    x = noise(2, 4, 3, 5)
    torch.testing.assert_close(model(x), torch.tanh(0.5 * x))


def test_alpha_can_be_set_by_role_or_by_function_and_the_recipe_does_the_rest():
    for alpha in {"attention": 0.25}, lambda norm: 0.25 if "input" in norm.name else None:
        layers = layers_of(dyt.convert(tiny_llama(), recipe="llm", alpha=alpha)).values()
        assert [layer.alpha.item() for layer in layers] == [0.25, 1, 0.25, 1, 1]


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_torchs_encoder_computes_the_same_in_eval_as_in_training(norm_first, padded):
    model = dyt.convert(torch_encoder(norm_first=norm_first))
    x = noise(2, 5, 16)
    mask = torch.tensor([[False] * 5, [False] * 3 + [True] * 2]) if padded else None
    in_training = model.train()(x, src_key_padding_mask=mask)
    with torch.no_grad():
        in_eval = model.eval()(x, src_key_padding_mask=mask)
    torch.testing.assert_close(in_eval, in_training, rtol=1e-4, atol=1e-4)


def test_gemma_keeps_its_effective_weight_even_through_its_own_initialiser():
    model = dyt.convert(TEXT_MODELS["gemma"].build(), recipe="llm")
    model.apply(model._init_weights)
    assert torch.equal(model.model.norm.weight, torch.ones(32))


def test_no_parameter_appears_but_alpha():
    for name, expected in ("olmo", ["alpha"]), ("mpt", ["alpha", "weight"]):
        for layer in layers_of(dyt.convert(TEXT_MODELS[name].build())).values():
            assert [name for name, _ in layer.named_parameters()] == expected


def test_shared_norms_and_shared_parameters_stay_shared():
    shared, tied = nn.LayerNorm(8), nn.LayerNorm(8)
    tied.weight = shared.weight
    model = dyt.convert(nn.Sequential(shared, nn.Sequential(shared), shared, tied))
    assert isinstance(model[0], dyt.DyT)
    assert model[0] is model[1][0] is model[2]
    assert model[3] is not model[0]
    assert model[3].weight is model[0].weight


def test_dtype_mode_frozen_state_hooks_and_trained_values_are_kept():
    norm = nn.LayerNorm(8, dtype=torch.float64).eval()
    weight, bias = noise(2, 8).double()
    norm.load_state_dict({"weight": weight, "bias": bias})
    norm.bias.requires_grad_(False)
    handle = norm.register_forward_hook(lambda module, args, y: 2 * y)
    norm.register_forward_pre_hook(lambda module, args: -args[0])
    frozen = nn.RMSNorm(8).requires_grad_(False)
    layer, frozen = dyt.convert(nn.Sequential(norm, frozen), recipe="vision", allow_trained=True)

    x = noise(3, 8).double()
    torch.testing.assert_close(layer(x), 2 * (weight * torch.tanh(-0.5 * x) + bias))
    handle.remove()
    torch.testing.assert_close(layer(x), weight * torch.tanh(-0.5 * x) + bias)
    assert [p.requires_grad for p in layer.parameters()] == [True, True, False]
    assert not any(p.requires_grad for p in frozen.parameters())
    assert (layer.training, frozen.training, layer.alpha.dtype) == (False, True, torch.float64)


@pytest.mark.parametrize("name", ["olmo", "mamba", "t5", "gemma3", "convnext"])
def test_a_bfloat16_model_stays_in_bfloat16(name):
    specimen = (TEXT_MODELS | SIGNAL_MODELS)[name]
    model = specimen.build().bfloat16()
    inputs = {k: v.bfloat16() if v.is_floating_point() else v for k, v in specimen.inputs.items()}
    dtype = first_tensor(model(**inputs)).dtype
    dyt.convert(model)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert first_tensor(model(**inputs)).dtype == dtype


def test_a_converted_model_can_be_copied_pickled_and_compiled():
    model = dyt.convert(tiny_llama().eval())
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    expected = model(tokens(), use_cache=False).logits
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled:
        torch.testing.assert_close(twin(tokens(), use_cache=False).logits, expected)


def test_norms_can_be_replaced_one_at_a_time_and_put_back():
    model = tiny_llama().eval()
    expected, config = model(tokens()).logits, model.config.to_dict()
    norms = find_norms(model)
    for norm in norms:
        replace_norms(model, {norm.name: make_dyt(norm, alpha=1.0)})
    assert len(describe(model).as_json()["layers"]) == len(layers_of(model)) == 5
    replace_norms(model, {norm.name: norm.module for norm in norms})
    assert torch.equal(model(tokens()).logits, expected)
    assert model.config.to_dict() == config


def test_checkpoints_of_other_dyt_code_load_into_a_converted_model():
    model = dyt.convert(nn.Sequential(nn.LayerNorm(4)))
    gamma, beta = noise(2, 4)
    model.load_state_dict({"0.alpha": torch.tensor(0.25), "0.gamma": gamma, "0.beta": beta})
    x = noise(3, 4)
    torch.testing.assert_close(model(x), gamma * torch.tanh(0.25 * x) + beta)
