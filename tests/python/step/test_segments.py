"""A step in segments, which also writes the new weights in another dtype, on any device."""

import copy

import pytest
import torch

import hostadam
from hostadam._optim import attach
from hostadam._optim.attach import Profile, Segment, Segments, StepRequest
from twins import Twins, assert_same_bits, snapshot


def start():
    twins = Twins(torch.clone, shapes=[(300_001,), (70,)], lr=0.1)
    twins.give_grads(dtype=torch.bfloat16)
    return twins


@pytest.mark.parametrize("in_background", [False, True])
def test_segments_in_any_order_make_one_step(place, in_background):
    twins = start()
    if in_background:
        attach.overlap_segments(twins.ours)
    targets = [place(torch.zeros(param.shape, dtype=torch.bfloat16)) for param in twins.params]
    cuts = [(0, 77, 300_001), (1, 0, 70), (0, 0, 77)]
    segments = [Segment(twins.params[i], a, b - a, targets[i][a:b]) for i, a, b in cuts]
    request = StepRequest(0.5, segments=Segments(segments, True))
    for _ in range(2):
        twins.give_grads(dtype=torch.bfloat16)
        torch._foreach_mul_([twin.grad for twin in twins.copies], 0.5)
        with attach.requested(twins.ours, request):
            twins.step()
        for param, target in zip(twins.params, targets, strict=True):
            attach.settle(target)
            assert_same_bits(target.cpu(), param.detach().bfloat16())
            assert not param.grad.any()
        twins.check()


@pytest.mark.parametrize("cuts", [[(0, 69)], [(0, 70), (0, 70)], [(0, 40), (30, 30)], []])
def test_segments_that_do_not_cover_a_parameter_once_change_nothing(cuts):
    twins = start()
    twins.step()
    before, (large, small) = snapshot(twins.ours), twins.params
    segments = [Segment(large, 0, large.numel()), *(Segment(small, *cut) for cut in cuts)]
    with (
        attach.requested(twins.ours, StepRequest(segments=Segments(segments))),
        pytest.raises(ValueError, match="do not cover parameter 1 exactly once"),
    ):
        twins.ours.step()
    assert_same_bits(snapshot(twins.ours), before)


def test_a_profile_is_enforced_after_it_has_been_set_and_in_a_copy():
    refusals = ("int8", "no int8"), ("max_grad_norm", "no clipping"), ("overlap", "no overlap")
    original = hostadam.AdamW([torch.ones(1)])
    attach.set_profile(original, Profile(refusals=refusals))
    for optimizer in (copy.deepcopy(original), original):
        with pytest.raises(ValueError, match="no clipping"):
            optimizer.max_grad_norm = 1.0
        with pytest.raises(ValueError, match="no overlap"):
            optimizer.overlap()
        optimizer.param_groups[0]["state_dtype"] = "int8"
        with pytest.raises(ValueError, match="no int8"):
            optimizer.step()
