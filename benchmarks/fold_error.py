"""How far folding moves the logits of a converted language model, in each dtype.

Usage: python benchmarks/fold_error.py [MODEL]
"""

import copy
import sys
from importlib import resources

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dyt
from dyt.common.tables import Table

LENGTH = 128


@torch.no_grad()
def main(name: str = "distilbert/distilgpt2") -> None:
    text = resources.files("dyt.tasks").joinpath("prose.txt").read_text("utf-8")
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    *fitted, held_out = ids.split(LENGTH, dim=1)[:5]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    dyt.calibrate(model, [{"input_ids": batch} for batch in fitted], method="curve")
    exact = copy.deepcopy(model).double()(held_out).logits
    count = sum(row.reason is None for row in dyt.plan_fold(model))
    folded = dyt.fold(copy.deepcopy(model))
    rows = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        variants = (copy.deepcopy(m).to(dtype) for m in (model, folded))
        errors = ((m(held_out).logits - exact).norm() / exact.norm() for m in variants)
        rows.append([str(dtype).removeprefix("torch."), str(count), *(f"{e:.2g}" for e in errors)])
    print(Table(["dtype", "layers folded", "not folded", "folded, then cast"], rows).markdown())


if __name__ == "__main__":
    main(*sys.argv[1:])
