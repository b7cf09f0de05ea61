"""Finds each norm's role, such as "attention" or "final", from the graph's residual connections."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from torch import nn

from dyt.analysis.graph import Flow, Node

OFF_STREAM = ("branch_output", "inner", "query_key")  # whose input may rightly start near 0
_SUMS = ("add", "merge")
_LINEAR = ("linear", "convolution")
_ATTENDS = ("attention", "product")
_WORK = (*_LINEAR, *_ATTENDS, "norm", "mixing")


def _walk(
    start: Node, step: Callable[[Node], Iterable[Node]], through: Callable[[Node], bool]
) -> set[Node]:
    """The nodes reached from `start`, going on only from those that `through` accepts."""
    found: set[Node] = set()
    pending = [start]
    while pending:
        for node in step(pending.pop()):
            if node not in found:
                found.add(node)
                if through(node):
                    pending.append(node)
    return found


def _after(start: Node, through: Callable[[Node], bool]) -> set[Node]:
    return _walk(start, lambda node: node.readers, through)


def _before(start: Node, through: Callable[[Node], bool]) -> set[Node]:
    return _walk(start, lambda node: node.inputs, through)


def _has(nodes: Iterable[Node], *kinds: str) -> bool:
    return any(node.kind in kinds for node in nodes)


@dataclass
class _Residual:
    """A residual block: `total = skip + branch(skip)`."""

    total: Node
    skip: Node
    branch: set[Node]


def _between(skip: Node, end: Node) -> set[Node]:
    # Nothing older than the skip can be in the branch, which keeps each search inside its block.
    recent = {end} | _before(end, lambda node: node.index > skip.index)
    return _after(skip, recent.__contains__) & recent


def _as_residual(total: Node) -> _Residual | None:
    if total.kind != "add" or len(total.inputs) != 2:
        return None
    skip, end = sorted(total.inputs, key=lambda node: node.index)
    if end.kind == "merge" and skip in end.inputs and _has(end.inputs, "norm"):
        return None  # norm(x) * scale + shift, where both come from one modulation
    if _has(branch := _between(skip, end), *_WORK):
        return _Residual(total, skip, branch)
    # The shortcut may be a projection, a gate or a mix of several streams.
    for shortcut, other in (total.inputs, reversed(total.inputs)):
        if shortcut.kind in (*_LINEAR, "product", "merge", "mixing"):
            for start in sorted(shortcut.inputs, key=lambda node: node.index):
                branch = _between(start, other)
                if _has(start.readers, "norm") and _has(branch, "norm") and _has(branch, *_LINEAR):
                    return _Residual(total, start, branch)
                if start.kind == "norm" and start.inputs and _has(branch, "attention"):
                    return _Residual(total, start.inputs[0], {start, *branch})
    return None


def _mark_attention(nodes: list[Node]) -> None:
    """Relabels as "attention" each softmax of a product of two activations, unlike a router's."""
    for softmax in (node for node in nodes if node.kind == "softmax"):
        # Talking heads put a linear layer between the two.
        passed = (*_SUMS, "activation", *(("linear",) if softmax.rank >= 4 else ()))
        near = _before(softmax, lambda node: node.kind in passed)  # noqa: B023
        if _has(near, "product"):
            softmax.kind = "attention"


