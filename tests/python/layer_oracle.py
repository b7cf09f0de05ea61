"""The layer in float64 torch operations, and checks of dyt against it."""

import torch

import dyt

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SQUASHES = {
    "tanh": torch.tanh,
    "erf": torch.erf,
    "hardtanh": lambda u: torch.where(u.abs() < 1, u, u.sign()),
    "sigmoid": lambda u: 0.5 + 0.5 * torch.tanh(u / 2),
    "isru": lambda u: torch.sin(torch.atan(u)),
}


def random_layer(*args, **options):
    layer = dyt.DyT(*args, **options)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            parameter.copy_(torch.randn_like(parameter) if name != "alpha" else torch.tensor(0.625))
        if layer.per_channel:
            layer.alpha.uniform_(0.2, 0.8)
    return layer


def exact(layer, x, parameters=None):
    p = parameters or {name: value.double() for name, value in layer.named_parameters()}
    x = x.double()
    count = len(layer.normalized_shape)
    axes = (tuple(range(1, 1 + count)), tuple(range(-count, 0)))
    if layer.channels_first:
        x = x.movedim(*axes)
    y = SQUASHES[layer.squash](p["alpha"] * x + p.get("shift", 0))
    y = p.get("weight", 1) * y + p.get("bias", 0)
    return y.movedim(*axes[::-1]) if layer.channels_first else y


def assert_near(actual, expected, scale=1.0):
    """One rounding to the result's dtype, plus the arithmetic's error on terms of size `scale`."""
    error = 1e-14 if actual.dtype == torch.float64 else 2e-6
    rtol = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(
        actual.double(),
        expected,
        rtol=rtol,
        atol=error * float(scale) + 1e-7 * (actual.dtype == torch.float16),
    )


def assert_matches(layer, x, dy=None, call=None):
    """The output and every gradient of `call`, or of the layer, agree with float64."""
    x = x.detach().requires_grad_()
    dy = torch.randn_like(x) if dy is None else dy
    own = dict(layer.named_parameters())
    wide = {name: value.detach().double().requires_grad_() for name, value in own.items()}
    wide_x = x.detach().double().requires_grad_()

    y, right = (layer if call is None else call)(x), exact(layer, wide_x, wide)
    assert (y.dtype, y.shape) == (x.dtype, x.shape)
    assert_near(y, right, scale=160 if x.dtype == torch.bfloat16 else 4)

    dy_before = dy.clone()
    found = torch.autograd.grad(y, [x, *own.values()], dy)
    wanted = torch.autograd.grad(right, [wide_x, *wide.values()], dy.double())
    assert torch.equal(dy, dy_before)
    assert_near(found[0], wanted[0], scale=8)
    terms = (dy.double().abs() * (1 + wide_x.detach().abs())).sum()
    for parameter, gradient, expected in zip(own.values(), found[1:], wanted[1:], strict=True):
        assert gradient.dtype == parameter.dtype
        assert_near(gradient, expected, scale=terms / max(1, parameter.numel()))
