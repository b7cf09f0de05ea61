"""Chooses the norms to replace, and sees to it that the batches reach each of them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from dyt.model.batches import Batch, Call, sent_to
from dyt.model.dummy_inputs import comes_from
from dyt.model.norms import Norm, find_norms
from dyt.model.runner import Runner
from dyt.model.selection import Selection, select

_LIBRARIES = ("transformers", "timm", "diffusers")

_log = logging.getLogger("dyt")


def norms_to_replace(model: nn.Module, norms: list[Norm], keep: Selection) -> list[Norm]:
    """Every LayerNorm and RMSNorm for which a DyT can stand, less those that `keep` names."""
    kept = select("keep", keep, norms, model)
    chosen = [n for n in norms if n.can_be_fitted and n not in kept]
    if not chosen:
        raise ValueError(
            "there is nothing to convert: "
            + ("every norm is kept" if kept else "the model has no LayerNorm or RMSNorm to replace")
        )
    return chosen


def reached_norms(
    model: nn.Module, first: Batch, used: list[Batch], spare: Iterable[Batch], keep: Selection
) -> tuple[dict[nn.Module, Norm], list[Norm]]:
    """The norms to replace, each as a batch that reaches it shows it, and those that are kept.

    If `used` leaves a norm out, those of `spare` that reach it are added to it.
    """
    keep = list(keep) if isinstance(keep, Iterator) else keep
    norms = {norm.module: norm for norm in find_norms(model, sent_to(model, first))}
    unseen = set(norms)

    def reaches_more(batch: Batch) -> bool:
        reached: set[nn.Module] = set()

        def see(call: Call, x: Tensor) -> None:
            reached.add(call[0])
            if (norm := norms[call[0]]).convertible and norm.role != "unknown":
                runner.tokens(call, x)  # which names a norm that a batch does not fit

        runner = Runner(model, {module: norms[module] for module in unseen})
        runner.inspect(batch, see)
        if any(norms[module].role == "unknown" for module in reached):
            traced = find_norms(model, sent_to(model, batch))
            norms.update({norm.module: norm for norm in traced if norm.module in reached})
        unseen.difference_update(reached)
        return bool(reached)

    def is_missing() -> bool:
        chosen = norms_to_replace(model, list(norms.values()), keep) if unseen else []
        return any(norm.module in unseen and not _may_be_unreached(model, norm) for norm in chosen)

    for batch in used:
        if unseen:
            reaches_more(batch)
    if used and is_missing():
        for batch in spare:  # A rare branch may have slipped through the sample.
            if reaches_more(batch):
                used.append(batch)
                if not is_missing():
                    break
    chosen = {norm.module: norm for norm in norms_to_replace(model, list(norms.values()), keep)}
    return chosen, [n for n in norms.values() if n.can_be_fitted and n.module not in chosen]


def _may_be_unreached(model: nn.Module, norm: Norm) -> bool:
    """Whether it is by design, or by a router's choice, that no batch need reach this norm."""
    path = norm.name.split(".")
    parents = (model.get_submodule(".".join(path[:end])) for end in range(len(path)))
    is_stock = any(comes_from(parent, library) for parent in parents for library in _LIBRARIES)
    return is_stock or "expert" in norm.name.lower()


def check_unreached(model: nn.Module, idle: list[Norm]) -> None:
    """A norm that stays computes what it did. A DyT that was never fitted would not."""
    if missing := [norm.name for norm in idle if not _may_be_unreached(model, norm)]:
        raise ValueError(
            f"no batch reaches {', '.join(missing)} with 2 tokens that are not padding; pass a "
            f"list with batches that do, or leave the norms as they are with keep={missing}"
        )
    if idle:
        names = ", ".join(norm.name for norm in idle)
        _log.warning("These norms stay, as the batches do not reach them: %s", names)
