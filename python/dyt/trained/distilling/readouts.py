"""Takes the output of a DyT on an evened stream back to its norm's basis, for a loss to compare."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dyt.edits.evened import even_streams_in


class Readouts:
    """Each undoes the stream's rotation, and then has a gain and an offset for each channel.

    Those match the mean and the variance of the norm's output on the first batch, and then stay.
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
