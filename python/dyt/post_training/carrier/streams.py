"""Finds each residual stream in the traced graph, with the layers that write to it and read it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from torch import nn

from dyt.analysis.batches import Batch
from dyt.analysis.norms import Norm
from dyt.post_training.carrier.graph import Graph, Linear, Node, Slot, trace
from dyt.surgery.added_bias import takes_bias

_FEWEST_NEURONS = 64
_ELEMENTWISE = {
    *("gelu", "relu", "silu", "sigmoid", "tanh", "erf"),
    *("add", "mul", "pow", "square", "scale"),
}


class Unsuitable(ValueError):
    """The carrier method does not apply to this model."""


class Term(NamedTuple):
    """One summand of a stream."""

    node: Node
    factor: float = 1.0
    gains: Slot | None = None  # one for each channel, as in LayerScale
    is_swapped: bool = False


class Block(NamedTuple):
    """A feed-forward block whose neurons are activation(first(x)), times up(x) if it is gated."""

    first: Linear
    up: Linear | None
    norm: nn.Module

    @property
    def layers(self) -> list[Linear]:
        return [self.first, self.up] if self.up else [self.first]


@dataclass(eq=False)
class Writer:
    linear: Linear
    term: Term
    block: Block | None = None  # if it ends one that can spare some neurons


@dataclass(eq=False)
class Stage:
    """The stream at one depth: the layers that wrote since the last, and the norms that read."""

    writers: list[Writer]
    norms: list[Norm] = field(default_factory=list)
    is_kept: bool = False  # Its norms stay, and set the offset afresh.


@dataclass(eq=False)
class Stream:
    stages: list[Stage]  # The first one's writers are lookup tables.
    entrance: nn.Module | None  # If it starts otherwise: the block whose first input it is.
    # For each replaced norm but the last, each layer that reads it and the factor between them.
    readers: dict[Norm, list[tuple[Linear, float]]] = field(default_factory=dict)

    @property
    def norms(self) -> list[Norm]:
        return [norm for stage in self.stages for norm in stage.norms]

    @property
    def replaced(self) -> list[Norm]:
        return [norm for stage in self.stages if not stage.is_kept for norm in stage.norms]

    @property
    def width(self) -> int:
        return self.norms[0].normalized_shape[0]

    @property
    def is_centred(self) -> bool:
        return self.norms[0].kind == "layernorm"


def find_streams(
    model: nn.Module, batch: Batch, norms: Iterable[Norm], kept: Collection[Norm] = ()
) -> list[Stream]:
    """Raises Unsuitable, naming the operation, unless all the norms lie on pre-norm streams."""
    by_module = {norm.module: norm for norm in (*norms, *kept)}
    try:
        graph = trace(model, batch, by_module)
    except Exception as error:  # Such as a model that takes gradients in its forward pass.
        refuse(f"tracing it raised {type(error).__name__}: {error}")
    return _Finder(model, graph, by_module).streams(kept)


def refuse(reason: str) -> NoReturn:
    raise Unsuitable(
        f'method="carrier" cannot convert this model, which is unchanged: {reason}. '
        'method="curve" takes any model'
    )


class _Finder:
    def __init__(self, model: nn.Module, graph: Graph, norms: dict[nn.Module, Norm]) -> None:
        self._graph, self._norms = graph, norms
        self._names = {module: name or "the model" for name, module in model.named_modules()}
        self._stream_at: dict[Node, Stream] = {}
        self._sums: dict[Node, None] = {}  # every node whose value changes its basis

    def streams(self, kept: Collection[Norm]) -> list[Stream]:
        calls = [node.caller for node in self._graph.norms]
        for module, norm in self._norms.items():
            if calls.count(module) != 1:
                refuse(f"{norm.name} runs {calls.count(module)} times in a forward pass, not once")
            if norm.channels_first or len(norm.normalized_shape) != 1:
                refuse(f"{norm.name} does not normalise the last axis alone")
        for node in self._graph.norms:
            self._place(node)
        streams = list(dict.fromkeys(self._stream_at.values()))
        for stream in streams:
            first = stream.norms[0]
            if len(stream.stages) < 2:
                refuse(
                    f"{first.name} is no pre-norm, since no residual connection passes it on the "
                    "way to another norm; name it in `keep` to leave it as it is"
                )
            if len({(norm.kind, norm.eps) for norm in stream.norms}) > 1:
                refuse(f"the norms on the stream of {first.name} differ in their kind or eps")
            self._mark_kept(stream, kept)
        for node in self._sums:
            if node in self._graph.returned:
                refuse(f"it returns the residual stream, from {self._describe(node)}")
            for reader in node.readers:
                if reader.operation != "norm" and reader not in self._sums:
                    refuse(f"{self._describe(reader)} reads the residual stream, and is no norm")
        for node in self._graph.norms:
            if self._norms[node.caller] not in kept:
                self._find_readers(node)
        return streams

    def _mark_kept(self, stream: Stream, kept: Collection[Norm]) -> None:
        for stage in stream.stages:
            stage.is_kept = any(norm in kept for norm in stage.norms)
            if stage.is_kept and (stage is stream.stages[0] or len(stage.norms) > 1):
                refuse(f"{stage.norms[0].name} cannot stay: it is first, or shares its input")
            for writer in stage.writers:
                if writer.block and self._norms[writer.block.norm] in kept:
                    writer.block = None

    def _describe(self, node: Node) -> str:
        return f"`{node.operation}` in {self._names[node.caller]}"

    def _place(self, norm: Node) -> None:
        point = norm.inputs[0].node
        if point not in self._stream_at:
            sums: dict[Node, None] = {}
            terms = list(self._terms(Term(point, is_swapped=norm.inputs[0].is_swapped), sums))
            earlier = [term for term in terms if term.node in self._stream_at]
            if earlier:
                stream = self._stream_at[earlier[0].node]
                if earlier != [Term(self._last_point(stream))]:
                    refuse(f"{self._describe(point)} scales, transposes or forks the stream")
                stream.stages.append(Stage([self._writer(t) for t in terms if t not in earlier]))
            elif all(term.node.operation == "embedding" and not term.gains for term in terms):
                stream = Stream([Stage([Writer(self._own(t.node), t) for t in terms])], None)
            else:
                blocks = (m for m, given in self._graph.callers[norm.caller] if given is point)
                stream, sums = Stream([Stage([])], next(blocks, None)), {point: None}
            self._sums |= sums
            self._stream_at[point] = stream
        stream = self._stream_at[point]
        if point is not self._last_point(stream):
            refuse(f"{self._names[norm.caller]} reads an earlier state of the stream")
        if len(stream.stages) > 1 and not (stream.entrance or stream.stages[0].writers):
            refuse(f"no module takes the input of {stream.norms[0].name} as its first argument")
        stream.stages[-1].norms.append(self._norms[norm.caller])

    def _last_point(self, stream: Stream) -> Node:
        return [point for point, found in self._stream_at.items() if found is stream][-1]

    def _terms(self, term: Term, sums: dict[Node, None]) -> Iterator[Term]:
        node = term.node
        sums[node] = None
        is_sum = node.operation == "add" and len(node.inputs) == 2
        is_scale = node.operation == "scale" and not (isinstance(node.factor, Slot) and term.gains)
        if node in self._stream_at or not (is_sum or is_scale):
            yield term
            return
        if isinstance(node.factor, Slot):
            term = term._replace(gains=node.factor)
        else:
            term = term._replace(factor=term.factor * node.factor)
        for source, is_swapped in node.inputs:
            inner = term._replace(node=source, is_swapped=term.is_swapped != is_swapped)
            yield from self._terms(inner, sums)

    def _own(self, node: Node, needs_bias: bool = False) -> Linear:
        """The node's layer, which must serve nothing else."""
        linear = node.linear
        assert linear is not None
        if self._graph.uses[linear.weight] != 1:
            refuse(f"the weight of {self._describe(node)} is used more than once")
        if needs_bias and not _can_have_bias(linear):
            refuse(f"{self._describe(node)} has no bias, and cannot be given one")
        return linear

    def _writer(self, term: Term) -> Writer:
        if term.node.operation != "linear":
            refuse(f"{self._describe(term.node)} writes to the stream, and is no linear layer")
        linear, neurons = self._own(term.node, needs_bias=True), term.node.inputs[0].node
        block = _gated_block(neurons) or _plain_block(neurons)
        has_room = block and len(block.first.matrix) == linear.matrix.shape[1] >= _FEWEST_NEURONS
        return Writer(linear, term, block if has_room else None)

    def _find_readers(self, node: Node) -> None:
        norm, stream = self._norms[node.caller], self._stream_at[node.inputs[0].node]
        if norm is stream.norms[-1]:  # An added layer takes its output back to the old basis.
            return
        stream.readers[norm] = []
        for reader, factor in _scaled_readers(node, 1.0, self._graph.returned):
            if reader is None or reader.operation != "linear":
                name = self._describe(reader) if reader else "the caller"
                refuse(f"{name} reads the output of {norm.name}, and is no linear layer")
            stream.readers[norm].append((self._own(reader, norm.bias is not None), factor))


