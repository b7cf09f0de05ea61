"""Loads what `save_pretrained` wrote for a converted transformers or diffusers model."""

from __future__ import annotations

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dyt.hub import record
from dyt.hub.restoration import restore, validate
from dyt.surgery.added_bias import has_added_bias
from dyt.surgery.embedding_scale import EmbeddingScale

_DOWNLOAD_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
)
_KERNEL_KEY = re.compile(r"_?(attn|experts)_implementation(_internal)?")


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    model_class: type[nn.Module] | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Loads a transformers or diffusers model with DyT layers, as `save_pretrained` wrote it.

    Only safetensors files are read, never a pickle, and a kernel that the config names is not
    fetched from the Hub.

    Args:
        path: The folder that `save_pretrained` wrote, or a name on the Hugging Face Hub.
        model_class: The class to build: one of your own, or one with another head. By default,
            the class that was saved.
        trust_remote_code: Whether Python code that comes with the checkpoint may run.
        options: Passed to the library's own `from_pretrained`, such as `dtype` or `revision`.

    Returns:
        The model in eval mode, with its head, tied weights and embedding scales.

    Raises:
        ValueError: The checkpoint is not a DyT model, is damaged, or is of a newer version.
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
    path = os.fspath(path)
    download = {name: options[name] for name in _DOWNLOAD_OPTIONS if name in options}
    settings = read_config(path, download)
    if record.KEY not in settings:
        raise ValueError(
            f"{path} has no DyT record in its config.json: it is not a converted model. Load it "
            "with its own library, then use dyt.calibrate or dyt.convert"
        )
    validate(settings[record.KEY], f"{path}/config.json")
    load = _load_diffusers if "_diffusers_version" in settings else _load_transformers
    try:
        model = load(path, settings, model_class, trust_remote_code, options)
    except (_library("safetensors").SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(
            f"a weights file in {path} is cut short or damaged ({error}); copy or save it again"
        ) from error
    record.write_records(model)
    return model


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise ImportError(f"loading this model needs {package}: pip install {package}") from error


def fetch(path: str, name: str, download: dict[str, Any]) -> Path | None:
    """The local copy of one file of the checkpoint, or None if it has no such file."""
    if Path(path).is_dir():
        file = Path(path, download.get("subfolder") or "", name)
        return file if file.is_file() else None
    if Path(path).exists() or path.startswith((".", "/", "~")) or path.count("/") > 1:
        raise FileNotFoundError(f"{path} is not a folder; pass the one that save_pretrained wrote")
    hub = _library("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(path, name, **download))
    except Exception as error:  # The hub client has an exception for each way to fail.
        if type(error).__name__ == "RemoteEntryNotFoundError":
            return None
        raise OSError(f"{path} is not a folder, and the Hub did not give it: {error}") from error


def read_config(path: str, download: dict[str, Any]) -> dict[str, Any]:
    file = fetch(path, "config.json", download)
    if file is None:
        raise FileNotFoundError(f"{path} has no config.json; pass what save_pretrained wrote")
    try:
        settings = json.loads(file.read_bytes())  # as bytes, any Unicode encoding is recognised
    except ValueError as error:
        raise ValueError(f"{file} is cut short or damaged: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{file} is damaged: expected an object, got {type(settings).__name__}")
    return settings


def _weight_files(
    path: str, stem: str, download: dict[str, Any], variant: str | None = None
) -> list[str]:
    name = ".".join(filter(None, (stem, "safetensors.index", variant, "json")))
    index = fetch(path, name, download)
    if index is None:
        return [f"{stem}.safetensors"]
    names = sorted(set(json.loads(index.read_bytes()).get("weight_map", {}).values()))
    if not names or any(Path(n).name != n or not n.endswith(".safetensors") for n in names):
        raise ValueError(f"{index} lists {names}, but only safetensors files beside it are read")
    return names


def _library_class(library: Any, name: object, base: type) -> Any:
    found = getattr(library, name, None) if isinstance(name, str) else None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(
            f"the checkpoint's class, {name}, is not a model of {library.__name__} "
            f"{library.__version__}; pass the class as model_class"
        )
    return found


def _transformers_class(
    path: str, settings: dict[str, Any], trust_remote_code: bool, download: dict[str, Any]
) -> Any:
    transformers = _library("transformers")
    name = next(iter(settings.get("architectures") or []), None)
    for reference in (settings.get("auto_map") or {}).values():
        if isinstance(reference, str) and reference.endswith(f".{name}"):
            if trust_remote_code:
                dynamic = _library("transformers.dynamic_module_utils")
                return dynamic.get_class_from_dynamic_module(reference, path, **download)
            if not hasattr(transformers, str(name)):
                raise ValueError(
                    f"{path} needs Python code of its own ({reference}); read it, and pass "
                    "trust_remote_code=True to run it"
                )
    return _library_class(transformers, name, transformers.PreTrainedModel)


def without_loader_keys(settings: Any) -> Any:
    """A copy of a config without our guard, or the keys that can name a pickle or a Hub kernel."""
    if isinstance(settings, list):
        return [without_loader_keys(value) for value in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        name: without_loader_keys(value)
        for name, value in settings.items()
        if name not in (record.ALIASES, record.TRANSFORMERS_GUARD)
        and not _KERNEL_KEY.fullmatch(str(name))
    }


def _load_transformers(
    path: str, settings: dict[str, Any], model_class: Any, trust: bool, options: dict[str, Any]
) -> nn.Module:
    download = {name: options.pop(name) for name in _DOWNLOAD_OPTIONS if name in options}
    base = model_class or _transformers_class(path, settings, trust, download)
    # transformers would load any file that an index lists.
    _weight_files(path, "model", download, options.get("variant"))
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    saved = base.config_class._decode_special_floats(without_loader_keys(settings))
    config, options = base.config_class.from_dict(saved, return_unused_kwargs=True, **options)
    added: dict[nn.Module, torch.dtype] = {}

    def build(_: type, *args: Any, **kwargs: Any) -> Any:
        model = base(*args, **kwargs)
        added.update(_restore_widened(model, settings[record.KEY]))
        return model

    # The subclass only borrows the loader: the model is of the real class, converted before its
    # weights arrive.
    loader: Any = type(base.__name__, (base,), {"__new__": build, "__module__": base.__module__})
    options.setdefault("use_kernels", False)  # Kernels from the Hub are remote code.
    options.update(
        download, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True
    )
    loaded, report = loader.from_pretrained(
        path, config=config, dtype=dtype, trust_remote_code=trust, **options
    )
    model: nn.Module = loaded
    missing = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    unexpected = report["unexpected_keys"]
    if model_class is not None:  # Another head is new by design, but the DyT layers are not.
        ours = (name for name, m in model.named_modules() if m in added or has_added_bias(m))
        prefixes = tuple(f"{name}." for name in ours)
        missing, unexpected = [key for key in missing if key.startswith(prefixes)], []
    _require_all_weights(path, missing, unexpected)
    _narrow(added, always=dtype != "auto")
    for module in added:
        if isinstance(module, EmbeddingScale) and module.is_pending:
            module.settle()
    return model


def _load_diffusers(
    path: str, settings: dict[str, Any], model_class: Any, trust: bool, options: dict[str, Any]
) -> nn.Module:
    diffusers = _library("diffusers")
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    if unknown := sorted(options.keys() - set(_DOWNLOAD_OPTIONS)):
        raise TypeError(f"a diffusers model takes dtype and download options only, got {unknown}")
    base = model_class or _library_class(diffusers, settings["_class_name"], diffusers.ModelMixin)
    ours = (record.KEY, record.DIFFUSERS_GUARD)
    model: nn.Module = base.from_config({k: v for k, v in settings.items() if k not in ours})
    restore(model, settings[record.KEY])

    weights = {}
    for name in _weight_files(path, "diffusion_pytorch_model", options):
        if (file := fetch(path, name, options)) is None:
            raise FileNotFoundError(f"{path} has no {name}; only safetensors files are read")
        weights.update(_library("safetensors.torch").load_file(file))
    _require_all_weights(path, *model.load_state_dict(weights, strict=False, assign=True))
    return (model.to(dtype) if dtype else model).eval()


def _restore_widened(model: nn.Module, saved: dict[str, Any]) -> dict[nn.Module, torch.dtype]:
    """Restores the layers in float32 at least, since a half model may keep its DyTs so."""
    dtypes = {module: next(module.parameters()).dtype for module in restore(model, saved)}
    for module, dtype in dtypes.items():
        module.to(torch.promote_types(dtype, torch.float32))
    return dtypes


def _narrow(dtypes: dict[nn.Module, torch.dtype], *, always: bool) -> None:
    """Returns each class of module to the model's dtype, unless that would change a value."""
    widened = {
        type(module)
        for module, dtype in dtypes.items()
        for p in module.parameters()
        if not (always or p.is_meta or torch.equal(p.to(dtype).to(p.dtype), p))
    }
    for module, dtype in dtypes.items():
        if type(module) not in widened:
            module.to(dtype)


def _require_all_weights(path: str, missing: Any, unexpected: Any) -> None:
    for keys, fault in (
        (missing, "lack, or have another shape for,"),
        (unexpected, "have no place for"),
    ):
        if keys:
            subject = "the weights" if keys is missing else "the model and its DyT record"
            raise ValueError(
                f"{path} is inconsistent: {subject} {fault} {min(keys)} ({len(keys)} in all); "
                "config.json and the weights must come from the same call of save_pretrained"
            )
