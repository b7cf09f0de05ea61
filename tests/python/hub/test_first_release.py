"""What release b7111c7 stored opens whole, and gives the outputs that it gave then."""

import json
from pathlib import Path

import pytest
import torch
from plain_models import PlainModel
from safetensors.torch import load_file
from torch import nn
from torch.ao import quantization

import dyt

STORED = Path(__file__).parent / "release-b7111c7"
OUTPUTS = load_file(STORED / "outputs.safetensors")
IDS = OUTPUTS["input_ids"]


def assert_as_stored(logits, name):
    torch.testing.assert_close(logits, OUTPUTS[name], rtol=0, atol=1e-5 * OUTPUTS[name].abs().max())


@pytest.mark.parametrize(
    ("name", "version"),
    [("converted", 1), ("calibrated", 1), ("folded", 2), ("encoder-decoder", 1)],
)
def test_a_folder_opens_and_can_be_saved_again(name, version, tmp_path):
    assert json.loads((STORED / name / "config.json").read_text())["dyt"]["version"] == version
    model = dyt.from_pretrained(STORED / name)
    assert_as_stored(model(IDS).logits, name)
    model.save_pretrained(tmp_path)
    assert_as_stored(dyt.from_pretrained(tmp_path)(IDS).logits, name)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("narrow", {}),
        ("wide-weightless", {"width": 1024, "affine": False}),
        ("table-of-rms-1", {"std": 1.0}),
    ],
)
def test_a_state_dict_loads_strictly_into_a_newly_converted_model(name, settings, device):
    with torch.device(device):
        model = dyt.convert(PlainModel(**settings), {"input_ids": IDS.to(device)})
    model.load_state_dict(torch.load(STORED / f"{name}.pt"), assign=device == "meta")
    assert_as_stored(model(IDS), name)


def test_a_pickle_with_the_hooks_of_a_scale_and_a_monitor_runs_in_both_modes():
    model = torch.load(STORED / "pickle.pt", weights_only=False)
    assert_as_stored(model(IDS), "pickle")
    assert_as_stored(model.train()(IDS), "pickle")


def test_a_pickle_keeps_its_scale_when_the_table_is_replaced():
    model = torch.load(STORED / "pickle.pt", weights_only=False)
    keys = set(model.state_dict())
    model.tokens = nn.Embedding.from_pretrained(model.tokens.weight)
    assert_as_stored(model(IDS), "pickle")
    assert set(model.state_dict()) == keys


def test_a_pickle_never_runs_unscaled_after_quantisation():
    model = torch.load(STORED / "pickle.pt", weights_only=False)
    rules = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    small = quantization.quantize_dynamic(model, rules)
    with pytest.raises(RuntimeError, match="load its state dict into a newly converted model"):
        small(IDS)
