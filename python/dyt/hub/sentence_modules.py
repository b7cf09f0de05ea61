"""The modules with which a sentence-transformers model turns token states into its output."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from sentence_transformers.base.modules import InputModule, Module, Transformer
from sentence_transformers.util import import_from_string
from torch import Tensor, nn

from dyt.common.errors import USE_PYTHON, UserError
from dyt.common.files import write_json
from dyt.hub.checkpoint import Checkpoint
from dyt.hub.loading import without_loader_keys
from dyt.model.batches import Batch

_MODEL_SETTINGS = "config_sentence_transformers.json"
# Options for loading the transformer. They can name a Hub kernel, so they are dropped.
_LOADER_OPTIONS = ("model_args", "model_kwargs")
_FOLLOWED = ("max_seq_length", "do_lower_case", "transformer_task", "module_output_name")


class SentenceModules(nn.Module):
    """All modules after the transformer, which `dyt.hub.loaded_model` loads and checks by itself.

    They are there after `load_weights`.
    """

    def __init__(self, source: Checkpoint, listing: Path) -> None:
        super().__init__()
        self._source, self._folder = source, str(listing.parent)
        self._entries = json.loads(listing.read_bytes())
        self._model_settings = source.read_json(_MODEL_SETTINGS) or {}
        if any(".sparse_encoder." in entry["type"] for entry in self._entries):
            raise self._refusal("is a sparse encoder, such as SPLADE")
        first, *rest = self._entries
        if first["path"] or not issubclass(self._class_of(first), Transformer):
            raise self._refusal("does not begin with a Transformer in its top folder")
        self.has_head, self.after = bool(rest), nn.ModuleList()
        is_cross_encoder = self._model_settings.get("model_type") == "CrossEncoder"
        self.output_name = "scores" if is_cross_encoder else "sentence_embedding"

        self._source.fetch(Transformer.config_file_name)
        settings = Transformer.load_config(self._folder)
        self._settings = {k: v for k, v in settings.items() if k not in _LOADER_OPTIONS}
        self.token_limit: int | None = settings.get("max_seq_length")
        self.reads_states = settings.get("transformer_task") in (None, "feature-extraction")
        self.lower_case = bool(settings.get("do_lower_case"))
        self.prompts: dict[str, str] = self._model_settings.get("prompts") or {}
        self.usual_prompt = self.prompts.get(self._model_settings.get("default_prompt_name", ""))
        if rest:
            self._check_settings()

    def load_weights(self) -> SentenceModules:
        self.after.extend(map(self._load, self._entries[1:]))
        for module in self.after:
            if not getattr(module, "include_prompt", True):
                vars(module)["_exclude_prompt_from_mask"] = _without_prompt
        return self.float().eval().requires_grad_(False)

    def _refusal(self, problem: str) -> UserError:
        return UserError(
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
        self._source.fetch(f"{path}/{kind.config_file_name}")
        if not self._source.fetch(f"{path}/model.safetensors"):
            self._source.fetch(f"{path}/pytorch_model.bin")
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
    def leaves_out_prompt(self) -> bool:
        return not all(getattr(module, "include_prompt", True) for module in self.after)

    def forward(self, output: Any, batch: Batch, prompt_length: int) -> Tensor:
        """What `encode` gives, or `predict` before its activation."""
        features = {**batch, "prompt_length": prompt_length, "token_embeddings": output[0].float()}
        features["all_layer_embeddings"] = output.get("hidden_states")
        for module in self.after:
            features = module(features)
        if self.output_name not in features:
            raise self._refusal(f"gives no {self.output_name}")
        values: Tensor = features[self.output_name]
        return values[..., : self._model_settings.get("truncate_dim")]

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


def _without_prompt(mask: Tensor, prompt_length: int) -> Tensor:
    """As the library's own, which branches on the mask's values and so cannot be exported."""
    return mask * (mask.cumsum(dim=1) > prompt_length)
