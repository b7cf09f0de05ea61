"""What dyt-onnx does with handwritten files, and with data as people save it."""

import html.parser
import json
import os
import subprocess

import numpy as np
import onnx
import onnx_files as files
import pytest
from onnx import helper, numpy_helper
from onnx_files import SIDE, WIDTH, command, record_of
from onnxruntime import quantization
from PIL import Image

SPELLINGS = [
    ("LayerNormalization", 17, "layernorm"),
    ("LayerNormalization", 13, "layernorm"),  # ONNX Runtime's own, before the standard had it
    ("SimplifiedLayerNormalization", 13, "rmsnorm"),
    ("RMSNormalization", 23, "rmsnorm"),
    ("rms by Pow", 13, "rmsnorm"),
    ("centred twice", 11, "layernorm"),
]


@pytest.mark.parametrize(("spelling", "opset", "kind"), SPELLINGS)
def test_each_spelling_is_found_and_replaced(tmp_path, data, spelling, opset, kind):
    onnx.save(files.stack(spelling, opset), path := tmp_path / "model.onnx")
    norms = record_of("probe", path, "--data", data)["norms"]
    assert [(x["name"], x["kind"], x["role"]) for x in norms] == [
        ("first", kind, "feed_forward"),
        ("second", kind, "feed_forward"),
        ("last", kind, "final"),
    ]
    x = np.load(data / "x.npy")
    sigmas = x.std(-1) if kind == "layernorm" else np.sqrt((x**2).mean(-1))
    assert (norms[0]["tokens"], norms[0]["std"]) == (1800, pytest.approx(x.std(), 1e-3))
    assert norms[0]["sigma"]["max"] == pytest.approx(sigmas.max(), 1e-3)

    out = tmp_path / "out.onnx"
    arguments = "--data", data, "-o", out, "--keep", "last", "--method", "carrier"
    assert record_of("convert", path, *arguments)["replaced"].keys() == {"first", "second"}
    onnx.checker.check_model(out, full_check=True)
    limit = 0.1 if kind == "layernorm" else 0.25  # RMSNorm gives up a direction that is in use.
    assert files.relative_error(path, out, files.values(9, WIDTH, count=20, seed=1)) < limit


def test_auto_takes_curves_where_the_carrier_cannot_go(model, data, tmp_path):
    edited = onnx.load(model)
    stream = next(node for node in edited.graph.node if node.op_type == "Add").output[0]
    edited.graph.output.append(helper.make_tensor_value_info(stream, 1, ["batch", "tokens", WIDTH]))
    onnx.save(edited, model)
    arguments = "convert", model, "--data", data, "-o", tmp_path / "out.onnx"
    assert "it returns the residual stream" in files.error_of(*arguments, "--method", "carrier")
    record = record_of(*arguments)
    assert record["method"] == "curve"
    assert "it returns the residual stream" in record["why_not_carrier"]


def test_the_same_run_gives_the_same_file_and_compare_skips_what_was_fitted(model, data, tmp_path):
    outputs = [tmp_path / name for name in ("a.onnx", "new folder/b.onnx")]
    first, second = (record_of("convert", model, "--data", data, "-o", out) for out in outputs)
    assert first == second
    assert outputs[0].read_bytes() == outputs[1].read_bytes()
    again = record_of("compare", model, outputs[0], "--data", data)["quality"]
    assert (again["examples"], again["held_out"]) == (100, True)
    said = first["quality"]["measures"]["cosine"]["mean"]
    assert again["measures"]["cosine"]["mean"] == pytest.approx(said, abs=1e-5)


def test_compare_gives_the_cosine_the_verdict_and_the_status(model, data, tmp_path):
    onnx.save(files.stack(seed=1), other := tmp_path / "other.onnx")
    arrays = {"x": np.load(data / "x.npy")}
    a, b = (files.run(each, arrays).mean(1) for each in (model, other))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    record = record_of("compare", model, other, "--data", data)
    figures = record["quality"]["measures"]["cosine"]
    assert (figures["mean"], figures["worst"]) == pytest.approx(
        (cosines.mean(), cosines.min()), 1e-4
    )
    assert record["verdict"] == "poor"
    result = command("compare", model, model, "--data", data)
    assert result.returncode == 0
    assert "The verdict is close" in result.stdout


def test_compare_takes_a_quantised_file_which_the_others_refuse(model, data, tmp_path):
    plain = onnx.load(model)
    weight = np.random.default_rng(0).normal(size=(WIDTH, 4)).astype(np.float32)
    plain.graph.initializer.append(numpy_helper.from_array(weight, "head"))
    plain.graph.node.append(helper.make_node("MatMul", ["hidden", "head"], ["y"], "classifier"))
    plain.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["batch", "tokens", 4]))
    onnx.save(plain, model)
    quantization.quantize_dynamic(model, small := tmp_path / "int8.onnx", reduce_range=True)
    arguments = "compare", model, small, "--data", data
    assert record_of(*arguments)["verdict"] == "undecided"  # Nothing says what `y` is for.
    record = record_of(*arguments, "--task", "values")
    assert 0 < record["quality"]["measures"]["relative_error"]["mean"] < 0.05
    assert record["verdict"] == "close"
    assert "is quantised, as at the node" in files.error_of("probe", small, "--data", data)


