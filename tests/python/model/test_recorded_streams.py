"""The core finds the streams of real architectures in the graph that the recorder fills."""

import pytest
import torch
from model_zoo_signal import SIGNAL_MODELS
from model_zoo_text import TEXT_MODELS
from torch import nn

from dyt._core.graph import find_streams
from dyt.model.norms import recognise_all
from dyt.model.recorder import record

ZOO = TEXT_MODELS | SIGNAL_MODELS


def streams_of(model, inputs):
    norms = list(recognise_all(model))
    recording = record(model, inputs, norms)
    return recording, find_streams(recording.graph, [recording.modules.index(n) for n in norms])


def sketch(writer):
    block = "linear" if writer.block is None else "gated" if writer.block.up else "plain"
    return block + "+gains" * (writer.gains is not None) + "+swapped" * writer.is_swapped


@pytest.mark.parametrize(
    ("family", "is_post_norm", "writers", "tables", "entrance", "others"),
    [
        ("gpt2", False, "linear plain", 2, "transformer.h.0", 0),
        ("qwen3", False, "linear gated", 1, "model.layers.0", 4),
        ("nemotron", False, "linear linear", 1, "model.layers.0", 0),  # a squared ReLU
        ("dinov2", False, "linear+gains plain+gains", 0, "encoder.layer.0", 0),
        ("torch-pre-norm", False, "linear+swapped plain", 0, "layers.0", 0),
        ("bert", True, "linear plain", 3, None, 1),
        ("wav2vec2", True, "linear plain", 0, None, 2),
    ],
)
def test_a_stream_of_two_blocks_is_found(family, is_post_norm, writers, tables, entrance, others):
    recording, found = streams_of(ZOO[family].build(), ZOO[family].inputs)
    (stream,) = found.streams
    assert stream.is_post_norm == is_post_norm
    assert [sketch(w) for stage in stream.stages for w in stage.writers] == 2 * writers.split()
    assert (len(stream.tables), len(found.others)) == (tables, others)
    assert (stream.entrance and recording.graph.modules[stream.entrance].name) == entrance


def test_ids_lead_back_to_the_parameters_and_a_tied_table_to_its_own_module():
    model = ZOO["gpt2"].build()
    recording, found = streams_of(model, ZOO["gpt2"].inputs)
    (stream,) = found.streams
    tokens, reader = stream.tables[0], stream.stages[1].norms[0].readers[0].linear
    assert tokens.is_shared
    assert recording.parameters[tokens.weight] == (model.transformer.wte, "weight")
    assert reader.is_transposed
    assert recording.parameters[reader.bias].values is model.transformer.h[0].mlp.c_fc.bias


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(5, 4))
        self.first, self.linear, self.last = nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, ids):
        x = self.table[ids] * 3
        x += self.linear(self.first(x)).div_(4)
        return self.last(x)


def test_indexing_is_a_lookup_and_arithmetic_in_place_keeps_its_factor():
    (stream,) = streams_of(InPlace(), {"ids": torch.tensor([[1, 2]])})[1].streams
    assert [(table.rows, table.factor) for table in stream.tables] == [(5, 3)]
    assert stream.stages[1].writers[0].factor == 0.25
