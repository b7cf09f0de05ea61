"""dyt.plan: chooses the norms to convert, and their starting values from the core's recipes."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dyt._core import recipe as core
from dyt.common.tables import some_of
from dyt.edits.called_norms import CALLS, lift_calls, require_replaceable
from dyt.edits.scaled_parameters import Place
from dyt.model.batches import Example, keyword_inputs
from dyt.model.dummy_inputs import argument_names, is_library_model
from dyt.model.measuring import Pass, amplification, input_sizes, varies
from dyt.model.norms import NOT_RUN, Norm, Survey, survey
from dyt.model.selection import Alpha, Selection, check_alpha, chosen_alpha, select
from dyt.model.snapshot import Snapshot, restoring_state
from dyt.ops.checks import checked_squash
from dyt.scratch.embeddings import (
    added_positions,
    embedding_tables,
    gets_first_dyt,
    scalable_groups,
    table_rms,
)
from dyt.scratch.installing import install, set_scales
from dyt.scratch.plans import Plan, Row, language_cautions, post_norm_cautions

_BRANCH_OPENERS = ("attention", "mixer", "feed_forward", "post_norm")
_FEW_NORMS = 2  # too few for a post-norm stack to lose its signal
_CALM = 10  # the amplification of noise, as a multiple of the norms', past which a start is redone


def init_alpha(role: str, width: int, recipe: str = "llm") -> float:
    """Returns the starting alpha that a recipe gives one layer.

    Args:
        role: "attention", "feed_forward", "final", or another role that `dyt.plan` prints.
        width: The model's hidden size.
        recipe: As for `dyt.convert`. Here "auto" assumes the first block of a language model.

    Returns:
        The alpha.

    Raises:
        ValueError: The role or the recipe is unknown, or the width is not positive.
        TypeError: An argument has the wrong type.

    Examples:
        >>> import dyt
        >>> dyt.init_alpha("attention", 4096)
        0.8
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
    example_inputs: Example | None = None,
    recipe: str = "auto",
    *,
    include: Selection = None,
    exclude: Selection = None,
    alpha: Alpha = None,
    squash: str = "tanh",
) -> Plan:
    """Shows what `dyt.convert` would do with the same arguments, and changes nothing.

    Args:
        model: Any module.
        example_inputs: As for `dyt.convert`.
        recipe: As for `dyt.convert`.
        include: As for `dyt.convert`.
        exclude: As for `dyt.convert`.
        alpha: As for `dyt.convert`.
        squash: As for `dyt.DyT`.

    Returns:
        A plan, which prints as a table. It iterates over rows with `name`, `kind`, `role`,
            `alpha`, `weight`, `gain`, and the `reason` if the norm is left alone. It also has
            `recipe`, `embedding_scales`, `notes` and `warnings`.

    Raises:
        ValueError: An argument is wrong, or `example_inputs` is needed.
        TypeError: An argument has the wrong type.

    Examples:
        >>> import torch, dyt
        >>> block = torch.nn.TransformerEncoderLayer(64, 4, norm_first=True)
        >>> [(row.name, row.role) for row in dyt.plan(block)]
        [('norm1', 'attention'), ('norm2', 'feed_forward')]
    """
    inputs = keyword_inputs(model, example_inputs)
    with Snapshot(model):
        return plan_in_place(model, inputs, recipe, include, exclude, alpha, squash)


def plan_in_place(
    model: nn.Module,
    inputs: Mapping[str, Any] | None,
    recipe: str,
    include: Selection,
    exclude: Selection,
    alpha: Alpha = None,
    squash: str = "tanh",
    leaves_calls: bool = False,
) -> Plan:
    """First makes the model's calls of norms into modules, if it may, and leaves them so."""
    is_many = isinstance(exclude, Iterable) and not isinstance(exclude, (str, nn.Module))
    words: list[Any] = list(exclude) if is_many else [exclude]  # type: ignore[arg-type]
    if is_many or CALLS in words:
        exclude = [word for word in words if word != CALLS]
    if not (leaves_calls := leaves_calls or CALLS in words):
        lift_calls(model)
    _check_recipe(recipe)
    check_alpha(alpha)
    checked_squash(squash)
    found = survey(model, inputs)
    reasons = _reasons(model, found.norms, include, exclude)
    if not leaves_calls:
        require_replaceable(found, reasons)
    planner = _Planner(model, found, reasons, recipe, alpha)
    if inputs is None:
        planner.warnings += _without_example(model, found, planner.taken, recipe, alpha)
    if recipe == "auto" and planner.taken and _can_be_measured(model):
        is_data = inputs is None or varies(inputs)
        planner.measure((found if is_data else survey(model, None)).tracer.passes)
    planned = planner.plan()
    if planned.passes:
        planned = _with_amplification(model, planned, squash)
    if planned.amplification > _CALM:
        planned = _with_amplification(model, planner.plan(follows_norms=True), squash)
    return planned


