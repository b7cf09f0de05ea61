import copy
import itertools

import pytest
import torch
from trained_models import Stack, batches, build

import dyt
from dyt.data.example import Example
from dyt.tasks.choosing import task_for
from dyt.tasks.encoding import Encoded
from dyt.tasks.quality import Reference
from dyt.trained.distilling.distillation import Distiller


@pytest.fixture
def pair():
    teacher = Stack()
    return dyt.calibrate(copy.deepcopy(teacher), batches()), teacher


def tokens(count, seed, vocabulary=32):
    generator = torch.Generator().manual_seed(seed)
    return [
        {"input_ids": torch.randint(vocabulary, (8, 16), generator=generator)} for _ in range(count)
    ]


def kl(student, teacher, batch):
    ours, theirs = (model(**batch).logits.log_softmax(-1) for model in (student, teacher))
    return (theirs.exp() * (theirs - ours)).sum(-1)


def test_it_recovers_from_a_wrong_start_and_leaves_the_teacher_alone(pair):
    student, teacher = pair
    student.norms[0].alpha.data *= 8
    saved, x = copy.deepcopy(teacher.state_dict()), batches(1, seed=9)[0]["x"]
    before = (student(x) - teacher(x)).square().mean()
    assert dyt.distill(student, teacher, iter(batches(8)), steps=60, learning_rate=0.03) is student
    assert (student(x) - teacher(x)).square().mean() < before / 3
    torch.testing.assert_close(teacher.state_dict(), saved, rtol=0, atol=0)
    assert all(p.grad is None for model in pair for p in model.parameters())
    assert all(m.training and not m._forward_hooks for model in pair for m in model.modules())


@pytest.mark.parametrize("vocabulary", [32, 5000])
def test_a_language_model_diverges_less_on_other_text_and_keeps_its_tables(vocabulary):
    teacher, _ = build("llama", vocabulary)
    data, (unseen,) = tokens(20, 0), tokens(1, 1)
    student = dyt.calibrate(copy.deepcopy(teacher), data[:2], method="curve")
    before = kl(student, teacher, unseen).mean()
    dyt.distill(student, teacher, data, steps=40, learning_rate=0.01)
    assert kl(student, teacher, unseen).mean() < 0.9 * before
    assert student(**unseen).logits.shape[-1] == vocabulary
    assert torch.equal(student.lm_head.weight, teacher.lm_head.weight)
    assert student.lm_head.weight.requires_grad
    assert student.config._attn_implementation == teacher.config._attn_implementation == "sdpa"


def test_what_is_under_padding_teaches_nothing(pair):
    student, teacher = pair
    mask = (torch.arange(12) < 8).expand(4, 12)
    results = []
    for filler in (0.0, 50.0):
        x = batches(1)[0]["x"].masked_fill(~mask[..., None], filler)
        model = dyt.distill(
            copy.deepcopy(student), teacher, [{"x": x, "attention_mask": mask}], steps=3
        )
        results.append(model.state_dict())
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("products", [torch.float32, torch.bfloat16])
def test_frozen_parameters_and_the_dtype_stay(pair, products, monkeypatch):
    monkeypatch.setattr("dyt.trained.distilling.objective.fast_dtype", lambda _: products)
    student, teacher = (model.bfloat16() for model in pair)
    student.linears[0].requires_grad_(False)
    before = copy.deepcopy(student)
    dyt.distill(student, teacher, [{"x": b["x"].bfloat16()} for b in batches()], steps=20)
    assert torch.equal(student.linears[0].weight, before.linears[0].weight)
    assert not torch.equal(student.linears[1].weight, before.linears[1].weight)
    assert {parameter.dtype for parameter in student.parameters()} == {torch.bfloat16}


def test_the_users_loss_is_followed(pair):
    student, teacher = pair
    x = batches(1)[0]["x"]
    before = student(x).mean()
    dyt.distill(student, teacher, batches(), steps=20, loss=lambda ours, _: 100 * ours.mean())
    assert student(x).mean() < before - 0.01


def test_minutes_end_the_run_by_the_clock(pair, monkeypatch):
    clock, seen = itertools.count(step=10), []
    monkeypatch.setattr("dyt.trained.distilling.distillation.time.monotonic", lambda: next(clock))
    dyt.distill(*pair, batches(), minutes=1, progress=seen.append)
    assert seen[-1].done == 1
    assert seen[-2].seconds < 60 <= seen[-1].seconds


