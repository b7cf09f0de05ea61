"""Looking at a model leaves no mark, a failed change is undone, and checks use unlike inputs."""

import copy
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

from dyt.model.checking import Trial, require, trials_for
from dyt.model.snapshot import all_or_nothing, restoring_state
from dyt.model.variations import variations


def network():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.config, model.seen, model.count = types.SimpleNamespace(sparse=True), [], torch.zeros(())
    return model


def state(model):
    tensors = model.state_dict(keep_vars=True) | {"count": model.count}
    return (
        {name: (id(t), t.dtype, t.requires_grad, t.tolist()) for name, t in tensors.items()},
        [(type(m), m.training, len(m._forward_hooks), sorted(vars(m))) for m in model.modules()],
        copy.deepcopy((vars(model.config), model.seen)),
    )


CHANGES = {
    "forward pass in training": lambda m: m(torch.randn(3, 4).to(m[0].bias.dtype)),
    "write": lambda m: m[0].bias.data.mul_(2),
    "write through out": lambda m: torch.neg(m[0].bias.data, out=m[0].bias.data),
    "write to an attribute": lambda m: m.count.add_(1),
    "another view": lambda m: setattr(m[0].weight, "data", m[0].weight.data.T),
    "cast": lambda m: m.double(),
    "frozen": lambda m: m.requires_grad_(False),
    "eval": lambda m: m.eval(),
    "replaced": lambda m: m.__setitem__(1, nn.Identity()),
    "parametrised": lambda m: parametrizations.weight_norm(m[0]),
    "hook": lambda m: m[0].register_forward_hook(lambda *_: None),
    "config": lambda m: setattr(m.config, "sparse", False),
    "list": lambda m: m.seen.append(1),
    "new attribute": lambda m: setattr(m[0], "cache", 1),
}


@settings(max_examples=60)
@given(st.lists(st.sampled_from(list(CHANGES)), min_size=1, max_size=5, unique=True))
def test_any_changes_are_undone(names):
    model = network()
    before = state(model)
    with restoring_state(model):
        for name in names:
            CHANGES[name](model)
    assert state(model) == before


def test_a_change_is_kept_unless_the_block_is_interrupted():
    with torch.inference_mode():
        model = network()
    before = state(model)

    def edit(error=None):
        with all_or_nothing(model), torch.inference_mode():
            model[0].bias.fill_(7)
            if error:
                raise error

    with pytest.raises(KeyboardInterrupt):
        edit(KeyboardInterrupt)
    assert state(model) == before
    edit()
    assert model[0].bias.tolist() == [7] * 4


def test_a_lazy_module_still_works_after_a_look():
    model = nn.LazyLinear(2)
    assert Trial(model, model, {"input": torch.ones(1, 3)}).change() == 0
    assert model(torch.ones(1, 3)).shape == (1, 2)


@pytest.mark.parametrize("arguments", [["input_ids", "attention_mask"], ["args", "kwargs"]])
def test_an_example_with_no_mask_is_varied_in_size_and_padded(arguments):
    varied = dict(variations({"input_ids": torch.ones(1, 6), "flag": True}, arguments))
    shapes = {tuple(inputs["input_ids"].shape) for inputs in varied.values()}
    assert shapes == {(2, 6), (1, 4), (1, 10)}
    assert varied["padding on the left"]["attention_mask"].tolist() == [[1] * 6, [0, 0, 1, 1, 1, 1]]
    assert varied["padding on the right"]["attention_mask"][1].tolist() == [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_encoder_is_padded_in_either_layout(batch_first):
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first)
    trials = trials_for(model, model, {"src": torch.randn(5, 6, 4)})
    masks = [t.inputs["src_key_padding_mask"] for t in trials if "padding" in t.description]
    assert [bool(mask.any()) for mask in masks] == [True, True]


def test_a_mask_that_is_added_to_the_scores_pads_with_minus_infinity():
    example = {"src": torch.ones(2, 3, 4), "src_key_padding_mask": torch.zeros(2, 3)}
    padded = dict(variations(example, example))["padding on the right"]
    assert padded["src_key_padding_mask"][-1].tolist() == [0, 0, -torch.inf]


def test_a_fault_on_a_variation_is_named_and_the_change_undone():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    trials = trials_for(model, model, {"input": x})
    assert len(trials) == 2  # It accepts no other width.

    def edit():
        with all_or_nothing(model):
            model.register_forward_hook(lambda _, args, y: y if len(y) == 2 else -y)
            require(trials, lambda trial: "it moved" if trial.change() else None, "editing")

    with pytest.raises(ValueError, match=r"editing failed .* another batch size.*it moved"):
        edit()
    assert [trial.change() for trial in trials] == [0, 0]
