"""Trains a small LLaMA with DyT under FSDP2, and saves it.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py --output my-model

It learns the bytes of Python's built-in help text, on GPUs if each rank has one.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import dyt

CONFIG = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=176,
    num_hidden_layers=2,
    num_attention_heads=4,
)
TEXT = torch.tensor(list("".join(topics.values()).encode()))


def random_batch(device: str, rows: int = 8, length: int = 64) -> dict[str, torch.Tensor]:
    starts = torch.randint(len(TEXT) - length, (rows, 1))
    text = TEXT[starts + torch.arange(length)].to(device)
    return {"input_ids": text, "labels": text}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", help="a folder for the trained model")
    options = parser.parse_args()
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if has_gpus else "cpu"
    dist.init_process_group("nccl" if has_gpus else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    is_first = dist.get_rank() == 0

    # The order matters: convert, then shard, then build the optimizer.
    torch.manual_seed(0)
    model = dyt.convert(LlamaForCausalLM(CONFIG))
    for block in [*model.model.layers, model]:
        fully_shard(block, mesh=mesh)
    optimizer = torch.optim.AdamW(dyt.param_groups(model, weight_decay=0.1), lr=3e-3)
    torch.manual_seed(dist.get_rank())
    if findings := dyt.check(model, random_batch(device), optimizer):
        raise SystemExit(str(findings))

    with dyt.Monitor(model) as monitor:
        for step in range(1, options.steps + 1):
            loss = model(**random_batch(device)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if is_first and (step % 20 == 0 or step == options.steps):
                saturated = monitor.metrics()["dyt/model.norm/saturated"]
                print(f"step {step}: loss {loss.item():.3f}, final DyT {saturated:.0%} saturated")

    if options.output:
        gather = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(model, options=gather)
        model.save_pretrained(options.output, state_dict=weights, is_main_process=is_first)
    dist.barrier()  # A gloo thread that is still at work when Python exits aborts the process.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
