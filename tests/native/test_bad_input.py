"""Each fault gets an error that names its cause, and no file is written or changed."""

import resource

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_files import WIDTH, command, error_of, record_of


@pytest.fixture
def refusal(model, data, tmp_path):
    def convert(*options, **limits):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        output = () if "-o" in options else ("-o", tmp_path / "out.onnx")
        line = error_of("convert", model, "--data", data, *output, *options, **limits)
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
        return line

    return convert


def node_named(model, name):
    return next(node for node in model.graph.node if node.name == name)


def in_float16(model):
    weight = model.graph.initializer[0]
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).astype("f2"), "c0"))


def inside_a_branch(model):
    norm = node_named(model, "last")
    inner = helper.make_node(norm.op_type, norm.input, ["inner"], "hidden norm")
    branch = helper.make_graph(
        [inner], "then", [], [helper.make_tensor_value_info("inner", 1, None)]
    )
    model.graph.initializer.append(numpy_helper.from_array(np.array(True), "flag"))
    both = {"then_branch": branch, "else_branch": branch}
    norm.CopyFrom(helper.make_node("If", ["flag"], norm.output, "choice", **both))


def with_nan(model):
    model.graph.initializer[0].raw_data = np.full(2 * WIDTH * WIDTH, np.nan, "f4").tobytes()


FAULTS = {
    "n1 (Transpose) has weights in float16": in_float16,
    "hidden norm (LayerNormalization) is inside the node choice (If)": inside_a_branch,
    "Mystery": lambda m: setattr(node_named(m, "n3"), "op_type", "Mystery"),
    "n3 (Relu) reads nowhere": lambda m: node_named(m, "n3").input.__setitem__(0, "nowhere"),
    "depends on its own output": lambda m: node_named(m, "n3").input.__setitem__(0, "v6"),
    "n2": lambda m: node_named(m, "n2").input.pop(),
    "c0 has 8 bytes": lambda m: setattr(m.graph.initializer[0], "raw_data", b"too few!"),
    "c0 has an impossible shape": lambda m: m.graph.initializer[0].dims.extend([2**62, 4]),
    "its opset is 9": lambda m: setattr(m.opset_import[0], "version", 9),
    "the input of second has a NaN": with_nan,
    "the limit is 20000": lambda m: m.graph.node.extend([node_named(m, "n3")] * 20_000),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_model_is_refused(model, refusal, message):
    edited = onnx.load(model)
    FAULTS[message](edited)
    onnx.save(edited, model)
    assert message in refusal()


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.95])
def test_a_file_that_is_cut_short_is_refused(model, refusal, share):
    whole = model.read_bytes()
    model.write_bytes(whole[: int(share * len(whole))])
    assert f"cannot read {model}" in refusal()


@pytest.mark.parametrize("seed", range(12))
def test_a_changed_byte_never_crashes_it(model, data, seed):
    random, damaged = np.random.default_rng(seed), bytearray(model.read_bytes())
    for place in random.integers(0, 600, 2):  # among the nodes
        damaged[place] = random.integers(0, 128)
    model.write_bytes(damaged)
    result = command("probe", model, "--data", data)
    assert result.returncode == 0 or result.stderr.splitlines()[-1].startswith("dyt-onnx: ")


def test_a_file_past_the_limit_is_refused_unread(model, refusal):
    with model.open("r+b") as file:
        file.truncate(2**31)
    assert "past the limit of 2 GB" in refusal()


def with_external_data(model, location):
    edited = onnx.load(model)
    onnx.save(edited, model, save_as_external_data=True, location="weights")
    for tensor in edited.graph.initializer:
        for entry in tensor.external_data:
            entry.value = location if entry.key == "location" else entry.value
    model.write_bytes(edited.SerializeToString())


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_is_read_only_from_beside_the_model(model, data, tmp_path, way):
    with_external_data(
        model, {"parent": "../weights", "absolute": str(tmp_path / "weights"), "link": "link"}[way]
    )
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link").symlink_to(tmp_path / "weights")
    moved = model.rename(tmp_path / "inner/model.onnx")
    assert "which is not beside the model" in error_of("probe", moved, "--data", data)
    assert "which is not beside the model" in error_of("compare", moved, moved, "--data", data)


def test_the_links_of_the_hubs_cache_are_followed(model, data, tmp_path):
    with_external_data(model, "weights")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (snapshot / name).symlink_to(tmp_path / name)
    assert len(record_of("probe", snapshot / "model.onnx", "--data", data)["norms"]) == 3


def test_external_data_that_is_short_or_missing_is_named(model, tmp_path, refusal):
    with_external_data(model, "weights")
    assert "is an input" in refusal("-o", tmp_path / "weights", "--overwrite")
    (tmp_path / "weights").write_bytes(b"short")
    assert "c0 lies past the end of weights" in refusal()
    (tmp_path / "weights").unlink()
    assert "weights, which is missing" in refusal()


def test_no_input_and_no_earlier_output_is_replaced(model, data, tmp_path, refusal):
    (tmp_path / "link.onnx").symlink_to(model)
    for path in (model, tmp_path / "link.onnx", data / "x.npy"):
        assert "is an input" in refusal("-o", path, "--overwrite")
    (out := tmp_path / "out.onnx").write_text("earlier")
    assert "pass --overwrite" in refusal()
    assert "is a folder" in refusal("-o", data, "--overwrite")
    record_of("convert", model, "--data", data, "-o", out, "--overwrite")
    assert "has no LayerNorm or RMSNorm" in error_of("probe", out, "--data", data)


def test_a_write_that_fails_leaves_the_earlier_file(tmp_path, refusal):
    (tmp_path / "out.onnx").write_text("earlier")

    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert "cannot write" in refusal("--overwrite", preexec_fn=small_files)


ARRAYS = {
    "the input x takes the shape (any, any, 32)": lambda x: x[..., :5],
    "its file has (300, 192)": lambda x: x.reshape(300, -1),
    "the input x takes float32, and its file has int64": lambda x: x.astype(np.int64),
    "the input x has a NaN": lambda x: np.where(x > 3, np.nan, x),
    "2 different examples": lambda x: x[[0, 1] * 50],
    "it has no example": lambda x: x[:0],
    "x.npy as an array": lambda x: np.array([{"a": 1}] * 9),
}


@pytest.mark.parametrize("message", ARRAYS)
def test_a_faulty_array_is_refused(data, refusal, message):
    np.save(data / "x.npy", ARRAYS[message](np.load(data / "x.npy")))
    assert message in refusal()


def test_data_that_is_cut_short_or_missing_is_named(data, refusal):
    (data / "x.npy").write_bytes((data / "x.npy").read_bytes()[:-1])
    assert "it is cut short" in refusal()
    (data / "x.npy").unlink()
    assert "has no x.npy for the input x" in refusal()


def test_a_pattern_must_match_and_leave_something(refusal):
    assert "--keep frist is no role or kind" in refusal("--keep", "frist")
    assert "every norm is kept" in refusal("--keep", "feed_forward", "--keep", "la*")


@pytest.mark.parametrize("words", [(), ("convert", "a.onnx"), ("probe", "a", "--data", "b", "-x")])
def test_wrong_usage_has_its_own_status(words):
    assert command(*words).returncode == 2
