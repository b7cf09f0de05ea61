"""The scenarios that test_distributed.py runs on two gloo ranks. Each compares with one process."""

import copy
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import dyt
from dyt.edits.scaled_tables import add_scales

TOKENS = torch.randint(20, (4, 6), generator=torch.Generator().manual_seed(0))
EXAMPLE = {"ids": TOKENS}


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(20, 8), nn.RMSNorm(8), nn.Linear(8, 20)
        nn.init.normal_(self.table.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.Sequential(layer, copy.deepcopy(layer))

    def forward(self, ids):
        logits = self.head(self.norm(self.blocks(self.table(ids))))
        return nn.functional.cross_entropy(logits.mT.float(), ids)


def converted(seed=0):
    torch.manual_seed(seed)
    return dyt.convert(LanguageModel(), EXAMPLE)


def sharded(model, **options):
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=MESH, **options)
    return model


def adamw(model):
    return torch.optim.AdamW(dyt.param_groups(model, 0.1), lr=1e-2)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(model):
    return [whole(parameter.grad) for parameter in model.parameters()]


def own_half():
    return TOKENS.chunk(2)[dist.get_rank()]


def assert_gradients_of_one_process(model, **tolerances):
    alone = converted()
    alone(TOKENS).backward()
    assert not dyt.check(model, EXAMPLE, adamw(model))
    model(own_half()).backward()
    torch.testing.assert_close(gradients(model), gradients(alone), **tolerances)


def ddp_gives_the_gradients_of_one_process():
    assert_gradients_of_one_process(DistributedDataParallel(converted()))


def fsdp_gives_the_gradients_of_one_process():
    model = sharded(converted())
    assert model.norm.alpha.to_local().numel() == 1 - dist.get_rank()  # one shard is empty
    assert_gradients_of_one_process(model)


def fsdp_trains_in_mixed_precision_and_in_bfloat16():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    assert_gradients_of_one_process(sharded(converted(), mp_policy=policy), rtol=0.1, atol=0.03)
    model = sharded(converted().bfloat16())
    model(own_half()).backward()
    assert whole(model.norm.alpha.grad).abs() > 0


def fsdp_gives_each_layer_its_start_after_the_meta_device():
    with torch.device("meta"):
        model = dyt.convert(LanguageModel(), {"ids": TOKENS.to("meta")}, recipe="llm-low-attention")
    block = sharded(model).to_empty(device="cpu").blocks[1]
    starts = [
        whole(p).item() for p in (block.norm1.alpha, block.norm2.alpha, model.table.dyt_scale.scale)
    ]
    assert starts == pytest.approx([0.4, 2.0, 8**0.5])


def fsdp_settles_a_scale_on_the_whole_table_and_keeps_it():
    for device in "meta", "cpu":
        with torch.device(device):
            model = LanguageModel()
        add_scales(model, {"table": None})
        sharded(model).to_empty(device="cpu")
        for parameter in model.parameters():
            if parameter is not model.table.dyt_scale.scale:
                nn.init.constant_(parameter.to_local(), 0.1 + 0.1 * dist.get_rank())
        model.table.dyt_scale.reset_parameters()
        model(own_half()).backward()
        assert whole(model.table.dyt_scale.scale).item() == pytest.approx(0.025**-0.5)


def a_distributed_checkpoint_round_trips():
    def step(model, optimizer, ids):
        optimizer.zero_grad()
        model(ids).backward()
        optimizer.step()

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    saved = sharded(converted())
    optimizer = adamw(saved)
    step(saved, optimizer, own_half())
    checkpoint.save(state_of(saved, optimizer), checkpoint_id=FOLDER / "checkpoint")
    step(saved, optimizer, own_half())
    expected = [whole(parameter) for parameter in saved.parameters()]

    for model, ids, atol in (sharded(converted(1)), own_half(), 0), (converted(1), TOKENS, 1e-4):
        optimizer = adamw(model)
        state = state_of(model, optimizer)
        checkpoint.load(state, checkpoint_id=FOLDER / "checkpoint")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        step(model, optimizer, ids)
        for (name, parameter), value in zip(model.named_parameters(), expected, strict=True):
            if atol == 0 or "in_proj_bias" not in name:  # The keys' bias has only noise to learn.
                torch.testing.assert_close(whole(parameter), value, rtol=0, atol=atol)


