"""FSDP1's ShardedGradScaler with fp16 gradients, which the kernel unscales."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import hostadam
from toys import assert_same

SCALE = 2.0**15


def scaled_step(gradient):
    """One step on this rank's shard. With no gradient, the shard is empty, as FSDP1's can be."""
    shard = torch.ones(0 if gradient is None else 3, dtype=torch.float16, device="cuda")
    optimizer = hostadam.AdamW([shard], betas=(0.5, 0.5))
    scaler = ShardedGradScaler(init_scale=SCALE)
    scaler.scale(torch.ones((), device="cuda"))
    if gradient is not None:
        shard.grad = torch.full_like(shard, gradient)
    scaler.step(optimizer)
    scaler.update()
    return optimizer, scaler


@pytest.mark.parametrize("others", [1.0, None])
def test_every_rank_skips_when_one_overflows(others):
    optimizer, scaler = scaled_step(float("inf") if dist.get_rank() == 0 else others)
    outcomes = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, (optimizer.updated_elements, scaler.get_scale()))
    assert outcomes == [(0, SCALE / 2)] * len(outcomes)


def test_a_gradient_too_small_for_fp16_once_unscaled_is_kept():
    optimizer, _ = scaled_step(2.0**-14)
    (state,) = optimizer.state.values()
    assert_same([state["exp_avg"]], [torch.full((3,), 0.5 * 2.0**-14 / SCALE)])
