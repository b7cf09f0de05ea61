"""The text that each command prints. It loads PyTorch, so a command imports it when it runs."""

from __future__ import annotations

import shlex
import textwrap
from pathlib import Path
from typing import Any

from dyt._core.measures import TITLES
from dyt.common.tables import Table, printable, some_of
from dyt.report.result_tables import STAGES, interval, number, quality_table, stress_table
from dyt.tasks.task import Sample
from dyt.tasks.verdict import Verdict
from dyt.trained.pipeline.pretrained import ConvertedFolder

_WIDTH, _CHARACTERS_SHOWN, _CHARACTERS_IN_A_CELL = 100, 170, 100
_SAMPLES_SHOWN, _NAMES_SHOWN = 3, 3  # so that the result of `dyt convert` fits one screen
_REFERENCES = {"original": "the original", "float32": "the folder's model in float32"}
_FOR_INT8 = "It is prepared for int8. The verdict is on float32; the export scores the rounding."
_CARRIED = "It is {:,.0f} MB larger, and for inference. To train it, call dyt.restore_norms."
_MEANINGS = {
    "close": "On such data the converted model can stand in for the original.",
    "fair": "The converted model is near the original, but not equal to it. To bring it closer, "
    "pass its folder to dyt convert.",
    "poor": "A POOR model is not a substitute for its original. Convert with more --minutes "
    "or more --data, or --keep the norms that dyt rank names.",
    "undecided": "Test the model on your own task before you rely on it.",
}


def verdict_lines(verdict: Verdict) -> list[str]:
    meaning = _MEANINGS[verdict.name]
    if verdict.wanted_data:
        meaning = (
            f"To settle it, pass --data with a few hundred or more {verdict.wanted_data}. On new "
            "data, dyt eval scores more examples than dyt convert does."
        )
    return [f"The verdict is {verdict.name}: {verdict.reason}.", meaning]


def sample_lines(title: str, samples: list[Sample]) -> str:
    """Each input, with what the two models made of it under one another."""

    def wrapped(label: str, text: str) -> list[str]:
        text = printable(text.replace("\n", " ")[:_CHARACTERS_SHOWN])
        lines = textwrap.wrap(
            text, _WIDTH, initial_indent=label, subsequent_indent=" " * len(label)
        )
        return lines or [label]

    lines = [title]
    for sample in samples:
        lines += wrapped("  ", sample.input)
        if sample.original or sample.converted:
            lines += wrapped("    original:  ", sample.original)
            lines += wrapped("    converted: ", sample.converted)
    return "\n".join(lines)


def conversion_samples(result: ConvertedFolder) -> list[str]:
    written = result.samples[: _SAMPLES_SHOWN - 1]
    worst = result.verdict.samples[: _SAMPLES_SHOWN - len(written)]
    titled = {"The worst held-out examples:": worst, "What the two models write:": written}
    return [sample_lines(title, samples) for title, samples in titled.items() if samples]


def conversion_summary(result: ConvertedFolder, output: Path) -> str:
    record, whole = result.record, result.timing["whole"]
    kept: dict[str, list[str]] = {}
    for name, reason in record["kept"].items():
        kept.setdefault(reason, []).append(name)
    least, most = (whole["dyt"][a] / whole["norm"][b] for a, b in (("q1", "q3"), ("q3", "q1")))
    speed = f"{least:.2f} to {most:.2f}" if most > least else f"roughly {least:.1f}"
    lines = [
        f"Replaced {len(record['replaced'])} norms with DyT, by the method {record['method']}.",
        *(f"Left {some_of(names, _NAMES_SHOWN)}: {reason}." for reason, names in kept.items()),
        f"Saved the {STAGES[record['saved']]} model.",
        f"The whole model took {speed} times as long as the original.",
    ]
    if record["method"] == "carrier":
        lines.append(_CARRIED.format(record["added_bytes"] / 1e6))
    if record["int8"]:
        export = f"dyt export {shlex.quote(str(output))} --int8 -o model.onnx"
        lines += [_FOR_INT8, f"To export it: {export}"]
    lines += [
        f"The report: {output / 'README.md'}",
        f"The model:  dyt.from_pretrained({str(output)!r})",
    ]
    parts = [quality_table(record["quality"], is_brief=True), *conversion_samples(result)]
    return "\n\n".join([as_text(verdict_lines(result.verdict)), *map(str, parts), as_text(lines)])