def converting_a_distributed_model_is_refused():
    for model in DistributedDataParallel(LanguageModel()), sharded(LanguageModel()):
        with pytest.raises(ValueError, match="convert first, then distribute"):
            dyt.convert(model, EXAMPLE)


def layers_added_behind_the_wrappers_back_are_found():
    behind_ddp = DistributedDataParallel(LanguageModel())
    dyt.convert(behind_ddp.module, EXAMPLE)
    behind_fsdp = sharded(LanguageModel())
    behind_fsdp.blocks.append(dyt.DyT(8))
    for model in behind_ddp, behind_fsdp:
        assert [finding.kind for finding in dyt.check(model, EXAMPLE)] == ["not_synchronised"]


def collectives(layer, x):
    with CommDebugMode() as counter:
        y = layer(x)
    return y, counter.get_total_counts()


def assert_sharded_dyt_is_right_and_silent(placement, distribute):
    torch.manual_seed(0)
    alone, (x, incoming) = dyt.DyT(8, 0.7), torch.randn(2, 2, 6, 8)
    nn.init.normal_(alone.weight)
    layer = distribute(copy.deepcopy(alone))
    x_shard = distribute_tensor(x, MESH, [placement]).requires_grad_()
    y, count = collectives(layer, x_shard)
    assert (count, y.placements) == (0, (placement,))
    y.backward(distribute_tensor(incoming, MESH, [placement]))

    expected = alone.weight * torch.tanh(alone.alpha * x.requires_grad_()) + alone.bias
    expected.backward(incoming)
    torch.testing.assert_close(
        [whole(y), whole(x_shard.grad), *gradients(layer)], [expected, x.grad, *gradients(alone)]
    )


def split_features(layer):
    for name, parameter in list(layer.named_parameters()):
        placement = Replicate() if name == "alpha" else Shard(0)
        setattr(layer, name, nn.Parameter(distribute_tensor(parameter.data, MESH, [placement])))
    return layer


def sharding_the_sequence_needs_no_collective():
    assert_sharded_dyt_is_right_and_silent(
        Shard(1), lambda layer: parallelize_module(layer, MESH, SequenceParallel())
    )


def sharding_the_features_needs_no_collective_where_a_norm_needs_one():
    assert_sharded_dyt_is_right_and_silent(Shard(2), split_features)
    x = distribute_tensor(torch.randn(2, 6, 8), MESH, [Shard(2)])
    assert collectives(split_features(nn.LayerNorm(8)), x)[1] >= 1
    with (
        CommDebugMode() as counter
    ):  # the least that a norm can do: one all-reduce of its statistic
        x * x.square().mean(-1, keepdim=True).redistribute(MESH, [Replicate()]).rsqrt()
    assert counter.get_comm_counts() == {torch.ops.c10d_functional.all_reduce: 1}


SCENARIOS = [
    ddp_gives_the_gradients_of_one_process,
    fsdp_gives_the_gradients_of_one_process,
    fsdp_trains_in_mixed_precision_and_in_bfloat16,
    fsdp_gives_each_layer_its_start_after_the_meta_device,
    fsdp_settles_a_scale_on_the_whole_table_and_keeps_it,
    a_distributed_checkpoint_round_trips,
    converting_a_distributed_model_is_refused,
    layers_added_behind_the_wrappers_back_are_found,
    sharding_the_sequence_needs_no_collective,
    sharding_the_features_needs_no_collective_where_a_norm_needs_one,
]

if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    dist.init_process_group("gloo")
    MESH = init_device_mesh("cpu", (2,))
    outcomes = {}
    for scenario in SCENARIOS:
        try:
            scenario()
            outcomes[scenario.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[scenario.__name__] = traceback.format_exc()
    (FOLDER / f"rank{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.barrier()  # A gloo thread that is still at work when Python exits aborts the process.
    dist.destroy_process_group()
