"""Loads a model by its name or folder, with what turns files into its inputs."""

from __future__ import annotations

import json
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dyt.cli.errors import CommandError, causes, resource_problem
from dyt.cli.memory import require_memory
from dyt.hub import fetch
from dyt.trained.outputs import Pooling

_MODALITIES = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
}
_NO_NETWORK = ("Connect", "Timeout", "Offline", "Proxy", "LocalEntryNotFound")
_DEFAULT_LIMIT = 512


@dataclass
class Subject:
    """A trained model, in float32 and eval mode."""

    name: str
    model: Any
    modality: str  # "text", "image" or "audio"
    preprocessor: Any
    pooling: Pooling = "mean"
    # A sentence-transformers model's other files, by their path in its folder.
    companions: dict[str, Path] = field(default_factory=dict)

    @property
    def predicts_next_token(self) -> bool:
        causal = type(self.model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        return causal and self.modality == "text" and not self.model.config.is_encoder_decoder

    def token_name(self, token: int) -> str:
        return str(self.preprocessor.decode([token]))

    @property
    def token_limit(self) -> int:
        positions = getattr(self.model.config, "max_position_embeddings", None) or -1
        # RoBERTa and its kin count positions from after their padding index.
        embeddings = getattr(self.model.base_model, "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        positions -= 0 if padding is None else padding + 1
        limit = positions if positions > 0 else _DEFAULT_LIMIT
        return int(min(limit, self.preprocessor.model_max_length))


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.zeros(1, device=name).cpu().new_zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError, NotImplementedError) as error:
        raise CommandError(f"--device {name} cannot be used: {str(error)[:100]}") from None


def load(name: str, device: torch.device, *, copies: float) -> Subject:
    """`copies` is how many times the model's size the work will take in memory."""
    quieten()
    try:
        return _load(name, device, copies)
    except CommandError:
        raise
    except Exception as error:  # The hub's client and transformers fail in many ways.
        raise CommandError(resource_problem(error) or _why_not(name, error)) from error


def _load(name: str, device: torch.device, copies: float) -> Subject:
    try:
        settings_file = fetch(name, "config.json", {})
    except FileNotFoundError as error:
        raise CommandError(str(error)) from None
    if settings_file is None:
        raise CommandError(f"{name} has no config.json; pass a folder that save_pretrained wrote")
    settings = json.loads(settings_file.read_bytes())
    if "dyt" in settings:
        raise CommandError(f"{name} is converted already; load it with dyt.from_pretrained")
    if "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise CommandError(
            f"{name} needs Python code of its own, which this command never runs; load it "
            "yourself, and use dyt.probe, dyt.calibrate and dyt.distill"
        )
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    model_class = getattr(transformers, next(iter(config.architectures or []), ""), None)
    model_class = model_class or transformers.MODEL_MAPPING[type(config)]
    with torch.device("meta"):
        outline = model_class(config)
    modality = _MODALITIES.get(outline.main_input_name)
    if modality is None or {"text_config", "vision_config"} <= set(config.sub_configs):
        raise CommandError(
            f"{name} needs more than text, pictures or audio alone; make its batches yourself, "
            "and use dyt.probe, dyt.calibrate and dyt.distill"
        )
    require_memory(name, int(4 * copies * outline.num_parameters()), device)

    preprocessor = _preprocessor(name, modality)
    model = model_class.from_pretrained(name, dtype=torch.float32, weights_only=True)
    subject = Subject(name, model.to(device).eval(), modality, preprocessor)
    subject.companions = dict(_companions(name))
    for path, file in subject.companions.items():
        if path.endswith("Pooling/config.json"):
            subject.pooling = _pooling(json.loads(file.read_bytes()))
    return subject


def _preprocessor(name: str, modality: str) -> Any:
    if modality == "image":
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    if modality == "audio":
        return transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # With no files to read, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise CommandError(f"{name} has no tokenizer; save one there with save_pretrained")
    return tokenizer


def _optional_file(name: str, path: str) -> Path | None:
    try:
        return fetch(name, path, {})
    except OSError:  # Offline, a file that is not in the cache may well not exist.
        return None


def _companions(name: str) -> Iterator[tuple[str, Path]]:
    """They say how the tokens' states become one embedding, which the converted model must too."""
    modules = _optional_file(name, "modules.json")
    if modules is None:
        return
    paths = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
    for module in json.loads(modules.read_bytes()):
        folder = module.get("path", "")
        if folder.replace("_", "").isalnum():
            paths += [f"{folder}/config.json", f"{folder}/model.safetensors"]
    yield from ((path, file) for path in paths if (file := _optional_file(name, path)))


def _pooling(settings: dict[str, Any]) -> Pooling:
    mode = settings.get("pooling_mode")
    if mode == "cls" or settings.get("pooling_mode_cls_token"):
        return "first"
    return "last" if mode == "lasttoken" or settings.get("pooling_mode_lasttoken") else "mean"


def _why_not(name: str, error: Exception) -> str:
    names = " ".join(type(cause).__name__ for cause in causes(error))
    statuses = {getattr(getattr(c, "response", None), "status_code", None) for c in causes(error)}
    if "GatedRepo" in names:
        return f"{name} is gated; accept its terms on the Hugging Face Hub, and run hf auth login"
    if statuses & {401, 403, 404} or "HFValidationError" in names:
        return (
            f"{name} is not a folder, and the Hugging Face Hub has no such transformers model "
            "for you; check the name, or log in if it is private"
        )
    if any(word in names for word in _NO_NETWORK):
        return f"cannot reach the Hugging Face Hub to fetch {name}; check the network"
    return f"cannot load {name}: {str(error).strip().splitlines()[0] if str(error) else names}"


def quieten() -> None:
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
