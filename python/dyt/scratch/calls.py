"""Refuses a call of a norm that cannot become a DyT, and names its line."""

from __future__ import annotations

from typing import NoReturn

from dyt.edits.called_norms import CalledNorm
from dyt.model.norms import Norm, Survey

CALLS = "calls"  # the word for `exclude`


def require_replaceable(found: Survey, reasons: dict[Norm, str | None]) -> None:
    for line in found.tracer.inline_norms:
        if line.is_replaceable:
            _refuse(
                line.place,
                "only a call in an undecorated method can be replaced, either direct or through a "
                "function of one argument that does nothing else, and its source must be in a file",
            )
    sites = {n: n.module.site for n in found.norms if isinstance(n.module, CalledNorm)}
    methods = {n: (n.name.rpartition(".")[0], site.method) for n, site in sites.items()}
    running = {methods[norm] for norm in sites if norm.module in found.tracer.calls}
    for norm, site in sites.items():
        if reasons[norm] == "excluded":
            continue
        if not found.tracer.passes:
            _refuse(site.place, "its width is unknown without example_inputs")
        if norm.module in found.tracer.calls and not norm.convertible:
            _refuse(site.place, str(norm.skip_reason))
        # Such as a `generate` that repeats the forward pass, and would go on normalising.
        if methods[norm] not in running and site.method != "forward":
            _refuse(site.place, f"the method {site.method} did not run on example_inputs")


def _refuse(place: str, reason: str) -> NoReturn:
    raise ValueError(
        f"the call of a norm at {place} cannot become a DyT: {reason}. Make it a module, such as "
        f"nn.RMSNorm, or leave all such calls as they are with exclude={CALLS!r}"
    )
