"""What distillation minimises: the error at every replaced norm and at the output, and outliers."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.dtypes import HALF_DTYPES, fast_dtype
from dyt.common.modes import overriding
from dyt.edits.carried import layouts_in
from dyt.edits.evened import even_streams_in
from dyt.layer import DyT
from dyt.model.batches import Batch, device_of, token_rows
from dyt.model.runner import Runner
from dyt.tasks.losses import unexplained_variance
from dyt.tasks.task import Task
from dyt.trained.fast_products import fast_products

Loss = Callable[[Any, Any], Tensor]

_SHORTLIST = 2048
_LAYER_WEIGHT = 10
# A token's largest value may be this many times the median token's, at no cost.
_ALLOWED_PEAK = 2.0
_PEAK_WEIGHT = 0.02
_PEAK_TOKENS = 4  # the worst, of each layer's output


def paired_layers(student: nn.Module, teacher: nn.Module) -> dict[DyT, nn.Module]:
    """Each DyT of the student, and the teacher's module of the same name."""
    modules = dict(teacher.named_modules(remove_duplicate=False))
    return {
        layer: modules[name]
        for name, layer in student.named_modules()
        if isinstance(layer, DyT) and name in modules
    }


def vocabulary_head(model: nn.Module) -> nn.Linear | None:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return head if type(head) is nn.Linear else None


