"""Finds the embeddings that a recipe scales."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from torch import Tensor, nn

from dyt.edits.embedding_scale import sampled_rms
from dyt.edits.scaled_parameters import Place
from dyt.layer import DyT
from dyt.model.norms import Survey
from dyt.model.tracing import OFF_STREAM, EmbeddingGroup


def scalable_groups(found: Survey) -> Iterator[EmbeddingGroup]:
    """For each stream of tokens, its embeddings, unless the model scales them itself."""
    for group in found.tracer.embedding_groups:
        if not (group.is_rescaled or group.has_bare_tokens):
            yield group


def gets_first_dyt(group: EmbeddingGroup, found: Survey, taken: Collection[nn.Module]) -> bool:
    """Whether a norm on this group's stream is among `taken`, and no DyT is on it yet."""
    tracer = found.tracer
    on_streams = {module for module, role in tracer.roles.items() if role not in OFF_STREAM}
    # A model that mixes several streams by a product may hide all its norms behind one.
    norms = on_streams & group.norms or on_streams & tracer.fed_by_tokens
    return not norms.isdisjoint(taken) and not any(isinstance(norm, DyT) for norm in norms)


def added_positions(model: nn.Module, groups: Iterable[EmbeddingGroup]) -> Iterator[Place]:
    """Learned positions that are read as a parameter, each with the innermost module that does."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    for group in groups:
        for parameter, running in group.positions:
            path = names[parameter].split(".")
            splits = ((".".join(path[:n]), ".".join(path[n:])) for n in reversed(range(len(path))))
            places = (Place(*s) for s in splits if model.get_submodule(s[0]) in running)
            if parameter.requires_grad:  # A frozen one holds sinusoids.
                yield next(places, Place("", names[parameter]))


def embedding_tables(groups: Iterable[EmbeddingGroup]) -> list[nn.Module]:
    """The embeddings that get a learned scale, tokens first.

    Learned positions get one too, or the scaled tokens would drown them.
    """
    tables: list[nn.Module] = []
    for group in groups:
        trains = group.tables[0].get_parameter("weight").requires_grad
        # A frozen table beside a trained one holds sinusoids, which are large already.
        tables += [m for m in group.tables if m.get_parameter("weight").requires_grad >= trains]
    return tables


def table_rms(model: nn.Module, table: nn.Module) -> float:
    """The rms of an embedding table, or 0 if unknown. On the meta device the config gives it."""
    weight = table.get_parameter("weight").detach()
    if weight.is_meta:
        config = getattr(model, "config", None)
        # With a factor, as in T5, the table starts at that rms.
        for name in ("initializer_range", "init_std", "initializer_factor"):
            if isinstance(value := getattr(config, name, None), float):
                return value
        return 0.0
    return sampled_rms(weight)
