"""An operation leaves a converted model's output as it leaves that of the model with norms.

Each operation changes both models alike. The oracle is the model with norms: where the operation
keeps its output, it must keep the converted model's. Afterwards the model must save and load as it
is. With DYT_ALL_MODELS=1 this runs over every text architecture, and not over a sample.
"""

import copy
import functools
import os
import warnings

import carrier_models
import peft
import pytest
import torch
from model_zoo import first_tensor
from model_zoo_text import TEXT_MODELS
from torch import nn
from torch.ao import quantization

import dyt

NAMES = list(TEXT_MODELS) if os.environ.get("DYT_ALL_MODELS") else ["gpt2", "bert", "t5"]


def resize(model):
    model.resize_token_embeddings(model.config.vocab_size + 6, mean_resizing=False)


def tie(model):
    model.config.tie_word_embeddings = True
    model.tie_weights()


def prune(model):
    """Drops the last block of each stack."""
    depth = model.config.num_hidden_layers
    for blocks in [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]:
        if len(set(map(type, blocks))) == 1:
            del blocks[-1]
    for name, value in vars(model.config).items():
        if name.endswith(("_layer", "_layers")) and value == depth:
            setattr(model.config, name, depth - 1)
        elif isinstance(value, list) and len(value) == depth and name.endswith("_types"):
            value.pop()


def lora_and_merge(model):
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    return tuned.merge_and_unload()


def quantise(model):
    return quantization.quantize_dynamic(model, {nn.Linear})


def checkpointing(model):
    model.gradient_checkpointing_enable()


def cast(model):
    return model.bfloat16().float()


OPERATIONS = [resize, tie, prune, lora_and_merge, quantise, cast, copy.deepcopy, checkpointing]
each_operation = pytest.mark.parametrize("operation", OPERATIONS, ids=lambda f: f.__name__)


@functools.cache
def made(name, how):
    specimen = TEXT_MODELS[name]
    model = specimen.build()
    if how == "converted":
        return dyt.convert(model, specimen.example)
    return dyt.calibrate(model, [specimen.inputs], method="curve") if how else model


def output(model, inputs):
    return first_tensor(model.eval()(**inputs))[..., :64].detach()


def gradients(model, inputs):
    torch.manual_seed(0)  # for dropout
    first_tensor(model.train()(**inputs)).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def outcome(model, operation, inputs):
    """The changed copy, and how far its output has moved."""
    before, model = output(model, inputs), copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = operation(model) or model
    return model, float((output(model, inputs) - before).norm() / before.norm())


@each_operation
@pytest.mark.parametrize("how", ["converted", "calibrated"])
@pytest.mark.parametrize("name", NAMES)
def test_it_does_to_a_converted_model_what_it_does_to_the_original(name, how, operation, tmp_path):
    inputs = TEXT_MODELS[name].inputs
    try:
        original, theirs = outcome(made(name, None), operation, inputs)
        if operation is not quantise:
            original.save_pretrained(tmp_path / "original")
            loaded = type(original).from_pretrained(tmp_path / "original")
            torch.testing.assert_close(output(loaded, inputs), output(original, inputs))
    except Exception as error:
        pytest.skip(f"it fails with norms too: {error!r:.80}")
    model, ours = outcome(made(name, how), operation, inputs)
    assert ours <= 1e-5 + (4 * theirs if theirs < 0.1 else torch.inf)
    if operation is checkpointing:
        plain = copy.deepcopy(made(name, how))
        torch.testing.assert_close(gradients(model, inputs), gradients(plain, inputs))
    if operation is not quantise:  # transformers cannot save that
        model.save_pretrained(tmp_path / "ours")
        loaded = dyt.from_pretrained(tmp_path / "ours")
        torch.testing.assert_close(output(loaded, inputs), output(model, inputs))


@each_operation
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_carried_scale_refuses_it_or_stays_right(family, operation):
    inputs = carrier_models.batches(family, 1, seed=1)[0]
    original, _ = outcome(carrier_models.original(family), operation, inputs)
    try:
        model, _ = outcome(carrier_models.converted(family), operation, inputs)
    except RuntimeError as error:
        is_right = "dyt.restore_norms" in str(error) or "dyt.calibrate" in str(error)
    else:
        ours, theirs = output(model, inputs), output(original, inputs)
        usual = carrier_models.error(carrier_models.converted(family), family)
        is_right = (ours - theirs).norm() / theirs.norm() < usual + 0.02
    assert is_right
