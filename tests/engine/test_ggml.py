"""The example on ggml gives PyTorch's logits. .ci/library runs this; it needs micromamba."""

import subprocess
from pathlib import Path

import carrier_models
import pytest
import torch

import dyt

ROOT = Path(__file__).parents[2]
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


WAYS = {
    "original": carrier_models.original,
    "carried": carrier_models.converted,
    "from scratch": from_scratch,
    "folded": lambda family: dyt.fold(
        dyt.calibrate(
            carrier_models.original(family), carrier_models.batches(family, 1), method="curve"
        )
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_each_steps_logits_are_pytorchs(generate, family, way, tmp_path):
    model, file = WAYS[way](family), tmp_path / "logits"
    model.save_pretrained(tmp_path)
    result = generate(tmp_path, *PROMPT, "--count", COUNT, "--threads", 2, "--logits", file)
    assert result.returncode == 0, result.stderr
    ids = torch.tensor([list(map(int, result.stdout.split()))])
    theirs = model(ids).logits[0, len(PROMPT) - 1 : -1]
    ours = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.float32).view(COUNT, -1)
    # The measuring form amplifies the rounding of sums, which the two add up in other orders.
    tolerance = 0.03 if (family, way) == ("llama", "carried") else 1e-3
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_what_it_cannot_run_is_named(generate, tmp_path):
    assert "cannot open" in generate(tmp_path, 1).stderr
    carrier_models.original("neox").save_pretrained(tmp_path)
    assert "only gpt2 and llama" in generate(tmp_path, 1).stderr
    carrier_models.original("gpt2").save_pretrained(tmp_path)
    assert "no token 999" in generate(tmp_path, 999).stderr
