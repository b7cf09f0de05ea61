"""Loads a model by its name or folder, with what turns files into its inputs."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from dyt.common.errors import USE_PYTHON, UserError, causes, resource_problem, statuses
from dyt.common.memory import require_memory
from dyt.hub.checkpoint import Checkpoint, holds_record, source_named
from dyt.hub.loading import from_pretrained, without_loader_keys
from dyt.hub.transformers_names import class_named
from dyt.hub.weights import fingerprint, load_weights
from dyt.model.batches import position_limit
from dyt.model.dummy_inputs import comes_from
from dyt.tasks.choosing import task_for
from dyt.tasks.encoding import Processing
from dyt.tasks.task import Task

if TYPE_CHECKING:
    from dyt.hub.sentence_modules import SentenceModules

_MODALITIES = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
}
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_OTHER_FILES = (
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_NO_NETWORK = ("Connect", "Timeout", "Offline", "Proxy", "LocalEntryNotFound")
_DEFAULT_LIMIT = 512


@dataclass
class LoadedModel:
    """A trained model, in float32 and eval mode."""

    task: Task
    processor: Any  # all of it, where the preprocessor is only a part
    vocabulary_files: list[Path]
    sentence_modules: SentenceModules | None
    hub_id: str | None  # None for a folder, whose path is never written down
    revision: str | None
    fingerprint: str

    @property
    def model(self) -> Any:
        return self.task.model

    @property
    def preprocessor(self) -> Any:
        return self.task.processing.preprocessor

    @property
    def title(self) -> str:
        return self.hub_id or type(self.model).__name__

    @property
    def origin(self) -> dict[str, str | None]:
        return {"model": self.hub_id or self.fingerprint, "revision": self.revision}

    def save_processing(self, folder: Path) -> None:
        """Saves all that goes before and after the model."""
        for part in (self.preprocessor, self.processor, self.sentence_modules):
            if part is not None:
                part.save_pretrained(folder)
        # A tokenizer reads files that it does not save, such as Whisper's normalizer.json.
        for file in self.vocabulary_files:
            if not (folder / file.name).exists():
                shutil.copyfile(file, folder / file.name)

    def token_name(self, token: int) -> str:
        return str(self.preprocessor.decode([token]))


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.zeros(1, device=name).cpu().new_zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError, NotImplementedError) as error:
        raise UserError(f"--device {name} cannot be used: {str(error)[:100]}") from None


def load(
    source: Checkpoint, device: torch.device, *, copies: float, prompt: str | None = None
) -> LoadedModel:
    """`copies` is how many times the model's size the work will take in memory."""
    with _explained(source.path):
        return _load(source, device, copies, prompt)


def load_converted(name: str, device: torch.device) -> Any:
    """The model alone, in float32 and eval mode."""
    with _explained(name):
        model = from_pretrained(name, dtype=torch.float32)
        return (_wrapped(model, source_named(name)) if comes_from(model, "timm") else model).to(
            device
        )


def _wrapped(timm_model: Any, source: Checkpoint) -> Any:
    """A folder that timm wrote, as transformers would load it if it had norms."""
    config = _config(source)
    wrapper = _outline(source, _classes(config)[0], config)
    wrapper.timm_model = timm_model
    return wrapper.eval()


def load_task(name: str, prompt: str | None = None) -> Task:
    """That of a model with no weights, for which none are fetched."""
    with _explained(name):
        source = source_named(name)
        _, outline, modules = _describe(source)
        return _task(source, outline, modules, None, prompt)


def is_converted(source: Checkpoint) -> bool:
    with _explained(source.path):
        return holds_record(_settings(source))


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    silence_transformers()
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The hub's client and transformers fail in many ways.
        raise UserError(resource_problem(error) or _why_not(name, error)) from error


def _describe(source: Checkpoint) -> tuple[Any, Any, SentenceModules | None]:
    """The config, the model on the meta device, and what sentence-transformers adds to it."""
    config = _config(source)
    model_class, base_class = _classes(config)
    modules = None
    # Without a head, the score depends on the pooling, so offline it may not be guessed either.
    if listing := source.fetch("modules.json", trust_cache=model_class is not base_class):
        from dyt.hub.sentence_modules import SentenceModules

        modules = SentenceModules(source, listing)
        if modules.has_head and modules.reads_states:  # The library drops a head and a decoder.
            model_class = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING.get(type(config), base_class)
    return config, _outline(source, model_class, config), modules


def _load(
    source: Checkpoint, device: torch.device, copies: float, prompt: str | None
) -> LoadedModel:
    config, outline, modules = _describe(source)
    is_text = _modality(source, outline) == "text"
    require_memory(source.path, int(4 * copies * outline.num_parameters()), device)
    modules = modules and modules.load_weights().to(device)

    known = (*_TOKENIZER_FILES, *_PROCESSOR_FILES, *_OTHER_FILES)
    present, processor = {path for path in known if source.fetch(path)}, None
    if present & {*(_PROCESSOR_FILES if is_text else _TOKENIZER_FILES)}:
        processor = source.read(transformers.AutoProcessor)
    processing = _task(source, outline, modules, processor, prompt).processing
    tokenizer = getattr(processor, "tokenizer", processor or processing.preprocessor)
    paths = getattr(tokenizer, "vocab_files_names", {}).values()
    files = [file for path in paths if (file := source.fetch(path))]
    if is_converted(source):
        model = load_converted(source.path, torch.device("cpu"))
        weights = fingerprint(model)
    else:
        model, weights = load_weights(source, type(outline), config)
    commit = _config_file(source).parent.name
    hub_id, revision = (None, None) if Path(source.path).is_dir() else (source.path, commit)
    task = task_for(model.to(device).eval(), processing)
    return LoadedModel(task, processor, files, modules, hub_id, revision, weights)


