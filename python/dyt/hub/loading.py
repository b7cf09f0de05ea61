"""dyt.from_pretrained: finds out which library saved a model, and loads it with that one."""

from __future__ import annotations

import os
import re
from typing import Any

from dyt.edits.record import parse_record
from dyt.edits.replacement import ReplacedNorms
from dyt.hub import diffusers_models, peft_adapters, timm_models, transformers_loading
from dyt.hub.checkpoint import DOWNLOAD_OPTIONS, KEY, Checkpoint, holds_record, library
from dyt.ops.checks import checked_squash

# These can name a Hub kernel, or a pickle as the weights file.
_LOADER_KEY = re.compile(
    r"_?(attn|experts)_implementation(_internal)?|transformers_weights|attribute_map"
)


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    model_class: type | None = None,
    trust_remote_code: bool = False,
    squash: str | None = None,
    **options: Any,
) -> Any:
    """Loads a saved transformers, diffusers or timm model that has DyT layers.

    By default no code from the folder runs, and a kernel that the config names is not fetched from
    the Hub. Weights are read from safetensors files only, except that timm's `pytorch_model.bin`
    is read with `weights_only=True`.

    Args:
        path: The folder that `save_pretrained` or timm's `save_for_hf` wrote, a PEFT adapter's
            folder, or a name on the Hugging Face Hub.
        model_class: The class to build: one of your own, an Auto class, one tower, or one with
            another head. By default, the class that was saved.
        trust_remote_code: Whether Python code that comes with the checkpoint may run.
        squash: The layers' function, such as "tanh", for a checkpoint whose config has no record.
            The weights do not name it.
        options: Passed to the library's own loader, such as `dtype`, `device_map` or `revision`.

    Returns:
        The model in eval mode, with its head, tied weights and embedding scales. With
        `output_loading_info=True`, the model and the library's report.

    Raises:
        ValueError: The checkpoint is not a DyT model, is damaged, is of a newer version, or lacks
            weights other than those of a new head. Also if it has no record and `squash` is not
            given, or has a record that names another.
        OSError: It cannot be found.

    Examples:
        >>> import tempfile, dyt, transformers
        >>> config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)
        >>> model = dyt.convert(transformers.GPT2LMHeadModel(config))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save_pretrained(folder)
        ...     restored = dyt.from_pretrained(folder)
        >>> isinstance(restored.transformer.ln_f, dyt.DyT)
        True
    """
    if squash is not None:
        squash = checked_squash(squash)
    download = {name: options[name] for name in DOWNLOAD_OPTIONS if name in options}
    checkpoint = Checkpoint(os.fspath(path), download)
    if adapter := checkpoint.read_json(peft_adapters.CONFIG):
        checkpoint = peft_adapters.base_of(checkpoint, adapter, options)
    settings = checkpoint.config()
    if holds_record(settings):
        checkpoint.record = parse_record(settings[KEY], f"{checkpoint.path}/config.json")
        recorded = {layer["squash"] for layer in checkpoint.record[ReplacedNorms]}
        if squash is not None and recorded - {squash}:
            raise ValueError(
                f"squash is {squash!r}, but the record in {checkpoint.path} has "
                f"{' and '.join(sorted(recorded))}; leave squash out"
            )
    checkpoint.squash = squash
    options["dtype"] = options.get("dtype") or options.get("torch_dtype")  # its name in older code
    options.pop("torch_dtype", None)
    try:
        if "_diffusers_version" in settings:
            return diffusers_models.load(checkpoint, settings, model_class, options)
        if "pretrained_cfg" in settings and "model_type" not in settings:
            if model_class is not None:
                raise ValueError(f"timm saved {path}, and builds its class; leave out model_class")
            return timm_models.load(checkpoint, options)
        settings = without_loader_keys(settings)
        return transformers_loading.load(
            checkpoint, settings, model_class, bool(trust_remote_code), options
        )
    except library("safetensors").SafetensorError as error:
        raise ValueError(
            f"a weights file in {path} is cut short or damaged ({error}); copy or save it again"
        ) from error


def without_loader_keys(settings: Any) -> Any:
    """A copy of a config without the keys that can make transformers fetch or run code."""
    if isinstance(settings, list):
        return [without_loader_keys(value) for value in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        name: without_loader_keys(value)
        for name, value in settings.items()
        if not _LOADER_KEY.fullmatch(str(name))
    }
