"""bf16 weights of 24 and 16 bits."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hostadam
from hostadam import _core, _options
from twins import FORMATS, Twins, assert_same_bits, precise, snapshot, through_a_file

BITS = [32, 24, 16]
SHORT = BITS[1:]
KEYS = {32: {"remainder"}, 24: {"remainder_int8"}, 16: set()}


def last_place(bits):
    """The widest gap between neighbouring values, relative to the lower."""
    return 2.0 ** (9 - bits)


def run(place, weight_bits, steps=3, **extras):
    torch.manual_seed(1)
    shapes = [(300_001,), (), torch.randn(40, 9).T.bfloat16(), (0,)]
    twins = Twins(place, torch.bfloat16, shapes, extras={"weight_bits": weight_bits, **extras})
    for _ in range(steps):
        twins.give_grads()
        twins.ours.step()
    return twins


def values(optimizer):
    return [precise(p, optimizer.state[p]) for p in optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize("weight_bits", SHORT)
@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_each_step_is_torchs_from_the_stored_weight_then_rounded(
    place, weight_bits, grad_dtype, amsgrad
):
    shapes = [(n,) for n in (1, 31, 32, 33, 130)] + [torch.randn(40, 9).T.bfloat16()]
    extras = {"weight_bits": weight_bits}
    twins = Twins(place, torch.bfloat16, shapes, extras=extras, amsgrad=amsgrad, lr=0.01)
    for _ in range(4):
        twins.give_grads(grad_dtype)
        twins.step()
        for param, twin in zip(twins.params, twins.copies, strict=True):
            state, theirs = twins.ours.state[param], twins.theirs.state[twin]
            assert state.keys() - theirs.keys() == KEYS[weight_bits]
            for key in theirs:
                torch.testing.assert_close(state[key], theirs[key])
            ours = precise(param, state)
            torch.testing.assert_close(ours, twin.data, rtol=last_place(weight_bits), atol=1e-8)
            twin.data.copy_(ours)


@pytest.mark.parametrize("weight_bits", SHORT)
@pytest.mark.parametrize("state_dtype", FORMATS)
def test_updates_far_below_the_last_place_add_up(weight_bits, state_dtype):
    param, lr = torch.full((8192,), 1.5, dtype=torch.bfloat16), last_place(weight_bits) / 16
    optimizer = hostadam.Adam([param], lr, weight_bits=weight_bits, state_dtype=state_dtype)
    param.grad = torch.ones_like(param)
    for _ in range(300):
        optimizer.step()
    assert (1.5 - values(optimizer)[0]).mean().item() == pytest.approx(300 * lr, rel=0.03)


@pytest.mark.parametrize("weight_bits", SHORT)
@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_bits_depend_on_the_seed_and_on_nothing_else(monkeypatch, place, weight_bits, state_dtype):
    expected = snapshot(run(torch.clone, weight_bits, state_dtype=state_dtype, num_threads=1).ours)
    for isa in _core.available_isas():
        monkeypatch.setenv("HOSTADAM_ISA", isa)
        assert_same_bits(snapshot(run(place, weight_bits, state_dtype=state_dtype).ours), expected)
    other = snapshot(run(place, weight_bits, state_dtype=state_dtype, seed=1).ours)
    assert not torch.equal(other["weights"][0], expected["weights"][0])


@pytest.mark.parametrize("weight_bits", SHORT)
def test_a_non_contiguous_weight_gets_the_same_bits(weight_bits):
    spread = torch.randn(700, 6).bfloat16()[:, ::2]
    params = [spread, spread.contiguous()]
    optimizer = hostadam.AdamW(params, weight_bits=weight_bits)
    params[0].grad = params[1].grad = torch.randn(700, 3).bfloat16()
    optimizer.step()
    assert_same_bits(*values(optimizer))


@pytest.mark.parametrize("weight_bits", SHORT)
def test_every_weight_survives_a_step_of_zero_and_bad_gradients_show(weight_bits):
    param = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    expected = param.clone()
    optimizer = hostadam.Adam([param], lr=0, eps=1e-30, weight_bits=weight_bits)
    param.grad = torch.zeros_like(param)
    param.grad[50_000], expected[50_000] = float("inf"), float("nan")
    optimizer.step()
    torch.testing.assert_close(param, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("saved_as", "loaded_as"), list(itertools.product(BITS, BITS)))
@pytest.mark.parametrize("by", ["loading", "editing the group"])
def test_any_state_converts_to_any_width(saved_as, loaded_as, by):
    twins = run(torch.clone, saved_as, seed=7)
    params = [p.detach().clone() for p in twins.params]
    other = hostadam.AdamW(params, weight_bits=loaded_as if by == "loading" else saved_as)
    other.load_state_dict(through_a_file(twins.ours.state_dict()))
    for param, source in zip(params, twins.params, strict=True):
        param.grad = source.grad
    if by != "loading":
        other.param_groups[0].update(weight_bits=loaded_as, lr=0.0)
        other.step()
    assert _options.Precision.of(other.param_groups[0]).weight_bits == loaded_as
    assert_same_bits(params, [p.detach() for p in twins.params])
    # Just below a tie of the bf16 weight, which must not change, the nearest value is out of reach.
    error = last_place(loaded_as) * (loaded_as < saved_as)
    torch.testing.assert_close(values(other), values(twins.ours), rtol=error, atol=0)
    if saved_as > loaded_as:
        relative = (values(other)[0] / values(twins.ours)[0]).double() - 1
        assert relative.mean().abs() < error / 100

    other.step()
    twins.ours.step()
    assert other.state[params[0]].keys() - {"step", "exp_avg", "exp_avg_sq"} == KEYS[loaded_as]
    low_bytes = other.stats()["host_bytes"]["weight_precision"]
    assert low_bytes == sum(p.numel() for p in params) * (loaded_as - 16) // 8
    if saved_as == loaded_as and by == "loading":
        assert_same_bits(snapshot(other), snapshot(twins.ours))


@given(st.lists(st.integers(0x00800000, 0x7F000000), min_size=1), st.booleans())
def test_an_fp32_master_converts_to_24_bits(patterns, is_negative):
    ties = [pattern >> 16 << 16 | 0x8000 for pattern in patterns]
    master = torch.tensor(patterns + ties).int().view(torch.float32) * (1 - 2 * is_negative)
    param = master.bfloat16()
    optimizer = hostadam.AdamW([param], weight_bits=24)
    moments = dict.fromkeys(("exp_avg", "exp_avg_sq"), torch.zeros_like(master))
    state = {0: {"step": 1, "master": master, **moments}}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    assert "master" not in optimizer.state[param]
    torch.testing.assert_close(values(optimizer)[0], master, rtol=last_place(24), atol=0)


def test_each_group_has_its_own_width_which_survives_a_copy():
    params = [torch.randn(70).bfloat16() for _ in range(3)] + [torch.randn(70)]
    widths = ["24", 16.0, 32, 24]
    optimizer = hostadam.FusedAdam(
        [{"params": p, "weight_bits": bits} for p, bits in zip(params, widths, strict=True)]
    )
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert optimizer.stats()["host_bytes"]["weight_precision"] == 70 * (1 + 0 + 2 + 0)
    other = copy.deepcopy(optimizer)
    optimizer.step()
    other.step()
    assert_same_bits(snapshot(other), snapshot(optimizer))
    assert "weight_bits" not in hostadam.AdamW(params, weight_bits="32").param_groups[0]


@pytest.mark.parametrize("weight_bits", SHORT)
def test_fp32_weights_stay_exact_and_fp16_weights_are_refused(weight_bits):
    twins = Twins(torch.clone, extras={"weight_bits": weight_bits})
    twins.train()
    twins = Twins(torch.clone, torch.float16)
    with pytest.raises(ValueError, match="is for bfloat16 weights"):
        hostadam.AdamW(twins.params, weight_bits=weight_bits)
    twins.train()
    twins.ours.param_groups[0]["weight_bits"] = weight_bits
    with pytest.raises(ValueError, match=r"cannot update .* is for bfloat16 weights"):
        twins.ours.step()
    twins.check()


@pytest.mark.parametrize("value", [8, 24.5, "bf16", None, True])
def test_a_bad_width(value):
    with pytest.raises(ValueError, match="weight_bits must be"):
        hostadam.AdamW([torch.ones(1)], weight_bits=value)


@pytest.mark.parametrize(
    ("value", "nbytes"),
    [
        (0, 0),
        (2e10, 20 * 10**9),
        ("2e+10", 20 * 10**9),
        ("1,000,000", 10**6),
        ("512 B", 512),
        ("20GiB", 20 << 30),
        ("20Gi", 20 << 30),
        ("20g", 20 << 30),
        (" 1.5 gb", 15 * 10**8),
        (".5MiB", 1 << 19),
    ],
)
def test_sizes_as_people_write_them(value, nbytes):
    assert _options.byte_count("size", value) == nbytes


@pytest.mark.parametrize("value", [-1, "1,5GB", "GB", "20 gigs", float("inf"), "1e99", None, True])
def test_a_bad_size(value):
    with pytest.raises(ValueError, match="size must be a number of bytes"):
        _options.byte_count("size", value)
