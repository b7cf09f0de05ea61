"""`dyt convert --int8` and `dyt export --int8`, as a user runs them."""

import json

import numpy as np
import onnx
import pytest
import soundfile
import torch
import transformers
from ai_edge_litert.interpreter import Interpreter
from onnx_sessions import run, session
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from task_models import saved
from trained_models import build, command, converted, error_line, save, sentences

import dyt
from dyt.trained.pipeline import checkpoints
from dyt.trained.pipeline.steps import Conversion

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """An embedder, its data, and its conversion for int8."""
    folder = tmp_path_factory.mktemp("int8")
    parts = [
        modules.Transformer(str(save("bert", folder / "bert"))),
        modules.Pooling(16, "mean"),
        modules.Dense(16, 8),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=parts, device="cpu")
    model.save(str(folder / "original"), create_model_card=False)
    (folder / "data.txt").write_text("\n".join(sentences(100)))
    converted(folder / "original", folder / "out", *options_in(folder))
    return folder


def options_in(home):
    return ["--int8", "--steps", 6, "--data", home / "data.txt"]


def exported(folder, path, *options):
    result = command("export", folder, "-o", path, "--json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def embeddings(folder, path):
    """Of the file, and of sentence-transformers."""
    model, texts = SentenceTransformer(str(folder), trust_remote_code=True), sentences(5, seed=7)
    inputs = dict(model.tokenizer(texts, padding=True, return_tensors="pt"))
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    return run(session(path, fused=False), inputs)[-1], model.encode(texts, convert_to_tensor=True)


def test_the_file_is_all_integers_and_scores_nearly_as_its_folder(home, tmp_path):
    path, data = tmp_path / "m.onnx", ["--data", home / "data.txt"]
    found = exported(home / "out", path, "--int8", "--original", home / "original", *data)["int8"]
    record = json.loads((home / "out/conversion.json").read_text())
    assert (record["int8"], record["steps"], found["compared_with"]) == (True, 6, "original")
    ours, exact = (
        q["measures"]["cosine"] for q in (found["quality"], record["quality"][record["saved"]])
    )
    assert ours["mean"] == pytest.approx(exact["mean"], abs=1e-3)
    assert torch.cosine_similarity(*embeddings(home / "out", path)).min() > 0.99
    assert [each["reason"].split()[-2] for each in found["leftovers"]] == ["be", "pooling"]

    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    constants = {tensor.name for tensor in graph.initializer}
    sources = {name: node.op_type for node in graph.node for name in node.output}
    assert {node.domain for node in graph.node} == {""}
    assert not [kind for kind in sources.values() if "Normalization" in kind or "Dynamic" in kind]
    coders = [node for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert all(constants.issuperset(node.input[1:]) for node in coders)
    quantised = {node.input[0] for node in coders}
    tables = [n for n in graph.node if n.op_type == "Tanh" and n.output[0] in quantised]
    assert [sources[node.input[0]] for node in tables] == ["DequantizeLinear"] * 5  # and two heads


def test_a_float_file_gives_the_embedding_of_sentence_transformers(home, tmp_path):
    record = exported(home / "out", tmp_path / "m.onnx")
    assert (list(record["outputs"])[-1], record["int8"]) == ("sentence_embedding", None)
    torch.testing.assert_close(*embeddings(home / "out", tmp_path / "m.onnx"))


def test_a_litert_file_gives_the_embedding_and_replaces_only_a_file_of_dyts(home, tmp_path):
    path = tmp_path / "m.tflite"
    options = ["--int8", "--size", "length=16", "--data", home / "data.txt", "--overwrite"]
    path.write_bytes(b"mine")
    assert "never replaced" in error_line(command("export", home / "out", "-o", path, *options))
    path.unlink()
    ports = exported(home / "out", path, *options)
    assert [each.name for each in tmp_path.iterdir()] == ["m.tflite"]
    assert "pass --overwrite" in error_line(
        command("export", home / "out", "-o", path, *options[:-1])
    )

    model, (text,) = SentenceTransformer(str(home / "out"), trust_remote_code=True), sentences(1)
    inputs = model.tokenizer([text], padding="max_length", max_length=16, return_tensors="np")
    mask, out = ports["inputs"]["attention_mask"], ports["outputs"]["sentence_embedding"]
    codes = np.round(inputs["attention_mask"] / mask["scale"]) + mask["zero_point"]
    ids = inputs["input_ids"].astype(np.int32)
    runner = Interpreter(str(path)).get_signature_runner()
    found = runner(input_ids=ids, token_type_ids=0 * ids, attention_mask=codes.astype(np.int8))
    ours = (found["sentence_embedding"][0].astype(float) - out["zero_point"]) * out["scale"]
    np.testing.assert_allclose(ours, model.encode(text), atol=0.05)


def test_a_run_resumes_and_goes_on_in_int8(home, tmp_path, monkeypatch):
    arguments, steps = [home / "original", tmp_path / "a", *options_in(home)], []

    def interrupt(_, __, step):
        steps.append(step)
        if len(steps) == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_MIN_SECONDS_BETWEEN", 0)
        patch.setattr(checkpoints, "_TIME_PER_SAVE", 0)
        patch.setattr(Conversion, "after_step", interrupt)
        assert command("convert", arguments[0], "-o", *arguments[1:]).exit_code == 130
    result, record = converted(*arguments)
    assert ("Resuming after 4 steps" in result.stderr, record["steps"]) == (True, 6)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]

    _, record = converted(tmp_path / "a", tmp_path / "b", "--steps", 2, "--original", arguments[0])
    first, resumed, further = (
        json.loads((folder / "config.json").read_text())["dyt"]["evened"]
        for folder in (home / "out", tmp_path / "a", tmp_path / "b")
    )
    assert (record["int8"], len(first), first) == (True, 1, resumed) == (True, 1, further)


def test_pictures_calibrate_on_data_at_a_fixed_size_and_a_kept_norm_is_listed(tmp_path):
    (data := tmp_path / "data").mkdir()
    for i in range(90):  # A verdict needs 30 that are held out.
        Image.fromarray(torch.randint(255, [16, 16, 3]).byte().numpy()).save(data / f"{i}.png")
    classifier, processor = build("vit")  # It has one answer for all, so its head is left out.
    vit = saved(tmp_path / "vit", classifier.vit, processor)
    folder, path = tmp_path / "out", tmp_path / "m.onnx"
    converted(vit, folder, "--data", data, "--method", "curve", "--keep", "final")
    assert "--data" in error_line(command("export", folder, "-o", path, "--int8"))
    result = command("export", folder, "-o", path, "--int8", "--data", data, "--size", "batch=3")
    assert "In float32: 1 LayerNormalization; a norm that was kept" in result.stdout
    assert "against the folder's model in float32, the file's verdict is: close" in result.stdout
    assert session(path, fused=False).get_inputs()[0].shape == [3, 3, 16, 16]


def test_whispers_encoder_calibrates_on_its_clips_and_spreads_its_attention(tmp_path):
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 32,
    }
    config = transformers.WhisperConfig(**sizes, decoder_layers=0, max_source_positions=400)
    transformers.WhisperModel(config).encoder.save_pretrained(tmp_path / "encoder")
    transformers.WhisperFeatureExtractor(chunk_length=8).save_pretrained(tmp_path / "encoder")
    (data := tmp_path / "data").mkdir()
    for i in range(3):
        soundfile.write(data / f"{i}.wav", 0.1 * torch.randn(8000).numpy(), 16000)
    converted(tmp_path / "encoder", tmp_path / "out", "--int8", "--data", data)
    found = exported(tmp_path / "out", tmp_path / "m.onnx", "--int8", "--data", data)["int8"]
    assert found["compared_with"] == "float32"
    assert [(each["precision"], each["operators"]) for each in found["leftovers"]] == [
        ("16 bits", {"Softmax": 1, "MatMul": 1})
    ]
    extractor = transformers.WhisperFeatureExtractor(chunk_length=8)
    inputs = dict(extractor(0.1 * torch.randn(8000).numpy(), return_tensors="pt"))
    (ours,) = run(session(tmp_path / "m.onnx", fused=False), inputs)
    theirs = dyt.from_pretrained(tmp_path / "out")(**inputs)[0]
    assert torch.cosine_similarity(ours, theirs, dim=-1).min() > 0.99


def test_what_cannot_be_done_is_refused_and_leaves_no_file(home, tmp_path):
    def refusal(*options, folder=home / "out"):
        return error_line(command("export", folder, "-o", tmp_path / "m.onnx", *options))

    for options, message in ([], "needs --int8"), (["--int8"], "pass --size length=N"):
        result = command("export", home / "out", "-o", tmp_path / "m.tflite", *options)
        assert message in error_line(result)
    assert "not both" in refusal("--int8", "--fused")
    assert "--data is for --int8" in refusal("--data", home / "data.txt")
    assert "as in length=128" in refusal("--size", "length=-1")
    assert "can vary are batch, length" in refusal("--size", "width=3")
    assert "does not take inputs with length=33" in refusal("--size", "length=33")

    llama = save("llama", tmp_path / "llama")
    converted(llama, tmp_path / "carried", "--method", "carrier")
    assert "convert the original with --int8" in refusal("--int8", folder=tmp_path / "carried")
    for option, message in ("--method=carrier", "method curve"), ("--dtype=float16", "cannot go"):
        assert message in error_line(
            command("convert", llama, "-o", tmp_path / "x", "--int8", option)
        )
    assert not [*tmp_path.glob("m.*"), *tmp_path.glob("x*")]
