"""The step that native code reads whole, and non-contiguous CPU weights updated in place."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hostadam
from hostadam import _core
from hostadam._step import runner
from twins import DTYPES, FORMATS, INT8_SHAPE, SHAPES, Twins, assert_same_bits, snapshot


def only_ready_steps():
    return mock.patch.object(
        runner.FullPlan, "__init__", side_effect=AssertionError("the step was not ready")
    )


def no_ready_steps():
    return mock.patch.object(_core, "ready_batch", return_value=None)


GROUP = st.fixed_dictionaries(
    {
        "lr": st.floats(0, 0.1) | st.integers(0, 1),
        "betas": st.tuples(st.floats(0, 0.99) | st.just(0), st.floats(0.5, 0.999)),
        "eps": st.floats(1e-9, 0.1),
        "weight_decay": st.floats(0, 0.5) | st.just(0),
        "maximize": st.booleans(),
        "decoupled_weight_decay": st.booleans(),
    },
    optional={"bias_correction": st.booleans(), "seed": st.integers(0, 2**63 - 1)},
)


@settings(max_examples=40)
@given(
    later=st.lists(st.tuples(GROUP, GROUP, st.sets(st.integers(0, 3))), min_size=1, max_size=3),
    state_dtype=st.sampled_from(FORMATS),
    amsgrad=st.booleans(),
    max_grad_norm=st.none() | st.just(0.5),
)
def test_a_ready_step_reads_the_groups_as_python_does(later, state_dtype, amsgrad, max_grad_norm):
    def groups(params):
        return [{"params": params[:2], "amsgrad": amsgrad}, {"params": params[2:]}]

    def run(path):
        torch.manual_seed(0)
        extras = {"state_dtype": state_dtype, "max_grad_norm": max_grad_norm}
        twins = Twins(
            torch.clone,
            torch.bfloat16,
            [INT8_SHAPE, *SHAPES[1:]],
            name="Adam",
            groups=groups,
            extras=extras,
        )
        twins.give_grads()
        twins.ours.step()
        for *changes, skip in later:
            for group, change in zip(twins.ours.param_groups, changes, strict=True):
                group.update(change)
            twins.give_grads(skip=skip)
            with path():
                twins.ours.step()
        versions = [p._version for p in twins.params]
        return snapshot(twins.ours), twins.ours.updated_elements, versions

    assert_same_bits(run(only_ready_steps), run(no_ready_steps))


@pytest.mark.parametrize(
    ("key", "ours", "theirs"),
    [
        ("lr", "0.5", 0.5),
        ("lr", torch.tensor(0.5), 0.5),
        ("betas", [0.5, 0.6], (0.5, 0.6)),
        ("maximize", "false", False),
        ("maximize", 1, True),
        ("seed", 2**64 - 1, None),
        ("state_dtype", "FP32", None),
    ],
)
def test_an_unusual_value_in_a_later_step_is_left_to_python(key, ours, theirs):
    twins = Twins(torch.clone)
    twins.train(2)
    twins.ours.param_groups[0][key] = ours
    twins.theirs.param_groups[0][key] = theirs
    twins.train(2)


@pytest.mark.parametrize(("key", "value"), [("eps", -1.0), ("betas", (0.9, 1)), ("seed", -1)])
def test_a_bad_value_in_a_later_step_names_its_group_and_changes_nothing(key, value):
    twins = Twins(torch.clone, groups=lambda ps: [{"params": ps[:2]}, {"params": ps[2:]}])
    twins.train(2)
    twins.ours.param_groups[1][key] = value
    with pytest.raises(ValueError, match=f"parameter group 1: {key}"):
        twins.ours.step()
    twins.check()


def test_state_in_another_order_than_the_parameters():
    twins = Twins(torch.clone, shapes=[(5,)] * 3)
    twins.train(2, skip=[0])
    twins.train(2)


@settings(max_examples=60)
@given(
    data=st.data(),
    cuts=st.lists(st.tuples(st.integers(2, 25), st.integers(0, 2), st.integers(1, 3)), max_size=3)
    | st.just([(17, 1, 2), (13, 0, 1), (19, 2, 3)]),
    dtype=st.sampled_from(DTYPES),
    state_dtype=st.sampled_from(FORMATS),
)
def test_any_slice_is_updated_in_place_like_its_contiguous_copy(data, cuts, dtype, state_dtype):
    torch.manual_seed(0)
    whole = torch.randn([start + size * step for size, start, step in cuts]).to(dtype)
    order = data.draw(st.permutations(range(len(cuts))))
    index = tuple(slice(start, None, step) for _, start, step in cuts)
    expected = whole.clone()
    param, twin = whole[index].permute(order), whole[index].contiguous().clone().permute(order)
    ours, theirs = (hostadam.AdamW([p], state_dtype=state_dtype) for p in (param, twin))
    for path in (no_ready_steps, no_ready_steps, only_ready_steps):
        param.grad = twin.grad = torch.randn_like(twin)
        with path():
            ours.step()
        theirs.step()
    expected[index].permute(order).copy_(twin)
    assert_same_bits(whole, expected)
    assert_same_bits(ours.state[param], theirs.state[twin])


@pytest.mark.parametrize("second", [slice(1, None, 2), slice(150_000, None, 2)])
def test_slices_of_one_tensor_that_interleave_or_share_elements(second):
    twins = Twins(torch.clone, shapes=[(100_000,), (len(range(200_000)[second]),)], lr=0.1)
    whole = torch.randn(200_000)
    for (a, b), flat in ((twins.params, whole), (twins.copies, whole.clone())):
        a.data, b.data = flat[::2], flat[second]
    twins.train(1)
    with only_ready_steps():
        twins.train()


@pytest.mark.parametrize("count", [1, 40])
def test_a_lazily_negated_weight(count):
    twins = Twins(torch.clone, shapes=[(count,)], lr=0.1)
    param = torch.complex(torch.zeros(count), -twins.copies[0].detach()).conj().imag
    twins.params, twins.ours = [param], hostadam.AdamW([param], lr=0.1)
    twins.train()


def test_a_weight_with_more_dimensions_than_the_engine_walks():
    twins = Twins(torch.clone, shapes=[(2,) * 9])
    (param,) = twins.params
    param.data = torch.zeros((3,) * 9)[(slice(2),) * 9].copy_(param.detach())
    twins.train()


def test_a_weight_that_comes_to_overlap_itself_is_refused():
    twins = Twins(torch.clone, shapes=[(4, 4)])
    twins.train(2)
    twins.params[0].data = torch.ones(16).as_strided((4, 4), (3, 1))
    with pytest.raises(ValueError, match="its elements share memory"):
        twins.ours.step()
