"""Paused forward passes share the caller's thread, and none of PyTorch's state for it."""

import contextlib
import ctypes
import platform
import threading

import carrier_models
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from trained_models import Stack, batches

import dyt
from dyt.common.torch_internals import is_watched
from dyt.trained.fitting.lockstep import Pass

SETTINGS = {
    "grad": torch.enable_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.float16),
    "default device": lambda: torch.device("meta"),
}


def state():
    product = torch.ones(1, 1) @ torch.ones(1, 1)
    modes = torch.is_grad_enabled(), product.is_inference(), torch.get_autocast_dtype("cpu")
    return *modes, product.dtype, product.device


def paused(forward, context=contextlib.nullcontext):
    return Pass(forward, torch.device("cpu"), context)


@pytest.mark.parametrize("method", ["curve", "carrier"])
def test_calibration_starts_no_thread(method):
    model, threads = carrier_models.original("gpt2"), set()
    model.transformer.ln_f.register_forward_pre_hook(lambda *_: threads.add(threading.get_ident()))
    dyt.calibrate(model, carrier_models.batches("gpt2"), method=method)
    assert threads == {threading.get_ident()}


def test_the_work_is_linear_in_depth():
    def calls_of_first_block(depth):
        model, calls = Stack(depth=depth), []
        model.linears[0].register_forward_hook(lambda *_: calls.append(1))
        dyt.calibrate(model, batches(), method="curve")
        return len(calls)

    assert calls_of_first_block(2) == calls_of_first_block(6)


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
@torch.no_grad()
def test_a_setting_of_one_pass_reaches_neither_the_caller_nor_another_pass(setting):
    def forward(pause):
        while True:
            pause(state())

    plain = state()
    with setting():
        changed = state()
    assert changed != plain
    passes = paused(forward, setting), paused(forward)
    for _ in range(2):
        for each in passes:
            each.advance()
            assert state() == plain
        assert [each.stop for each in passes] == [changed, plain]
    for each in passes:
        each.close()
        assert state() == plain


def test_a_dispatch_mode_sees_only_its_own_pass():
    def forward(pause):
        for _ in range(2):
            pause(torch.ones(1, 1) @ torch.ones(1, 1))

    counters = [FlopCounterMode(display=False) for _ in range(3)]
    passes = [paused(forward, lambda mode=mode: mode) for mode in counters[:2]]
    with counters[2]:
        for each in (*passes, passes[0]):
            each.advance()
    assert not is_watched()
    for each in passes:
        each.close()
    assert [counter.get_total_flops() for counter in counters] == [4, 2, 0]


def test_a_pass_starts_with_the_callers_autocast():
    each = paused(lambda pause: pause(state()))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        each.advance()
        assert each.stop == state()
    each.close()


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_a_pass_paused_in_compiled_code_does_not_compile_the_caller():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def forward(pause):
        torch.compile(lambda x: pause(x.sin()), backend=backend)(torch.ones(2))

    each = paused(forward)
    each.advance()
    before = len(graphs)
    state()
    assert len(graphs) == before > 0
    each.close()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs backtrace()")
def test_the_backtrace_of_an_error_in_a_pass_reads_only_the_passs_own_frames():
    traces = []

    def forward(pause):
        while True:
            frames = (ctypes.c_void_p * 65)()
            ctypes.CDLL(None).backtrace(frames, len(frames))
            traces.append(list(frames))
            pause(0)

    paused = Pass(forward, torch.device("cpu"), contextlib.nullcontext)
    paused.advance()
    list(map(lambda _: sorted([0], key=lambda _: paused.advance()), [0]))  # noqa: C417
    paused.close()
    assert None not in traces[0]
    assert traces[0] == traces[1]


def test_passes_that_are_abandoned_leave_torchs_fast_path_on():
    def interrupt(done, _):
        if done:
            raise KeyboardInterrupt

    model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    batches = [{"src": torch.randn(4, 8, 16)} for _ in range(3)]
    with pytest.raises(KeyboardInterrupt):
        dyt.calibrate(model, batches, progress=interrupt)
    assert torch.backends.mha.get_fastpath_enabled()
    dyt.calibrate(model, batches)
    assert torch.backends.mha.get_fastpath_enabled()
