"""The commands and the public calls on an accelerator. test_devices.py runs this file."""

import copy
import json
import signal

import carrier_models
import pretend_device
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from trained_models import Stack, batches, build, command, save, sentences

import dyt
from dyt.hub.weights import fingerprint

pretend_device.register()
DEVICE = pretend_device.NAME
TEXTS = sentences(48)


def test_the_device_has_cudas_rules():
    x, host = torch.ones(2, device=DEVICE), torch.ones(2)
    for mixing in (lambda: x + host, lambda: host.add_(x), lambda: torch.cat([x, host])):
        with pytest.raises(RuntimeError, match="same device"):
            mixing()
    with pytest.raises(RuntimeError, match="same device"):
        host[x.long()]
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, device=DEVICE, generator=torch.Generator())
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    x[1:].mul_(torch.tensor(3.0))
    assert x[torch.tensor([1, 0])].tolist() == [3, 1]


def test_the_fingerprint_is_the_same_on_any_device():
    assert fingerprint(Stack().to(DEVICE)) == fingerprint(Stack())


def table(path, **columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    path.write_text("\n".join(map(json.dumps, rows)))
    return ["--data", path]


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder / "model")
    return folder / "model"


# Each of these gives a model's folder, the options for its data, and those for its labels.
def language_model(folder):
    model = saved(folder, carrier_models.original("llama"), build("llama")[1])
    return model, table(folder / "data.jsonl", text=sentences(400)), []


def classifier(folder):
    bert, words = build("bert")
    model = saved(folder, transformers.BertForSequenceClassification(bert.config), words)
    data = table(folder / "data.jsonl", a=TEXTS, b=TEXTS[::-1], label=[0, 1] * 24)
    return model, [*data, "--column", "a,b"], ["--label", "label"]


def embedder(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(save("bert", folder / "bert")), max_seq_length=16)
    parts = [encoder, modules.Pooling(16), modules.Dense(16, 8), modules.Normalize()]
    model = SentenceTransformer(modules=parts, device="cpu")
    model.save(str(folder / "model"), create_model_card=False)
    data = table(folder / "data.jsonl", a=TEXTS, b=TEXTS[::-1], score=[0.5, 1.5, 4.5] * 16)
    # Of the pairs that it was fitted on, too few would be left to score.
    other = table(folder / "other.jsonl", a=TEXTS[1:], b=TEXTS[:-1], score=range(47))
    return folder / "model", [*data, "--column", "a,b"], [*other, "--label", "score"]


def t5(folder):
    model, words = build("t5")
    model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = 0
    data = table(folder / "data.jsonl", text=TEXTS, target=TEXTS[::-1])
    return saved(folder, model, words), [*data, "--column", "text"], ["--label", "target"]


def vit(folder):
    for i, pixels in enumerate(torch.randint(255, [24, 16, 16, 3]).byte().numpy()):
        (place := folder / "data" / str(i % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(place / f"{i}.png")
    return save("vit", folder / "model"), ["--data", folder / "data"], ["--label", "folder"]


def whisper(folder):
    model = carrier_models.original("whisper")
    # It says three tokens and ends, since writing is most of the time.
    model.generation_config.update(min_new_tokens=3, sequence_bias=[[[0], 100.0]])
    # A second of sound makes the 16 frames that the model takes.
    extractor = transformers.WhisperFeatureExtractor(8, hop_length=1000, chunk_length=1, n_fft=1000)
    (data := folder / "data").mkdir()
    names = [f"{i}.wav" for i in range(6)]
    for name in names:
        soundfile.write(data / name, torch.randn(8000).numpy() / 9, 16000)
    table(data / "metadata.jsonl", file_name=names, said=TEXTS[:6])
    return saved(folder, model, extractor, build("t5")[1]), ["--data", data], ["--label", "said"]


def succeeds(*arguments):
    result = command(*arguments)
    if not isinstance(result.exception, SystemExit | None):
        raise result.exception
    assert result.exit_code in (0, 3), result.output
    return result


def on_device(*arguments):
    """Runs a command, whose models must not have stayed on the CPU."""
    seen = set()

    def see(module, _):
        if isinstance(module, nn.Linear):
            seen.add(module.weight.device.type)

    with nn.modules.module.register_module_forward_pre_hook(see):
        result = succeeds(*arguments, "--device", DEVICE)
    assert DEVICE in seen
    return result


def convert(model, out, *options):
    on_device("convert", model, "-o", out, "--steps", 2, *options)
    assert any(isinstance(module, dyt.DyT) for module in dyt.from_pretrained(out).modules())
    return out


@pytest.fixture(autouse=True)
def _tracebacks(monkeypatch):
    monkeypatch.setenv("DYT_TRACEBACK", "1")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (language_model, ["--method", "carrier", "--dtype", "bfloat16"]),
        (classifier, ["--method", "curve"]),
        (embedder, ["--dtype", "bfloat16"]),
        (t5, []),
        (vit, ["--method", "carrier"]),
        (whisper, []),
    ],
)
def test_a_model_is_probed_converted_and_scored(tmp_path, kind, options):
    model, data, labels = kind(tmp_path)
    on_device("probe", model, *data, "--batches", 2)
    out = convert(model, tmp_path / "out", *data, *options)
    scoring = ["eval", out, "--original", model, *data, "--examples", 8]
    on_device(*scoring)
    if labels:
        on_device(*scoring, *labels)