SAVINGS = {
    "float64": lambda x: x.astype(np.float64),
    "big-endian": lambda x: x.astype(">f4"),
    "column-major": np.asfortranarray,
    "shuffled": lambda x: np.random.default_rng(0).permutation(x),
    "twice over": lambda x: np.concatenate([x, x]),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_an_array_gives_the_same_however_it_is_saved(model, data, tmp_path, saving):
    other = {"any name": SAVINGS[saving](np.load(data / "x.npy"))}
    folder = files.save_data(other, tmp_path / "other")
    assert record_of("probe", model, "--data", folder) == record_of("probe", model, "--data", data)


def picture_model(path):
    """Its one norm sees each row of each colour, times a ramp that would show any turn."""
    ramp = np.arange(3 * SIDE * SIDE, dtype=np.float32).reshape(3, SIDE, SIDE) / 100
    constants = {"ramp": ramp, "weight": np.ones(SIDE, np.float32)}
    nodes = [
        helper.make_node("Mul", ["x", "ramp"], ["weighed"]),
        helper.make_node("LayerNormalization", ["weighed", "weight"], ["y"]),
    ]
    ends = ([helper.make_tensor_value_info(n, 1, ["batch", 3, SIDE, SIDE])] for n in "xy")
    tensors = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "rows", *ends, tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return ramp


TURNS = {
    1: [],
    2: [Image.Transpose.FLIP_LEFT_RIGHT],
    3: [Image.Transpose.ROTATE_180],
    5: [Image.Transpose.TRANSPOSE],
    6: [Image.Transpose.ROTATE_90],
    7: [Image.Transpose.TRANSVERSE],
    8: [Image.Transpose.ROTATE_270],
}


@pytest.mark.parametrize("orientation", TURNS)
def test_a_picture_is_turned_cropped_and_scaled_as_pillow_does_it(tmp_path, orientation):
    ramp = picture_model(path := tmp_path / "model.onnx")
    coarse = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    upright = Image.fromarray(coarse).resize((96, 64), Image.Resampling.BICUBIC)
    stored, exif = upright, Image.Exif()
    for turn in TURNS[orientation]:
        stored = stored.transpose(turn)
    exif[0x0112] = orientation
    (tmp_path / "data/cats").mkdir(parents=True)
    stored.save(tmp_path / "data/cats/a.PNG", "JPEG", exif=exif, quality=100, subsampling=0)
    (tmp_path / "data/cats/._a.png").write_bytes(b"what macOS leaves")

    middle = upright.crop((16, 0, 80, 64)).resize((SIDE, SIDE), Image.Resampling.BOX)
    x = ((np.asarray(middle) / 255 - [0.4, 0.5, 0.6]) / 0.25).transpose(2, 0, 1) * ramp
    arguments = "probe", path, "--data", tmp_path / "data"
    (norm,) = record_of(*arguments, "--mean", "0.4,0.5,0.6", "--std", "0.25")["norms"]
    assert norm["std"] == pytest.approx(x.std(), 0.01)
    for extreme in norm["extreme_channels"]:
        rms = np.sqrt((x[..., extreme["channel"]] ** 2).mean())
        assert extreme["rms"] == pytest.approx(rms, 0.01)
    assert "pictures need --mean" in files.error_of(*arguments)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_the_page_has_a_plot_for_each_norm_and_names_stay_text(tmp_path, data):
    names = ("<script>alert(1)</script>", "a\x1b[2J\"'&amp;", "größe")
    onnx.save(files.stack(names=names), path := tmp_path / "<img>.onnx")
    result = command("probe", path, "--data", data, "-o", tmp_path / "report")
    assert "\x1b" not in result.stdout
    page = Page((tmp_path / "report/report.html").read_text("utf-8"))
    assert (page.tags.count("svg"), {"script", "img"} & set(page.tags)) == (3, set())
    assert all(text in page.text for text in (names[0], "a\\x1b[2J\"'&amp;", names[2], "<img>"))
    record = json.loads((tmp_path / "report/probe.json").read_text())
    assert tuple(norm["name"] for norm in record["norms"]) == names


@pytest.mark.skipif("DYT_ONNX_EXAMPLE" not in os.environ, reason=".ci/native builds the example")
def test_the_example_converts_a_file(model, data, tmp_path):
    words = [os.environ["DYT_ONNX_EXAMPLE"], model, data, tmp_path / "out.onnx"]
    printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("replaced 3 norms by carrier\n")
    assert files.relative_error(model, words[-1], files.values(9, WIDTH, count=20, seed=1)) < 0.1
