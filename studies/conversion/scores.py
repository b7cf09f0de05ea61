"""Scores a converted model against its original, with none of dyt's own measures.

Each function gives its figures by name, and a batch on which to time the two models.
"""

from __future__ import annotations

import collections
import itertools
import math
import random
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import scipy.signal
import soundfile
import torch
import transformers
from PIL import Image
from torch import Tensor

import dyt
from dyt.trained.fast_products import fast_products

Scored = tuple[dict[str, float], dict[str, Any]]

_SENTENCES, _TRANSLATED, _PICTURES, _CLIPS = 400, 200, 200, 60
_WINDOW, _LONGEST, _LONE_TOKENS = 128, 2048, 256
# WikiText comes cut into words, with marks that no model has met in its training.
_WIKITEXT_MARKS = (
    (r" @(.)@ ", r"\1"),
    (r" ?<unk>", ""),
    (r" ([.,;:!?)]|'s)", r"\1"),
    (r"\( ", "("),
)


def text_of(path: Path) -> str:
    text = path.read_text("utf-8")
    for pattern, replacement in _WIKITEXT_MARKS:
        text = re.sub(pattern, replacement, text)
    return text


def lines_of(paths: Sequence[Path], count: int) -> list[str]:
    """As many from each file, sorted by length so that batches have little padding."""
    chosen: list[str] = []
    for path in paths:
        lines = [line.strip() for line in text_of(path).splitlines() if len(line.split()) >= 8]
        chosen += random.Random(0).sample(lines, min(count // len(paths), len(lines)))
    return sorted(chosen, key=len)


def files_of(paths: Sequence[Path], count: int) -> list[Path]:
    return sorted(file for path in paths for file in path.rglob("*") if file.is_file())[:count]


def groups(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def divergences(theirs: Tensor, ours: Tensor) -> Tensor:
    theirs, ours = theirs.float().log_softmax(-1), ours.float().log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1)


def language(original: Any, converted: Any, arguments: Namespace) -> Scored:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    limit = original.config.max_position_embeddings
    texts = [tokenizer(text_of(path)[:200_000], verbose=False).input_ids for path in arguments.test]
    length = min(_WINDOW, limit)
    by_first: dict[int, list[int]] = {}
    for number, ids in enumerate(texts, 1):  # Each window has another first token.
        for start in random.Random(0).sample(range(len(ids) - length), len(ids) - length):
            if len(by_first) < number * arguments.windows:
                by_first.setdefault(ids[start], ids[start : start + length])
    windows = torch.tensor(list(by_first.values()))
    seed = torch.Generator().manual_seed(7)
    lone = torch.randint(len(tokenizer), (_LONE_TOKENS, 1), generator=seed)
    longest = torch.tensor([texts[0][: min(limit, _LONGEST)]])

    def of(rows: Tensor, size: int) -> Tensor:
        parts = (divergences(original(x).logits, converted(x).logits) for x in rows.split(size))
        return torch.cat([part.mean(dim=1) for part in parts])

    found = of(windows, 4)
    figures: dict[str, Any] = {"windows": len(windows)}
    figures |= {"float32": found.mean(), "worst window": found.max()}
    found = of(lone, _LONE_TOKENS)
    figures |= {"one token": found.mean(), "worst token": found.max()}
    figures["longest"] = of(longest, 1).mean()
    some, whole = windows[:: math.ceil(len(windows) / 32)], converted
    for dtype in ("float16", "bfloat16"):
        converted = dyt.from_pretrained(whole.name_or_path, dtype=getattr(torch, dtype))
        with fast_products(converted):  # which sums in float32, as 16-bit hardware does
            figures[dtype] = of(some, 4).mean()
    return {name: float(value) for name, value in figures.items()}, {"input_ids": windows[:2]}


def on_sentences(models: Sequence[Any], arguments: Namespace) -> tuple[list[Any], list[Any]]:
    """The batches, and each model's first output on them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    lines = groups(lines_of(arguments.test, _SENTENCES), 16)
    batches = [tokenizer(list(each), padding=True, return_tensors="pt") for each in lines]
    return batches, [[model(**batch)[0] for batch in batches] for model in models]


def classes(original: Any, converted: Any, arguments: Namespace) -> Scored:
    if original.main_input_name == "pixel_values":
        return pictures(original, converted, arguments)
    batches, outputs = on_sentences((original, converted), arguments)
    theirs, ours = (torch.cat(each).argmax(dim=1) for each in outputs)
    return {"same choice": float((theirs == ours).float().mean())}, dict(batches[0])


def embeddings(original: Any, converted: Any, arguments: Namespace) -> Scored:
    if original.main_input_name == "pixel_values":
        return pictures(original, converted, arguments)
    batches, outputs = on_sentences((original, converted), arguments)
    masks = [batch["attention_mask"][..., None] for batch in batches]
    theirs, ours = (
        torch.cat([(x * mask).sum(dim=1) for x, mask in zip(each, masks, strict=True)])
        for each in outputs
    )
    return {"cosine": float(torch.cosine_similarity(theirs, ours).mean())}, dict(batches[0])


def entities(original: Any, converted: Any, arguments: Namespace) -> Scored:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    lines, options = lines_of(arguments.test, _SENTENCES), {"aggregation_strategy": "first"}

    def found_by(model: Any) -> set[object]:
        tagger: Any = transformers.pipeline("token-classification", model, tokenizer=tokenizer)
        each = enumerate(tagger(lines, batch_size=16, **options))
        return {(i, e["start"], e["end"], e["entity_group"]) for i, line in each for e in line}

    theirs, ours = found_by(original), found_by(converted)
    batch = tokenizer(lines[:16], padding=True, return_tensors="pt")
    return {"entity F1": 2 * len(theirs & ours) / (len(theirs) + len(ours))}, dict(batch)


def pictures(original: Any, converted: Any, arguments: Namespace) -> Scored:
    """For a classifier, each picture's folder is named by its class's number."""
    processor: Any = transformers.AutoImageProcessor.from_pretrained(arguments.model)
    files = files_of(arguments.test, _PICTURES)
    opened = ([Image.open(file).convert("RGB") for file in each] for each in groups(files, 8))
    batches = [processor(each, return_tensors="pt").pixel_values for each in opened]
    theirs, ours = (torch.cat([model(x)[0] for x in batches]) for model in (original, converted))
    if theirs.dim() == 3:
        figures = {
            "cosine of the class token": torch.cosine_similarity(theirs[:, 0], ours[:, 0]),
            "of the mean token": torch.cosine_similarity(theirs.mean(dim=1), ours.mean(dim=1)),
        }
    else:
        labels = torch.tensor([int(file.parent.name) for file in files])
        figures = {
            "top-1 accuracy": ours.argmax(dim=1) == labels,
            "the original's": theirs.argmax(dim=1) == labels,
            "same choice": ours.argmax(dim=1) == theirs.argmax(dim=1),
        }
    means = {name: float(values.float().mean()) for name, values in figures.items()}
    return means, {"pixel_values": batches[0][:2]}


def bleu(texts: Sequence[str], references: Sequence[str]) -> float:
    """Over the whole set, on words and marks (Papineni et al. 2002)."""
    ours, theirs = ([re.findall(r"\w+|\S", x) for x in each] for each in (texts, references))

    def runs(words: list[str], size: int) -> collections.Counter[tuple[str, ...]]:
        return collections.Counter(zip(*(words[i:] for i in range(size)), strict=False))

    precisions = []
    for size in range(1, 5):
        pairs = [(runs(a, size), runs(b, size)) for a, b in zip(ours, theirs, strict=True)]
        precisions.append(sum((a & b).total() for a, b in pairs) / sum(a.total() for a, _ in pairs))
    length, wanted = (len([*itertools.chain(*each)]) for each in (ours, theirs))
    return float(100 * min(math.exp(1 - wanted / length), 1) * math.prod(precisions) ** 0.25)


def translations(original: Any, converted: Any, arguments: Namespace) -> Scored:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    lines, figures = lines_of(arguments.test, _TRANSLATED), {}
    for name, settings in original.config.task_specific_params.items():
        if name.startswith("translation"):
            prompts = [settings["prefix"] + line for line in lines]
            batch = tokenizer(prompts, padding=True, return_tensors="pt")
            written = (m.generate(**batch, max_new_tokens=80) for m in (converted, original))
            texts = (tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in written)
            figures[f"BLEU, {settings['prefix'].split()[-1].rstrip(':')}"] = bleu(*texts)
    ids = batch["input_ids"][:4]
    return figures, {"input_ids": ids, "decoder_input_ids": ids}


def transcripts(original: Any, converted: Any, arguments: Namespace) -> Scored:
    processor: Any = transformers.AutoProcessor.from_pretrained(arguments.model)
    rate, same = processor.feature_extractor.sampling_rate, []
    for file in files_of(arguments.test, _CLIPS):
        wave, its_rate = soundfile.read(file, dtype="float32")
        wave = scipy.signal.resample_poly(wave, rate, its_rate)
        features = processor(wave, sampling_rate=rate, return_tensors="pt").input_features
        written = [model.generate(features, max_new_tokens=16) for model in (original, converted)]
        texts = (processor.batch_decode(ids, skip_special_tokens=True)[0] for ids in written)
        same.append(len({re.sub(r"\W", "", text.casefold()) for text in texts}) == 1)
    batch = {"input_features": features, "decoder_input_ids": written[0]}
    return {"same transcript": sum(same) / len(same)}, batch


# By the task in conversion.json.
SCORES: dict[str, Callable[[Any, Any, Namespace], Scored]] = {
    "language modelling": language,
    "classification": classes,
    "embedding": embeddings,
    "tagging": entities,
    "text generation": translations,
    "recognition": transcripts,
}