def as_text(lines: list[str]) -> str:
    return "\n".join(map(printable, lines))


def worst_table(worst: list[dict[str, Any]], names: list[str]) -> Table:
    def cell(value: Any) -> str:
        return f"{value:.3f}" if isinstance(value, float) else str(value)[:_CHARACTERS_IN_A_CELL]

    keys = [key for key in ("label", "original", "converted") if worst[0][key] is not None]
    rows = [[*(cell(row[key]) for key in keys), cell(names[row["index"]])] for row in worst]
    return Table([*keys, "the worst examples"], rows, numeric=False)


def ranking_summary(record: dict[str, Any]) -> str:
    title, keep, wanted = TITLES[record["measure"]], record["keep"], record["quality"]
    alone = [
        [name, f"{x:.4f}" if x is not None else number(x)] for name, x in record["alone"].items()
    ]
    tried = [[str(t["kept"]), number(t["mean"]), interval(t["interval"])] for t in record["tried"]]
    if keep is None:
        advice = [f"No choice of norms reaches {wanted:g} before distilling."]
    elif keep:
        paste = shlex.join(word for name in keep for word in ("--keep", name))
        advice = [f"To reach {wanted:g} before distilling, add this to dyt convert:", paste]
    else:
        advice = [f"No norm needs to be kept to reach {wanted:g}."]
    tables = (
        Table(["replaced alone, the costliest first", TITLES[record["alone_measure"]]], alone),
        Table(["norms kept", title, "95% interval"], tried),
    )
    return "\n\n".join([*map(str, tables), as_text(advice)])


def export_summary(record: dict[str, Any], verdict: Verdict | None, is_prepared: bool) -> str:
    rows = [
        [name, kind, _type_of(port), ", ".join(map(str, port["shape"]))]
        for kind in ("input", "output")
        for name, port in record[f"{kind}s"].items()
    ]
    parts: list[object] = [Table(["name", "", "dtype", "shape"], rows, [])]
    lines = [f"Wrote {' and '.join(record['files'])}."]
    if int8 := record["int8"]:
        parts += [quality_table({"int8": int8["quality"]})]
        lines += _int8_lines(int8)
        if int8["verdict"] in ("fair", "poor") and not is_prepared:
            lines.append("The folder was not prepared for int8; convert the original with --int8.")
    else:
        lines.append(
            "On inputs of other sizes, ONNX Runtime differs from PyTorch by at most "
            f"{record['error']:.1e} of an output's largest value."
        )
    if record["limits"]:
        lines.append(f"The file refuses to run unless {' and '.join(record['limits'])}.")
    if record["prompt"] is not None:
        lines.append(f"Each text must start with the prompt {record['prompt']!r}, and no other.")
    if record["library"]:
        lines.append(f"To run it, register the library {record['library']}")
    if verdict is None:
        lines.append("The folder has no verdict of this release; dyt eval gives one.")
    else:
        parts += stress_table(verdict)
        parts += [sample_lines("The worst examples:", verdict.samples)] if verdict.samples else []
        lines += verdict_lines(verdict)
    return "\n\n".join([*map(str, parts), as_text(lines)])


def _type_of(port: dict[str, Any]) -> str:
    if "scale" not in port:
        return str(port["dtype"])
    return "{dtype}, scale {scale:.4g}, zero point {zero_point}".format(**port)


def _int8_lines(int8: dict[str, Any]) -> list[str]:
    lines = []
    for found in int8["leftovers"]:
        operators = ", ".join(f"{count} {name}" for name, count in found["operators"].items())
        lines.append(f"In {found['precision']}: {operators}; {found['reason']}.")
    lines = lines or ["Every operator runs in 8 bits."]
    lines.append(
        f"On {int8['data']}, against {_REFERENCES[int8['compared_with']]}, the file's verdict is: "
        f"{int8['verdict']}."
    )
    return lines
