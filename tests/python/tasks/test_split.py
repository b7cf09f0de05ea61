"""The one way in which anything is held out."""

import logging

import carrier_models
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dyt
from dyt.model.runner import split
from dyt.trained.fitting import calibration
from dyt.trained.fitting.select_best import Judge

ITEMS = st.lists(st.text("abcd", min_size=1, max_size=4), min_size=1, max_size=60)
SIZES = {"one_in": st.integers(2, 8), "most": st.integers(1, 12)}


def start(item):
    return item[:3]


@given(items=ITEMS, rng=st.randoms(use_true_random=False), **SIZES)
def test_items_with_one_key_stay_together_in_any_order(items, rng, one_in, most):
    fitted, held_out = split(items, one_in=one_in, most=most, key=start)
    assert sorted(fitted + held_out) == sorted(items)
    assert set(map(start, fitted)).isdisjoint(map(start, held_out))
    keys = len(set(map(start, items)))
    assert len(set(map(start, held_out))) == (min(keys // one_in or 1, most) if keys > 1 else 0)
    again = split(rng.sample(items, len(items)), one_in=one_in, most=most, key=start)[1]
    assert sorted(again) == sorted(held_out)


@given(count=st.integers(2, 200), **SIZES)
def test_with_no_key_the_held_out_items_are_evenly_spaced(count, one_in, most):
    fitted, held_out = split(range(count), one_in=one_in, most=most)
    assert sorted(fitted + held_out) == list(range(count))
    assert len(held_out) == min(count // one_in or 1, most)
    gaps = {after - before for before, after in zip([-1, *held_out], held_out, strict=False)}
    assert gaps == {count // len(held_out)}


@settings(max_examples=30)
@given(st.sets(st.text(min_size=1), min_size=3, max_size=40))
def test_removing_an_item_that_is_fitted_on_moves_none_into_the_held_out_part(items):
    fitted, held_out = split(list(items), one_in=3, most=32, key=str)
    fewer = list(items - {fitted[-1]})
    assert set(split(fewer, one_in=3, most=32, key=str)[1]) <= set(held_out)


def rows_of(batch):
    return set(map(tuple, batch["input_ids"].tolist()))


def test_curves_and_the_carrier_are_compared_on_rows_that_neither_was_fitted_on(monkeypatch):
    fitted, judged = set(), set()
    convert = calibration.FrontEnd.convert

    def converting(front_end, batches, **options):
        fitted.update(*map(rows_of, batches))
        return convert(front_end, batches, **options)

    def judging(task, model, batches, dtype):
        judged.update(*map(rows_of, batches))
        return Judge(task, model, batches, dtype)

    monkeypatch.setattr(calibration.FrontEnd, "convert", converting)
    monkeypatch.setattr(calibration, "Judge", judging)
    lone = {"input_ids": torch.cat([x["input_ids"] for x in carrier_models.batches("gpt2")])}
    model = dyt.calibrate(carrier_models.original("gpt2"), [lone])
    assert (len(fitted), len(judged), len(fitted | judged)) == (56, 8, 64)
    # Only a carried scale can be undone.
    assert isinstance(dyt.restore_norms(model).transformer.ln_f, nn.LayerNorm)


def test_with_one_example_a_warning_says_that_the_carrier_was_not_tried(caplog):
    with caplog.at_level(logging.WARNING, "dyt"):
        model = dyt.calibrate(
            carrier_models.original("gpt2"), [{"input_ids": torch.arange(24)[None]}]
        )
    assert "The carrier was not tried" in caplog.text
    assert isinstance(model.transformer.ln_f, dyt.DyT)
