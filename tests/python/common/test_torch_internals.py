"""Each private name of PyTorch still means what dyt takes it to, and is used in one module."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import dyt
from dyt.common import torch_internals as internals


def test_no_other_module_uses_a_private_name_of_torch():
    private = re.compile(
        r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _"
        r"|(?<!self)\._(modules|parameters|buffers|schema|\w*hooks)\b"
    )
    files = Path(dyt.__file__).parent.rglob("*.py")
    lines = [(f.name, line) for f in files for line in f.read_text("utf-8").splitlines()]
    users = {name for name, line in lines if private.search(line) and "torch.ops." not in line}
    assert users == {"torch_internals.py"}


def test_a_modules_tables_hold_what_was_registered():
    module, hook = nn.Sequential(nn.BatchNorm1d(2)), lambda *_: None
    assert internals.children_of(module) is vars(module)[internals.CHILDREN] == {"0": module[0]}
    assert list(internals.parameters_of(module[0])) == list(vars(module[0])[internals.PARAMETERS])
    assert "running_mean" in internals.buffers_of(module[0]) is vars(module[0])[internals.BUFFERS]
    assert set(internals.CALL_HOOKS) <= vars(module).keys()
    for register, table in (
        (module.register_forward_hook, internals.forward_hooks_of),
        (module.register_forward_pre_hook, internals.forward_pre_hooks_of),
        (module.register_load_state_dict_pre_hook, internals.load_pre_hooks_of),
    ):
        assert register(hook).id in table(module)
    for register in module.register_state_dict_post_hook, module.register_load_state_dict_post_hook:
        with register(hook):
            assert internals.has_state_dict_hook(module, hook)
    assert internals.metadata_of(module.state_dict())["0"]["version"] == 2
    assert internals.uncompiled(torch.compile(module)) is module


@pytest.mark.parametrize("name", ["_apply", "_save_to_state_dict", "_load_from_state_dict"])
def test_the_methods_that_the_layer_overrides_exist(name):
    assert callable(vars(nn.Module)[name])


def test_each_watcher_is_noticed():
    seen = []

    def look(x):
        seen.append(internals.is_watched())
        return x.sum()

    look(torch.ones(1))
    torch.func.grad(look)(torch.ones(1))
    for watcher in (forward_ad.dual_level(), FlopCounterMode(display=False)):
        with watcher:
            look(torch.ones(1))
    assert seen == [False, True, True, True]


def test_a_mode_misses_what_is_unseen():
    with FlopCounterMode(display=False) as counter, internals.unseen():
        torch.ones(4, 4) @ torch.ones(4, 4)
    assert counter.get_total_flops() == 0


def test_the_rest():
    x, seen = torch.ones(1, requires_grad=True), [internals.is_in_backward()]
    x.register_hook(lambda _: seen.append(internals.is_in_backward()))
    (2 * x).sum().backward()
    assert seen == [False, True]
    assert internals.schema_of(torch.ops.aten.add_.Tensor).is_mutable
    assert internals.has_storage(x)
    assert internals.has_bfloat16_cpu() in (False, True)
    assert isinstance(nn.SyncBatchNorm(2), internals.BatchNorm)
    assert isinstance(nn.InstanceNorm1d(2), internals.InstanceNorm)
    assert isinstance(nn.ConvTranspose1d(1, 1, 1), internals.Convolution)
