"""Random inputs, at any size that a transformers model accepts, for `dyt export`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.errors import UserError
from dyt.model import dummy_inputs
from dyt.model.runner import Runner

_KNOWN = {"input_ids", "decoder_input_ids", "pixel_values", "input_values", "input_features"}
_GUESSES = 16
_LONGER = 1.45


@dataclass(frozen=True)
class RandomInputs:
    model: Any
    shapes: dict[str, list[int]]  # of one example
    axes: dict[str, dict[int, str]]  # those that may have any size
    fixed: dict[str, int] = field(default_factory=dict)  # the sizes that some of them are held to

    @property
    def free_axes(self) -> dict[str, dict[int, str]]:
        return {
            name: {axis: label for axis, label in axes.items() if label not in self.fixed}
            for name, axes in self.axes.items()
        }

    def fixed_to(self, sizes: dict[str, int]) -> RandomInputs:
        labels = list(dict.fromkeys(x for axes in self.axes.values() for x in axes.values()))
        if unknown := sorted(sizes.keys() - labels):
            raise UserError(
                f"--size names {unknown[0]}, but the axes that can vary are {', '.join(labels)}"
            )
        fixed = replace(self, fixed=sizes)
        if sizes and not fixed.accepted():
            asked = ", ".join(f"{label}={size}" for label, size in sizes.items())
            raise UserError(f"the model does not take inputs with {asked}")
        return fixed

    def without_audio_mask(self) -> RandomInputs:
        """An NPU cannot work out which frames it covers."""
        names = [
            name for name in self.shapes if name != "attention_mask" or "input_ids" in self.shapes
        ]
        shapes, axes = {k: self.shapes[k] for k in names}, {k: self.axes[k] for k in names}
        return RandomInputs(self.model, shapes, axes)

    def fitted(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Real data with these inputs, cut or padded to each fixed size but the batch's.

        Texts must be short enough already, since only their tokenizer knows how to cut them.
        """
        pad_id = getattr(self.model.config, "pad_token_id", None) or 0
        first, inputs = batch[next(iter(self.shapes))], {}
        for name, axes in self.axes.items():
            x = batch.get(name)
            if x is None:  # a mask, or token types
                along = max(self.axes[next(iter(self.shapes))])
                x = torch.full([len(first), first.shape[along]], int(name == "attention_mask"))
            for axis, label in axes.items():
                if axis and label in self.fixed:
                    missing = self.fixed[label] - x.shape[axis]
                    filler = pad_id if name.endswith("input_ids") else 0
                    x = nn.functional.pad(
                        x, [0, 0] * (x.dim() - 1 - axis) + [0, missing], value=filler
                    )
            inputs[name] = x
        return inputs

    def make(self, stretch: float = 1, seed: int = 0) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        inputs = {}
        for name, sizes in self.shapes.items():
            free = self.axes[name]
            shape = [2, *(int(n * stretch) if i in free else n for i, n in enumerate(sizes, 1))]
            shape = [self.fixed.get(free.get(i, ""), n) for i, n in enumerate(shape)]
            if name == "attention_mask":
                inputs[name] = torch.ones(shape, dtype=torch.int64)
                inputs[name][1:, 1:][:, -3:] = 0
            elif name.endswith("_ids"):
                config = self.model.config.get_text_config()
                words = 2 if name == "token_type_ids" else config.vocab_size
                inputs[name] = torch.randint(words, shape, generator=generator)
            else:
                inputs[name] = torch.randn(shape, generator=generator)
        return inputs

    def accepted(self, stretch: float = 1) -> bool:
        return Runner(self.model).accepts(self.make(stretch))


def find_inputs(model: Any) -> RandomInputs | None:
    """Finds input shapes and dynamic axes that the model accepts, or returns None."""
    for _, guess in itertools.islice(next(dummy_inputs.for_model(model)), _GUESSES):
        shapes = {k: list(v.shape[1:]) for k, v in guess.items() if isinstance(v, Tensor)}
        if not shapes.keys() <= _KNOWN:
            continue
        decoder = shapes.pop("decoder_input_ids", None)
        if "input_ids" in shapes:
            shapes |= dict.fromkeys(_other_text_inputs(model), shapes["input_ids"])
        axes = {name: {0: "batch"} for name in shapes}
        for name, sizes in shapes.items():
            if len(sizes) == 1:
                both = name == "input_values" and "input_ids" in shapes
                axes[name][1] = "samples" if both else "length"
        if decoder:
            shapes["decoder_input_ids"] = [decoder[0] - 3]  # so that nothing ties the two lengths
            axes["decoder_input_ids"] = {0: "batch", 1: "decoder_length"}
        if (found := RandomInputs(model, shapes, axes)).accepted():
            return _with_mask(_with_frames(found))
    return None


def _other_text_inputs(model: Any) -> list[str]:
    names = ["attention_mask"]
    if getattr(model.config, "type_vocab_size", 0) > 1:
        names.append("token_type_ids")
    return [name for name in names if name in dummy_inputs.argument_names(model.forward)]


def _with_frames(inputs: RandomInputs) -> RandomInputs:
    """Makes a spectrogram's time axis dynamic, if the model accepts another length there."""
    for name, axis in itertools.product(("input_values", "input_features"), (1, 2)):
        if len(inputs.shapes.get(name, ())) == 2:
            axes = inputs.axes | {name: {0: "batch", axis: "frames"}}
            if (freer := RandomInputs(inputs.model, inputs.shapes, axes)).accepted(_LONGER):
                return freer
    return inputs


def _with_mask(inputs: RandomInputs) -> RandomInputs:
    """Adds an attention mask for audio of variable length. Whisper's is fixed, and needs none."""
    takes_mask = "attention_mask" in dummy_inputs.argument_names(inputs.model.forward)
    for name in ("input_values", "input_features"):
        for axis, label in inputs.axes.get(name, {}).items():
            if axis and takes_mask and "attention_mask" not in inputs.shapes:
                shapes = inputs.shapes | {"attention_mask": [inputs.shapes[name][axis - 1]]}
                axes = inputs.axes | {"attention_mask": {0: "batch", 1: label}}
                if (masked := RandomInputs(inputs.model, shapes, axes)).accepted():
                    return masked
    return inputs
