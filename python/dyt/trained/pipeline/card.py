"""The model card of a converted folder. It has only what conversion.json has, so it is public."""

from __future__ import annotations

import re
from typing import Any

from huggingface_hub import ModelCardData

from dyt.common.tables import Table
from dyt.report.result_tables import STAGES, quality_table, stress_table, timing_table
from dyt.tasks.verdict import Verdict

_BODY = """# {title} with Dynamic Tanh

In this model {replaced} norms are replaced by Dynamic Tanh (DyT), and {kept} stay. It was made by
`dyt convert` {version}, by the method `{method}` and {steps:,} steps of distillation on {data}.
`conversion.json` has the settings, and fingerprints of the original and the data. The original's
licence applies.

Loading it needs the Python package dyt, and transformers 5:

```python
import dyt

model = dyt.from_pretrained(folder)
```

Auto classes, `pipeline` and `SentenceTransformer` load it with `trust_remote_code=True`.{limits}

## Quality

It does not compute quite what the original does. Measured in {dtype} against the original, on
examples that it was not fitted on, the verdict is **{verdict}**: {reason}.
The column "{saved}" is this model.

{tables}
{picture}
![Each norm of the original: its output against its input](s-curves.png)
{timing}"""
_CARRIED = """

It is for inference. To train or edit it, call `dyt.restore_norms`."""
_INT8 = """

It is prepared for static int8 quantisation, as by `dyt export --int8`. The folder holds float32,
and the figures below have no rounding in them."""
_PICTURE = "\n![Held-out quality against steps](quality.png)\n"


def model_card(
    record: dict[str, Any], verdict: Verdict, title: str, *, is_embedder: bool, has_picture: bool
) -> str:
    facts = ModelCardData(
        base_model=record["model"] if record["revision"] else None,
        library_name="sentence-transformers" if is_embedder else "transformers",
        tags=["dyt"],
    )
    timing = record["timing"]
    body = _BODY.format(
        title=f"`{title}`",
        replaced=len(record["replaced"]),
        kept=len(record["kept"]),
        version=record["versions"]["dyt"],
        steps=sum(run["steps"] or 0 for run in (*record["earlier"], record)),
        limits=_CARRIED if record["method"] == "carrier" else _INT8 * record["int8"],
        saved=STAGES[record["saved"]],
        tables="\n\n".join(
            map(_markdown, [quality_table(record["quality"]), *stress_table(verdict)])
        ),
        timing=f"\n## Speed\n\n{_markdown(timing_table(timing))}\n" if timing else "",
        reason=_escaped(record["reason"]),
        picture=_PICTURE if has_picture else "",
        **{key: record[key] for key in ("method", "data", "dtype", "verdict")},
    )
    return f"---\n{facts.to_yaml()}\n---\n\n{body}"


def _markdown(table: Table) -> str:
    rows = [[_escaped(name), *cells] for name, *cells in table.rows]
    return "\n\n".join([Table(table.header, rows).markdown(), *map(_escaped, table.notes)])


def _escaped(text: str) -> str:
    """It may quote a prompt, or name one of the user's modules."""
    return re.sub(r"[^\w\s.,:;%'\"±-]", r"\\\g<0>", text)