def _task(
    source: Checkpoint,
    model: Any,
    modules: SentenceModules | None,
    processor: Any,
    prompt: str | None,
) -> Task:
    modality = _modality(source, model)
    preprocessor = _preprocessor(source, modality)
    processing = Processing(modality, preprocessor, decoder=processor)
    if modality == "text":
        chosen = (modules and modules.token_limit) or preprocessor.model_max_length
        processing = Processing(
            modality,
            preprocessor,
            decoder=preprocessor,
            head=modules if modules and modules.has_head else None,
            token_limit=int(min(position_limit(model) or _DEFAULT_LIMIT, chosen)),
            prompts=_prompts(model, modules, prompt),
            lower_case=bool(modules and modules.lower_case),
        )
    task = task_for(model, processing)
    if prompt and not task.takes_prompts:
        raise UserError(f"--prompt is not for this model, whose task is {task.name}")
    return task


def _prompts(model: Any, modules: SentenceModules | None, asked: str | None) -> tuple[str, ...]:
    """The one that was asked for. Or else all of the model's, the usual one first."""
    named, usual = (modules.prompts, modules.usual_prompt) if modules else ({}, None)
    if model.config.is_encoder_decoder and model.can_generate():
        tasks = getattr(model.config, "task_specific_params", None) or {}
        named = {name: each["prefix"] for name, each in tasks.items() if each.get("prefix")}
        usual = getattr(model.config, "prefix", None)
    if asked is not None:
        return (named.get(asked, asked),)
    return tuple(dict.fromkeys([usual or "", *filter(None, named.values())]))


def _config_file(source: Checkpoint) -> Path:
    if (file := source.fetch("config.json", may_lack=False)) is None:
        raise UserError(str(source.absent("config.json")))
    return file


def _settings(source: Checkpoint) -> dict[str, Any]:
    return dict(transformers.PreTrainedConfig.get_config_dict(_config_file(source).parent)[0])


def _config(source: Checkpoint) -> Any:
    settings = _settings(source)
    if "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{source} needs Python code of its own, which this command never runs; {USE_PYTHON}"
        )
    if settings.get("quantization_config"):  # Several quantisers fetch their kernels from the Hub.
        raise UserError(f"{source} is quantised; pass the model that it was made from")
    config = type(source.read(transformers.AutoConfig)).from_dict(without_loader_keys(settings))
    if config.model_type == "timm_wrapper" and config.model_args:
        # timm repeats the number of classes here, and the wrapper would then pass it twice.
        config.model_args.pop("num_classes", None)
    return config


def _classes(config: Any) -> tuple[Any, Any]:
    """The class that was saved, and the one with no head."""
    base = transformers.MODEL_MAPPING.get(type(config), None)
    if config.model_type == "timm_wrapper" and not config.architectures and config.num_labels:
        return transformers.TimmWrapperForImageClassification, base  # timm's config names no class
    return class_named(next(iter(config.architectures or []), ""), config.model_type) or base, base


def _outline(source: Checkpoint, model_class: Any, config: Any) -> Any:
    if model_class is None:
        raise UserError(f"the config of {source} names no class of transformers; {USE_PYTHON}")
    with torch.device("meta"):
        return model_class(copy.deepcopy(config))


def _modality(source: Checkpoint, model: Any) -> str:
    modality = _MODALITIES.get(model.main_input_name)
    if modality is None or {"text_config", "vision_config"} <= set(model.config.sub_configs):
        raise UserError(f"{source} needs more than text, pictures or audio alone; {USE_PYTHON}")
    return modality


def _preprocessor(source: Checkpoint, modality: str) -> Any:
    if modality == "image":
        return source.read(transformers.AutoImageProcessor)
    if modality == "audio":
        return source.read(transformers.AutoFeatureExtractor)
    tokenizer = source.read(transformers.AutoTokenizer)
    # With no files to read, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{source} has no tokenizer; save one there with save_pretrained")
    return tokenizer


def _why_not(name: str, error: Exception) -> str:
    names = " ".join(type(cause).__name__ for cause in causes(error))
    if "GatedRepo" in names:
        return f"{name} is gated; accept its terms on the Hugging Face Hub, and run hf auth login"
    if statuses(error) & {401, 403, 404} or "HFValidationError" in names:
        return (
            f"{name} is not a folder, and the Hugging Face Hub has no such transformers model "
            "for you; check the name, or log in if it is private"
        )
    if (status := max(statuses(error))) >= 400:
        return f"the Hugging Face Hub answered {status} for a file of {name}; try again later"
    if any(word in names for word in _NO_NETWORK):
        return (
            f"cannot reach the Hugging Face Hub to fetch {name}; check the network, or set "
            "HF_HUB_OFFLINE=1 if all of its files are in the cache"
        )
    return f"cannot load {name}: {str(error).strip().splitlines()[0] if str(error) else names}"


def silence_transformers() -> None:
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


@contextlib.contextmanager
def keeping_verbosity() -> Iterator[None]:
    """Undoes `silence_transformers` on exit, for a call that is made in the user's own program."""
    loggers = [logging.getLogger(name) for name in ("transformers", "huggingface_hub")]
    levels = {logger: logger.level for logger in loggers}
    had_bars = transformers.logging.is_progress_bar_enabled()
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
        if had_bars:
            transformers.logging.enable_progress_bar()