class _Planner:
    def __init__(
        self,
        model: nn.Module,
        found: Survey,
        reasons: dict[Norm, str | None],
        recipe: str,
        alpha: Alpha,
    ) -> None:
        self._model, self._found, self._reasons, self._recipe = model, found, reasons, recipe
        self.taken = [norm for norm in found.norms if reasons[norm] is None]
        self._chosen = {norm: chosen_alpha(alpha, norm) for norm in self.taken}
        groups = list(scalable_groups(found))
        self._tables = embedding_tables(groups)
        self._table_rms = table_rms(model, self._tables[0]) if self._tables else 0.0
        self._sizes: dict[str, float] = {}
        self._passes: Sequence[Pass] = []
        self._scales: dict[str, float | None] = {}
        self._parameter_scales: dict[Place, float | None] = {}
        self.warnings: list[str] = []
        if any(map(self._reads_tokens, self.taken)):
            scale = core.stream_scale(recipe, self._stream(reads_tokens=True))
            if recipe != "vision":
                taken = {norm.module for norm in self.taken}
                groups = [group for group in groups if gets_first_dyt(group, found, taken)]
                names = {module: name for name, module in model.named_modules()}
                # Under "auto" even a scale of 1 is added, so that no value decides the keys.
                start = None if recipe == "auto" and not self._table_rms else scale
                self._scales = {names[table]: start for table in embedding_tables(groups)}
                self._parameter_scales = dict.fromkeys(added_positions(model, groups), start)
            self.warnings += language_cautions(
                has_global_alpha=isinstance(alpha, (int, float))
                or (recipe, alpha) == ("vision", None),
                embedding_rms=scale * self._table_rms if self._scales and recipe != "auto" else 0,
            )

    def measure(self, passes: Sequence[Pass]) -> None:
        self._passes = passes
        with restoring_state(self._model):
            if self._scales:
                set_scales(self._model, self._scales, self._parameter_scales)
            self._sizes = input_sizes(self._model, [norm.name for norm in self.taken], passes)

    def plan(self, *, follows_norms: bool = False) -> Plan:
        kinds = sorted(set(map(self._reads_tokens, self.taken)), reverse=True)
        streams = {kind: self._stream(kind, follows_norms) for kind in kinds}
        rows = [
            Row(norm.name, norm.kind, norm.role, None, None, reason, norm)
            if (reason := self._reasons[norm])
            else self._row(norm, streams[self._reads_tokens(norm)])
            for norm in self._found.norms
        ]
        chosen = [row for row in rows if self._chosen.get(row.norm) is not None]
        choices = [core.choose(stream) for stream in streams.values() if self._recipe == "auto"]
        notes = [f"auto chose these values because {reason}." for _, reason in choices]
        return Plan(
            self._recipe,
            tuple(rows),
            self._scales,
            self._parameter_scales,
            (*notes, *self._notes(True in streams, follows_norms)),
            (*self.warnings, *post_norm_cautions(chosen)),
            passes=() if chosen else tuple(self._passes),
        )

    def _notes(self, has_tokens: bool, follows_norms: bool) -> Iterator[str]:
        tracer = self._found.tracer
        if self._sizes:
            yield "The starting values follow the activations of a forward pass."
        if follows_norms:
            yield "The usual start was chaotic here, so each layer hands on what its norm did."
        if has_tokens and self._recipe != "vision" and not self._tables:
            if any(group.is_rescaled for group in tracer.embedding_groups):
                yield "The model scales its own embeddings, so they get no second scale."
            else:
                yield "No nn.Embedding returns the embeddings as they are, so none is scaled."
        if lines := tracer.inline_norms:
            places = some_of(list(dict.fromkeys(line.place for line in lines)))
            yield f"{len(lines)} normalisations are in no norm module, and stay: at {places}."

    def _reads_tokens(self, norm: Norm) -> bool:
        return norm.module in self._found.tracer.fed_by_tokens

    def _stream(self, reads_tokens: bool, follows_norms: bool = False) -> core.Stream:
        """Describes, for the recipe, the stack that reads tokens or the one that does not.

        A model may have both: CLIP's and Whisper's towers start differently.
        """
        norms = [norm for norm in self._found.norms if self._reads_tokens(norm) == reads_tokens]
        openers = [norm for norm in norms if norm.role in _BRANCH_OPENERS]
        widths = Counter(n.normalized_shape[-1] for n in openers or norms if n.normalized_shape)
        rms = self._table_rms if reads_tokens else 0.0
        width = widths.most_common(1)[0][0]
        is_zeroed = reads_tokens and 0 < len(openers) <= 2 * _zeroed_layers(self._model)
        return core.Stream(width, len(openers), reads_tokens, rms, follows_norms, is_zeroed)

    def _row(self, norm: Norm, stream: core.Stream) -> Row:
        weight = norm.weight
        is_free = weight is not None and (weight.is_meta or bool(torch.all(weight == 1)))
        takes_gain = weight is None and self._recipe == "auto"
        alpha, size, step, output = self._chosen[norm], 1.0, None, 1.0
        if alpha is None:
            rms = self._sizes.get(norm.name, 0.0)
            position = self._found.tracer.positions.get(norm.module, 0)
            is_fixed = not (is_free or takes_gain)
            alpha, size = core.start(self._recipe, stream, norm.role, is_fixed, rms, position)
            step = core.alpha_step(stream, norm.role) if self._recipe == "auto" else None
            # A query or a key starts on the bend of its curve, and is handed on at an rms of 1.
            if self._recipe == "auto" and not is_fixed and norm.role != "query_key":
                output = math.prod(core.start("auto", stream, norm.role, False, 1.0, position))
        start, gain = size if is_free else None, size if takes_gain else 1.0
        return Row(norm.name, norm.kind, norm.role, alpha, start, None, norm, gain, step, output)


