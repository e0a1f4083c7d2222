"""max_grad_norm and GradScaler."""

import math

import pytest
import torch

from twins import DTYPES, Twins, assert_same_bits, run_python, snapshot

BAD = [float("inf"), float("nan")]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("limit", [0.5, 1e6, math.inf])
def test_clips_as_clip_grad_norm_does(place, dtype, limit):
    twins = Twins(place, dtype, name="Adam", weight_decay=0.1, extras={"max_grad_norm": limit})
    for _ in range(3):
        twins.give_grads()
        grads = [p.grad.clone() for p in twins.params]
        norm = torch.nn.utils.clip_grad_norm_(twins.copies, limit)
        twins.step()
        twins.check()
        assert twins.ours.grad_norm == pytest.approx(norm.item(), rel=1e-6)
        assert_same_bits([p.grad for p in twins.params], grads)


def test_a_norm_past_fp16s_range_is_finite(place):
    twins = Twins(place, torch.float16, [(10_000,)], extras={"max_grad_norm": 1.0})
    twins.params[0].grad = place(torch.full((10_000,), 60_000.0).half())
    twins.ours.step()
    assert twins.ours.grad_norm == pytest.approx(6e6, rel=1e-5)


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_non_finite_norm_skips_the_step_visibly(place, bad, earlier_steps):
    twins = Twins(place, torch.bfloat16, extras={"max_grad_norm": 1e6})
    twins.train(earlier_steps)
    twins.give_grads()
    twins.params[-1].grad.view(-1)[-1] = bad
    before = snapshot(twins.ours)
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        twins.ours.step()
    assert_same_bits(snapshot(twins.ours), before)
    assert not math.isfinite(twins.ours.grad_norm)
    twins.train()
    assert twins.ours.skipped_steps == 1


def test_the_limit_can_be_changed_between_steps():
    twins = Twins(torch.clone, extras={"max_grad_norm": 1e-3})
    twins.ours.max_grad_norm = None
    twins.train()
    assert twins.ours.grad_norm is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("limit", [None, 0.5])
@pytest.mark.parametrize("bad", BAD)
def test_grad_scaler(place, dtype, limit, bad):
    twins = Twins(place, dtype, extras={"max_grad_norm": limit})
    scaler = torch.amp.GradScaler(twins.params[0].device.type, init_scale=64.0)
    scaler.scale(torch.zeros((), device=twins.params[0].device))
    for overflow in (False, True, False):
        scale = scaler.get_scale()
        twins.give_grads()
        for param in twins.params:
            param.grad.mul_(scale)
        if overflow:
            twins.params[-1].grad.view(-1)[-1] = bad
        else:
            norm = torch.nn.utils.clip_grad_norm_(twins.copies, limit or math.inf)
            twins.theirs.step()
        scaler.step(twins.ours)
        scaler.update()
        twins.check()
        assert scaler.get_scale() == (scale / 2 if overflow else scale)
    assert twins.ours.grad_norm == (limit and pytest.approx(norm.item(), rel=1e-6))


def test_several_ranks_never_get_a_local_norm():
    run_python("""
        import pytest, torch, torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        from twins import Twins
        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        with pytest.raises(ValueError, match="replicas or shards"):
            Twins(torch.clone, extras={"max_grad_norm": 1.0}).train()
    """)
