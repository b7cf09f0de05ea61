"""Every study: a model, its data, its optimizer settings, and the arms that it compares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import architectures
from corpora import fashion_mnist, spoken_digits, text
from speedrun import GPT
from tasks import Classifying, Continuing, Denoising, Listening, NextByte
from torch import nn
from trial import Setting, muon


@dataclass(frozen=True)
class Measure:
    name: str
    digits: int
    higher_is_better: bool = False


@dataclass(frozen=True)
class Study:
    title: str
    data: str
    setting: Setting
    arms: tuple[str, ...]
    measure: Measure
    other_rates: tuple[float, ...] = ()  # multiples of the rate, for the first three arms
    seeds: tuple[int, ...] = (1, 2, 3)
    own_rates: tuple[float, ...] = ()  # each arm's multiple of the rate, in place of 1

    def runs(self) -> list[tuple[str, float]]:
        others = [(arm, factor) for factor in self.other_rates for arm in self.arms[:3]]
        return [*zip(self.arms, self.own_rates or [1.0] * len(self.arms), strict=True), *others]


_FASHION = "Fashion-MNIST"
_VISION = ("norm", "vision", "auto", "control")
_LANGUAGE = ("norm", "llm", "auto", "control")
_ACCURACY = Measure("accuracy, %", 2, higher_is_better=True)
_NATS = Measure("nats a byte", 3)
_LLAMA = Setting(text, NextByte(), architectures.llama, batch=16, steps=600, rate=4e-3)

FAMILIES = {
    "vit": Study(
        "ViT",
        _FASHION,
        Setting(fashion_mnist, Classifying("x"), architectures.vit, 64, 1400, 2e-3),
        _VISION,
        _ACCURACY,
    ),
    "convnext": Study(
        "ConvNeXt",
        _FASHION,
        Setting(fashion_mnist, Classifying("pixel_values"), architectures.convnext, 64, 1400, 4e-3),
        (*_VISION, "auto, no example"),
        _ACCURACY,
    ),
    "llama": Study("LLaMA", "GCIDE", _LLAMA, _LANGUAGE, _NATS),
    "gpt2": Study("GPT-2", "GCIDE", replace(_LLAMA, build=architectures.gpt2), _LANGUAGE, _NATS),
    "dit": Study(
        "DiT",
        _FASHION,
        Setting(fashion_mnist, Denoising(), architectures.dit, 16, 1000, 2e-3),
        _VISION,
        Measure("denoising loss", 4),
    ),
    "wav2vec2": Study(
        "wav2vec 2.0",
        "spoken digits",
        Setting(spoken_digits, Listening("input_values"), architectures.wav2vec2, 16, 1400, 2e-3),
        _VISION,
        _ACCURACY,
    ),
    "resnet": Study(
        "ResNet",
        _FASHION,
        Setting(fashion_mnist, Classifying("x"), architectures.resnet, 64, 600, 2e-3),
        _VISION[:3],  # The control leaves BatchNorm as it is.
        _ACCURACY,
    ),
}


def _contest(
    title: str, setting: Setting, *more_arms: str, rates: tuple[float, ...] = (1 / 3, 3.0)
) -> Study:
    """DyT against the model as it is and against its control, each at several rates."""
    data, measure = ("GCIDE", _NATS) if setting.read is text else (_FASHION, _ACCURACY)
    return Study(
        title, data, setting, ("auto", "norm", "control", *more_arms), measure, rates, (1,)
    )


def _wide(build: Callable[[int, int], nn.Module], width: int, batch: int, steps: int) -> Setting:
    """Two blocks. Under Adam the best rate falls as 1 / width."""
    rate = float(f"{0.512 / width:.2g}")
    return Setting(text, NextByte(), build, batch, steps, rate, width, 2, tested=256, autocast=True)


_DEEP = Setting(text, NextByte(), architectures.llama, 16, 250, 6e-3, 32, 12, tested=256)
CONTESTS = {
    "llama-2048": _contest("LLaMA", _wide(architectures.llama, 2048, 4, 200), rates=(0.5,)),
    "gpt2-1088": _contest("GPT-2", _wide(architectures.gpt2, 1088, 6, 300), rates=(0.5,)),
    "deep": _contest("LLaMA", _DEEP, "scalars fixed"),
    "t5": _contest("T5", replace(_DEEP, task=Continuing(), build=architectures.t5, steps=120)),
    "muon": _contest(
        "nanoGPT under Muon",
        Setting(text, NextByte(), GPT, 16, 200, 0.02, 64, 4, optimizers=muon, tested=256),
    ),
    "vit-768": _contest(
        "ViT",
        replace(
            FAMILIES["vit"].setting,
            batch=32,
            steps=300,
            rate=3e-4,
            width=768,
            depth=2,
            autocast=True,
        ),
        rates=(0.5,),
    ),
    "convnext-t": _contest(
        "ConvNeXt-T",
        replace(
            FAMILIES["convnext"].setting,
            build=architectures.convnext_tiny,
            batch=16,
            steps=80,
            rate=5e-4,
            width=768,
            depth=18,
            tested=1000,
        ),
    ),
}
# 20 bytes for each of its 168,000 parameters. The study "deep" chose the control and the rates.
LONG = Study(
    "LLaMA",
    "GCIDE",
    replace(_DEEP, steps=3300, tested=1024),
    ("auto", "control"),
    _NATS,
    seeds=(1,),
    own_rates=(1.0, 3.0),
)
ABLATIONS = Study(
    "LLaMA",
    "GCIDE",
    _LLAMA,
    ("erf", "hardtanh", "sigmoid", "isru", "identity", "alpha fixed"),
    _NATS,
)
STUDIES = FAMILIES | CONTESTS | {"long": LONG, "ablations": ABLATIONS}
