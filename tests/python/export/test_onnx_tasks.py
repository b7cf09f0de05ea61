"""An exported file gives what the model's users read, and its verdict is that of the file."""

import json
from unittest import mock

import pytest
import scipy.stats
import timm
import torch
import transformers
from onnx_sessions import run, session
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder.modules import SpladePooling
from task_models import (
    SEP,
    bert,
    both_saved,
    classifier,
    divergence,
    encoded,
    pictures,
    report,
    saved,
    table,
    texts,
    tokenizer,
    with_curves,
)
from trained_models import command, converted, error_line

import dyt
from dyt.model.runner import split
from dyt.trained.fitting.front_end import FrontEnd

pytestmark = pytest.mark.filterwarnings("ignore")

FIRST, SECOND = texts(90), texts(90, seed=1)
PROMPT = "ba be bi "
TIMM = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def outputs(path, inputs):
    loaded = session(path, fused=False)
    found = run(loaded, {port.name: inputs[port.name] for port in loaded.get_inputs()})
    return dict(zip((port.name for port in loaded.get_outputs()), found, strict=True))


def with_modules(folder, kind, *after, **options):
    """The arguments for a model of sentence-transformers, and for its conversion."""
    original = bert()
    first = modules.Transformer(str(saved(folder / "bert", original, tokenizer())))
    whole = kind(modules=[first, *after], device="cpu", **options)
    for name in ("original", "converted"):
        whole.save(str(folder / name), create_model_card=False)
    return both_saved(folder, with_curves(original, encoded(FIRST)), original)


def loaded(kind, folder):
    return kind(str(folder), trust_remote_code=True, device="cpu")


def test_a_cross_encoders_file_gives_the_scores_of_its_modules_and_its_folders_verdict(tmp_path):
    head = modules.Dense(
        16, 1, activation_function=torch.nn.Identity(), module_output_name="scores"
    )
    *_, source = with_modules(tmp_path, CrossEncoder, modules.Pooling(16, "cls"), head)
    data, out = table(tmp_path / "data.jsonl", query=FIRST, passage=SECOND), tmp_path / "out"
    with mock.patch.object(FrontEnd, "streams", return_value=[]):  # Curves alone are poor.
        _, record = converted(source, out, "--steps", 0, "--method", "curve", *data)
    assert (record["task"], record["verdict"]) == ("reranking", "poor")
    assert report("export", out, "-o", tmp_path / "m.onnx")["verdict"] == "poor"

    pairs = list(zip(FIRST, SECOND, strict=True))
    wanted = loaded(CrossEncoder, out).predict(pairs, activation_fn=torch.nn.Identity())
    found = outputs(tmp_path / "m.onnx", encoded(FIRST, SECOND))["scores"]
    assert found.flatten().tolist() == pytest.approx(wanted.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize("is_default", [True, False])
def test_a_prompt_that_pooling_leaves_out_is_left_out_by_the_file_and_by_eval(tmp_path, is_default):
    prompts = {"prompts": {"query": PROMPT}, "default_prompt_name": "query" if is_default else None}
    pooling = modules.Pooling(16, "mean", include_prompt=False)
    folder, _, source = both = with_modules(tmp_path, SentenceTransformer, pooling, **prompts)
    export, named = ["export", folder, "-o", tmp_path / "m.onnx"], []
    if not is_default:
        assert "name it with --prompt (query)" in error_line(command(*export))
        named = ["--prompt", "query"]
    assert report(*export, *named)["prompt"] == PROMPT

    ours, theirs = (
        loaded(SentenceTransformer, each).encode(FIRST, prompt_name="query", convert_to_tensor=True)
        for each in (folder, source)
    )
    found = outputs(tmp_path / "m.onnx", encoded([PROMPT + text for text in FIRST]))
    torch.testing.assert_close(found["sentence_embedding"], ours, rtol=0, atol=1e-4)
    scores = report("eval", *both, *named, *table(tmp_path / "data.jsonl", text=FIRST))
    wanted = torch.cosine_similarity(ours, theirs).mean().item()
    assert scores["cosine"]["converted"] == pytest.approx(wanted, abs=1e-5)


def test_splade_is_refused_for_what_it_is(tmp_path):
    base = saved(tmp_path / "bert", bert("ForMaskedLM"), tokenizer())
    parts = [modules.Transformer(str(base), transformer_task="fill-mask"), SpladePooling("max")]
    SparseEncoder(modules=parts, device="cpu").save(
        str(tmp_path / "model"), create_model_card=False
    )
    line = error_line(command("convert", tmp_path / "model", "-o", tmp_path / "out"))
    assert "is a sparse encoder" in line
    assert "code of its own" not in line


def test_a_rerankers_int8_file_has_the_range_of_its_scores_for_pairs(tmp_path):
    original = classifier(["score"], FIRST, SECOND, sentence_transformers={})
    model = with_curves(original, encoded(FIRST, SECOND))
    # Scores of pairs lie above all those of lone texts.
    model.bert.embeddings.token_type_embeddings.weight[1] *= 4
    states = [model.bert(**encoded(*x)).pooler_output for x in ([FIRST, SECOND], [FIRST + SECOND])]
    model.classifier.weight.copy_(states[0].mean(0) - states[1].mean(0))
    wanted, lone = (model.classifier(each).flatten() for each in states)
    assert wanted.median() > lone.max()

    folder = saved(tmp_path / "model", model, tokenizer())
    data = table(tmp_path / "data.jsonl", query=FIRST, passage=SECOND)
    record = report("export", folder, "-o", tmp_path / "m.onnx", "--int8", *data)
    found = outputs(tmp_path / "m.onnx", encoded(FIRST, SECOND))["logits"].flatten()
    assert record["int8"]["quality"]["measure"] == "rank_correlation"
    assert (found - wanted).abs().mean() < 0.1 * (wanted.median() - lone.median())
    assert scipy.stats.spearmanr(found, wanted)[0] > 0.9


@pytest.fixture(scope="module")
def poor_file(tmp_path_factory):
    """An embedder that reads its end token, in int8 for 8 tokens, beside the wrong original."""
    folder, long = tmp_path_factory.mktemp("poor"), texts(90, fewest=8, most=10)
    arguments = with_modules(folder, SentenceTransformer, modules.Pooling(16, "lasttoken"))
    other = bert()
    other.encoder.layer[0].output.LayerNorm.weight.data[:6] = -1
    other.save_pretrained(arguments[-1])
    options = ["--int8", "--size", "length=8", *table(folder / "data.jsonl", text=long), "--json"]
    result = command("export", *arguments, "-o", folder / "m.onnx", *options)
    held_out = split(long, one_in=3, most=30, key=str)[1]
    inputs = encoded(held_out, truncation=True, max_length=8)
    assert (inputs["input_ids"][:, -1] == SEP).all()
    return result, folder, inputs, outputs(folder / "m.onnx", inputs)["sentence_embedding"]


def test_a_poor_int8_file_is_status_3_with_its_own_error(poor_file):
    result, folder, inputs, embeddings = poor_file
    record, exact = json.loads(result.stdout), dyt.from_pretrained(folder / "converted")(**inputs)
    assert (result.exit_code, record["verdict"], record["int8"]["verdict"]) == (3, "poor", "poor")
    wanted = (embeddings - exact[0][:, -1]).abs().max() / exact[0][:, -1].abs().max()
    assert record["error"] == pytest.approx(wanted.item(), rel=1e-3)


def test_at_a_fixed_length_the_tokenizer_truncates_and_keeps_the_end_token(poor_file):
    result, folder, inputs, embeddings = poor_file
    theirs = transformers.BertModel.from_pretrained(folder / "original")(**inputs)[0][:, -1]
    found = json.loads(result.stdout)["int8"]["quality"]["measures"]["cosine"]["mean"]
    wanted = torch.cosine_similarity(embeddings, theirs).mean().item()
    assert found == pytest.approx(wanted, abs=1e-4)


def timm_folder(folder, model):
    model.pretrained_cfg |= {"input_size": (3, 16, 16), "crop_pct": 1.0}
    timm.models._hub.save_for_hf(model, folder, model_args=TIMM, safe_serialization=True)
    return folder


@pytest.fixture
def vit(tmp_path):
    """A timm classifier, its pictures as it takes them, and the options that name those."""
    model = timm.create_model("vit_tiny_patch16_224", num_classes=5, **TIMM).eval()
    model.head.weight.normal_(0, 0.1)
    model.head.bias[0] = 2  # Its top choice survives a conversion, which is then not poor.
    timm_folder(tmp_path / "original", model)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model.pretrained_cfg))
    pixels = torch.stack([transform(each) for each in pictures(tmp_path / "data", 12)])
    return model, pixels, ["--data", tmp_path / "data"]