class Objective:
    def __init__(self, student: nn.Module, task: Task, loss: Loss | None) -> None:
        teacher, self._readouts = task.model, _Readouts(student)
        self._student, self._loss, self._task = student, loss, task
        # Such a model's DyTs work in another basis than the norms, and need every bit.
        self._is_carried = bool(layouts_in(student))
        self._pairs = {} if self._is_carried else paired_layers(student, teacher)
        self._teacher = Runner(teacher, {norm: layer for layer, norm in self._pairs.items()})
        heads = [head for model in (student, teacher) if (head := vocabulary_head(model))]
        # Matching an encoder's layers brings even its output closer than matching the output does.
        self.leans_on_layers = bool(self._pairs) and loss is None and not heads
        self._heads = heads if loss is None and len(heads) == 2 else []
        self._counts = torch.full([heads[0].out_features if heads else 0], 0.1)
        self._random = torch.Generator().manual_seed(0)

    def products(self) -> contextlib.AbstractContextManager[object]:
        """For both passes. Other models have fast products from autocast."""
        return fast_products(self._student) if self._is_carried else contextlib.nullcontext()

    def loss(self, batch: Batch) -> Tensor:
        output, layers = self.errors(batch)
        return output + (_LAYER_WEIGHT if self.leans_on_layers else 1) * layers

    def errors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """That of the output, and the mean of the layers'."""
        dtype = torch.float32 if self._is_carried else fast_dtype(device_of(self._student))
        if self._heads and "input_ids" in batch and len(self._counts) > 2 * _SHORTLIST:
            try:
                with self._shortlisted(batch["input_ids"]):
                    return self._evaluate(batch, dtype)
            except (RuntimeError, IndexError):  # The model counts on its vocabulary's size.
                self._heads = []
        return self._evaluate(batch, dtype)

    def exact_error(self, batch: Batch) -> Tensor:
        """That of the output, over the whole vocabulary and with no 16-bit products."""
        return self._evaluate(batch, torch.float32)[0]

    def _evaluate(self, batch: Batch, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        batch = {key: value for key, value in batch.items() if self._loss or key != "labels"}
        device, lowered = device_of(self._student), dtype != torch.float32
        with (
            _recording([*self._pairs, *self._pairs.values()]) as outputs,
            torch.autocast(device.type, dtype) if lowered else contextlib.nullcontext(),
        ):
            with torch.no_grad():
                theirs = self._teacher.run(batch)
            ours = Runner(self._student).run({key: _widened(x) for key, x in batch.items()})

        # The output alone says too little: each token at each depth is a lesson of its own.
        errors, real = [], self._teacher.real_tokens(batch)
        for layer, norm in self._pairs.items():
            for count, pair in enumerate(zip(outputs[layer], outputs[norm], strict=False)):
                y, wanted = (
                    token_rows(t, layer.normalized_shape, layer.channels_first) for t in pair
                )
                if y.shape == wanted.shape and y.numel():
                    flags = real((norm, count), tuple(y.shape[:-1]))
                    if flags is None or flags.any():
                        y = self._readouts.as_original(layer, y, wanted, flags, dtype)
                        errors.append(unexplained_variance(y, wanted, flags))
        total = self._loss(ours, theirs) if self._loss else self._task.loss(ours, theirs, batch)
        return total, torch.stack(errors).mean() if errors else torch.zeros(())

    def _shortlisted(self, ids: Tensor) -> contextlib.AbstractContextManager[None]:
        """Both heads score only the batch's own tokens and a draw of others, by their frequency.

        A small model's head is a third of its cost, and the divergence within a changing
        shortlist is still zero only where the two models agree.
        """
        ids = ids.cpu().flatten().long().clamp(0, len(self._counts) - 1)
        self._counts.index_add_(0, ids, torch.ones(len(ids)))
        noise = torch.empty_like(self._counts).exponential_(generator=self._random)
        words = torch.cat([(self._counts / noise).topk(_SHORTLIST).indices, ids]).unique()
        # Matrix kernels are compiled for each shape, so the sizes are kept few.
        words = torch.cat([words, words[: -len(words) % 256]])

        def score(head: nn.Linear, x: Tensor) -> Tensor:
            rows = words.to(x.device)
            bias = None if head.bias is None else head.bias[rows]
            return nn.functional.linear(x, head.weight[rows], bias)

        return overriding("forward", {head: functools.partial(score, head) for head in self._heads})


def _widened(x: Any) -> Any:
    """The student trains in float32, and so must its inputs be."""
    if type(x) in (list, tuple):
        return type(x)(map(_widened, x))
    return x.float() if isinstance(x, Tensor) and x.dtype in HALF_DTYPES else x


@contextlib.contextmanager
def _recording(modules: list[nn.Module]) -> Iterator[dict[nn.Module, list[Tensor]]]:
    outputs: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def record(module: nn.Module, _: Any, output: Tensor) -> Tensor:
        outputs[module].append(output)
        return output.clone()  # What follows may work in place.

    with contextlib.ExitStack() as hooks:
        for module in dict.fromkeys(modules):
            hooks.enter_context(module.register_forward_hook(record))
        yield outputs


class _Readouts:
    """Take the output of a DyT on an evened stream back to its norm's basis, for the loss.

    Each undoes the stream's rotation, and then has a gain and an offset for each channel. Those
    match the mean and the variance of the norm's output on the first batch, and then stay.
    """

    def __init__(self, student: nn.Module) -> None:
        self._inverses: dict[nn.Module, Tensor | None] = {}
        self._affines: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        for stream in even_streams_in(student):
            inverse = None
            if stream.rotation:
                weight = stream.rotation.weight.detach()
                inverse = torch.linalg.pinv(weight.cpu().float(), rtol=1e-5).to(weight.device)
            # The last DyT's output is in the original's basis already.
            self._inverses |= dict.fromkeys(stream.layers[:-1], inverse)

    def as_original(
        self, layer: nn.Module, y: Tensor, wanted: Tensor, real: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if layer not in self._inverses:
            return y
        if (inverse := self._inverses[layer]) is not None:
            y = nn.functional.linear(y.to(dtype), inverse.to(dtype))
        if layer not in self._affines:
            kept = slice(None) if real is None else real.flatten().to(y.device)
            rows = (x.detach().to(y.device, torch.float32).flatten(0, -2) for x in (y, wanted))
            ours, theirs = (x[kept] for x in rows)
            (our_size, our_mean), (size, mean) = (
                torch.std_mean(x, dim=0, correction=0) for x in (ours, theirs)
            )
            sign = ((ours - our_mean) * theirs).sum(dim=0).sign()
            gain = (sign * size / our_size).nan_to_num(0, 0, 0)
            self._affines[layer] = gain, mean - gain * our_mean
        gain, offset = self._affines[layer]
        return torch.addcmul(offset, y, gain)


@contextlib.contextmanager
def penalising(model: nn.Module) -> Iterator[Callable[[], Tensor]]:
    """Yields a penalty on the peaks in the outputs of the linear layers that have run inside it.

    A few huge activations would leave all the others a code or two of int8.
    """
    terms = [torch.zeros(())]

    def add(_: nn.Module, __: Any, output: Tensor) -> None:
        rows = output.reshape(-1, output.shape[-1])
        if len(rows) > 2 * _PEAK_TOKENS:
            with torch.no_grad():
                peaks = torch.maximum(rows.amax(dim=1), -rows.amin(dim=1)).float()
                allowed = _ALLOWED_PEAK * peaks.median() + 1e-12
            worst = rows[peaks.topk(_PEAK_TOKENS).indices].float().abs()
            terms.append((worst / allowed).clamp(min=1).log().square().sum(dim=1).mean())

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(add))
        yield lambda: _PEAK_WEIGHT * sum(terms[1:], terms[0])
