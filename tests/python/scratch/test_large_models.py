"""Models on the meta device, and the cost of large ones."""

import sys

import pytest
import torch
from model_zoo import from_transformers, tiny_llama, tokens
from model_zoo_signal import SIGNAL_MODELS
from model_zoo_text import TEXT_MODELS
from torch.utils._python_dispatch import TorchDispatchMode

import dyt


class LargestRealTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.size = max(self.size, result.numel())
        return result


def test_a_7b_llama_converts_on_the_meta_device_without_a_large_tensor():
    with torch.device("meta"):
        model = from_transformers("LlamaForCausalLM")
    assert model.num_parameters() > 6.7e9
    with LargestRealTensor() as largest:
        dyt.convert(model)
    assert largest.size < 2**20
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(isinstance(module, dyt.DyT) for module in model.modules()) == 65


def test_the_work_grows_in_line_with_the_depth():
    def calls(depth):
        with torch.device("meta"):
            model = tiny_llama(num_hidden_layers=depth)
        count = 0

        def profile(frame, event, argument):
            nonlocal count
            file = frame.f_code.co_filename
            count += any(f"dyt/{folder}/" in file for folder in ("model", "edits", "scratch"))

        previous = sys.getprofile()
        sys.setprofile(profile)
        try:
            dyt.convert(model)
        finally:
            sys.setprofile(previous)
        return count

    few, more, many = calls(2), calls(6), calls(22)
    assert (many - more) / 16 == pytest.approx((more - few) / 4, rel=0.03)


@pytest.mark.parametrize("name", ["gemma2", "mixtral", "bert", "t5", "wav2vec2", "timm-vit"])
def test_the_meta_device_gives_the_same_roles(name):
    specimen = (TEXT_MODELS | SIGNAL_MODELS)[name]
    with torch.device("meta"):
        model = specimen.build()
    for row in dyt.plan(model):
        assert row.role == specimen.role_of(row.name)


@pytest.mark.parametrize("initialise", ["init_weights", "reset_parameters"])
def test_each_layer_gets_its_own_start_back_after_to_empty(initialise):
    with torch.device("meta"):
        model = dyt.convert(tiny_llama(), alpha={"attention": 0.75})
    model.to_empty(device="cpu")
    if initialise == "init_weights":
        model.init_weights()
    else:
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                for parameter in module.parameters():
                    parameter.data.fill_(float("nan"))
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
    block, table = model.model.layers[1], model.model.embed_tokens
    assert block.input_layernorm.alpha.item() == 0.75
    assert block.post_attention_layernorm.alpha.item() == pytest.approx(0.1, rel=1e-3)
    assert torch.equal(block.post_attention_layernorm.weight, torch.full((32,), 10.0))
    torch.testing.assert_close(table(tokens()), table.weight[tokens()] / 0.02)
