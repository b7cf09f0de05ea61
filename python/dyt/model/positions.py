"""How many tokens a transformers model takes."""

from __future__ import annotations

from typing import Literal

from torch import nn


def position_limit(model: nn.Module, half: Literal["encoder", "decoder"] = "encoder") -> int:
    """0 if the model states no limit. Each half of an encoder-decoder may have its own."""
    config = getattr(model, "config", None)
    if half in getattr(config, "sub_configs", ()) and hasattr(model, half):
        return position_limit(getattr(model, half), half)
    own = getattr(config, "max_target_positions", None) if half == "decoder" else None
    positions = own or getattr(config, "max_position_embeddings", None) or 0
    # RoBERTa and its kin count positions from after their padding index.
    embeddings = getattr(getattr(model, "base_model", model), "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return max(positions - (0 if padding is None else padding + 1), 0)