class Structure:
    """The residual blocks of one traced forward pass."""

    def __init__(self, flow: Flow) -> None:
        self._nodes = flow.nodes
        _mark_attention(flow.nodes)
        self._residuals = {r.total: r for r in map(_as_residual, flow.nodes) if r is not None}
        self._skips = {residual.skip for residual in self._residuals.values()}
        self._enclosing: dict[Node, _Residual] = {}
        for residual in sorted(self._residuals.values(), key=lambda r: -len(r.branch)):
            if not self._spans_blocks(residual):
                self._enclosing.update(dict.fromkeys(residual.branch, residual))
        self._follows_block: set[Node] = set()
        for node in flow.nodes:
            if any(x in self._follows_block or x in self._residuals for x in node.inputs):
                self._follows_block.add(node)
        self._precedes_block: set[Node] = set()
        for node in reversed(flow.nodes):
            if node in self._residuals or any(x in self._precedes_block for x in node.readers):
                self._precedes_block.add(node)

    def _spans_blocks(self, outer: _Residual) -> bool:
        """Whether this is a long skip connection around several blocks, as in a U-Net."""
        inner = (self._residuals[node] for node in outer.branch if node in self._residuals)
        return sum(_has(r.branch, "norm") or _has(r.total.readers, "norm") for r in inner) > 1

    def roles(self) -> dict[nn.Module, str]:
        """Each norm's role, from its first call."""
        roles: dict[nn.Module, str] = {}
        for node in self._nodes:
            if node.kind == "norm" and node.module is not None and node.module not in roles:
                roles[node.module] = self._role(node)
        return roles

    def positions(self) -> dict[nn.Module, int]:
        """For each norm, how many residual branches have added to the stream before it."""
        counts: dict[Node, int] = {}
        for node in self._nodes:
            if residual := self._residuals.get(node):
                counts[node] = counts[residual.skip] + 1
            else:
                counts[node] = max((counts[source] for source in node.inputs), default=0)
        return {n.module: counts[n] for n in reversed(self._nodes) if n.module is not None}

    def embedding_groups(self) -> list[list[Node]]:
        """For each residual stream that starts from tokens, the embeddings summed into it."""
        groups: dict[Node, list[Node]] = {}
        for node in self._nodes:
            if node.kind == "embedding":
                reached = {node} | _after(node, self._leads_to_stream)
                if starts := reached & self._skips:
                    groups.setdefault(min(starts, key=lambda n: n.index), []).append(node)
        return [group for group in groups.values() if any(n.looks_up_tokens for n in group)]

    def fed_by_tokens(self) -> set[nn.Module]:
        """The norms whose input depends on a token embedding."""
        reached = {node for group in self.embedding_groups() for node in group}
        for node in self._nodes:
            if not reached.isdisjoint(node.inputs):
                reached.add(node)
        return {node.module for node in reached if node.module is not None}

    def _leads_to_stream(self, node: Node) -> bool:
        is_outside_blocks = node not in self._enclosing and node not in self._residuals
        return is_outside_blocks and node.kind in (*_SUMS, "norm", "linear")

    def _is_plain_sum(self, node: Node) -> bool:
        return node.kind in _SUMS and node not in self._residuals

    def _role(self, norm: Node) -> str:
        sources = _before(norm, self._is_plain_sum)
        readers = _after(norm, self._is_plain_sum)
        residual = self._enclosing.get(norm)
        if residual is not None and residual.skip in sources:
            return _branch_role(_after(norm, residual.branch.__contains__) & residual.branch)
        if _has(readers, *_ATTENDS) and _has(sources, *_LINEAR) and not _has(readers, *_LINEAR):
            return "query_key"
        if self._is_post_norm(norm):
            return "post_norm"
        if residual is not None:
            return self._role_inside(norm, residual, readers)
        return self._role_outside(norm, sources, readers)

    def _is_on_stream(self, norm: Node) -> bool:
        return not self._skips.isdisjoint(
            [norm, *filter(self._is_plain_sum, _after(norm, self._is_plain_sum))]
        )

    def _closed_blocks(self, norm: Node) -> list[_Residual]:
        return [
            self._residuals[n] for n in _before(norm, self._is_plain_sum) if n in self._residuals
        ]

    def _is_post_norm(self, norm: Node) -> bool:
        blocks = self._closed_blocks(norm)
        if blocks and self._is_on_stream(norm):
            return True
        # The last of a stack feeds no further block, but its own block began at a post-norm.
        starts = {block.skip for block in blocks}
        starts.update(
            *(_before(node, self._is_plain_sum) for node in starts if self._is_plain_sum(node))
        )
        return any(n.kind == "norm" and bool(self._closed_blocks(n)) for n in starts)

    def _role_inside(self, norm: Node, residual: _Residual, readers: Collection[Node]) -> str:
        if residual.total in readers and not _has(readers, *_LINEAR):
            return "branch_output"
        later = _after(norm, residual.branch.__contains__) & residual.branch
        earlier = _before(norm, residual.branch.__contains__) & residual.branch
        if not _has(earlier, "norm", "activation", *_ATTENDS):
            return _branch_role(later)  # as in ConvNeXt, where a convolution comes first
        if _has(later, "attention") and not _has(earlier, "attention"):
            return "query_key"
        return "inner"

    def _role_outside(self, norm: Node, sources: set[Node], readers: set[Node]) -> str:
        if not self._residuals:
            return "unknown"
        is_first = norm not in self._follows_block or _has(sources, "embedding")
        if self._is_on_stream(norm):
            return "embedding" if is_first else "transition"
        if norm not in self._precedes_block:
            rest = _after(norm, lambda _: True)  # Sparse attention scores keys just to pick some.
            return "query_key" if _has(rest, "product") and _has(rest, "routing") else "final"
        if is_first and _has(sources, "convolution") and _has(readers, "activation"):
            return "stem"
        near = _after(norm, lambda n: self._is_plain_sum(n) or n.kind in _LINEAR)
        if self._skips & self._linear_readers(norm):
            return "embedding" if is_first else "transition"
        if _attends_to_itself(near):
            return "attention"  # of a block with no plain shortcut
        return "embedding" if is_first else "final"

    def _linear_readers(self, norm: Node) -> set[Node]:
        """The outputs of the linear layers that read `norm`, and of the norms right after them."""
        maps = {node for node in norm.readers if node.kind in _LINEAR}
        return maps | {node for m in maps for node in m.readers if node.kind == "norm"}


def _attends_to_itself(near: set[Node]) -> bool:
    attends = (node for node in near if node.kind in _ATTENDS)
    return any(all(x in near or x.kind == "input" for x in node.inputs) for node in attends)


def _branch_role(branch: set[Node]) -> str:
    if _has(branch, "attention"):
        return "attention"
    mixes = _has(branch, "mixing", "product") and not _has(branch, "routing")
    return "mixer" if mixes or any(node.is_sequence_filter for node in branch) else "feed_forward"
