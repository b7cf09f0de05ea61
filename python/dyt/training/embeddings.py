"""Finds the embeddings that a recipe scales."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from torch import Tensor, nn

from dyt.analysis.graph import Node
from dyt.analysis.norms import Survey
from dyt.analysis.roles import OFF_STREAM
from dyt.layer import DyT
from dyt.surgery.scaled_parameters import Place

_SAMPLED_ROWS = 1024  # of a table, for its rms


def scalable_groups(found: Survey) -> Iterator[list[Node]]:
    """For each stream of tokens, its embeddings, unless the model scales them itself."""
    for group in found.tracer.embedding_groups:
        if not any(n.is_rescaled or (n.looks_up_tokens and n.module is None) for n in group):
            yield group


def gets_first_dyt(group: list[Node], found: Survey, taken: Collection[nn.Module]) -> bool:
    """Whether a norm on this group's stream is among `taken`, and no DyT is on it yet."""
    tracer, reached, pending = found.tracer, set(group), list(group)
    while pending:
        for node in set(pending.pop().readers) - reached:
            # An encoder's stream ends where its decoder attends to it.
            if node.kind not in ("attention", "product"):
                reached.add(node)
                pending.append(node)
    on_streams = {module for module, role in tracer.roles.items() if role not in OFF_STREAM}
    # A model that mixes several streams by a product may hide all its norms behind one.
    norms = on_streams & {node.module for node in reached} or on_streams & tracer.fed_by_tokens
    return not norms.isdisjoint(taken) and not any(isinstance(norm, DyT) for norm in norms)


def added_positions(model: nn.Module, groups: Iterable[list[Node]]) -> Iterator[Place]:
    """Learned positions that are read as a parameter, each with the innermost module that does."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    for node in (node for group in groups for node in group):
        for parameter, running in node.positions:
            path = names[parameter].split(".")
            splits = ((".".join(path[:n]), ".".join(path[n:])) for n in reversed(range(len(path))))
            places = (Place(*s) for s in splits if id(model.get_submodule(s[0])) in running)
            if parameter.requires_grad:  # A frozen one holds sinusoids.
                yield next(places, Place("", names[parameter]))


def embedding_tables(groups: Iterable[list[Node]]) -> list[nn.Module]:
    """The embeddings that get a learned scale, tokens first.

    Learned positions get one too, or the scaled tokens would drown them.
    """
    tables: list[nn.Module] = []
    for group in groups:
        lookups = sorted(group, key=lambda node: not node.looks_up_tokens)
        modules = [node.module for node in lookups if node.module is not None]
        trains = modules[0].get_parameter("weight").requires_grad
        # A frozen table beside a trained one holds sinusoids, which are large already.
        tables += [m for m in modules if m.get_parameter("weight").requires_grad >= trains]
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
    sample = weight[:: max(len(weight) // _SAMPLED_ROWS, 1)].float()
    return float(sample.square().mean().sqrt().nan_to_num(0, 0))
