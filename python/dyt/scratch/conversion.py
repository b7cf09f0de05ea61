"""dyt.convert: replaces the norms as planned, and checks the activations of the new model."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.tensors import Model
from dyt.edits.called_norms import put_back_calls
from dyt.edits.replacement import refuse_if_distributed
from dyt.hub.updating import update_records
from dyt.layer import DyT
from dyt.model.batches import Example, keyword_inputs
from dyt.model.checking import Trial, require, trials_for
from dyt.model.measuring import activity_of, sample_inputs
from dyt.model.selection import Alpha, Selection
from dyt.model.signs_of_training import sign_of_training
from dyt.model.snapshot import Snapshot, all_or_nothing
from dyt.scratch.installing import install
from dyt.scratch.planning import plan_in_place
from dyt.scratch.plans import Plan

_log = logging.getLogger("dyt")
_LEAST_SIGNAL = 1e-3  # as a share of what reaches the same layer behind the norms
_MOST_AMPLIFICATION = 100  # as a multiple of the norms'
_ADVICE = "Leave some norms with exclude=, or choose the starting values with alpha="


def convert(
    model: Model,
    example_inputs: Example | None = None,
    recipe: str = "auto",
    *,
    include: Selection = None,
    exclude: Selection = None,
    alpha: Alpha = None,
    squash: str = "tanh",
    allow_trained: bool = False,
) -> Model:
    """Replaces the LayerNorms and RMSNorms of a new model with DyT, for training from scratch.

    For a trained model use `dyt.calibrate`, which preserves its output. Convert before building
    the optimizer, DDP or FSDP. After an error the model is as it was, and a second call leaves
    converted layers alone: `dyt.restart` resets those. `dyt.plan` shows beforehand what will
    happen, and a summary is logged at level INFO to the logger "dyt".

    Args:
        model: Any module. It is changed in place.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments, for one
            forward pass that shows each norm's role. Most models of transformers and timm, and
            torch.nn's transformers, need none. Pass real, preprocessed data: "auto" measures the
            activations on it.
        recipe: The rule for the starting values: "auto", "vision", "llm" or "llm-low-attention".
        include: Norms to convert that are left alone by default: a role ("query_key"), a kind
            ("batchnorm"), a glob for the name of a norm or of a module around it, a list of
            those, or a function of a norm. The function gets an object with `name`, `kind`,
            `role`, `normalized_shape`, `channels_first` and `module`.
        exclude: Norms to leave alone, in the same forms. It wins over `include`. The word "calls"
            leaves each call of `F.rms_norm` or `F.layer_norm` in your own code.
        alpha: Starting values in place of the recipe's: a number, a dict by role, or a function
            of a norm that gives a number or None. Where it applies, the weight starts at 1.
        squash: As for `dyt.DyT`.
        allow_trained: Convert a model that looks trained, and lose what it has learned. Its
            norms' weights and biases are kept. A model looks trained if a norm's weight differs
            between channels or, where norms have none, its linear layers are far from random.

    Returns:
        The model.

    Raises:
        ValueError: There is nothing to convert; the model is trained, or wrapped by DDP or FSDP;
            `example_inputs` is needed; a call of a norm cannot be replaced; or "auto" finds no
            live, well-conditioned start.
        TypeError: An argument has the wrong type.

    Examples:
        >>> import torch, dyt
        >>> block = torch.nn.TransformerEncoderLayer(64, 4, batch_first=True)
        >>> isinstance(dyt.convert(block).norm1, dyt.DyT)
        True
    """
    inputs = keyword_inputs(model, example_inputs)
    refuse_if_distributed(model)
    snapshot = Snapshot(model)
    try:
        planned = plan_in_place(model, inputs, recipe, include, exclude, alpha, squash)
        if planned.taken:
            _convert(model, planned, squash, allow_trained)
        elif not any(isinstance(module, DyT) for module in model.modules()):
            raise ValueError(_nothing_to_convert(model, planned))
    except BaseException:
        snapshot.restore()
        raise
    put_back_calls(model)
    return model


def require_stable_start(planned: Plan) -> None:
    if planned.amplification > _MOST_AMPLIFICATION:
        raise ValueError(
            f"the converted model would amplify noise {planned.amplification:.0f} times as much as "
            f"its norms do, and its gradients would explode, so nothing was changed. {_ADVICE}"
        )


def _convert(model: nn.Module, planned: Plan, squash: str, allow_trained: bool) -> None:
    if not allow_trained and (sign := sign_of_training(model, [r.norm for r in planned.taken])):
        raise ValueError(
            f"the model looks trained ({sign}), and convert would ruin it. Use dyt.calibrate, "
            "which preserves its output, or pass allow_trained=True to train it afresh"
        )
    require_stable_start(planned)
    for warning in planned.warnings:  # before any change, since a warning may be set to raise
        warnings.warn(warning, stacklevel=3)

    names = planned.on_stream
    trials = [
        trial
        for function, inputs in planned.passes
        for trial in trials_for(model, _returning_input_stds(model, names, function), inputs)
    ]
    with all_or_nothing(model):
        install(model, planned, squash)
        require(trials, functools.partial(_fault, names), "converting")
    update_records(model)
    summary = f"{len(planned.taken)} of {len(planned)} norms became DyT"
    _log.info("%s, by the recipe %s. %s", summary, planned.recipe, " ".join(planned.notes))


def _returning_input_stds(
    model: nn.Module, names: list[str], function: Callable[..., object]
) -> Callable[..., Tensor]:
    """Wraps a forward pass so that it returns the std of each named layer's input, or NaN."""

    @functools.wraps(function.forward if isinstance(function, nn.Module) else function, updated=())
    def spreads(**inputs: Any) -> Tensor:
        samples = sample_inputs(model, names, functools.partial(function, **inputs))
        found = (activity_of(samples.get(name, torch.zeros(1, device="cpu"))) for name in names)
        return torch.tensor([torch.nan if a.non_finite else a.std for a in found], device="cpu")

    return spreads


def _fault(names: list[str], trial: Trial) -> str | None:
    for name, before, after in zip(names, trial.expected[0], trial.outputs()[0], strict=True):
        if before > 0 and not after > _LEAST_SIGNAL * before:
            return (
                f"the input of {name} has the std {after:.1e}, against {before:.1e} with the "
                f"norms. {_ADVICE}"
            )
    return None


def _nothing_to_convert(model: nn.Module, planned: Plan) -> str:
    start = f"nothing to convert in {type(model).__name__}"
    if not planned.rows:
        return " ".join([f"{start}: no module of it is a LayerNorm or RMSNorm.", *planned.notes])
    examples = {row.reason: row.name or "the model" for row in reversed(planned.rows)}
    listed = "; ".join(f"{name}: {reason}" for reason, name in list(examples.items())[-3:])
    return (
        f"{start}: all {len(planned)} of its norms are left alone ({listed}). "
        "dyt.plan(model) lists them, and include= opts in"
    )
