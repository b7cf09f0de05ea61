"""Files from each exporter are converted, and ONNX Runtime's own session is the judge."""

import functools
import inspect
import logging

import numpy as np
import onnx
import onnx_files as files
import onnxruntime
import pytest
import torch
from onnx_files import LENGTH, SIDE, WIDTH, operators, record_of, relative_error
from onnxruntime.transformers import optimizer

import dyt


def fused(model, arrays, path, **options):
    files.export(model, arrays, path, **options)
    logging.disable(logging.WARNING)
    optimizer.optimize_model(str(path), "bert", 2, WIDTH, opt_level=0).save_model_to_file(str(path))
    assert {"SkipLayerNormalization", "BiasGelu"} <= set(operators(path))
    return path


def pictures(**options):
    return files.values(3, SIDE, SIDE, **options)


def tokens(**options):
    return files.values(LENGTH, WIDTH, **options)


STATES = {"output": "last_hidden_state"}
# A model, its data, its task, whether the exporter is the newer one, the opset, and more options.
KINDS = {
    "spelt out": (files.bert, files.texts, "embedding", False, 14, STATES),
    "fused": (files.bert, files.texts, "embedding", False, 14, STATES),
    "external data": (files.gpt2, files.texts, "language", True, 18, {}),
    "fixed sizes": (files.gpt2, files.texts, "language", True, 20, {"is_dynamic": False}),
    "cache": (files.llama, files.texts, "language", False, 17, {"cache": 2}),
    "newest opset": (files.llama, files.texts, "language", True, 25, {}),
    "class token": (files.vit, pictures, "classes", False, 17, {}),
    "layer scale": (files.dinov2, pictures, "embedding", False, 16, STATES),
    "sequence first": (files.torch_encoder, tokens, "embedding", False, 14, {"output": "y"}),
}


@functools.cache
def error_in_pytorch(make, arrays, method):
    """What the other front end leaves, on the same data."""
    model, given = make(), [torch.from_numpy(x) for x in arrays().values()]
    names = [*inspect.signature(model.forward).parameters]
    parts = zip(*(x[:230].split(23) for x in given), strict=True)
    dyt.calibrate(model, [dict(zip(names, part, strict=True)) for part in parts], method=method)
    test = arrays(count=40, seed=1)
    with torch.no_grad():
        ours, theirs = (m(*map(torch.from_numpy, test.values())).numpy() for m in (model, make()))
    return files.distance(theirs, ours, test)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def make(kind):
        model, arrays, _, dynamo, opset, options = KINDS[kind]
        folder, export = tmp_path_factory.mktemp("file"), fused if kind == "fused" else files.export
        path = export(
            model(), arrays(), folder / "model.onnx", dynamo=dynamo, opset=opset, **options
        )
        return path, files.save_data(arrays(), folder / "data")

    return make


def interface(model):
    opsets = {each.domain: each.version for each in model.opset_import}
    return [*model.graph.input], [*model.graph.output], opsets


