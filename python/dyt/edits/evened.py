"""What a model holds once its residual streams have a basis in which all channels are of one size.

A pre-norm stream is rotated by a linear layer at its entrance, and rotated back by one after its
last DyT. A post-norm stream only has its channels scaled, which its own layers absorb.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from dyt.edits.carried import EXIT, leave, owner_of
from dyt.edits.carrier_guard import INTERMEDIATES, wants_hidden_states
from dyt.edits.edit import Edit, Named, Rename, are_names, each_renamed, has_stream
from dyt.edits.entrance import with_first_argument

ENTRANCE = "dyt_entrance"
_STREAM = "_dyt_even_stream"


@dataclass(eq=False)
class EvenStream:
    layers: list[nn.Module]  # its DyTs, in order of execution
    entrance: nn.Module | None  # whose input is rotated; none for a post-norm stream

    @property
    def rotation(self) -> Any:
        """The linear layer at the entrance, or None."""
        return getattr(self.layers[0], ENTRANCE, None)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def rotated(x: Tensor) -> Any:
            if module is self.layers[0]:  # Only a write to x reaches the residual connection too.
                return x.copy_(self.rotation(x.clone()))
            return self.rotation(x).to(x.dtype)

        return with_first_argument(rotated, args, kwargs)


def attach(model: nn.Module, norms: list[str], entrance: str | None) -> EvenStream:
    """Adds a stream's layers and hooks, with no values yet. The DyTs must be in place."""
    layers = list(map(model.get_submodule, norms))
    stream = EvenStream(layers, None if entrance is None else model.get_submodule(entrance))
    vars(layers[0])[_STREAM] = stream
    if stream.entrance is not None:
        like = layers[0].get_parameter("weight")
        options: Any = {"device": like.device, "dtype": like.dtype}
        for layer, name in ((layers[0], ENTRANCE), (layers[-1], EXIT)):
            linear = nn.utils.skip_init(nn.Linear, len(like), len(like), name == EXIT, **options)
            layer.add_module(name, linear.train(layer.training))
        stream.entrance.register_forward_pre_hook(stream.enter, with_kwargs=True)
        layers[-1].register_forward_hook(leave, prepend=True)
    owner = model.get_submodule(owner_of(model, norms))
    owner.register_forward_pre_hook(_check_arguments, with_kwargs=True)
    for module in owner.modules():
        for name in (name for name in INTERMEDIATES if hasattr(module, name)):
            vars(module)[name] = _refuse_states
    return stream


def even_streams_in(model: nn.Module) -> list[EvenStream]:
    return [vars(module)[_STREAM] for module in model.modules() if _STREAM in vars(module)]


def _check_arguments(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if wants_hidden_states(model, kwargs):
        _refuse_states()


def _refuse_states(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "this model was converted with --int8, so the states between its blocks are not in the "
        "original's basis. To read them, convert the original with --method curve"
    )


class EvenStreams(Edit):
    FIELD = "evened"
    FORM: ClassVar[Any] = [{"norms": are_names, "entrance": str | None}]

    @staticmethod
    def describe(modules: Named) -> Any:
        names: dict[nn.Module | None, str] = {module: name for name, module in reversed(modules)}
        return [
            {"norms": list(map(names.get, each.layers)), "entrance": names.get(each.entrance)}
            for each in even_streams_in(modules[0][1])
        ]

    def fault(self) -> str | None:
        """Only a null `entrance` means a post-norm stream, and not an absent one."""
        return super().fault() or next(
            (
                f"evened[{i}].entrance is absent"
                for i, x in enumerate(self.value)
                if "entrance" not in x
            ),
            None,
        )

    def renamed(self, rename: Rename) -> Any:
        return [
            {"norms": each_renamed(entry["norms"], rename), "entrance": entrance}
            for entry in self.value
            for entrance in [entry["entrance"] and rename(entry["entrance"])]
            if has_stream(entry["norms"], rename)
        ]

    def apply(self, model: nn.Module, originals: Mapping[str, nn.Module]) -> None:
        for entry in self.value:
            attach(model, entry["norms"], entry["entrance"])