def test_a_saved_run_continues_to_the_same_bits(pair):
    student, teacher = pair
    data, halted, resumed = batches(7), copy.deepcopy(student), copy.deepcopy(student)
    dyt.distill(student, teacher, data, steps=7)
    with Distiller(halted, teacher, data[0], validation=data, steps=7) as first:
        list(first.run(iter(data[:4])))
        state = copy.deepcopy(first.state())
    with Distiller(resumed, teacher, data[0], validation=data, steps=7) as second:
        second.load(state)
        second.position = first.position
        list(second.run(iter(data[4:])))
    torch.testing.assert_close(resumed.state_dict(), student.state_dict(), rtol=0, atol=0)


def test_a_run_that_only_does_harm_hands_back_the_model_that_it_got(pair):
    student, teacher = pair
    before = copy.deepcopy(student.state_dict())
    dyt.distill(student, teacher, batches(8), steps=10, learning_rate=30)
    torch.testing.assert_close(student.state_dict(), before, rtol=0, atol=0)


def test_the_best_weights_outlive_a_checkpoint_and_a_bad_end(pair):
    student, teacher = pair
    data, resumed = batches(4), copy.deepcopy(student)
    with Distiller(student, teacher, data[0], steps=100) as first:
        list(first.run(itertools.islice(itertools.cycle(data), 50)))
        state, best = copy.deepcopy((first.state(), student.state_dict()))
    with Distiller(resumed, teacher, data[0], steps=100, learning_rate=30) as second:
        second.load(state)
        second.position = first.position
        list(second.run(iter(data)))
    assert second.best_steps == 50
    torch.testing.assert_close(resumed.state_dict(), best, rtol=0, atol=0)


@pytest.mark.parametrize("given", [list, iter])
def test_one_batch_in_eight_is_validated_on_and_never_trained_on(pair, given):
    student, teacher = pair
    seen = {True: set(), False: set()}
    student.norms[0].register_forward_pre_hook(
        lambda _, args: seen[torch.is_grad_enabled()].add(args[0].sum().item())
    )
    dyt.distill(student, teacher, given(batches(16)), steps=32)
    assert (len(seen[True]), len(seen[False] - seen[True])) == (14, 2)


def test_an_iterator_too_large_to_remember_still_gives_every_step(pair, monkeypatch):
    monkeypatch.setattr("dyt.trained.distilling.epochs._MAX_REMEMBERED_BYTES", 1)
    seen = []
    dyt.distill(*pair, iter(batches(3)), steps=8, progress=seen.append)
    assert len(seen) == 8


def test_batches_with_nan_are_never_applied(pair):
    student, teacher = pair
    bad = {"x": torch.full((2, 3, 16), torch.nan)}
    before = copy.deepcopy(student.state_dict())
    with pytest.raises(FloatingPointError, match="NaN"):
        dyt.distill(student, teacher, [bad])
    torch.testing.assert_close(student.state_dict(), before, rtol=0, atol=0)
    dyt.distill(student, teacher, [bad, *batches(1)], steps=4)
    assert all(parameter.isfinite().all() for parameter in student.parameters())


def test_mistakes_are_named(pair):
    student, teacher = pair
    with pytest.raises(ValueError, match="deepcopy"):
        dyt.distill(student, student, batches())
    with pytest.raises(ValueError, match="student before the teacher"):
        dyt.distill(teacher, student, batches())
    with pytest.raises(ValueError, match="minutes"):
        dyt.distill(student, teacher, batches(), minutes=float("nan"))
    with pytest.raises(TypeError, match="steps must be an integer"):
        dyt.distill(student, teacher, batches(), steps=2.5)
    with pytest.raises(ValueError, match="empty"):
        dyt.distill(student, teacher, [])
    with pytest.raises(ValueError, match="nothing to train"):
        dyt.distill(student.requires_grad_(False), teacher, batches())


@torch.no_grad()
def test_quality_matches_the_models_own_loss_and_names_the_worst_example():
    teacher, _ = build("llama")
    (batch,) = tokens(1, 0)
    student = dyt.calibrate(copy.deepcopy(teacher), [batch])
    reference = Reference(task_for(teacher), [Encoded(batch, [Example((x,)) for x in "abcdefgh"])])
    quality = reference.compare(student)
    divergences = kl(student, teacher, batch).mean(dim=1)
    measures = quality.as_json()["measures"]
    assert measures["divergence"]["mean"] == pytest.approx(divergences.mean().item(), rel=1e-3)
    assert measures["divergence"]["worst"] == pytest.approx(divergences.max().item(), rel=1e-3)
    assert quality.worst_samples(1)[0].input[-1] == "abcdefgh"[divergences.argmax()]
    loss = student(**batch, labels=batch["input_ids"]).loss.item()
    assert measures["loss"]["mean"] == pytest.approx(loss, rel=1e-5)

    student.model.norm.weight.fill_(torch.nan)
    assert reference.compare(student).comparison.judge(None, [], [])[0] == "poor"
