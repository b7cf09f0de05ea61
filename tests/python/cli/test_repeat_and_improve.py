"""A run of `dyt convert` can be repeated, taken further, and looked into."""

import json
import os
import shlex

import pytest
import torch
from PIL import Image
from trained_models import build, command, converted, error_line, save, sentences

import dyt
from dyt.trained.fitting.calibration import Calibration
from dyt.trained.pipeline import checkpoints
from dyt.trained.pipeline.steps import Conversion


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "data.txt"
    file.write_text("\n".join(sentences(100)))
    return ["--data", file]


@pytest.fixture(scope="module")
def first(tmp_path_factory, bert, data):
    folder = tmp_path_factory.mktemp("first") / "out"
    return folder, converted(bert, folder, "--steps", 70, *data)[1]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_steps_and_a_seed_give_the_same_bytes(tmp_path):
    llama = save("llama", tmp_path / "model")
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        torch.manual_seed(ord(name))
        converted(llama, tmp_path / name, "--steps", 3, "--seed", seed)
    a, b, c = (contents(tmp_path / name) for name in "abc")
    assert a == b
    assert a["model.safetensors"] != c["model.safetensors"]


def test_a_run_goes_on_from_its_folder(first, bert, data, tmp_path):
    (folder, before), out = first, tmp_path / "out"
    _, record = converted(folder, out, "--steps", 20, "--original", bert, *data)
    assert record["quality"]["earlier"] == before["quality"][before["saved"]]
    assert [point["steps"] for point in before["history"]] == [0, 53, 70]
    assert [point["steps"] for point in record["history"]] == [70, 90]
    assert record["earlier"][0]["history"] == before["history"]
    assert record["data_fingerprint"] == before["data_fingerprint"] is not None
    assert record["versions"]["torch"] == torch.__version__
    assert "90 steps" in (out / "README.md").read_text()
    assert Image.open(out / "quality.png").width > 400
    assert "fitted on this data" in command("eval", out, "--original", bert, *data).stderr


def test_what_does_not_fit_going_on_is_refused(first, bert, tmp_path):
    def refusal(model, *options):
        return error_line(command("convert", model, "-o", tmp_path / "out", *options))

    other, words = build("bert")
    other.pooler.dense.bias.data += 1
    for part in (other, words):
        part.save_pretrained(tmp_path / "other")
    assert "--original" in refusal(first[0])
    assert "other weights" in refusal(first[0], "--original", tmp_path / "other")
    assert "--keep" in refusal(first[0], "--original", bert, "--keep", "final")
    assert "is not one" in refusal(bert, "--original", bert)
    assert "not both" in refusal(bert, "--steps", 1, "--minutes", 1)


def test_a_run_resumes_after_a_touch_with_its_output_among_the_data(bert, tmp_path, monkeypatch):
    (file := tmp_path / "data.txt").write_text("\n".join(sentences(30)))
    arguments = [bert, tmp_path / "out", "--steps", 4, "--data", tmp_path]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_MIN_SECONDS_BETWEEN", 0)
        patch.setattr(Conversion, "after_step", interrupt)
        assert command("convert", bert, "-o", *arguments[1:]).exit_code == 130
    os.utime(file, (1, 1))
    monkeypatch.setattr(Calibration, "run", None)
    assert "Resuming after 1 steps" in converted(*arguments)[0].stderr


def test_few_examples_give_no_verdict(bert, tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(sentences(12)))
    result, record = converted(bert, tmp_path / "out", "--data", tmp_path / "data.txt")
    assert (record["verdict"], record["quality"]["calibrated"]["examples"]) == ("undecided", 4)
    assert "95% interval" in result.stdout


def test_rank_names_the_costly_norm_with_an_option_to_paste(tmp_path, data):
    model, words = build("bert")
    # Tokens of very different sizes, which only the first norm sees.
    model.embeddings.word_embeddings.weight.data *= torch.logspace(0, 3, 32)[:, None]
    for part in (model, words):
        part.save_pretrained(tmp_path)
    printed = command("rank", tmp_path, "--quality", 0.995, *data).stdout
    assert shlex.split(printed.splitlines()[-1]) == ["--keep", "embeddings.LayerNorm"]


@torch.no_grad()
def test_probe_says_how_saturated_each_dyt_is(first, tmp_path):
    (tmp_path / "data.txt").write_text("the dog runs")
    result = command("probe", first[0], "--data", tmp_path / "data.txt", "--json")
    model, inputs = dyt.from_pretrained(first[0]), []
    layer = model.embeddings.LayerNorm
    layer.register_forward_pre_hook(lambda _, x: inputs.append((layer.alpha * x[0]).abs()))
    model(**build("bert")[1]("the dog runs", return_tensors="pt"))
    found = json.loads(result.stdout)["dyts"][0]
    wanted = [(inputs[0] > 2).float().mean().item(), inputs[0].max().item()]
    assert [found["saturated"], found["peak"]] == pytest.approx(wanted)


def test_a_run_resumes_after_a_damaged_picture_is_taken_out(tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    for i in range(9):
        Image.fromarray(torch.randint(255, [16, 16, 3]).byte().numpy()).save(data / f"{i}.jpg")
    arguments = [save("vit", tmp_path / "vit"), tmp_path / "out", "--steps", 9, "--data", data]

    def cut(*_):
        for file in data.glob("[0-5].jpg"):
            os.truncate(file, 400)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_MIN_SECONDS_BETWEEN", 0)
        patch.setattr(Conversion, "after_step", cut)
        assert "cannot read" in error_line(command("convert", arguments[0], "-o", *arguments[1:]))
    for file in data.glob("[0-5].jpg"):
        file.unlink()
    monkeypatch.setattr(Calibration, "run", None)
    assert "Resuming" in converted(*arguments)[0].stderr
