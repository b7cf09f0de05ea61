"""Reads the files and the weights of the model that the user named, and leaves none out."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import nn
from transformers.utils import cached_file

from dyt.common.errors import UserError, statuses

# What published checkpoints lack, and no output that we score depends on.
_MAY_BE_MISSING = re.compile(r"^pooler\.|(^|\.)(masked_spec_embed|mask_token|num_batches_tracked)$")
# What they carry besides: the heads of pretraining, and constants that old releases saved.
_MAY_BE_LEFT_OVER = re.compile(
    r"^(cls|lm_head|lm_predictions|mask_predictions|predictions|sop_classifier|vocab_\w+"
    r"|discriminator_predictions|generator_\w+|quantizer|project_hid|project_q)\."
    r"|^(\w+\.)?pooler\."
    r"|(^|\.)(masked_spec_embed|mask_token|num_batches_tracked|position_ids|token_type_ids|inv_freq"
    r"|relative_position_index|_float_tensor|version|masked_bias|attn\.bias|attention\.bias)$"
)
_KEYS_SHOWN = 5


@dataclass(frozen=True)
class Source:
    """A folder, or a name on the Hub with its commit; None stands for the newest."""

    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return self.name

    def file(self, path: str, *, trust_cache: bool = True) -> Path | None:
        """The local copy of a file, or None if there is no such file. A failed download raises.

        transformers takes a failed download for an absent file, and carries on with its defaults.
        With `trust_cache`, a file that is not in the cache counts as absent in offline mode.
        """
        try:
            return Path(cached_file(self.name, path, revision=self.revision))
        except OSError as error:
            if (
                error.__cause__ is None
                or 404 in statuses(error)
                or (trust_cache and huggingface_hub.is_offline_mode())
                # An earlier 404 is on record.
                or huggingface_hub.try_to_load_from_cache(self.name, path, revision=self.revision)
            ):
                return None
            raise

    def read(self, reader: Any) -> Any:
        """What a class such as AutoTokenizer loads from here."""
        return reader.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)


def load_weights(source: Source, model_class: Any, config: Any) -> tuple[Any, str]:
    """The model in float32, and a fingerprint of the weights that were read."""
    model, report = model_class.from_pretrained(
        source.name,
        revision=source.revision,
        config=config,
        dtype=torch.float32,
        weights_only=True,
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    missing, unexpected = report["missing_keys"], report["unexpected_keys"]
    faults = {
        "missing": [key for key in missing if not _MAY_BE_MISSING.search(key)],
        "unexpected": [key for key in unexpected if not _MAY_BE_LEFT_OVER.search(key)],
        "of another shape": [key for key, *_ in report["mismatched_keys"]],
    }
    if found := [f"{fault}: {_some(keys)}" for fault, keys in faults.items() if keys]:
        raise UserError(
            f"the weights of {source} do not fit its config's {model_class.__name__} "
            f"({'; '.join(found)}); save the model again with save_pretrained, after unwrapping "
            "it if it is compiled, distributed or has adapters"
        )
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise UserError(f"{source} has weights that are NaN or infinite")
    return model, fingerprint(model, missing)


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
    return ", ".join(sorted(keys)[:_KEYS_SHOWN]) + more


def fingerprint(model: nn.Module, random: Collection[str] = ()) -> str:
    """Of the values alone, since transformers renames modules between its releases."""
    values = (p.detach().contiguous() for key, p in model.named_parameters() if key not in random)
    digests = sorted(hashlib.sha256(value.cpu().numpy().data).digest() for value in values)
    return "sha256:" + hashlib.sha256(b"".join(digests)).hexdigest()
