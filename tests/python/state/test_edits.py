"""Code that edits the state as if it were torch's gets torch's result, in every format."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hostadam
from twins import (
    DTYPES,
    FORMATS,
    INT8_SHAPE,
    Twins,
    assert_same_bits,
    precise,
    snapshot,
    with_float_moments,
)

MOMENTS = ("exp_avg", "exp_avg_sq")


def assign_zeros(optimizer, param):
    for key in MOMENTS:
        optimizer.state[param][key] = torch.zeros_like(param)


def assign_one_moment(optimizer, param):
    optimizer.state[param]["exp_avg"] = torch.full_like(param, 0.25)


def prune_in_place(optimizer, param):
    state = optimizer.state[param]
    for key in MOMENTS:
        if key in state:
            state[key][::2] = 0


def pop_everything(optimizer, param):
    for key in (*MOMENTS, "step"):
        optimizer.state[param].pop(key)


def restart_the_count(optimizer, param):
    optimizer.state[param]["step"].zero_()


def grow(optimizer, param):
    state = optimizer.state[param]
    param.data = torch.cat([param.data, torch.ones_like(param.data[:3])])
    for key in MOMENTS:
        state[key] = torch.cat([state.get(key), torch.zeros_like(state.get(key)[:3])])


def grow_and_restart(optimizer, param):
    param.data = torch.cat([param.data, torch.ones_like(param.data[:3])])
    assign_zeros(optimizer, param)


EDITS = [assign_zeros, assign_one_moment, prune_in_place, pop_everything, restart_the_count]


@pytest.mark.parametrize("edit", [*EDITS, grow, grow_and_restart])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("state_dtype", FORMATS)
def test_the_step_after_an_edit_is_torchs(place, state_dtype, dtype, edit):
    twins = Twins(place, dtype, [INT8_SHAPE], extras={"state_dtype": state_dtype}, lr=0.1)
    (param,), (twin,) = twins.params, twins.copies
    for _ in range(2):
        twins.give_grads()
        twins.step()
    state = with_float_moments(twins.ours.state[param])
    for key in MOMENTS:
        twins.theirs.state[twin][key].copy_(state[key])
    # The low bits of a weight that has been resized start afresh.
    twin.data.copy_(precise(param, state) if edit in EDITS else param.detach())

    param.grad = twin.grad = None
    edit(twins.ours, param)
    edit(twins.theirs, twin)
    twins.give_grads()
    twins.step()
    state = twins.ours.state[param]
    # A value that was rounded to int8 may be rounded again with another scale.
    close = {"rtol": 0, "atol": 0.01} if state_dtype == "int8" else {}
    torch.testing.assert_close(precise(param, state), twin.detach(), **close)
    assert state["step"] == twins.theirs.state[twin]["step"]
    assert ("exp_avg_int8" in state.keys()) != ("exp_avg" in state.keys())  # noqa: SIM118


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(4096, 4200), st.floats(0, 8))
def test_reading_int8_moments_changes_no_later_bit(seed, count, spread):
    def run(reads):
        torch.manual_seed(seed)
        param = torch.randn(count)
        optimizer = hostadam.AdamW([param], state_dtype="int8")
        for _ in range(4):
            if reads and optimizer.state:
                expected = with_float_moments(optimizer.state[param])["exp_avg"]
                assert_same_bits(optimizer.state[param]["exp_avg"], expected)
            param.grad = torch.randn(count) * 10 ** (spread * torch.rand(count) - spread)
            optimizer.step()
        return snapshot(optimizer)

    assert_same_bits(run(True), run(False))


def eight_weights(place):
    torch.manual_seed(0)
    twins = Twins(place, shapes=[INT8_SHAPE] * 8, extras={"state_dtype": "int8"})
    twins.give_grads()
    twins.ours.step()
    return twins.ours, list(twins.ours.state.values())


def test_a_log_of_int8_moments_widens_no_more_than_two_weights_at_a_time(place):
    optimizer, states = eight_weights(place)
    expected = snapshot(optimizer)["state"]
    for key in MOMENTS:
        for state, before in zip(states, expected, strict=True):
            moment = state[key]
            assert_same_bits(moment, with_float_moments(before)[key])
            assert sum("exp_avg_int8" not in other for other in states) <= 2
    assert_same_bits(snapshot(optimizer)["state"][:6], expected[:6])


@pytest.mark.parametrize(
    "hold", [lambda t: t, lambda t: t[:], lambda t: t.data, torch.Tensor.numpy]
)
def test_int8_moments_that_were_edited_or_are_still_held_stay_as_they_are(place, hold):
    _, (edited, held, *others) = eight_weights(place)
    edited["exp_avg"].data.fill_(0.123)
    moment = hold(held["exp_avg_sq"])
    for state in others:
        state["exp_avg"].norm()
    moment[...] = 0.456
    assert_same_bits(edited["exp_avg"], torch.full(INT8_SHAPE, 0.123))
    assert_same_bits(held["exp_avg_sq"], torch.full(INT8_SHAPE, 0.456))


def test_a_state_dict_whose_moments_were_resized_loads():
    twins = Twins(torch.clone, torch.bfloat16, [(4, 3)])
    twins.train(1)
    saved = twins.ours.state_dict()
    saved["state"][0].update({key: saved["state"][0][key][:2] for key in MOMENTS})
    other = hostadam.AdamW([param := twins.params[0].detach()[:2].clone()])
    other.load_state_dict(saved)
    assert_same_bits(other.state[param], {k: saved["state"][0][k] for k in ("step", *MOMENTS)})


def test_the_count_and_the_rounding_noise_go_on_past_what_fp32_can_count():
    param = torch.zeros(3200)
    param.grad = torch.ones(3200)
    optimizer = hostadam.Adam([param], state_dtype="bfloat16")
    optimizer.step()
    optimizer.state[param]["step"].fill_(2**24 - 2)
    optimizer.state[param]["exp_avg_sq"].fill_(1)
    param.grad.zero_()
    for _ in range(1001):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[param]["step"].item() == 2**24 + 999
    median = optimizer.state[param]["exp_avg_sq"].float().median().item()
    assert median == pytest.approx(0.999**1001, rel=0.03)


@pytest.mark.gpu
def test_state_that_was_moved_to_the_gpu_comes_back_with_one_message(caplog):
    twins = Twins(torch.Tensor.cuda, torch.bfloat16)
    for _ in range(3):
        twins.train(1)
        for state in twins.ours.state.values():
            state.update({key: value.cuda() for key, value in state.items()})
    assert caplog.text.count("optimizer state on a GPU") == 1