def _scaled_readers(
    node: Node, factor: float, returned: set[Node]
) -> Iterator[tuple[Node | None, float]]:
    """None stands for the model's caller."""
    if node in returned:
        yield None, factor
    for reader in node.readers:
        if reader.operation == "scale" and not isinstance(reader.factor, Slot):
            yield from _scaled_readers(reader, factor * reader.factor, returned)
        else:
            yield reader, factor


def _can_have_bias(linear: Linear) -> bool:
    return linear.bias is not None or takes_bias(linear.weight.module)


def _plain_block(neurons: Node) -> Block | None:
    """The activation may be written out, as GPT-2's is."""
    steps, sources = {neurons}, [neurons]
    while inner := [node for node in sources if node.operation in _ELEMENTWISE]:
        sources = [node for node in sources if node not in inner]
        sources += [value.node for node in inner for value in node.inputs]
        steps.update(sources)
    first = sources[0]
    if set(sources) != {first} or first is neurons or not (first.linear and first.inputs):
        return None
    is_private = all(steps.issuperset(node.readers) for node in steps - {neurons})
    norm = first.inputs[0].node
    if norm.operation == "norm" and is_private and len(neurons.readers) == 1:
        return Block(first.linear, None, norm.caller) if _can_have_bias(first.linear) else None
    return None


def _gated_block(neurons: Node) -> Block | None:
    factors = [value.node for value in neurons.inputs]
    if neurons.operation != "mul" or len(factors) != 2:
        return None
    for activation, up in (factors, factors[::-1]):
        if activation.operation in ("silu", "gelu"):
            gate = activation.inputs[0].node
            if gate.linear and up.linear and gate.inputs and gate.inputs == up.inputs:
                norm = gate.inputs[0].node
                is_private = all(len(n.readers) == 1 for n in (gate, activation, up, neurons))
                has_biases = _can_have_bias(gate.linear) and _can_have_bias(up.linear)
                if norm.operation == "norm" and is_private and has_biases:
                    return Block(gate.linear, up.linear, norm.caller)
    return None