def test_a_conversion_resumes_and_goes_on_from_its_folder(tmp_path):
    model, data, _ = vit(tmp_path)
    first = ["convert", model, "-o", tmp_path / "first", *data, "--method", "curve", "--steps", 4]
    with register_optimizer_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT)):
        assert command(*first, "--device", DEVICE).exit_code == 130
    assert "Resuming" in on_device(*first).stderr
    out = convert(tmp_path / "first", tmp_path / "out", *data, "--original", model)
    on_device("probe", out, *data, "-o", tmp_path / "report")


def test_a_model_that_was_trained_for_int8_is_exported(tmp_path):
    model, data, _ = classifier(tmp_path)
    out = convert(model, tmp_path / "out", *data, "--int8")
    succeeds("export", out, "-o", tmp_path / "model.onnx", "--int8", "--original", model, *data)
    assert (tmp_path / "model.onnx").is_file()


def test_norms_are_ranked_as_on_the_cpu(tmp_path):
    model, data, _ = vit(tmp_path)
    arguments = ["rank", model, *data, "--json"]
    found, right = on_device(*arguments), succeeds(*arguments, "--device", "cpu")
    found, right = (json.loads(result.stdout)["alone"] for result in (found, right))
    assert found == pytest.approx(right, rel=0.05, abs=1e-5)


class Positions(nn.Module):
    """Its forward pass relies on the default device."""

    def __init__(self):
        super().__init__()
        self.stack = Stack()

    def forward(self, x):
        return self.stack(x + torch.arange(x.shape[1])[:, None] / 8)


@pytest.fixture
def by_default():
    """Call it once the model and its data exist, as the helpers draw from a CPU's generator."""
    yield lambda: torch.set_default_device(DEVICE)
    torch.set_default_device(None)


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "carrier"), ("torch", "auto"), ("bert", "curve")]
)
def test_the_public_calls_work_under_a_default_device(by_default, family, method):
    teacher, data = carrier_models.original(family), carrier_models.batches(family)
    right = dyt.calibrate(copy.deepcopy(teacher), data, method=method)
    right = carrier_models.error(right, family, data[0])
    by_default()
    teacher.to(DEVICE)
    assert len(dyt.probe(teacher, data)) >= 5
    model = dyt.calibrate(copy.deepcopy(teacher), data, method=method)
    with torch.device("cpu"):
        found = carrier_models.error(copy.deepcopy(model).cpu(), family, data[0])
    assert found == pytest.approx(right, rel=0.1)
    dyt.distill(model, teacher, data, steps=2)
    assert dyt.evaluate(model, teacher, data).examples == 64
    if method == "curve":
        assert len(dyt.plan_fold(model).rows) == 5
    else:
        assert not any(isinstance(m, dyt.DyT) for m in dyt.restore_norms(model).modules())
    assert {tensor.device.type for tensor in model.state_dict().values()} == {DEVICE}


def test_the_users_code_keeps_the_default_device(by_default):
    right = dyt.calibrate(Positions(), data := batches(), method="curve")
    model, seen = Positions().to(DEVICE), set()
    by_default()

    def note(*_):
        seen.add(torch.empty(0).device.type)

    dyt.calibrate(model, (note() or batch for batch in data), method="curve", progress=note)
    assert seen == {DEVICE}
    torch.testing.assert_close(
        model.state_dict(), right.state_dict(), rtol=1e-3, atol=1e-3, check_device=False
    )
    x = torch.randn(2, 5, 16)
    before = model(x)
    dyt.fold(model, {"x": x})
    assert all(norm.weight is None for norm in model.stack.norms)
    torch.testing.assert_close(model(x), before, rtol=1e-4, atol=1e-4)
