"""Every way in which a shell command of the manual runs otherwise than as written."""

import re
import struct
from pathlib import Path

import torch
import trained_models

from dyt.bench import layers, models, peers
from dyt.common import timing

# Commands that CI cannot run. Their targets, scripts and options must still exist.
NOT_RUN = {
    r"make gpu-(check|trial)\b": "needs an NVIDIA GPU",
    r"tools/gpu-check\.sh\b": "needs an NVIDIA GPU",
    r"python studies/int8/(score|speed|page)": "tests/python/studies runs it, on a tiny model",
    r"examples/ggml/run\.sh\b": "tests/engine runs it, on folders of its own",
}

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# A hub model gives way to a tiny one of this family. test_links.py checks the names on the hub.
MODELS = {
    _EMBEDDER: "bert",
    "openai-community/gpt2": "llama",
    "distilbert/distilgpt2": "llama",
    "google/vit-base-patch16-224": "vit",
}

# An option's value gives way to this one.
VALUES = {"--minutes": "0.002", "--steps": "2"}

# A script gets these arguments too.
ARGUMENTS = {
    "examples/train_distributed.py": "--steps 2",
    "studies/conversion/measure.py": "--results tiny",
    "studies/conversion/probe_cost.py": "--batches 1 --rounds 1",
    "studies/recipes/run.py": "--results tiny --width 16 --steps 2 --seeds 1",
}


def _pictures(folder):
    folder.mkdir()
    for part in ("train", "t10k"):
        header = struct.pack(">4I", 0x803, 8, 28, 28)
        (folder / f"{part}-images-idx3-ubyte").write_bytes(header + bytes(range(196)) * 32)
        labels = struct.pack(">2I8B", 0x801, 8, *range(8))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(labels)


def _sentences(file):
    file.write_text("\n".join(trained_models.sentences(50)))


def _pairs(file):
    texts = trained_models.sentences(40)
    file.write_text("".join(f"{texts[i]},{texts[i + 20]},{i / 4}\n" for i in range(20)))


# Data that a reader fetches gives way to a little that is made up.
DATA = {
    "/usr/share/datasets/fashion-mnist": _pictures,
    "wikitext-2-valid.txt": _sentences,
    "tinyshakespeare.txt": _sentences,
    "stsb-en-train.csv": _pairs,
    "stsb-en-dev.csv": _pairs,
}


def shrink_benchmarks(patch):
    """Tiny shapes and two rounds. The peers stay uncompiled, which saves minutes."""
    patch.setattr(timing, "_BATCH_SECONDS", 1e-9)
    patch.setattr(layers, "SHAPES", ((2, 8), (128, 800)))
    patch.setattr(layers, "IMAGES", ((1, 8, 4, 4),))
    patch.setattr(layers, "MODULATED", ((2, 3, 8),))
    patch.setattr(layers, "ROUNDS", 2)
    patch.setattr(models, "ROUNDS", 2)
    patch.setattr(peers, "compiled", lambda module, *inputs: module)
    patch.setattr(torch, "compile", lambda module, **options: module)


def reason_not_run(command):
    return next((why for pattern, why in NOT_RUN.items() if re.match(pattern, command)), None)


def _stand_in(word):
    label, equals, name = word.rpartition("=")
    if name not in MODELS and name not in DATA:
        return word
    path = Path("stand-ins", Path(name).name)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        if name in MODELS:
            trained_models.save(MODELS[name], path)
        else:
            DATA[name](path)
    return f"{label}{equals}{path}"


def smaller(words):
    """The command as it runs. This makes what it names, in the current folder."""
    values = [
        VALUES[before] if before in VALUES and float(word) else _stand_in(word)
        for before, word in zip(["", *words], words, strict=False)
    ]
    # A stand-in is a local folder, which a converted one does not name.
    if words[:2] in (["dyt", "eval"], ["dyt", "convert"]) and Path(words[2]).is_dir():
        values += ["--original", _stand_in(_EMBEDDER)]
    return values + [extra for word in words for extra in ARGUMENTS.get(word, "").split()]
