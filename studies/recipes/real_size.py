"""Trains a GPT-2 of real size on a GPU with DyT, as its control, and as it is; and saves the last.

    python studies/recipes/real_size.py TEXT FOLDER

The saved model reads bytes, and needs no download, so `dyt convert FOLDER` can be tried on it.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import architectures
import corpora
from arms import ARMS
from tasks import NextByte
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from trial import Setting, Trial

from dyt.data.discovery import DataError


def byte_tokenizer() -> Any:
    """No character has a token, so each falls back to its bytes, whose ids are their values."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<0x00>", model_max_length=corpora.WINDOW
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    defaults = {"width": 768, "depth": 12, "batch": 128, "steps": 1000}
    for name, value in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=value)
    arguments = parser.parse_args()
    sizes = {name: getattr(arguments, name) for name in (*defaults, "device")}
    setting = Setting(
        corpora.text, NextByte(), architectures.gpt2, rate=6e-4, autocast=True, **sizes
    )
    try:
        corpus = corpora.text(arguments.text)
    except (DataError, OSError) as error:
        sys.exit(f"error: {error}")
    for arm in ("auto", "control", "norm"):
        trial = Trial(setting, corpus, ARMS[arm], seed=1)
        result = trial.run()
        print(f"{arm}: {result['score']} nats a byte, in {result['seconds']} s", flush=True)
    model: Any = trial.model
    model.save_pretrained(arguments.folder)
    byte_tokenizer().save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
