"""bfloat16 and int8 moments."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hostadam
from hostadam import _core
from hostadam._step import plan
from twins import (
    DTYPES,
    FORMATS,
    INT8_SHAPE,
    Twins,
    assert_follows,
    assert_same_bits,
    precise,
    snapshot,
    through_a_file,
    with_float_moments,
)

REDUCED = FORMATS[1:]
# The widest gap between neighbouring values, relative to the lower.
UNIT = {"float32": 2**-23, "bfloat16": 2**-7, "int8": 2**-3}


def moments(optimizer, param):
    state = with_float_moments(optimizer.state[param])
    return state["exp_avg"].float().clone(), state["exp_avg_sq"].float().clone()


def run(place, state_dtype, steps=4, **extras):
    torch.manual_seed(1)
    shapes = [(300_001,), INT8_SHAPE, (), (0,)]
    twins = Twins(place, torch.bfloat16, shapes, extras={"state_dtype": state_dtype, **extras})
    for _ in range(steps):
        twins.give_grads()
        twins.ours.step()
    return twins


@pytest.mark.parametrize("state_dtype", REDUCED)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("amsgrad", [False, True])
def test_each_step_is_torchs_from_the_stored_moments_then_rounded(
    place, state_dtype, dtype, amsgrad
):
    shapes = [(4096 + n,) for n in (0, 1, 31, 33)] + [torch.randn(457, 9).T.to(dtype)]
    twins = Twins(place, dtype, shapes, extras={"state_dtype": state_dtype}, amsgrad=amsgrad)
    for _ in range(4):
        twins.give_grads()
        twins.step()
        for param, twin in zip(twins.params, twins.copies, strict=True):
            torch.testing.assert_close(precise(param, twins.ours.state[param]), twin.detach())
            theirs = twins.theirs.state[twin]
            for key, ours in zip(
                ("exp_avg", "exp_avg_sq"), moments(twins.ours, param), strict=True
            ):
                floor = theirs[key].abs().max().item() * 2**-15
                torch.testing.assert_close(ours, theirs[key], rtol=UNIT[state_dtype], atol=floor)
                theirs[key].copy_(ours)


@pytest.mark.parametrize("state_dtype", REDUCED)
def test_the_second_moment_decays_and_grows_at_the_right_rate(state_dtype):
    param = torch.zeros(4096)
    optimizer = hostadam.Adam([param], state_dtype=state_dtype)
    expected = 0.0
    for grad in [1.0] * 1000 + [0.0] * 1000:
        param.grad = torch.full_like(param, grad)
        optimizer.step()
        expected = 0.999 * expected + 0.001 * grad
    assert moments(optimizer, param)[1].mean().item() == pytest.approx(expected, rel=0.02)


@given(st.lists(st.floats(-30, 15), min_size=32, max_size=32), st.integers(0, 99))
def test_int8_never_gives_a_small_element_a_large_update(exponents, seed):
    """fp32 Adam moves an element by at most (1 - beta1) / sqrt(1 - beta2) = 3.2 times lr."""
    generator = torch.Generator().manual_seed(seed)
    param, sizes = torch.zeros(128, 32), 10 ** torch.tensor(exponents)
    optimizer = hostadam.Adam([param], lr=1.0, eps=1e-15, state_dtype="int8", seed=seed)
    for _ in range(40):
        present = torch.rand(32, generator=generator) < 0.5
        param.grad = (sizes * torch.randn(32, generator=generator) * present).repeat(128, 1)
        optimizer.step()
        assert param.abs().max() < 3.2
        param.zero_()


@pytest.mark.parametrize("state_dtype", REDUCED)
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_gradient_still_shows_in_its_weight(state_dtype, bad):
    param = torch.ones(4100)
    optimizer = hostadam.Adam([param], state_dtype=state_dtype)
    for last in (bad, 1.0):
        param.grad = torch.tensor([1.0] * 4099 + [last])
        optimizer.step()
    assert param.isnan().tolist() == [False] * 4099 + [True]
    assert not moments(optimizer, param)[1][-1].isfinite()


@pytest.mark.parametrize("state_dtype", REDUCED)
def test_bits_depend_on_the_seed_and_on_nothing_else(monkeypatch, place, state_dtype):
    expected = snapshot(run(torch.clone, state_dtype, num_threads=1).ours)
    for isa in _core.available_isas():
        monkeypatch.setenv("HOSTADAM_ISA", isa)
        assert_same_bits(snapshot(run(place, state_dtype).ours), expected)
    assert_same_bits(snapshot(run(place, state_dtype, overlap=True).ours), expected)
    other = snapshot(run(place, state_dtype, seed=1).ours)
    assert not torch.equal(other["weights"][0], expected["weights"][0])


@pytest.mark.parametrize(("saved_as", "loaded_as"), list(itertools.product(FORMATS, FORMATS)))
def test_any_checkpoint_loads_into_any_format(saved_as, loaded_as):
    twins = run(torch.clone, saved_as, seed=7)
    params = [p.detach().clone() for p in twins.params]
    other = hostadam.AdamW(params, state_dtype=getattr(torch, loaded_as))
    other.load_state_dict(through_a_file(twins.ours.state_dict()))
    error = UNIT[loaded_as] / 2 if UNIT[loaded_as] > UNIT[saved_as] else 0
    for param, source in zip(params[:2], twins.params, strict=False):
        for ours, theirs in zip(moments(other, param), moments(twins.ours, source), strict=True):
            floor = theirs.abs().max().item() * 2**-15 * (error > 0)
            torch.testing.assert_close(ours, theirs, rtol=error, atol=floor)

    for param, source in zip(params, twins.params, strict=True):
        param.grad = source.grad
    other.step()
    twins.ours.step()
    count = sum(p.numel() for p in params)
    size = other.stats()["host_bytes"]["total"] / count
    assert size == pytest.approx({"float32": 10, "bfloat16": 6, "int8": 4.125}[loaded_as], rel=1e-3)
    if saved_as == loaded_as:
        assert_same_bits(snapshot(other), snapshot(twins.ours))


def test_formats_by_group_a_change_mid_run_and_pickling():
    params = [torch.randn(4102) for _ in range(3)]
    names = ["BF16", torch.int8, "fp32"]
    optimizer = hostadam.FusedAdam(
        [{"params": p, "state_dtype": name} for p, name in zip(params, names, strict=True)]
    )
    for param in params:
        param.grad = torch.ones(4102)
    optimizer.step()
    assert optimizer.stats()["host_bytes"]["moments"] == 4102 * 4 + (4102 * 2 + 129 * 4) + 4102 * 8
    other = copy.deepcopy(optimizer)
    for stepper in (optimizer, other):
        stepper.param_groups[0]["state_dtype"] = "int8"
        stepper.param_groups[1]["state_dtype"] = "float32"
        stepper.step()
    assert_same_bits(snapshot(other), snapshot(optimizer))
    assert optimizer.state[params[1]].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert optimizer.state[params[1]]["exp_avg"].mean().item() == pytest.approx(0.19, rel=0.05)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_a_small_weight_has_torchs_moments_beside_int8_ones_on_the_fast_path(place, weights):
    twins = Twins(place, weights, [(4095,), (64, 64), (2,)], extras={"state_dtype": "int8"})
    for _ in range(3):
        twins.give_grads()
        for params in (twins.params, twins.copies):
            params[2].grad[0] *= 2**20
        twins.step()
    assert ["exp_avg_int8" in state for state in twins.ours.state.values()] == [False, True, False]
    for param, twin in zip(twins.params[::2], twins.copies[::2], strict=True):
        assert_follows(param, twins.ours.state[param], twin, twins.theirs.state[twin])
    assert plan.ready_plan(twins.ours.param_groups, twins.ours.state) is not None


def test_torch_cannot_mistake_int8_state_and_we_refuse_it_back():
    twins = run(torch.clone, "int8")
    torchs = torch.optim.AdamW(twins.params)
    torchs.load_state_dict(through_a_file(twins.ours.state_dict()))
    with pytest.raises(KeyError, match="exp_avg"):
        torchs.step()
    with pytest.raises(ValueError, match=r"exp_avg_int8 has dtype torch\.bfloat16"):
        twins.ours.load_state_dict(torchs.state_dict())


@pytest.mark.parametrize("options", [{"state_dtype": "float16"}, {"seed": -1}, {"seed": 0.5}])
def test_bad_settings(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        hostadam.AdamW([torch.ones(1)], **options)
