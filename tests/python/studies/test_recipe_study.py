"""The training study's harness, on tiny data that the tests make."""

import gzip
import importlib
import json
import shutil
import struct
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from dyt.data.discovery import DataError

ROOT = Path(__file__).parents[3]
TEXT = "".join(f"Line {n} of a café's ledger.\n" for n in range(80))
TINY = ["--width", 16, "--steps", 2, "--seeds", 1]


@pytest.fixture(autouse=True)
def _harness(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "studies/recipes")
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


@pytest.fixture
def corpora():
    return importlib.import_module("corpora")


def script(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        importlib.import_module(name).main()


def runs_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()[1:]]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    (folder / "text.txt").write_text(TEXT, "utf-8")
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 8, 28, 28) + bytes([255]) + random.bytes(8 * 784 - 1)
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        labels = struct.pack(">2I", 0x801, 8) + bytes(range(8))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(labels)
    (folder / "digits").mkdir()
    for index in range(3, 8):
        sound = random.uniform(-0.5, 0.5, 3000)
        soundfile.write(folder / f"digits/{index}_a_{index}.wav", sound, 8000)
    return folder


def test_each_kind_of_study_goes_from_its_command_into_the_page(data, tmp_path):
    paths = dict.fromkeys(["vit", "convnext", "convnext-t", "resnet", "dit"], data)
    paths |= dict.fromkeys(
        ["llama-2048", "gpt2-1088", "t5", "muon", "ablations"], data / "text.txt"
    )
    shutil.copytree(ROOT / "studies/recipes/results", tmp_path, dirs_exist_ok=True)
    for study, path in (paths | {"wav2vec2": data / "digits"}).items():
        (tmp_path / f"{study}.jsonl").unlink()
        depth = [] if study == "resnet" else ["--depth", 2 if "convnext" in study else 1]
        script("run", study, "--data", path, "--results", tmp_path, *TINY, *depth)
    (tmp_path / "pages").mkdir()
    page = shutil.copy(ROOT / "docs/measurements/training.md", tmp_path / "pages")
    script("tables", "--results", tmp_path, "--page", page)

    scores = {run["arm"]: run["score"] for run in runs_in(tmp_path / "dit.jsonl")}
    row = "| {norm:.4f} | {control:.4f} | {vision:.4f} | {auto:.4f} |".format(**scores)
    assert row in Path(page).read_text("utf-8")
    ablations = {run["arm"]: run["score"] for run in runs_in(tmp_path / "ablations.jsonl")}
    assert len(ablations) == 6
    assert len(set(ablations.values())) >= 5  # After two steps, two of the arms can still agree.
    assert len(list(tmp_path.glob("images/*.png"))) == 4


def test_the_model_of_the_gpus_trial_is_saved_with_a_tokenizer_of_its_bytes(data, tmp_path, capsys):
    import transformers

    sizes = ["--width", 16, "--depth", 1, "--steps", 2, "--device", "cpu"]
    script("real_size", data / "text.txt", tmp_path, *sizes)
    assert capsys.readouterr().out.count("nats a byte") == 3
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(TEXT[:20]) == [
        *TEXT[:20].encode()
    ]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).config.n_embd == 16


def test_a_study_resumes_and_repeats_only_what_is_missing_or_stale(data, tmp_path):
    command = ["vit", "--data", data, "--results", tmp_path, *TINY]
    script("run", *command)
    path = tmp_path / "vit.jsonl"
    header, (auto, control, norm, vision) = path.read_text().splitlines()[0], runs_in(path)
    stale = auto | {"score": -1, "start": {name: [9, 9] for name in auto["start"]}}
    path.write_text("\r\n".join([header, json.dumps(stale), json.dumps(norm | {"score": -1})]))
    script("run", *command)
    wanted = (auto, control, norm | {"score": -1}, vision)
    for key in ("losses", "score"):
        assert [run[key] for run in runs_in(path)] == [run[key] for run in wanted]

    before = path.read_bytes()
    with pytest.raises(SystemExit, match="pass another folder"):
        script("run", *command, "--steps", 3)
    assert path.read_bytes() == before


def test_the_arms_share_their_starting_weights_and_their_batches(data, corpora):
    arms, catalogue, trial = map(importlib.import_module, ["arms", "catalogue", "trial"])
    setting, seen = catalogue.STUDIES["gpt2"].setting, {}
    for arm in ("norm", "auto"):
        each = trial.Trial(setting, corpora.text(data / "text.txt"), arms.ARMS[arm], seed=1)
        seen[arm] = [next(each._batches()), each.model.transformer.h[-1].mlp.c_fc.weight]
    torch.testing.assert_close(seen["norm"], seen["auto"], rtol=0, atol=0)


def test_data_reads_the_same_however_it_was_saved(data, corpora, tmp_path):
    (tmp_path / "windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    text = corpora.text(tmp_path / "windows.txt")
    assert bytes(text.training.inputs[0]) == TEXT.encode()[:64]
    assert text.digest() == corpora.text(data / "text.txt").digest()

    with tarfile.open(tmp_path / "digits.tar.gz", "w:gz") as tar:
        tar.add(data / "digits", "recordings")
    digits = corpora.spoken_digits(tmp_path / "digits.tar.gz")
    assert (digits.test.labels.tolist(), digits.training.labels.tolist()) == ([3, 4], [5, 6, 7])
    assert digits.digest() == corpora.spoken_digits(data / "digits").digest()
    assert corpora.fashion_mnist(data).test.inputs[0, 0, 0, 0] == 1


def test_bad_data_is_named(data, corpora, tmp_path):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 8, 28, 28))
    (tmp_path / "short.txt").write_text("too short")
    for read, path, message in [
        (corpora.fashion_mnist, tmp_path, "cut short"),
        (corpora.fashion_mnist, tmp_path / "absent", "no folder with Fashion-MNIST"),
        (corpora.text, tmp_path / "short.txt", "has 9 bytes"),
        (corpora.spoken_digits, data / "text.txt", "no whole tar file"),
    ]:
        with pytest.raises(DataError, match=message):
            read(path)


def test_the_docs_show_the_committed_results():
    outcomes, records, tables = map(importlib.import_module, ["outcomes", "records", "tables"])
    page = (ROOT / "docs/measurements/training.md").read_text("utf-8")
    assert tables.rewritten(page, outcomes.load(records.FOLDER)) == page


def test_a_run_that_overflowed_is_called_so():
    outcomes, records, tables = map(importlib.import_module, ["outcomes", "records", "tables"])
    llama = (loaded := outcomes.load(records.FOLDER))["llama"]
    llama.group("auto").runs[0]["score"] = None
    assert tables.cell(llama, "auto") == "1 overflowed"
    assert "| 1 overflowed |" in tables.families(loaded)
