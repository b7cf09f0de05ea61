"""How many tokens a transformers model takes."""

from __future__ import annotations

from torch import nn


def position_limit(model: nn.Module) -> int:
    """0 if the model states no limit."""
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0
    # RoBERTa and its kin count positions from after their padding index.
    embeddings = getattr(getattr(model, "base_model", model), "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return max(positions - (0 if padding is None else padding + 1), 0)
