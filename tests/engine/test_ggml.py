"""The example on ggml gives PyTorch's logits. .ci/library runs this; it needs micromamba."""

import subprocess
from pathlib import Path

import carrier_models
import pytest
import torch

import dyt

ROOT = Path(__file__).parents[2]
VERSION_3 = ROOT / "tests/python/hub/release-158125f"
PROMPT, COUNT = [5, 9, 2], 4


@pytest.fixture(scope="module")
def generate():
    built = subprocess.run([ROOT / "examples/ggml/run.sh"], capture_output=True, text=True)
    assert "usage: generate" in built.stderr, built.stderr

    def run(*arguments):
        words = [ROOT / "build/ggml-example/generate", *map(str, arguments)]
        return subprocess.run(words, capture_output=True, text=True)

    return run


def from_scratch(family):
    model = carrier_models.original(family)
    return dyt.convert(model, allow_trained=True, exclude="final", squash="erf").eval()


def by_curve(family):
    batches = carrier_models.batches(family, 1)
    return dyt.calibrate(carrier_models.original(family), batches, method="curve")


WAYS = {
    "original": carrier_models.original,
    "carried": carrier_models.converted,
    "from scratch": from_scratch,
    "curve": by_curve,
    "folded": lambda family: dyt.fold(by_curve(family)),
}


@torch.no_grad()
def error_of_logits(generate, folder, model, file):
    result = generate(folder, *PROMPT, "--count", COUNT, "--threads", 2, "--logits", file)
    assert result.returncode == 0, result.stderr
    ids = torch.tensor([list(map(int, result.stdout.split()))])
    theirs = model(ids).logits[0, len(PROMPT) - 1 : -1]
    ours = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.float32).view(COUNT, -1)
    return (ours - theirs).norm() / theirs.norm()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_each_steps_logits_are_pytorchs(generate, family, way, tmp_path):
    model = WAYS[way](family)
    model.save_pretrained(tmp_path)
    assert error_of_logits(generate, tmp_path, model, tmp_path / "logits") < 1e-3


# The measuring form amplifies the rounding of sums, which the two add up in other orders.
@pytest.mark.parametrize(("name", "tolerance"), [("plain", 1e-3), ("measuring", 0.03)])
def test_a_carried_scale_of_version_3_still_runs(generate, name, tolerance, tmp_path):
    folder = VERSION_3 / f"carrier-{name}"
    model = dyt.from_pretrained(folder)
    assert error_of_logits(generate, folder, model, tmp_path / "logits") < tolerance


def test_a_table_that_changed_after_the_conversion_is_refused(generate, tmp_path):
    model = carrier_models.converted("gpt2")
    model.get_input_embeddings().weight.data[7] *= 2
    model.save_pretrained(tmp_path)
    assert "wte was edited" in generate(tmp_path, 1).stderr


def test_what_it_cannot_run_is_named(generate, tmp_path):
    assert "cannot open" in generate(tmp_path, 1).stderr
    carrier_models.original("neox").save_pretrained(tmp_path)
    assert "only gpt2 and llama" in generate(tmp_path, 1).stderr
    carrier_models.original("gpt2").save_pretrained(tmp_path)
    assert "no token 999" in generate(tmp_path, 999).stderr
    assert "kept = " in generate(VERSION_3 / "carrier-kept-norm", 1).stderr
