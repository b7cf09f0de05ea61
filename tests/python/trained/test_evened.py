"""The float model of `dyt convert --int8`: no channel, token or neuron stands out."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from trained_models import SIZE

import dyt
from dyt.tasks.augmenting import varied
from dyt.tasks.choosing import task_for
from dyt.trained.distilling.objective import penalising
from dyt.trained.fitting.calibration import Batches, Calibration

WIDE = SIZE | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
WIDE["initializer_range"] = 0.1


def batches_for(family, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if family == "vit":
        return [
            {"pixel_values": torch.randn(8, 3, 16, 16, generator=generator)} for _ in range(count)
        ]
    return [{"input_ids": torch.randint(99, (8, 16), generator=generator)} for _ in range(count)]


def outlying(family):
    """One channel of its first block's output, and one of its neurons, are 30 times the others."""
    torch.manual_seed(0)
    t = transformers
    model = {
        "vit": lambda: t.ViTModel(t.ViTConfig(image_size=16, patch_size=4, **WIDE)),
        "bert": lambda: t.BertModel(t.BertConfig(vocab_size=99, **WIDE)),
        "llama": lambda: t.LlamaModel(t.LlamaConfig(vocab_size=99, **WIDE)),
    }[family]().eval()
    linears = [m for m in model.modules() if isinstance(m, nn.Linear)]
    first, second = (
        next(m for m in linears if m.weight.shape == shape) for shape in ((64, 32), (32, 64))
    )
    first.weight.data[0] *= 30
    second.weight.data[:, 0] /= 30
    second.weight.data[3] *= 30
    return model


def evened(original, family, refits=True, **options):
    model, batches = copy.deepcopy(original), batches_for(family, 16)
    data = Batches(batches[0], batches, [])
    Calibration(task_for(model), model, data, **options).run("even", may_refit=refits)
    return model


@torch.no_grad()
def error(model, original, batch):
    ours, theirs = model(**batch)[0], original(**batch)[0]
    return float((ours - theirs).norm() / theirs.norm())


@torch.no_grad()
def unevenness(model, batch, is_watched):
    """At the worst of those modules' inputs: the largest channel's size over the median one's."""
    found = []

    def note(_, args):
        sizes = args[0].flatten(0, -2).std(dim=0)
        found.append(float(sizes.max() / sizes.median()))

    hooks = [m.register_forward_pre_hook(note) for m in model.modules() if is_watched(m)]
    model(**batch)
    for hook in hooks:
        hook.remove()
    return max(found)


@pytest.mark.parametrize(
    ("family", "refits"), [("vit", True), ("llama", True), ("bert", True), ("bert", False)]
)
def test_it_stays_near_the_original_with_channels_and_neurons_of_one_size(family, refits):
    original, (batch,) = outlying(family), batches_for(family, 1, seed=1)
    model = evened(original, family, refits)
    assert error(model, original, batch) < 0.6
    for is_watched in (
        lambda m: isinstance(m, dyt.DyT) or "Norm" in type(m).__name__,
        lambda m: getattr(m, "in_features", 0) == 64,
    ):
        assert (
            unevenness(model, batch, is_watched) < 6 < 8 < unevenness(original, batch, is_watched)
        )


@pytest.mark.parametrize("family", ["vit", "bert"])
def test_it_is_stored_whole_and_can_be_distilled_but_hides_its_inner_states(family, tmp_path):
    original, (batch,) = outlying(family), batches_for(family, 1, seed=1)
    model = evened(original, family, refits=False)
    model.save_pretrained(tmp_path)
    loaded = dyt.from_pretrained(tmp_path)
    for twin in (loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert error(twin, model, batch) < 1e-6
        with pytest.raises(RuntimeError, match="not in the original's basis"):
            twin(**batch, output_hidden_states=True)
    dyt.distill(loaded, original, batches_for(family, 16), steps=40)
    assert error(loaded, original, batch) < 0.97 * error(model, original, batch)


def test_a_stream_with_a_kept_norm_keeps_its_basis():
    original, (batch,) = outlying("vit"), batches_for("vit", 1, seed=1)
    model = evened(original, "vit", keep="final")
    assert len(model(**batch, output_hidden_states=True).hidden_states) == 3
    assert error(model, original, batch) < 0.5


def test_only_a_tokens_outlying_value_is_penalised():
    layer = nn.Linear(8, 8, bias=False)
    nn.init.eye_(layer.weight)
    x = torch.ones(20, 8)
    x[3, 5] = 50
    x.requires_grad_()
    with penalising(layer) as penalty:
        layer(x)
    (gradient,) = torch.autograd.grad(penalty(), x)
    assert gradient.nonzero().tolist() == [[3, 5]]
    assert gradient[3, 5] > 0


def test_pictures_are_varied_by_their_seed_and_other_batches_pass_unchanged():
    (pictures,), (text,) = batches_for("vit", 1), batches_for("bert", 1)
    before = pictures["pixel_values"].clone()
    first, again, other = (list(varied(iter([pictures, text]), seed)) for seed in (0, 0, 1))
    assert first[1] is text
    assert torch.equal(pictures["pixel_values"], before)
    assert torch.equal(first[0]["pixel_values"], again[0]["pixel_values"])
    assert first[0]["pixel_values"].shape == before.shape
    assert not torch.equal(first[0]["pixel_values"], other[0]["pixel_values"])
