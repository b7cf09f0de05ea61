"""Keeps the best weights that a training run has reached."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

_PREFIX = "best."


class BestWeights:
    """Starts with the model's present weights. `judge` gives its error on each of some batches."""

    def __init__(
        self, dtypes: dict[nn.Parameter, torch.dtype], judge: Callable[[], Tensor]
    ) -> None:
        self._dtypes, self._judge = dtypes, judge
        self.steps = 0  # that the best weights were trained for
        self._weights, self._errors = self._rounded(), judge()

    def _rounded(self) -> list[Tensor]:
        return [p.detach().to("cpu", dtype, copy=True) for p, dtype in self._dtypes.items()]

    def consider(self, steps: int) -> None:
        """Judges the present weights as they would be handed back: rounded to their own dtype."""
        exact = {p: p.data for p in self._dtypes}
        try:
            for parameter, dtype in self._dtypes.items():
                parameter.data = parameter.data.to(dtype).to(parameter.dtype)
            errors = self._judge()
        finally:
            for parameter, values in exact.items():
                parameter.data = values
        if _rank(errors) <= _rank(self._errors):
            self._weights, self._errors, self.steps = self._rounded(), errors, steps

    @torch.no_grad()
    def restore(self) -> None:
        for parameter, values in zip(self._dtypes, self._weights, strict=True):
            parameter.copy_(values)

    def state(self) -> dict[str, Tensor]:
        """Empty while the start is best, since a resumed run has that already."""
        named = {str(i): values for i, values in enumerate(self._weights)}
        named |= {"errors": self._errors, "steps": torch.tensor(self.steps)}
        return {_PREFIX + name: value for name, value in named.items()} if self.steps else {}

    def load(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes its own entries, and returns the others."""
        if _PREFIX + "steps" in state:
            self._weights = [state[f"{_PREFIX}{i}"] for i in range(len(self._weights))]
            self._errors, self.steps = state[_PREFIX + "errors"], int(state[_PREFIX + "steps"])
        return {name: value for name, value in state.items() if not name.startswith(_PREFIX)}


def _rank(errors: Tensor) -> tuple[int, float]:
    """A batch with a NaN in it must not hide what the others say."""
    finite = errors.isfinite()
    return int((~finite).sum()), float(errors[finite].sum())
