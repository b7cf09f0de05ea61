"""A config may have a key `dyt` of its own, as those of people who wrote their own DyT do."""

import json

import pytest
import torch
import transformers as t
from model_zoo import tiny_llama, tokens
from model_zoo_signal import SIGNAL_MODELS

import dyt
from dyt.hub.checkpoint import holds_record

each_value = pytest.mark.parametrize(
    "value", [False, True, None, 0.5, "tanh", [1], {"version": 1, "layers": [0, 1]}], ids=str
)


@pytest.fixture(autouse=True)
def _with_the_hooks():
    dyt.DyT(1)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@each_value
def test_such_a_model_saves_and_loads_as_without_dyt(value, tmp_path):
    model = tiny_llama(dyt=value).eval()
    model.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").read_text() == model.config.to_json_string()
    assert not holds_record(config_in(tmp_path))
    for loader in (t.LlamaForCausalLM, t.AutoModelForCausalLM):
        loaded = loader.from_pretrained(tmp_path)
        assert loaded.config.dyt == value
        assert torch.equal(loaded(tokens()).logits, model(tokens()).logits)
    with pytest.raises(ValueError, match="not a converted model"):
        dyt.from_pretrained(tmp_path)


@each_value
def test_its_value_outlasts_a_conversion(value, tmp_path):
    model = dyt.convert(tiny_llama(dyt=value))
    for name in "first", "second":
        model.save_pretrained(tmp_path / name)
        assert holds_record(config_in(tmp_path / name))
        model = dyt.from_pretrained(tmp_path / name)
        assert (model.config.dyt, type(model.model.norm)) == (value, dyt.DyT)


def test_a_diffusers_model_keeps_its_value_before_and_after_a_conversion(tmp_path):
    specimen = SIGNAL_MODELS["dit"]
    model = specimen.build()
    model.register_to_config(dyt="mine")
    model.save_pretrained(tmp_path)
    assert config_in(tmp_path)["dyt"] == type(model).from_pretrained(tmp_path).config.dyt == "mine"
    dyt.convert(model, specimen.example).save_pretrained(tmp_path)
    assert dyt.from_pretrained(tmp_path).config.dyt == "mine"


@pytest.mark.parametrize("value", [None, True, {"version": 3}])
def test_beside_our_guards_any_value_is_a_damaged_record(value, tmp_path):
    dyt.convert(tiny_llama()).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config_in(tmp_path) | {"dyt": value}))
    with pytest.raises(ValueError, match="is damaged"):
        dyt.from_pretrained(tmp_path)
