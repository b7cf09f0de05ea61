import collections
import copy
import html.parser
import itertools
import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from trained_models import Stack, batches, build, command, converted, error_line, save, sentences

import dyt
from dyt.report.page import write_report
from dyt.tasks.builtin_text import BuiltinText
from dyt.tasks.choosing import task_for
from dyt.tasks.encoding import Encoded
from dyt.tasks.quality import Reference
from dyt.trained.pipeline import layer_times
from dyt.trained.pipeline.steps import Conversion

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(sentences(100)))
    return tmp_path / "data.txt"


def media(folder, family):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for i in range(4):
        if family == "vit":
            pixels = rng.integers(0, 255, (20, 24, 4), dtype=np.uint8)
            Image.fromarray(pixels).convert(["L", "RGBA"][i % 2]).save(folder / f"{i}.png")
        else:
            soundfile.write(folder / f"{i}.wav", rng.uniform(-0.5, 0.5, (2000, 1 + i % 2)), 8000)
    return folder


def succeed(*arguments):
    result = command(*arguments)
    assert result.exit_code == 0, result.output
    return result


def norms_in(model):
    return [m for m in model.modules() if type(m).__name__.endswith(("LayerNorm", "RMSNorm"))]


@pytest.mark.parametrize("family", ["bert", "llama", "t5", "vit", "wav2vec2"])
def test_convert_leaves_a_model_with_no_norm_that_loads_with_its_head(tmp_path, text, family):
    options = {"t5": ["--data", text]}.get(family, [])
    if family in ("vit", "wav2vec2"):
        options = ["--data", media(tmp_path / "data", family)]
    source, out = save(family, tmp_path / "model"), tmp_path / "deep" / "out"
    result, _ = converted(source, out, "--minutes", 0.003, "--json", *options)

    record, original, model = json.loads(result.stdout), build(family)[0], dyt.from_pretrained(out)
    assert record == json.loads((out / "conversion.json").read_text())
    assert type(model) is type(original)
    assert not norms_in(model)
    assert len(record["replaced"]) == len(record["timing"]["layers"]) == len(norms_in(original))
    assert list(record["quality"]) == ["plain_swap", "calibrated", "distilled"]
    assert record["steps"] >= 1
    assert Image.open(out / "s-curves.png").width > 500
    assert [path.name for path in out.parent.iterdir()] == ["out"]


def test_the_result_fits_a_screen_and_the_report_has_the_rest(tmp_path, bert, text):
    result, record = converted(bert, tmp_path / "out", "--data", text, "--keep", "embedding")
    assert result.stdout.startswith(f"The verdict is {record['verdict']}")
    assert len(result.stdout.splitlines()) <= 30
    assert "Left embeddings.LayerNorm: you asked to keep it" in result.stdout
    assert result.stdout.index("cosine to the original") < result.stdout.index("whole model")
    report = (tmp_path / "out/README.md").read_text("utf-8")
    for words in ("encoder.layer.0.output.LayerNorm", "stress tests"):
        assert (words in report, words in result.stdout) == (True, False)


def test_the_library_call_makes_the_commands_folder_and_keeps_the_log_level(tmp_path, bert, text):
    _, record = converted(bert, tmp_path / "theirs", "--data", text, "--steps", 0, "--keep", "emb*")
    transformers.logging.set_verbosity_warning()
    result = dyt.convert_pretrained(bert, tmp_path / "ours", data=str(text), steps=0, keep="emb*")
    assert (result.record, result.verdict.name) == (record, record["verdict"])
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING
    for options, words in (
        ({}, "--overwrite"),
        ({"method": "x"}, "carrier"),
        ({"seed": -1}, "seed"),
    ):
        with pytest.raises(ValueError, match=words):
            dyt.convert_pretrained(bert, tmp_path / "ours", **options)


@torch.no_grad()
def spoil(model):
    model.encoder.layer[0].output.LayerNorm.weight.neg_().clamp_(max=-1)
    return model


@pytest.mark.parametrize("survivor", ["calibrated", "plain_swap"])
def test_the_best_model_seen_is_saved(tmp_path, bert, monkeypatch, survivor):
    calibrated, distil = Conversion._calibrated, Conversion._distil
    monkeypatch.setattr(Conversion, "_distil", lambda c, model: (distil(c, model), spoil(model))[0])
    if survivor == "plain_swap":
        monkeypatch.setattr(Conversion, "_calibrated", lambda c: spoil(calibrated(c)))
    (tmp_path / "two.txt").write_text("the dog runs\nthe ship is light")
    options = ["--minutes", 1e-6, "--data", tmp_path / "two.txt"]
    result, record = converted(bert, tmp_path / "out", *options)

    assert record["saved"] == survivor
    assert f"Saved the {survivor.replace('_', ' ')} model" in result.stdout
    original, words = build("bert")
    held_out = "the dog runs" if "the dog runs" in result.stdout else "the ship is light"
    ids = words(held_out, return_tensors="pt")["input_ids"]
    ours, theirs = (m(ids)[0].mean(1) for m in (dyt.from_pretrained(tmp_path / "out"), original))
    means = [quality["measures"]["cosine"]["mean"] for quality in record["quality"].values()]
    assert torch.cosine_similarity(ours, theirs).item() == pytest.approx(max(means), abs=1e-5)


