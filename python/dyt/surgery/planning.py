"""Decides what becomes of each norm. The recipes' rules are in the C++ core."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dyt._core import recipe as core
from dyt.layer import DyT
from dyt.ops.checks import check_squash
from dyt.surgery.cautions import cautions, language_cautions, name_some
from dyt.surgery.choices import Alpha, Selection, check_alpha, chosen_alpha, select
from dyt.surgery.made_up_inputs import argument_names, is_library_model
from dyt.surgery.measuring import input_sizes
from dyt.surgery.plans import Plan, Row
from dyt.surgery.survey import Norm, Survey, survey

_BRANCH_OPENERS = ("attention", "mixer", "feed_forward", "post_norm")
_SAMPLED_ROWS = 1024  # of an embedding table, for its rms
_FEW_NORMS = 2  # too few for a post-norm stack to lose its signal


def init_alpha(role: str, width: int, recipe: str = "llm") -> float:
    """The starting alpha of a layer in a model of this width. "auto" assumes a language model.

    Args:
        role: "attention", "feed_forward", "final", or another role that `plan` prints.
    """
    _check_recipe(recipe)
    if not isinstance(role, str):
        raise TypeError(f"role must be one of {core.roles}, got {role!r}")
    try:
        stream = core.Stream(operator.index(width), reads_tokens=True)
    except TypeError:
        raise TypeError(f"width must be an int below 2**63, got {width!r}") from None
    return core.start(recipe, stream, role)[0]


def plan(
    model: nn.Module,
    example_inputs: Mapping[str, Any] | None = None,
    recipe: str = "auto",
    *,
    include: Selection = None,
    exclude: Selection = None,
    alpha: Alpha = None,
    squash: str = "tanh",
) -> Plan:
    """What `convert` would do with the same arguments. Changes nothing, and prints as a table."""
    _check_recipe(recipe)
    check_alpha(alpha)
    check_squash(squash)
    found = survey(model, example_inputs)
    reasons = _reasons(model, found.norms, include, exclude)
    taken = [norm for norm in found.norms if reasons[norm] is None]
    warnings = []
    if example_inputs is None:
        warnings += _without_example(model, found, taken, recipe, alpha)

    tables = _embedding_tables(found)
    streams = _streams(model, found, taken, tables)
    language = streams.get(True)
    scales: dict[str, float] = {}
    if language is not None and not any(isinstance(module, DyT) for module in model.modules()):
        scale = core.stream_scale(recipe, language)
        scales = {n: scale for n, m in model.named_modules() if m in tables and scale != 1}

    stream_of = {norm: streams[norm.module in found.tracer.fed_by_tokens] for norm in taken}
    own_rule = [stream for stream in streams.values() if _has_own_rule(recipe, stream)]
    # Behind a new scale the size is known beforehand, and is not what the model shows now.
    to_measure = [
        norm.module
        for norm, stream in stream_of.items()
        if stream in own_rule and not (scales and stream is language)
    ]
    sizes = input_sizes(model, example_inputs, to_measure) if example_inputs and to_measure else {}
    rows = [
        _row(norm, recipe, stream, alpha, sizes.get(norm.module, 0.0), stream in own_rule)
        if (stream := stream_of.get(norm))
        else Row(norm.name, norm.kind, norm.role, None, None, reasons[norm], norm)
        for norm in found.norms
    ]

    if language is not None:
        warnings += language_cautions(
            has_global_alpha=isinstance(alpha, (int, float)) or (recipe, alpha) == ("vision", None),
            embedding_rms=max(scales.values()) * _rms(model, tables[0]) if scales else 0.0,
        )
    warnings += cautions(model, rows)

    choices = [core.choose(stream) for stream in streams.values()] if recipe == "auto" else []
    notes = [f"auto chose {name}: {reason}." for name, reason in choices]
    if sizes:
        notes.append("The starting values follow the activations on example_inputs.")
    if language is not None and recipe != "vision" and not tables:
        groups = found.tracer.embedding_groups
        if any(node.is_rescaled for group in groups for node in group):
            notes.append("The model scales its own embeddings, so they get no second scale.")
        else:
            notes.append("No nn.Embedding returns the embeddings as they are, so none is scaled.")
    if count := found.tracer.inline_norms:
        notes.append(f"{count} normalisations are in no norm module, and stay.")
    chosen = " and ".join(name for name, _ in choices) or recipe
    return Plan(chosen, tuple(rows), scales, tuple(notes), tuple(warnings))


def _check_recipe(recipe: object) -> None:
    if recipe not in core.recipes:
        raise ValueError(f"recipe must be one of {core.recipes}, got {recipe!r}")


def _reasons(
    model: nn.Module, norms: list[Norm], include: Selection, exclude: Selection
) -> dict[Norm, str | None]:
    included = select("include", include, norms, model)
    excluded = select("exclude", exclude, norms, model)
    reasons = {n: None if n in included and n.convertible else n.skip_reason for n in norms}
    wanted = included - excluded
    if refused := [n for n in norms if n in wanted and not n.convertible]:
        raise ValueError(
            f"include takes in {refused[0].name}, which cannot become a DyT: "
            f"{refused[0].skip_reason}. Add it to exclude"
        )
    return reasons | dict.fromkeys(excluded, "excluded")


def _without_example(
    model: nn.Module, found: Survey, taken: list[Norm], recipe: str, alpha: Alpha
) -> list[str]:
    """Asks for an example where the starting values depend on roles that are not known."""
    untraced = [
        norm
        for norm in taken
        if norm.module not in found.tracer.covered
        and (isinstance(alpha, Mapping) or chosen_alpha(alpha, norm) is None)
    ]
    # A block that ran alone shows its roles, but not the embeddings before it.
    needs_embeddings = recipe != "vision" and _may_read_tokens(model)
    names = [norm.name for norm in untraced if needs_embeddings or norm.role == "unknown"]
    if not names:
        return []
    problem = f"the place of {name_some(names)} can only be found by running the model"
    if found.tracer.failure:
        problem += f", and a made-up input did not fit ({found.tracer.failure})"
    advice = "pass example_inputs, a dict of keyword arguments for its forward"
    if needs_embeddings or recipe.startswith("llm") or isinstance(alpha, Mapping):
        raise ValueError(f"{problem}; {advice}")
    if len(names) <= _FEW_NORMS:
        return []
    return [f"{problem}, so post-norms and query/key norms are treated like the rest; {advice}"]


def _may_read_tokens(model: nn.Module) -> bool:
    has_table = any(isinstance(module, nn.Embedding) for module in model.modules())
    if is_library_model(model):
        return has_table and any("input_ids" in name for name in argument_names(model.forward))
    return has_table


def _embedding_tables(found: Survey) -> list[nn.Module]:
    """The tables to scale, tokens first. Learned positions go with them, or they would drown."""
    tables: list[nn.Module] = []
    for group in found.tracer.embedding_groups:
        if not any(n.is_rescaled or (n.looks_up_tokens and n.module is None) for n in group):
            lookups = sorted(group, key=lambda node: not node.looks_up_tokens)
            modules = [node.module for node in lookups if node.module is not None]
            trains = modules[0].get_parameter("weight").requires_grad
            # A frozen table beside a trained one holds sinusoids, which are large already.
            tables += [m for m in modules if m.get_parameter("weight").requires_grad >= trains]
    return tables


def _rms(model: nn.Module, table: nn.Module) -> float:
    """0 if unknown. On the meta device, a transformers config tells what it will be."""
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


def _streams(
    model: nn.Module, found: Survey, taken: list[Norm], tables: list[nn.Module]
) -> dict[bool, core.Stream]:
    """Keyed by whether it reads tokens: the towers of CLIP or Whisper need different recipes."""
    streams = {}
    for reads_tokens in (True, False):
        if any((norm.module in found.tracer.fed_by_tokens) == reads_tokens for norm in taken):
            norms = [
                n for n in found.norms if (n.module in found.tracer.fed_by_tokens) == reads_tokens
            ]
            openers = [norm for norm in norms if norm.role in _BRANCH_OPENERS]
            sized = (n.normalized_shape[-1] for n in openers or norms if n.normalized_shape)
            width = Counter(sized).most_common(1)[0][0]
            rms = _rms(model, tables[0]) if reads_tokens and tables else 0.0
            streams[reads_tokens] = core.Stream(width, len(openers), reads_tokens, rms)
    return streams


def _has_own_rule(recipe: str, stream: core.Stream) -> bool:
    """Whether this is "auto" below the published widths: no other rule sizes a final weight."""
    return core.start(recipe, stream, "final")[1] != 1


def _row(
    norm: Norm, recipe: str, stream: core.Stream, alpha: Alpha, input_rms: float, has_own_rule: bool
) -> Row:
    weight = norm.weight
    is_free = weight is not None and (weight.is_meta or bool(torch.all(weight == 1)))
    takes_gain = weight is None and has_own_rule
    if (own := chosen_alpha(alpha, norm)) is not None:
        start, size = own, 1.0
    else:
        start, size = core.start(recipe, stream, norm.role, not (is_free or takes_gain), input_rms)
    gain = size if takes_gain else 1.0
    return Row(norm.name, norm.kind, norm.role, start, size if is_free else None, None, norm, gain)