def test_a_folder_that_timm_saved_is_scored_and_exported(tmp_path, vit):
    original, pixels, data = vit
    model = with_curves(original, {"x": pixels})
    folder = timm_folder(tmp_path / "converted", model)
    found = report("eval", folder, "--original", tmp_path / "original", *data)["divergence"]
    wanted = divergence(*(each(pixels).softmax(-1) for each in (model, original)))
    assert found["converted"] == pytest.approx(wanted, rel=1e-3)
    report("export", folder, "-o", tmp_path / "m.onnx")
    logits = outputs(tmp_path / "m.onnx", {"pixel_values": pixels})["logits"]
    torch.testing.assert_close(logits, model(pixels), rtol=0, atol=1e-4)


def test_a_timm_model_converts_with_its_head_and_its_int8_file_needs_pictures(tmp_path, vit):
    (original, pixels, data), out = vit, tmp_path / "out"
    result, record = converted(tmp_path / "original", out, "--steps", 0, "--int8", *data)
    assert (record["task"], record["saved"]) == ("classification", "calibrated")
    assert "the best of those measured" not in result.stdout
    model = dyt.from_pretrained(out)
    assert torch.equal(model.timm_model.head.weight, original.head.weight)

    export = ["export", out, "-o", tmp_path / "m.onnx", "--int8"]
    assert "--data" in error_line(command(*export))
    found = report(*export, *data)
    assert 1e-3 < found["error"] < 0.5  # A float32 file's would be far less.
    logits = outputs(tmp_path / "m.onnx", {"pixel_values": pixels})["logits"]
    torch.testing.assert_close(logits, model(pixels).logits, rtol=0, atol=0.1)
