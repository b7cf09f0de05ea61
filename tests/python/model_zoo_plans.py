"""What the analysis of each zoo model has given so far, which a change to it must not move.

After a change that is meant to, run the zoo's tests in one process with DYT_STORE_PLANS=1.
"""

import functools
import json
import os
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

_FILE = Path(__file__).with_suffix(".json")
_LIBRARIES = ("torch", "transformers", "timm", "diffusers")


@functools.cache
def _stored():
    return json.loads(_FILE.read_text())


def require_as_stored(key, found):
    """Other releases of the libraries build other models, and are not compared."""
    stored = _stored()
    versions = [f"{name} {'.'.join(version(name).split('.')[:2])}" for name in _LIBRARIES]
    if os.environ.get("DYT_STORE_PLANS"):
        stored |= {key: found, "(versions)": versions}
        lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(stored.items()))
        _FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if stored["(versions)"] == versions:
        assert found == stored[key]


def places(survey):
    """Each norm's role and depth, in order of execution. A star marks one that tokens feed."""
    tracer = survey.tracer
    return " ".join(
        f"{n.role}:{tracer.positions.get(n.module)}{'*' * (n.module in tracer.fed_by_tokens)}"
        for n in survey.norms
    )


def scales(plan):
    return [*plan.embedding_scales, *map(str, plan.parameter_scales)]


def folds(plan):
    """Each row's reason, or its weights without the part of their path that the row's name has."""

    def outcome(row):
        shared = os.path.commonprefix([row.name, *row.into]).rfind(".") + 1  # noqa: RUF071
        return row.reason or " ".join(name[shared:].removesuffix(".weight") for name in row.into)

    runs = groupby(map(outcome, (*plan.rows, *plan.scalars)))
    return [f"{len(list(rows))}x {text}".removeprefix("1x ") for text, rows in runs]