def _zeroed_layers(model: nn.Module) -> int:
    weights = (m.weight for m in model.modules() if isinstance(m, nn.Linear))
    return sum(not w[:1].any() for w in weights) if _can_be_measured(model) else 0


def _can_be_measured(model: nn.Module) -> bool:
    """Whether the model can run with its layers swapped: it is neither meta nor sharded."""
    return not any(p.is_meta or hasattr(p, "device_mesh") for p in model.parameters())


def _with_amplification(model: nn.Module, planned: Plan, squash: str) -> Plan:
    measure = functools.partial(amplification, model, planned.on_stream, list(planned.passes))
    with restoring_state(model):
        install(model, planned, squash)
        if planned.embedding_scales:
            set_scales(model, planned.embedding_scales, planned.parameter_scales)
        factor = measure()
    return dataclasses.replace(planned, amplification=factor / (measure() if factor > _CALM else 1))


def _check_recipe(recipe: object) -> None:
    if recipe not in core.recipes:
        raise ValueError(f"recipe must be one of {core.recipes}, got {recipe!r}")


def _reasons(
    model: nn.Module, norms: list[Norm], include: Selection, exclude: Selection
) -> dict[Norm, str | None]:
    included = select("include", include, norms, model)
    excluded = select("exclude", exclude, norms, model)
    # A norm that did not run starts with slope 1, which suits any role.
    taken = {n for n in norms if n.skip_reason == NOT_RUN or (n in included and n.convertible)}
    reasons = {n: None if n in taken else n.skip_reason for n in norms}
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
    """Raises if the starting values depend on roles that only `example_inputs` could show."""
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
    problem = f"the place of {some_of(names)} can only be found by running the model"
    if found.tracer.failure:
        problem += f", and a made-up input did not fit ({found.tracer.failure})"
    advice = "pass example_inputs, the arguments for its forward"
    if needs_embeddings or recipe.startswith("llm") or isinstance(alpha, Mapping):
        raise ValueError(f"{problem}; {advice}")
    if recipe == "auto" or len(names) <= _FEW_NORMS:
        return []
    return [f"{problem}, so post-norms and query/key norms are treated like the rest; {advice}"]


def _may_read_tokens(model: nn.Module) -> bool:
    has_table = any(isinstance(module, nn.Embedding) for module in model.modules())
    if is_library_model(model):
        return has_table and any("input_ids" in name for name in argument_names(model.forward))
    return has_table
