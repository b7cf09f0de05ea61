"""Times dyt.plan and then dyt.convert on LLaMA-7B's shape, on the meta device, against depth."""

import statistics
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import dyt
from dyt.common.tables import Table


def seconds(depth: int) -> float:
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=depth))
    start = time.perf_counter()
    dyt.plan(model)
    dyt.convert(model)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(f"first call, 32 blocks: {seconds(32):.2f} s")
    depths = (32, 64, 128)
    rounds = [[seconds(depth) for depth in depths] for _ in range(3)]
    rows = [
        [str(depth), *(f"{pick(times):.2f}" for pick in (statistics.median, min, max))]
        for depth, times in zip(depths, zip(*rounds, strict=True), strict=True)
    ]
    print(Table(["blocks", "median, s", "least", "most"], rows))
