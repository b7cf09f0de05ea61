"""The trial that a variant gets before the layer relies on it."""

import pytest
import torch
from layer_oracle import assert_matches, assert_near, exact, random_layer
from torch.utils.checkpoint import checkpoint

from dyt._core import layer as kernel
from dyt.ops import first_use

pytestmark = [
    pytest.mark.usefixtures("untried"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


@pytest.mark.usefixtures("no_formula")
@pytest.mark.parametrize(
    "setting",
    [
        lambda device: torch.no_grad(),
        lambda device: torch.inference_mode(),
        lambda device: torch.autocast(device, torch.bfloat16),
        lambda device: torch.device("meta"),
    ],
)
def test_the_trial_passes_in_any_setting_and_draws_no_random_number(setting, device):
    layer, x = random_layer(8, device=device), torch.randn(3, 8, device=device)
    state = torch.get_rng_state()
    with setting(device):
        y = layer(x)
    assert_near(y, exact(layer, x), scale=4)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.usefixtures("no_formula")
def test_a_trial_inside_a_checkpoint_leaves_its_count_of_saved_tensors(device):
    layer = random_layer(8, device=device)
    x = torch.randn(3, 8, device=device)
    assert_matches(layer, x, call=lambda x: checkpoint(layer, x, use_reentrant=False))


def test_a_variant_is_tried_once_and_never_in_a_capture(emulator):
    layer, x = random_layer(8), torch.randn(3, 8)

    def launches():
        before = emulator.launches.count
        assert_near(layer(x), exact(layer, x), scale=4)
        return emulator.launches.count - before

    emulator.capturing = True
    with pytest.warns(RuntimeWarning, match="inside a graph capture"):
        assert launches() == 0
    emulator.capturing = False
    assert launches() > 10
    emulator.capturing = True
    assert launches() == 1


@pytest.fixture
def fresh_memory_is_nan():
    """Or a block that never ran could find an earlier trial's results in its place."""
    torch._C._set_deterministic_algorithms(True)  # the public function imports the compiler
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.mark.usefixtures("fresh_memory_is_nan")
@pytest.mark.parametrize(
    ("fault", "words"), [("drop_a_block", "disagrees"), ("refuse_launches", "no kernel image")]
)
def test_a_faulty_kernel_gives_one_warning_and_then_the_formula(fault, words, emulator):
    emulator.plant(**{fault: True})
    x = torch.randn(70, 264)
    with pytest.warns(RuntimeWarning, match=words) as caught:
        assert_matches(random_layer(264), x)
    assert_matches(random_layer(264), x)
    assert_matches(random_layer(264, squash="erf"), x)
    assert len(caught) == 1


@pytest.mark.parametrize("spoil", [lambda t: t * 1.001, lambda t: t * torch.nan])
@pytest.mark.parametrize("index", range(5))
def test_the_trial_checks_every_gradient(index, spoil, device, monkeypatch):
    right = kernel.backward

    def backward(*arguments):
        found = enumerate(right(*arguments))
        return [spoil(g) if i == index and g is not None else g for i, g in found]

    monkeypatch.setattr(kernel, "backward", backward)
    name = ["x", "alpha", "weight", "bias", "shift"][index]
    with pytest.warns(RuntimeWarning, match=f"the gradient of {name} disagrees"):
        assert not first_use.trusted(torch.empty(0, device=device), "tanh")


def test_a_launch_that_fails_after_the_trial_is_an_error(emulator):
    layer, x = random_layer(8), torch.randn(3, 8)
    layer(x)
    emulator.plant(refuse_launches=True)
    with pytest.raises(RuntimeError, match="could not launch a kernel on device 1"):
        layer(x)


def test_each_cause_of_the_formula_gives_one_warning(device):
    wide, strided = (random_layer(8, device=device) for _ in range(2))
    strided.weight.data = torch.randn(16, device=device)[::2]
    x = torch.randn(3, 8, device=device)
    for layer, words in ((wide.double(), "no torch.float64"), (strided, "strided")):
        with pytest.warns(RuntimeWarning, match=words):
            assert_matches(layer, x.to(layer.alpha.dtype))
        assert_matches(layer, x.to(layer.alpha.dtype))


def test_a_transform_takes_the_formula_without_a_warning(device):
    layer, x = random_layer(8, device=device), torch.randn(3, 8, device=device)
    assert_near(torch.vmap(layer)(x), exact(layer, x), scale=4)


def test_info_says_which_path_is_in_use(emulator, monkeypatch):
    from dyt.ops.first_use import cuda_path

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(first_use, "SQUASHES", ["tanh"])
    assert cuda_path(torch.empty(0)).startswith("the CUDA kernels")
    emulator.plant(refuse_launches=True)
    assert "the plain formula on cpu, a card, for tanh in float32," in cuda_path(torch.empty(0))
