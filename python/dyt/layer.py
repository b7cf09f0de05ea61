"""The DyT module."""

import functools
import math
import numbers
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from dyt.common.hooks import EDIT_HOOKS, LIBRARY_HOOKS
from dyt.common.torch_internals import BUFFERS, PARAMETERS, has_no_call_hook, metadata_of
from dyt.ops.alpha_steps import limit_steps
from dyt.ops.checks import checked_squash
from dyt.ops.dispatch import apply

# LayerNorm's eps is at most this in the models that we know of, and no recipe's alpha is.
_LOOKS_LIKE_EPS = 1e-3
_Arguments = ParamSpec("_Arguments")


def _refusing_a_norms_arguments(init: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Reject an eps or a flag passed by position, which would be taken for alpha."""

    @functools.wraps(init)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        second: Any
        for second in args[2:3]:
            if isinstance(second, bool) or 0 <= second <= _LOOKS_LIKE_EPS:
                raise ValueError(
                    f"DyT's second argument is init_alpha, usually 0.5, but is {second!r}, which "
                    "looks like another class's eps or flag. Leave it out or pass it by name; "
                    "for such an alpha, write init_alpha=..."
                )
        init(*args, **kwargs)

    return checked


class _Eps(float):
    """A number for which `!=` always holds.

    In eval mode nn.TransformerEncoderLayer runs a fused LayerNorm in the place of its two norms,
    whatever their class, unless `norm1.eps != norm2.eps`.
    """

    def __ne__(self, other: object) -> bool:
        return True


def _as_shape(normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes: Any = normalized_shape
    try:
        shape = tuple(
            map(operator.index, [sizes] if isinstance(sizes, numbers.Integral) else sizes)
        )
    except TypeError:
        raise TypeError(
            f"normalized_shape must be an int or a sequence of ints, but is {sizes!r}"
        ) from None
    if not shape or min(shape) < 0:
        raise ValueError(f"normalized_shape needs an axis and no negative size, but is {sizes!r}")
    return shape


def _one_like(alpha: Tensor) -> Tensor:
    return torch.ones((), dtype=alpha.dtype, device=alpha.device)


def in_format(x: Tensor, memory_format: str) -> Tensor:
    if memory_format == "channels_last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.contiguous()


def _is_in_strict_load() -> bool:
    """`load_state_dict` tells every module that it is strict, so its own argument is read."""
    code = nn.Module.load_state_dict.__code__
    return any(f.f_code is code and f.f_locals["strict"] for f, _ in traceback.walk_stack(None))


class DyT(nn.Module):
    """Dynamic Tanh, `y = weight * tanh(alpha * x) + bias`, in the place of a LayerNorm or RMSNorm.

    The state dict holds `alpha`, `weight`, `bias`, and `shift` or the buffer `gain` if there is
    one. A scalar alpha has the shape (1,). A state dict with a 0-dim alpha, or with `gamma` and
    `beta`, loads too. A whole state dict with no `gain` sets it to 1.

    The output has the input's dtype. If the attribute `narrows_dtype` is set, as it is in the place
    of T5's norm, a layer with 16-bit parameters returns their dtype.

    Args:
        normalized_shape: The axes that `weight` and `bias` cover, as for `nn.LayerNorm`.
        init_alpha: The starting value of the learned scalar `alpha`.
        elementwise_affine: Whether there is a `weight`, and a `bias`.
        bias: Whether there is a `bias` beside the `weight`.
        channels_first: Whether those axes follow the batch axis, as in (N, C, H, W).
        squash: The function in tanh's place: "tanh", "erf", "hardtanh", "sigmoid" or "isru".
            "derf" is another name for "erf".
        init_shift: A number adds the learned scalar `shift`, which starts there, and the layer is
            `weight * squash(alpha * x + shift) + bias`. With None only "erf" has one, from 0.
        per_channel: Whether `alpha`, and `shift` if there is one, have the shape of `weight`.
        eps: Ignored, so that the class can be passed wherever a norm's class is.
        device: Where the parameters are made.
        dtype: Their dtype.

    Attributes:
        alpha_step: The largest share of itself by which an optimizer's step moves alpha, or None
            for no limit. The recipe "auto" sets it.
        memory_format: With `channels_first`, "channels_last" or "contiguous" for an output in that
            format, or None for the input's. In a norm's place it is the one that the norm gave.

    Raises:
        TypeError: `normalized_shape` is not an int or a sequence of ints.
        ValueError: A starting value is not finite, or the squash is unknown. Also if the second
            positional argument is a bool or from 0 to 0.001, as in `nn.LayerNorm(768, 1e-5)`; the
            keyword `init_alpha` takes such values.

    Examples:
        >>> import torch, dyt
        >>> layer = dyt.DyT(4)  # wherever nn.LayerNorm(4) stood
        >>> x = torch.randn(2, 4)
        >>> torch.allclose(layer(x), torch.tanh(0.5 * x))
        True
        >>> list(dyt.DyT(4, init_shift=1.0).state_dict())
        ['alpha', 'weight', 'bias', 'shift']
    """

    alpha: nn.Parameter
    weight: nn.Parameter | None
    bias: nn.Parameter | None
    shift: nn.Parameter | None
    gain: Tensor | None

    @_refusing_a_norms_arguments
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        init_alpha: float = 0.5,
        *,
        elementwise_affine: bool = True,
        bias: bool = True,
        channels_first: bool = False,
        squash: str = "tanh",
        init_shift: float | None = None,
        per_channel: bool = False,
        eps: float | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        LIBRARY_HOOKS.install()
        squash = checked_squash(squash)
        for name, value in (("init_alpha", init_alpha), ("init_shift", init_shift or 0)):
            if not math.isfinite(value):
                raise ValueError(f"{name} must be finite, but is {value}")
        self.normalized_shape = _as_shape(normalized_shape)
        self.init_alpha = float(init_alpha)
        self.init_weight = 1.0
        self.init_shift = None if init_shift is None else float(init_shift)
        self.alpha_step: float | None = None
        self.elementwise_affine = elementwise_affine
        self.channels_first = bool(channels_first)
        self.squash = squash
        self.per_channel = bool(per_channel)
        self.narrows_dtype = False
        self.memory_format: str | None = None
        self.eps = eps
        inner_shape = self.normalized_shape if per_channel else (1,)
        for name, shape, present in (
            ("alpha", inner_shape, True),
            ("weight", self.normalized_shape, elementwise_affine),
            ("bias", self.normalized_shape, elementwise_affine and bias),
            ("shift", inner_shape, init_shift is not None or squash == "erf"),
        ):
            values = torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if present else None)
        self.register_buffer("gain", None)
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "eps":  # Parent modules may read it, and expect LayerNorm's default.
            value = _Eps(1e-5 if value is None else value)
        elif name == "alpha_step":
            limit_steps(self, value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "eps": float(self.__dict__["eps"])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        EDIT_HOOKS.install()  # In older pickles an edit's mark is a plain True.
        # Older pickles lack these.
        older = {"init_shift": None, "narrows_dtype": False, "memory_format": None}
        super().__setstate__(older | {"per_channel": False} | state)
        self.eps, self.alpha_step = state["eps"], state.get("alpha_step")

    def start_at(self, alpha: float, weight: float = 1.0) -> None:
        """Set the starting values, and reset the layer to them.

        Args:
            alpha: The starting value of `alpha`.
            weight: The starting value of `weight`. A layer without one keeps any value but 1 as
                the constant `gain`, a buffer.
        """
        self.init_alpha, self.init_weight = float(alpha), float(weight)
        has_gain = self.weight is None and weight != 1
        self.gain = _one_like(self.alpha) if has_gain else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set alpha to `init_alpha`, weight to `init_weight`, shift to `init_shift`, bias to 0."""
        for parameter, value in (
            (self.alpha, self.init_alpha),
            (self.weight, self.init_weight),
            (self.gain, self.init_weight),
            (self.bias, 0.0),
            (self.shift, self.init_shift or 0.0),
        ):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # nn.Module's own way to `forward` would be a third of the time for one token.
        if len(args) == 1 and not (kwargs or is_dynamo_compiling()) and has_no_call_hook(self):
            return self.forward(args[0])
        return super().__call__(*args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        # Reading a module's attributes costs as much as a small call's arithmetic.
        state = self.__dict__
        form = (state["normalized_shape"], state["channels_first"], state["squash"])
        if state["memory_format"] is not None:
            x = in_format(x, state["memory_format"])
        # Parametrisations, pruning and FSDP move parameters out of the dictionary, and tracers
        # watch the attributes.
        own = state[PARAMETERS] if type(x) is Tensor else {}
        try:
            alpha, weight, bias, shift = own["alpha"], own["weight"], own["bias"], own["shift"]
        except KeyError:
            alpha, weight, bias, shift = self.alpha, self.weight, self.bias, self.shift
        y = apply(x, alpha, weight, bias, shift, form)
        if state[BUFFERS].get("gain") is not None:
            y = y * cast(Tensor, self.gain)
        if state["narrows_dtype"] and self.alpha.dtype.itemsize == 2:
            y = y.to(self.alpha.dtype)
        return y

    def extra_repr(self) -> str:
        options = [
            ("elementwise_affine=False", self.weight is None),
            ("bias=False", self.weight is not None and self.bias is None),
            (f"gain={self.init_weight:g}", self.gain is not None),
            ("channels_first=True", self.channels_first),
            (f"squash={self.squash!r}", self.squash != "tanh"),
            (f"init_shift={self.init_shift}", self.init_shift is not None),
            ("per_channel=True", self.per_channel),
        ]
        chosen = [text for text, unusual in options if unusual]
        return ", ".join([str(self.normalized_shape), f"init_alpha={self.init_alpha:g}", *chosen])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DyT":
        # After to_empty no model's own initialiser knows of alpha, which would stay garbage.
        was_meta = self.alpha.is_meta
        super()._apply(fn, recurse)
        if was_meta and not self.alpha.is_meta:
            self.reset_parameters()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # As a key, the squash would keep the state dict out of other DyT code.
        metadata_of(destination).get(prefix[:-1], {})["squash"] = self.squash

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        metadata, *_, errors = args
        if metadata.get("squash", self.squash) != self.squash:
            errors.append(
                f"{prefix}alpha was saved for squash={metadata['squash']!r}, but this DyT has "
                f"{self.squash!r}; convert the model with that squash"
            )
            return
        # Other DyT code has a 0-dim alpha, or says gamma and beta. torch passes us a copy.
        for theirs, ours in (("gamma", "weight"), ("beta", "bias")):
            if prefix + theirs in state_dict and prefix + ours not in state_dict:
                state_dict[prefix + ours] = state_dict.pop(prefix + theirs)
        for key in (prefix + "alpha", prefix + "shift"):
            if isinstance(state_dict.get(key), Tensor) and state_dict[key].dim() == 0:
                state_dict[key] = state_dict[key].reshape(1)
        if isinstance(state_dict.get(prefix + "alpha"), Tensor):
            self._add_stored_parameters(state_dict, prefix, metadata)
            if self.weight is None:
                self._match_gain(state_dict, prefix, metadata)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _add_stored_parameters(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any
    ) -> None:
        """`calibrate` gives each layer a weight and a bias, also where `convert` gives none."""
        shapes = dict.fromkeys(("weight", "bias"), self.normalized_shape)
        if "squash" in metadata:  # Otherwise a shift is a sign of erf.
            shapes["shift"] = tuple(self.alpha.shape)
        for name, shape in shapes.items():
            stored = state_dict.get(prefix + name)
            if getattr(self, name) is None and getattr(stored, "shape", None) == shape:
                setattr(
                    self, name, nn.Parameter(self.alpha.new_zeros(shape), self.alpha.requires_grad)
                )
                if name == "weight":
                    self.elementwise_affine, self.gain = True, None
                elif name == "shift":
                    self.init_shift = 0.0

    def _match_gain(self, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
        """No `gain` means a gain of 1, unless the parameters are loaded alone, as from an EMA."""
        stored = state_dict.get(prefix + "gain")
        if stored is None and self.gain is not None:
            if "version" in metadata or _is_in_strict_load():
                state_dict[prefix + "gain"] = _one_like(state_dict[prefix + "alpha"])
        elif self.gain is None and isinstance(stored, Tensor) and stored.numel() == 1:
            self.gain = _one_like(self.alpha)
            self.init_weight = 1.0 if stored.is_meta else float(stored)
