"""The update is torch's, for every format, layout and history of gradients."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hostadam
from hostadam import _core
from twins import DTYPES, Twins, assert_same_bits, precise, snapshot


@pytest.mark.parametrize("isa", _core.available_isas())
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("grad_dtype", DTYPES)
def test_every_format_and_length(monkeypatch, isa, dtype, grad_dtype):
    monkeypatch.setenv("HOSTADAM_ISA", isa.upper())
    lengths = [*range(131), 16383, 16385, 65537]
    twins = Twins(torch.clone, dtype, [(n,) for n in lengths], lr=0.01)
    assert twins.ours.stats()["isa"] == isa
    twins.train(dtype=grad_dtype)


@settings(max_examples=60)
@given(
    name=st.sampled_from(["Adam", "AdamW"]),
    dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
    shapes=st.lists(st.lists(st.integers(0, 40), max_size=3), min_size=1, max_size=8),
    options=st.fixed_dictionaries(
        {
            "lr": st.floats(0, 0.01),
            "betas": st.tuples(st.floats(0, 0.99), st.floats(0.9, 0.9999)),
            "eps": st.floats(1e-3, 0.1),
            "weight_decay": st.floats(0, 0.5),
            "amsgrad": st.booleans(),
            "maximize": st.booleans(),
        }
    ),
)
def test_any_options(place, name, dtypes, shapes, options):
    torch.manual_seed(0)
    Twins(place, dtypes[0], shapes, name, **options).train(dtype=dtypes[1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_run_stays_with_torch(dtype):
    Twins(torch.clone, dtype, amsgrad=True).train(300)


def test_bits_depend_on_neither_threads_nor_device_nor_grouping(place):
    def run(place, groups, **extras):
        torch.manual_seed(1)
        shapes = [(300_001,), (5,), (70_000,)]
        twins = Twins(place, torch.bfloat16, shapes, groups=groups, extras=extras)
        twins.train()
        return snapshot(twins.ours)

    expected = run(torch.clone, list, num_threads=1)
    assert_same_bits(run(place, lambda ps: [{"params": p} for p in ps], num_threads=64), expected)


def test_odd_offsets_leave_their_neighbours_alone(place):
    flat = place(torch.randn(400).bfloat16())
    before = flat.clone()
    param = flat[3:200].requires_grad_()
    if type(flat) is not torch.Tensor:
        param = torch.Tensor._make_subclass(type(flat), param, True)
    param.grad = place(torch.ones(197).bfloat16())
    hostadam.Adam([param], lr=0.5).step()
    assert torch.equal(flat[:3], before[:3])
    assert torch.equal(flat[200:], before[200:])
    torch.testing.assert_close(flat[3:200], before[3:200] - 0.5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_transposed_and_channels_last_weights(place, dtype):
    starts = [torch.randn(40, 9).T, torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)]
    twins = Twins(place, shapes=[start.to(dtype) for start in starts])
    addresses = [p.data_ptr() for p in twins.params]
    twins.train()
    for param, twin in zip(twins.params, twins.copies, strict=True):
        param.grad = place(twin.grad.to(dtype).contiguous())
        assert param.grad.stride() != param.stride()
    twins.step()
    twins.check()
    assert [p.data_ptr() for p in twins.params] == addresses


def test_a_weight_with_gaps_and_an_expanded_gradient(place):
    twins = Twins(place, torch.bfloat16, [(6, 5)])
    (param,), (twin,) = twins.params, twins.copies
    whole = place(torch.full((6, 10), 7.0).bfloat16())
    param.data = whole[:, ::2].copy_(twin.detach())
    twins.train()
    param.grad.data = place(torch.tensor(2.0).bfloat16()).expand(6, 5)
    twin.grad.fill_(2.0)
    twins.step()
    twins.check()
    assert torch.equal(whole[:, ::2], param)
    assert (whole[:, 1::2] == 7).all()


def test_a_lazily_negated_gradient():
    twins = Twins(torch.clone, shapes=[(), (4,)])
    twins.train()
    for param, twin in zip(twins.params, twins.copies, strict=True):
        param.grad = torch.randn(param.shape, dtype=torch.complex64).conj().imag
        twin.grad = param.grad.resolve_neg()
    twins.step()
    twins.check()


def test_a_parameter_listed_twice_is_updated_once(place):
    twins = Twins(place, extras={"max_grad_norm": 1e9})
    twins.ours.param_groups[0]["params"].append(twins.params[0])
    twins.train()
    expected = torch.nn.utils.get_total_norm([twin.grad for twin in twins.copies]).item()
    assert twins.ours.grad_norm == pytest.approx(expected)


def test_two_parameters_on_one_storage_each_apply_their_update(place):
    twins = Twins(place, shapes=[(300, 200), (200, 300)], weight_decay=0.5)
    for pair in (twins.params, twins.copies):
        pair[1].data = pair[0].data.T
    twins.train()


def test_each_parameter_counts_its_own_steps(place):
    twins = Twins(place, torch.bfloat16)
    for step in range(7):
        resting = step % 3 != 2
        before = snapshot(twins.ours)
        twins.train(1, skip=[1] if resting else [])
        if resting:
            after = snapshot(twins.ours)
            assert_same_bits([v[1] for v in after.values()], [v[1] for v in before.values()])
    assert [int(twins.ours.state[p]["step"]) for p in twins.params] == [7, 2, 7, 7]


def test_adam_and_adamw_keep_their_own_decay(place):
    def groups(params):
        return [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}]

    both = [
        Twins(place, name=n, groups=groups, lr=0.01, weight_decay=0.3) for n in ("Adam", "AdamW")
    ]
    for _ in range(4):
        for twins in both:
            twins.train(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_add_up(place, dtype):
    param = place(torch.ones(3, dtype=dtype)).requires_grad_()
    param.grad = place(torch.ones(3, dtype=dtype))
    optimizer = hostadam.Adam([param], lr=1e-5)
    for _ in range(2000):
        optimizer.step()
    assert precise(param, optimizer.state[param]).tolist() == pytest.approx([0.98] * 3, abs=1e-4)
    assert param.tolist() == [torch.tensor(0.98, dtype=dtype).item()] * 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("how", ["copy", "data_copy", "data_assign", "zero"])
def test_weights_loaded_mid_run_remain(place, dtype, how):
    twins = Twins(place, dtype, [(1000,)])
    twins.train()
    (param,) = twins.params
    loaded = torch.zeros(1000, dtype=dtype) if how == "zero" else torch.randn(1000).to(dtype)
    if how == "data_assign":
        param.data = place(loaded)
    else:
        (param.data if how == "data_copy" else param.detach()).copy_(loaded)
    twins.ours.param_groups[0]["lr"] = 0.0
    twins.ours.step()
    assert torch.equal(param.cpu(), loaded)


def test_a_model_cast_mid_run_keeps_its_moments():
    twins = Twins(torch.clone)
    twins.train()
    for param, twin in zip(twins.params, twins.copies, strict=True):
        param.data = param.data.bfloat16()
        twin.data = param.data.float()
    twins.train()


def test_accumulated_and_clipped_gradients():
    twins = Twins(torch.clone)
    for micro_batches in (1, 4, 3):
        weights = [[torch.randn_like(p) for p in twins.params] for _ in range(micro_batches)]
        for params, optimizer in ((twins.params, twins.ours), (twins.copies, twins.theirs)):
            optimizer.zero_grad()
            for batch in weights:
                sum((p * w).sum() for p, w in zip(params, batch, strict=True)).backward()
            torch.nn.utils.clip_grad_norm_(params, 0.5)
        twins.step()
        twins.check()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_without_clipping_a_bad_gradient_spreads_as_in_torch(place, dtype, bad):
    twins = Twins(place, dtype, amsgrad=True)
    twins.give_grads()
    twins.params[1].grad[-1] = twins.copies[1].grad[-1] = bad
    twins.step()
    twins.check()
    twins.train(1)
    assert twins.params[1].isnan().tolist() == [False] * 129 + [True]


def test_a_step_invalidates_a_graph_that_saved_the_weight():
    param = torch.ones(3, requires_grad=True)
    loss = (param * param).sum()
    param.grad = torch.ones(3)
    hostadam.AdamW([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
