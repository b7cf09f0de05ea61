import pytest
import torch
from torch import nn

from dyt.analysis.norms import find_norms
from dyt.post_training.fitting import Fit, LeastSquaresFit


@pytest.mark.parametrize("kind", [Fit, LeastSquaresFit])
def test_a_saturated_channel_does_not_run_away_when_it_leaves_saturation(kind):
    def fitted(x, original):
        fit = kind(find_norms(nn.Sequential(nn.LayerNorm(64)))[0], "tanh")
        fit.add(x, original, None)
        return fit.layer()

    # Tokens of many sizes ask for a sharp curve. Channel 0 then goes where that is nearly flat.
    original = torch.randn(2000, 64)
    x = original * torch.logspace(-1, 1, 2000)[:, None]
    x[:, 0] = (4 + 0.1 * original[:, 0]) / fitted(x, original).alpha.item()
    layer = fitted(x, original)
    assert layer.alpha * x[:, 0].min() > 2.5
    assert layer(torch.zeros(64)).abs().max() < 5 * 8  # A norm's outputs stay below 8.
