"""Reads the weights of the model that a command is given, and sees that none is left out."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from dyt.common.errors import UserError
from dyt.common.tables import some_of
from dyt.hub.checkpoint import Checkpoint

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


def load_weights(source: Checkpoint, model_class: Any, config: Any) -> tuple[Any, str]:
    """The model in float32, and a fingerprint of the weights that were read."""
    model, report = model_class.from_pretrained(
        source.path,
        **source.download,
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
    if found := [f"{fault}: {some_of(sorted(keys), 5)}" for fault, keys in faults.items() if keys]:
        raise UserError(
            f"the weights of {source} do not fit its config's {model_class.__name__} "
            f"({'; '.join(found)}); save the model again with save_pretrained, after unwrapping "
            "it if it is compiled, distributed or has adapters"
        )
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise UserError(f"{source} has weights that are NaN or infinite")
    return model, fingerprint(model, missing)


def fingerprint(model: nn.Module, random: Collection[str] = ()) -> str:
    """Of the values alone, since transformers renames modules between its releases."""
    values = (p.detach().contiguous() for key, p in model.named_parameters() if key not in random)
    digests = sorted(hashlib.sha256(value.cpu().numpy().data).digest() for value in values)
    return "sha256:" + hashlib.sha256(b"".join(digests)).hexdigest()
