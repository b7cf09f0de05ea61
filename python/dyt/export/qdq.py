"""Has ONNX Runtime's quantiser write a prepared graph with QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData

from dyt._core import export as core
from dyt.export import opsets
from dyt.export.comparison import open_session, ports_of
from dyt.export.drafts import weights_of
from dyt.export.editing import CoreGraph, editing
from dyt.export.preparing import Preparation
from dyt.export.torch_export import save

_OPSET_FOR_16_BITS = 21


class QdqFile:
    """Writes the file, and then runs it in a session with the default options."""

    def __init__(self, model: Any, preparation: Preparation, path: Path, opset: int | None) -> None:
        allows_16_bits = (opset or opsets.NEWEST) >= _OPSET_FOR_16_BITS
        if wide := preparation.result.wide_shares if allows_16_bits else []:
            opsets.convert(model, _OPSET_FOR_16_BITS)
        quantised = _quantised(model, preparation, wide)
        with editing(quantised) as graph:
            core.skip_needless_dequantising(graph)
        self.leftovers = core.qdq_leftovers(CoreGraph(model), CoreGraph(quantised))
        if opset is not None:
            opsets.convert(quantised, opset)
        weights_of(path).unlink(missing_ok=True)
        save(quantised, path)
        self._session = open_session(path)
        self.ports = ports_of(self._session)

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        return list(self._session.run(None, dict(inputs)))


def _quantised(model: Any, preparation: Preparation, wide: list[str]) -> Any:
    seen = preparation.observe(model, core.watch_ranges)
    nodes, ranges = core.plan_qdq(CoreGraph(model), preparation.result, seen)
    options = {
        "TensorQuantOverrides": {name: [{"quant_type": QuantType.QInt16}] for name in wide},
        "ForceQuantizeNoInputCheck": True,
        "QDQKeepRemovableActivations": True,
    }
    named = {
        name: tuple(np.array(end, np.float32) for end in ends) for name, ends in ranges.items()
    }
    quantiser = QDQQuantizer(
        ir.to_proto(model),
        per_channel=True,
        # On x86 without VNNI, two products are summed in 16 bits, and weights past 64 overflow.
        reduce_range=True,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, named),
        nodes_to_quantize=nodes,
        nodes_to_exclude=[],
        op_types_to_quantize=list({node.op_type for node in model.graph}),
        extra_options=options,
    )
    return ir.from_proto(quantiser.quantize_model())
