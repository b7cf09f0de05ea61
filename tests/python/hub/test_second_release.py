"""What release 158125f stored opens whole, and gives the outputs that it gave then."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from model_zoo import first_tensor
from onnx_sessions import run, session
from safetensors.torch import load_file
from trained_models import command, converted, sentences

import dyt

STORED = Path(__file__).parent / "release-158125f"
OUTPUTS = load_file(STORED / "outputs.safetensors")
CARRIED = ["carrier-plain", "carrier-wide", "carrier-measuring", "carrier-kept-norm"]


def assert_as_stored(model, name):
    inputs = OUTPUTS["pixel_values" if name == "carrier-wide" else "input_ids"]
    # A carried scale magnifies rounding, which differs between processors. With AVX-512, that
    # release's own output for its measuring form is 5e-3 from the stored one.
    share = 1e-2 if name == "carrier-measuring" else 2e-3 if name.startswith("carrie") else 1e-5
    tolerance = share * OUTPUTS[name].abs().max()
    torch.testing.assert_close(first_tensor(model(inputs)), OUTPUTS[name], rtol=0, atol=tolerance)


def read(*path):
    return json.loads(STORED.joinpath(*path).read_text())


@pytest.mark.parametrize("name", [*CARRIED, "curve", "folded", "command", "command-int8"])
def test_a_folder_opens_and_can_be_saved_again(name, tmp_path):
    assert read(name, "config.json")["dyt"]["version"] == 3
    model = dyt.from_pretrained(STORED / name)
    assert_as_stored(model, name)
    model.save_pretrained(tmp_path)
    assert_as_stored(dyt.from_pretrained(tmp_path), name)


def test_the_folders_hold_each_form_of_the_carrier():
    layouts = [read(name, "config.json")["dyt"]["carried"][0]["layout"] for name in CARRIED]
    streams = [(layout["dtype"], layout["streams"][0]) for layout in layouts]
    assert [(dtype, stream["measuring"], len(stream["kept"])) for dtype, stream in streams] == [
        ("float16", False, 0),
        ("float32", False, 0),
        ("float32", True, 0),
        ("float16", False, 1),
    ]


@pytest.mark.parametrize("name", ["carried-pickle", "converted-pickle"])
def test_a_pickle_runs(name):
    assert_as_stored(torch.load(STORED / f"{name}.pt", weights_only=False), name)


@pytest.mark.filterwarnings("ignore")
def test_a_folder_that_was_converted_for_int8_still_exports(tmp_path):
    result = command("export", STORED / "command-int8", "-o", tmp_path / "m.onnx", "--int8")
    assert result.exit_code in (0, 3), result.output
    loaded, ids = session(tmp_path / "m.onnx", fused=False), OUTPUTS["input_ids"]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": 0 * ids}
    found = run(loaded, {port.name: inputs[port.name] for port in loaded.get_inputs()})[0]
    assert (found - OUTPUTS["command-int8"]).norm() < 0.1 * OUTPUTS["command-int8"].norm()


def test_the_command_goes_on_from_its_folder_and_replaces_only_the_listed_files(tmp_path):
    assert read("command", "conversion.json")["version"] == 2
    out = shutil.copytree(STORED / "command-int8", tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    (data := tmp_path / "data.txt").write_text("\n".join(sentences(60)))
    options = ["--original", STORED / "original", "--data", data, "--steps", 2, "--overwrite"]
    _, record = converted(STORED / "command", out, *options)
    assert [run["steps"] for run in record["earlier"]] == [4]
    assert (out / "notes.txt").read_text() == "mine"
    assert not (out / "int8.json").exists()


@pytest.mark.parametrize("name", CARRIED)
def test_a_carried_folder_gets_its_norms_back(name):
    model = dyt.restore_norms(dyt.from_pretrained(STORED / name))
    inputs = OUTPUTS["pixel_values" if name == "carrier-wide" else "input_ids"]
    assert (first_tensor(model(inputs)) - OUTPUTS[name]).norm() < 0.5 * OUTPUTS[name].norm()


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.bfloat16(),
        lambda model: model.load_state_dict(
            {k: x.bfloat16() for k, x in model.state_dict().items()}
        ),
        lambda model: model.resize_token_embeddings(200),
        lambda model: model(inputs_embeds=model.get_input_embeddings().weight[None, :3]),
    ],
)
@pytest.mark.parametrize("name", ["carrier-plain", "carrier-measuring"])
def test_what_would_ruin_a_carried_scale_of_that_release_still_raises(name, use):
    model = dyt.from_pretrained(STORED / name)
    with pytest.raises(RuntimeError, match=r"would ruin|dyt\.restore_norms"):
        use(model)
    assert_as_stored(model, name)


def test_its_weights_for_float32_are_refused_once_a_file_has_rounded_them(tmp_path):
    model = dyt.from_pretrained(STORED / "carrier-measuring")
    model.save_pretrained(tmp_path, state_dict={k: x.half() for k, x in model.state_dict().items()})
    with pytest.raises(RuntimeError, match="would ruin"):
        dyt.from_pretrained(tmp_path)
