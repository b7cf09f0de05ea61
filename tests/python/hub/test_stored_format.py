"""The record's format, and checkpoints that are damaged or ask for too much."""

import copy
import json
import re

import pytest
import torch
from layer_oracle import random_layer
from model_zoo import first_tensor, tiny_llama, tokens
from safetensors.torch import load_file, save_file

import dyt
from dyt.hub.loading import without_loader_keys

FINAL_NORM = {
    "names": ["model.norm"],
    "shape": [32],
    "squash": "erf",
    "weight": True,
    "bias": False,
    "channels_first": False,
    "init_alpha": 1.0,
    "init_weight": 1.0,
}
# Folders with this record exist, so it must load for good. A change of format needs a new version.
VERSION_1 = {
    "version": 1,
    "layers": [FINAL_NORM],
    "embedding_scales": {"model.embed_tokens": 32**0.5},
    "parts": {"": "LlamaForCausalLM", "model": "LlamaModel"},
}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    model = dyt.convert(tiny_llama(), recipe="llm", exclude="model.layers", squash="erf")
    model.save_pretrained(tmp_path)
    return tmp_path


def test_the_record_is_written_as_version_4(folder):
    assert json.loads((folder / "config.json").read_text())["dyt"] == {
        "version": 4,
        "layers": [FINAL_NORM | {"init_shift": None, "alpha_step": None, "per_channel": False}],
        "embedding_scales": VERSION_1["embedding_scales"],
        "parameter_scales": [],
        "added_biases": [],
        "folded": [],
        "carried": [],
        "evened": [],
    }


def test_a_version_1_folder_written_without_dyt_gives_the_formulas_output(tmp_path):
    plain = tiny_llama().eval()
    plain.save_pretrained(tmp_path)
    edit_config(
        tmp_path,
        dyt=VERSION_1,
        dyt_notice="this model has DyT layers, so load it with dyt.from_pretrained",
        attribute_map={"transformers_weights": "dyt_notice"},
    )
    added = {
        "model.norm.alpha": torch.tensor([0.7]),
        "model.norm.shift": torch.tensor([0.1]),
        "model.norm.weight": torch.full((32,), 3.0),
        "model.embed_tokens.dyt_scale.scale": torch.tensor([5.0]),
    }
    save_file(plain.state_dict() | added, tmp_path / "model.safetensors", {"format": "pt"})

    plain.model.norm.register_forward_hook(lambda _, x, y: 3 * torch.erf(0.7 * x[0] + 0.1))
    expected = plain(inputs_embeds=5 * plain.model.embed_tokens(tokens())).logits
    torch.testing.assert_close(dyt.from_pretrained(tmp_path)(tokens()).logits, expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_again_by_a_windows_editor_still_loads(folder, encoding):
    file = folder / "config.json"
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert dyt.from_pretrained(folder).model.norm.squash == "erf"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 5}, "version 5, newer than .* upgrade dyt"),
        ({"version": 3, "added_biases": []}, "damaged: folded"),
        ({"version": 2}, "damaged: added_biases"),
        ({"version": 2, "added_biases": [1]}, "damaged: added_biases"),
        ({"version": 2, "added_biases": ["model.layers"]}, "adds a bias to model.layers"),
        ({"version": 2, "added_biases": ["lm_head"]}, "inconsistent.*lm_head.bias"),
        ({"version": "1"}, "damaged: its version"),
        ({"layers": None}, "damaged: layers"),
        ({"layers": [FINAL_NORM | {"shape": [-1]}]}, r"damaged: layers\[0\].shape\[0\] is -1"),
        ({"layers": [FINAL_NORM | {"shape": [31]}]}, "inconsistent.*model.norm.weight"),
        ({"layers": [FINAL_NORM | {"names": ["model.gone"]}]}, "names model.gone"),
        ({"layers": [FINAL_NORM | {"bias": True}]}, "inconsistent.*model.norm.bias"),
        ({"layers": []}, "inconsistent.*model.norm.alpha"),
    ],
)
def test_a_newer_or_damaged_record_gets_a_clear_error(folder, changes, message):
    edit_config(folder, dyt=VERSION_1 | changes)
    with pytest.raises(ValueError, match=message):
        dyt.from_pretrained(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("share", [0, 0.01, 0.99])
def test_a_file_that_is_cut_short_gets_a_clear_error(folder, name, share):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(len(data) * share)])
    with pytest.raises(ValueError, match="cut short"):
        dyt.from_pretrained(folder)


