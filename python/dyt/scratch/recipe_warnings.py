"""Warnings about a recipe or an alpha that the user chose, where it is known to train badly."""

from __future__ import annotations

import math
from collections.abc import Iterator

from dyt.scratch.plans import Row

_LEAST_STREAM_GAIN = 0.05
_LARGE_STREAM_RMS = 4.0


def language_cautions(*, has_global_alpha: bool, embedding_rms: float) -> Iterator[str]:
    if has_global_alpha:
        yield (
            "one global alpha_0 is the known way for a language model to fail; use recipe='auto' "
            "or 'llm', which set it by role and width"
        )
    if embedding_rms > _LARGE_STREAM_RMS:
        yield (
            f"the scaled embeddings have rms {embedding_rms:.3g}, which saturates DyT; initialise "
            "them with std 0.02, as the recipe assumes, or use recipe='auto'"
        )


def post_norm_cautions(rows: list[Row]) -> Iterator[str]:
    """Warns if the user's alpha would make the signal fade through a stack of post-norms."""
    slopes = [row.alpha for row in rows if row.role == "post_norm" and row.alpha is not None]
    if (gain := math.prod(slopes)) < _LEAST_STREAM_GAIN:
        yield (
            f"the {len(slopes)} post-norm layers multiply the signal by {gain:.0e} in all; leave "
            "their alpha to the recipe, which keeps the signal's size"
        )