def test_a_classifier_that_always_gives_one_answer_is_not_the_best():
    class Fixed(torch.nn.Module):
        def __init__(self, odds):
            super().__init__()
            self.logits = torch.tensor([[0.0, value] for value in odds])

        def forward(self):
            return {"logits": self.logits}

    original = Fixed([5] * 7 + [-5] * 3)
    odds = {"constant": [0.8] * 10, "informed": [5] * 4 + [-5] * 6, "broken": [torch.nan] * 10}
    reference = Reference(task_for(original), [Encoded({})])
    stages = {name: reference.compare(Fixed(each)) for name, each in odds.items()}
    constant, informed = (stages[name].as_json()["measures"] for name in ("constant", "informed"))
    assert constant["divergence"]["mean"] < informed["divergence"]["mean"]
    assert constant["agreement"]["mean"] == informed["agreement"]["mean"]
    assert stages["informed"].as_json()["kappa"] == pytest.approx((0.7 - 0.46) / (1 - 0.46))
    assert min(stages, key=lambda name: stages[name].distance) == "informed"


def test_timing_on_a_slow_machine_makes_few_calls(monkeypatch):
    original, batch = Stack(depth=8), batches(1)[0]
    student = dyt.calibrate(copy.deepcopy(original), [batch])
    clock = itertools.count(0.0)  # Each reading takes a second.
    monkeypatch.setattr(layer_times, "clock_for", lambda _: lambda: next(clock))
    times = layer_times.time_both(original, student, batch)
    assert times["layers"][0]["dyt"]["median"] == times["whole"]["norm"]["median"] == 1
    assert next(clock) < 20


def test_a_poor_result_is_kept_and_exits_with_3(tmp_path, text):
    model, words = build("llama")
    model.model.embed_tokens.weight.data *= torch.logspace(-2, 0, 32)[:, None]
    model.lm_head.weight.data *= 10
    for part in (model, words):
        part.save_pretrained(tmp_path / "model")
    result, _ = converted(tmp_path / "model", tmp_path / "out", "--data", text)
    assert "POOR" in result.stdout
    assert result.exit_code == 3
    assert not norms_in(dyt.from_pretrained(tmp_path / "out"))


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_probe_writes_a_self_contained_report_with_nothing_of_the_users(tmp_path, bert):
    source, out = shutil.copytree(bert, tmp_path / "secret-model"), tmp_path / "out"
    data = tmp_path / "secret-data.txt"
    data.write_text("river king " * 10)
    result = succeed("probe", source, "--data", data, "-o", out, "--json")

    record = json.loads(result.stdout)
    assert record == json.loads((out / "probe.json").read_text())
    assert [norm["tokens"] for norm in record["norms"]] == [21] * 3
    page = Page((out / "report.html").read_text())
    assert not any(word in page.text + result.stdout for word in ("secret", "river", "king"))
    assert all(link.startswith(("data:image/png", "#")) for link in page.links)
    assert len(list(out.rglob("*.png"))) == sum(link[0] == "d" for link in page.links) == 5


def test_names_and_tokens_stay_text_in_the_report(tmp_path):
    norms = {"<i>\x1b[2J\u202e": torch.nn.LayerNorm(4)}
    model = torch.nn.Sequential(collections.OrderedDict(norms))
    model.forward = lambda input_ids: model[0](torch.randn(*input_ids.shape, 4))
    curves = dyt.probe(model, [{"input_ids": torch.ones(2, 5, dtype=torch.long)}])
    write_report(tmp_path, curves, model="<script>$a^$", data="", token_name=lambda _: "<b>&\x07")

    source = (tmp_path / "report.html").read_text()
    page = Page(source)
    assert source.replace("\n", "").isprintable()
    assert page.tags.isdisjoint({"script", "b", "i", "link"})
    assert all(s in page.text for s in (r"<b>&\x07", "<script>$a^$", r"<i>\x1b[2J\u202e"))


@pytest.mark.parametrize("family", ["vit", "wav2vec2"])
def test_probe_reads_a_folder_and_names_a_file_that_it_cannot(tmp_path, family):
    source, data = save(family, tmp_path / "model"), media(tmp_path / "data", family)
    assert "1/std" in succeed("probe", source, "--data", data).stdout
    assert "--data" in error_line(command("probe", source))
    next(data.iterdir()).write_text("not media")
    assert f"cannot read {data}" in error_line(command("probe", source, "--data", data))


@pytest.mark.hub
def test_minilm_calibrates_far_above_the_plain_swap(tmp_path):
    text = BuiltinText()  # Its own text would take a minute.
    (data := tmp_path / "data.txt").write_text("\n".join(text.sentences + text.paragraphs[:100]))
    _, record = converted(MINILM, tmp_path / "out", "--data", data)
    quality = record["quality"]
    assert (record["model"], len(record["revision"])) == (MINILM, 40)
    assert quality["plain_swap"]["measures"]["cosine"]["mean"] < 0.3
    assert quality["calibrated"]["measures"]["cosine"]["mean"] > 0.75
    assert not norms_in(dyt.from_pretrained(tmp_path / "out"))
    assert (tmp_path / "out/1_Pooling/config.json").is_file()