def test_what_is_not_a_converted_model_gets_a_clear_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        dyt.from_pretrained(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        dyt.from_pretrained(tmp_path)
    tiny_llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a converted model"):
        dyt.from_pretrained(tmp_path)


@pytest.mark.hub
def test_a_name_on_the_hub_is_looked_up():
    with pytest.raises(ValueError, match="not a converted model"):
        dyt.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


def test_pickled_weights_are_never_read(folder, monkeypatch):
    for name in "pytorch_model.bin", "adapter_model.bin":
        torch.save(load_file(folder / "model.safetensors"), folder / name)
    (folder / "model.safetensors").unlink()
    edit_config(folder, transformers_weights="adapter_model.bin")
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("a pickle was loaded"))
    with pytest.raises(OSError, match=r"model\.safetensors"):
        dyt.from_pretrained(folder)


def test_a_shard_index_that_lists_a_pickle_is_refused(folder, monkeypatch):
    weights = load_file(folder / "model.safetensors")
    torch.save(weights, folder / "weights.bin")
    (folder / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "weights.bin")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("a pickle was loaded"))
    with pytest.raises(ValueError, match="only safetensors"):
        dyt.from_pretrained(folder)


def test_code_in_the_folder_runs_only_when_the_user_asks(folder, monkeypatch, tmp_path_factory):
    from transformers import dynamic_module_utils

    cache, mark = str(tmp_path_factory.mktemp("modules")), folder / "ran"
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", cache)
    monkeypatch.syspath_prepend(cache)
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Own(transformers.LlamaForCausalLM): pass\n"
    )
    parts = {"": "Own", "model": "LlamaModel"}
    edit_config(
        folder,
        architectures=["Own"],
        auto_map={"AutoModelForCausalLM": "own.Own"},
        dyt=VERSION_1 | {"parts": parts},
    )
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        dyt.from_pretrained(folder)
    assert not mark.exists()
    model = dyt.from_pretrained(folder, trust_remote_code=True)
    assert (type(model).__name__, type(model.model.norm)) == ("Own", dyt.DyT)


@pytest.mark.parametrize("kind", ["attn", "experts"])
@pytest.mark.parametrize(
    "key", ["{}_implementation", "_{}_implementation", "_{}_implementation_internal"]
)
def test_a_kernel_that_the_config_names_is_not_used(folder, kind, key):
    named = {key.format(kind): "not a kernel"}
    assert without_loader_keys({"a": [{"b": named}], **named}) == {"a": [{"b": {}}]}
    edit_config(folder, **named)
    assert getattr(dyt.from_pretrained(folder).config, f"_{kind}_implementation") != "not a kernel"


def test_a_per_channel_layer_is_saved_folded_and_loaded(tmp_path):
    model = dyt.convert(tiny_llama()).eval()
    layer = random_layer(model.config.hidden_size, per_channel=True, init_shift=0.0, bias=False)
    model.model.layers[1].input_layernorm = layer
    before = first_tensor(model(tokens()))
    for name, each in (("plain", model), ("folded", dyt.fold(copy.deepcopy(model)))):
        each.save_pretrained(tmp_path / name)
        restored = dyt.from_pretrained(tmp_path / name)
        twin = restored.model.layers[1].input_layernorm
        assert torch.equal(twin.alpha, layer.alpha)
        assert (twin.weight is None) == (name == "folded")
        torch.testing.assert_close(first_tensor(restored(tokens())), before, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("embedding_scales", {"model.embed_tokens": "2"}, "embedding_scales.model.embed_tokens"),
        ("parameter_scales", [{"reader": "", "parameter": "p"}], "parameter_scales[0].start"),
        ("carried", [{"part": "", "layout": {}, "modules": {"a": 1}}], "carried[0].modules.a"),
        ("evened", [{"norms": [], "entrance": None}], "evened[0].norms"),
        ("evened", [{"norms": ["model.norm"]}], "evened[0].entrance"),
    ],
)
def test_the_damaged_part_of_an_edit_is_named(folder, field, value, named):
    record = json.loads((folder / "config.json").read_text())["dyt"]
    edit_config(folder, dyt=record | {field: value})
    with pytest.raises(ValueError, match=f"is damaged: {re.escape(named)} is"):
        dyt.from_pretrained(folder)