@pytest.mark.parametrize("method", ["carrier", "curve"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_converted_file_has_no_norm_and_stands_in(exported, tmp_path, kind, method):
    (path, data), out = exported(kind), tmp_path / "out.onnx"
    record = record_of("convert", path, "--data", data, "-o", out, "--method", method)
    assert (len(record["replaced"]), record["kept"], record["task"]) == (5, {}, KINDS[kind][2])

    error = relative_error(path, out, KINDS[kind][1](count=40, seed=1))
    assert 0 < error < 1.5 * error_in_pytorch(*KINDS[kind][:2], method)
    assert interface(onnx.load(out)) == interface(onnx.load(path))
    onnx.checker.check_model(out, full_check=kind != "fused")
    ops = operators(out)
    assert not [op for op in ops if op.endswith("Normalization")]
    # With no id to look up, a carrier measures each token once.
    measures_once = method == "carrier" and KINDS[kind][1] is not files.texts
    assert ops.count("ReduceMean") == 2 * measures_once


def test_a_decoder_gives_the_same_from_its_cache_as_from_the_whole_text(exported, tmp_path):
    (path, data), out = exported("cache"), tmp_path / "out.onnx"
    assert record_of("convert", path, "--data", data, "-o", out)["method"] == "carrier"
    session, ids = onnxruntime.InferenceSession(out), np.arange(3, 9)[None]
    names = [each.name for each in session.get_inputs() if each.name.startswith("past")]
    cache, steps = [np.zeros((1, 2, 0, WIDTH // 2), np.float32)] * len(names), []
    for end in range(1, 7):
        feed = {"input_ids": ids[:, end - 1 : end], "attention_mask": np.ones((1, end), np.int64)}
        logits, *cache = session.run(None, feed | dict(zip(names, cache, strict=True)))
        steps.append(logits)
    whole = files.run(out, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    np.testing.assert_allclose(np.concatenate(steps, axis=1), whole, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "keep", "kept"),
    [
        ("external data", "model.transformer.h.1", 2),
        ("external data", "final", 1),
        ("cache", "*.layers.0.post_*", 1),
        ("fused", "*.layer.0.output.*", 1),
    ],
)
def test_kept_norms_stay_in_standard_operators(exported, tmp_path, kind, keep, kept):
    (path, data), out = exported(kind), tmp_path / "out.onnx"
    arguments = "--data", data, "-o", out, "--method", "carrier", "--keep", keep
    record = record_of("convert", path, *arguments)
    assert [*record["kept"].values()] == ["you asked to keep it"] * kept
    assert relative_error(path, out, files.texts(40, seed=1)) < 0.1
    assert "SkipLayerNormalization" not in operators(out)
    assert len(record_of("probe", out, "--data", data)["norms"]) == kept


def test_padding_changes_nothing(exported, tmp_path):
    path, data = exported("spelt out")
    longer = {name: np.pad(x, ((0, 0), (0, 7))) for name, x in files.texts().items()}
    longer["input_ids"][longer["attention_mask"] == 0] = 5
    plain = record_of("probe", path, "--data", data)["norms"]
    padded = record_of("probe", path, "--data", files.save_data(longer, tmp_path / "data"))["norms"]
    assert [norm["tokens"] for norm in padded] == [norm["tokens"] for norm in plain]
    assert [norm["std"] for norm in padded] == pytest.approx([x["std"] for x in plain], rel=1e-4)


def test_the_divergence_is_that_of_the_two_files(exported, tmp_path):
    (path, data), out = exported("external data"), tmp_path / "out.onnx"
    said = record_of("convert", path, "--data", data, "-o", out, "--method", "curve")
    assert said["stress"].keys() == {"rare tokens", "repeats", "one token", "32 tokens"}
    arrays = files.texts(30, seed=2)
    arrays["attention_mask"][:] = 1
    record = record_of("compare", path, out, "--data", files.save_data(arrays, tmp_path / "new"))
    p, q = (np.exp(files.run(each, arrays).astype(np.float64)) for each in (path, out))
    p, q = (x / x.sum(-1, keepdims=True) for x in (p, q))
    quality = record["quality"]
    assert (quality["examples"], quality["held_out"]) == (30, False)
    expected = (p * np.log(p / q)).sum(-1).mean()
    assert quality["measures"]["divergence"]["mean"] == pytest.approx(expected, rel=0.02)


def test_probe_agrees_with_the_python_front_end(exported):
    path, data = exported("class token")
    theirs = dyt.probe(files.vit(), [{"x": torch.from_numpy(pictures()["x"])}])
    ours = record_of("probe", path, "--data", data)["norms"]
    for mine, other in zip(ours, theirs.to_dict()["norms"], strict=True):
        assert mine.keys() == other.keys()
        exact = ("name", "kind", "role", "width", "tokens")
        assert [mine[key] for key in exact] == [other[key] for key in exact]
        assert mine["sigma"] == pytest.approx(other["sigma"], rel=1e-3)
        assert mine["fits"]["tanh"]["error"] == pytest.approx(other["fits"]["tanh"]["error"], 0.05)
    printed, wanted = files.command("probe", path, "--data", data).stdout, str(theirs)
    assert printed.splitlines()[0].split() == wanted.splitlines()[0].split()
    assert printed.splitlines()[-3:] == wanted.splitlines()[-3:]
