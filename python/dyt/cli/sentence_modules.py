"""The modules with which a sentence-transformers model turns token states into one embedding."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from sentence_transformers.base.modules import InputModule, Module, Transformer
from sentence_transformers.util import import_from_string
from torch import Tensor, nn

from dyt.analysis.batches import Batch
from dyt.analysis.outputs import Pooling
from dyt.cli.errors import USE_PYTHON, CommandError
from dyt.cli.source import Source
from dyt.common.files import write_json
from dyt.hub.loading import without_loader_keys

_MODEL_SETTINGS = "config_sentence_transformers.json"
# The loss of distillation knows three poolings. Any other is nearest to the mean.
_POOLINGS: dict[str, Pooling] = {"cls": "first", "lasttoken": "last"}
# Options for loading the transformer. They can name a Hub kernel, so they are dropped.
_LOADER_OPTIONS = ("model_args", "model_kwargs")
_FOLLOWED = ("max_seq_length", "do_lower_case", "transformer_task", "module_output_name")


class SentenceModules(nn.Module):
    """All modules after the transformer, which `dyt.cli.models` loads and checks by itself."""

    def __init__(self, source: Source, listing: Path) -> None:
        super().__init__()
        self._source, self._folder = source, str(listing.parent)
        self._entries = json.loads(listing.read_bytes())
        first, *rest = self._entries
        if first["path"] or not issubclass(self._class_of(first), Transformer):
            raise self._refusal("does not begin with a Transformer in its top folder")
        self.after = nn.ModuleList(map(self._load, rest))

        self._source.file(Transformer.config_file_name)
        file = self._source.file(_MODEL_SETTINGS)
        self._model_settings = json.loads(file.read_bytes()) if file else {}
        settings = Transformer.load_config(self._folder)
        self._settings = {k: v for k, v in settings.items() if k not in _LOADER_OPTIONS}
        self.token_limit: int | None = settings.get("max_seq_length")
        self.reads_states = settings.get("transformer_task") in (None, "feature-extraction")
        prompts = self._model_settings.get("prompts") or {}
        self._prompt = prompts.get(self._model_settings.get("default_prompt_name")) or ""
        self._prompt_features: dict[str, int] = {}
        if rest:
            self._check_settings()

    def _refusal(self, problem: str) -> CommandError:
        return CommandError(
            f"the sentence-transformers model {self._source} {problem}, so this command cannot "
            f"score it; {USE_PYTHON}"
        )

    def _class_of(self, entry: dict[str, Any]) -> Any:
        own = entry["type"].startswith("sentence_transformers.")
        if not own or not issubclass(found := import_from_string(entry["type"]), Module):
            raise self._refusal(f"needs Python code of its own ({entry['type']})")
        return found

    def _load(self, entry: dict[str, Any]) -> Any:
        kind, path = self._class_of(entry), entry["path"]
        if issubclass(kind, InputModule):
            raise self._refusal(f"has a {kind.__name__} after its transformer")
        # The library also takes a failed download for an absent file, so it reads only the cache.
        self._source.file(f"{path}/{kind.config_file_name}")
        if not self._source.file(f"{path}/model.safetensors"):
            self._source.file(f"{path}/pytorch_model.bin")
        activation = kind.load_config(self._folder, path).get("activation_function", "torch.")
        if not activation.startswith("torch."):  # The library would put a Tanh in its place.
            raise self._refusal(f"needs Python code of its own ({activation})")
        return kind.load(self._folder, subfolder=path, trust_remote_code=False)

    def _check_settings(self) -> None:
        settings = without_loader_keys(self._settings)
        inputs = settings.pop("modality_config")
        plain = [{"text": {"method": "forward", "method_output_name": output}} for output in
                 ("last_hidden_state", "logits")]  # fmt: skip
        unknown = [k for k, v in settings.items() if v and k not in (*_FOLLOWED, "unpad_inputs")]
        if unknown or inputs not in plain:
            raise self._refusal(f"sets {', '.join(unknown or ['modality_config'])}")

    @property
    def pooling(self) -> Pooling:
        modes = (getattr(module, "pooling_mode", None) for module in self.after)
        return next((_POOLINGS[m] for m in modes if isinstance(m, str) and m in _POOLINGS), "mean")

    def prepare(self, text: str) -> str:
        """The text as `SentenceTransformer.encode` gives it to the tokenizer."""
        text = self._prompt + text
        return text.lower() if self._settings.get("do_lower_case") else text

    def measure_prompt(self, tokenizer: Any) -> None:
        """Pooling may have to leave the prompt's tokens out."""
        if self._prompt:
            ids = tokenizer(self.prepare(""))["input_ids"]
            closing = ids[-1] in tokenizer.all_special_ids
            self._prompt_features = {"prompt_length": len(ids) - closing}

    def forward(self, output: Any, batch: Batch) -> Tensor:
        features = {**batch, **self._prompt_features, "token_embeddings": output[0]}
        features["all_layer_embeddings"] = output.get("hidden_states")
        for module in self.after:
            features = module(features)
        if "sentence_embedding" not in features:
            raise self._refusal("gives no sentence embedding")
        embedding: Tensor = features["sentence_embedding"]
        return embedding[..., : self._model_settings.get("truncate_dim")]

    def save_pretrained(self, folder: Path) -> None:
        entries = [self._entries[0]]
        module: Any
        for index, module in enumerate(self.after, 1):
            path = f"{index}_{type(module).__name__}"
            (folder / path).mkdir()
            module.save(str(folder / path))
            entries.append({**self._entries[index], "path": path})
        write_json(folder / "modules.json", entries)
        write_json(folder / _MODEL_SETTINGS, self._model_settings)
        write_json(folder / Transformer.config_file_name, without_loader_keys(self._settings))
