"""State that `gpu_state_bytes` keeps on the GPU."""

import copy
import gc
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import hostadam
from hostadam._state.store import Store
from overlapped import Awkward, Pair, batches
from twins import DTYPES, Twins, assert_follows, assert_same_bits, snapshot, through_a_file

pytestmark = pytest.mark.gpu
# The budget holds the first two, which take several slices and one.
SHAPES = [torch.Size([70, 50]), torch.Size([]), torch.Size([9000])]
BUDGET = "80 KiB"


@pytest.fixture(autouse=True)
def _the_whole_budget():
    """An earlier test's optimizer may be waiting for the garbage collector."""
    gc.collect()


def on_the_host(state):
    return {key: torch.as_tensor(value).cpu() for key, value in state.items()}


def error_from_rounding(beta):
    """CUDA's fused kernel rounds beta2 to fp32 before it takes 1 - beta2 (fused_adam_utils.cuh).

    That factor scales each term of the second moment, and at 0.999 it is off by 1.3e-5. The same
    error in beta1, and in the powers of either, is below the roundings that every step is allowed.
    """
    return abs(torch.tensor(beta).item() - beta) / (1 - beta)


def check(twins):
    """State that is on the host now may have been on the GPU before a load."""
    more_error = {"exp_avg_sq": error_from_rounding(twins.ours.defaults["betas"][1])}
    for param, twin in zip(twins.params, twins.copies, strict=True):
        state = on_the_host(twins.ours.state[param])
        assert_follows(param, state, twin, twins.theirs.state[twin], more_error)


def train(twins, steps=2):
    for _ in range(steps):
        twins.give_grads()
        twins.step()
    check(twins)


def places(optimizer):
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [dict(optimizer.state[p]).get("exp_avg", torch.ones(())).is_cuda for p in params]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"name": "Adam", "weight_decay": 0.1, "maximize": True}])
def test_both_parts_follow_torch_at_fp32_precision(dtype, options, caplog):
    starts = [torch.randn(50, 70).T.to(dtype), *SHAPES[1:]]
    twins = Twins(torch.Tensor.cuda, dtype, starts, extras={"gpu_state_bytes": BUDGET}, **options)
    train(twins, 4)
    assert places(twins.ours) == [True, True, False]
    assert twins.ours.updated_elements == 4 * 9000
    assert not caplog.messages


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_models_weight_is_the_truth_and_a_nan_stays_one(dtype):
    param = torch.randn(4).to(dtype).cuda()
    optimizer = hostadam.AdamW([param], lr=1e-4, gpu_state_bytes=BUDGET)
    param.grad = torch.ones_like(param)
    optimizer.step()
    param.data.copy_(torch.tensor([0.0, 3.0, 1.0, 1.0]))
    optimizer.param_groups[0]["lr"] = 0.0
    # These are the bits of CUDA's own NaN.
    optimizer.state[param]["exp_avg"].view(torch.int32)[3] = 0x7FFFFFFF
    optimizer.step()
    assert_same_bits(param[:3].float().cpu(), torch.tensor([0.0, 3.0, 1.0]))
    assert param[3].isnan()


def test_there_is_one_norm_and_one_decision_to_skip():
    plain, split = (Pair(nn.Module.cuda, max_grad_norm=0.05, eps=1e-4) for _ in range(2))
    split.model.load_state_dict(plain.plain_model.state_dict())
    settings = {
        "lr": 0.01,
        "eps": 1e-4,
        "max_grad_norm": 0.05,
        "overlap": True,
        "offload_gradients": True,
    }
    optimizer = hostadam.AdamW(split.model.parameters(), gpu_state_bytes="40KiB", **settings)
    for model, stepper in ((split.model, optimizer), (plain.plain_model, plain.plain)):
        for seed in range(4):
            model(seed).backward()
            if seed == 2:
                model.embed.weight.grad[0, 0] = torch.nan
                with pytest.warns(RuntimeWarning, match="skipped a step"):
                    stepper.step()
            else:
                stepper.step()
            stepper.zero_grad()
    assert set(places(optimizer)) == {True, False}
    assert optimizer.grad_norm == pytest.approx(plain.plain.grad_norm, rel=1e-4)
    close = {"rtol": 1e-3, "atol": 1e-6, "check_device": False}
    torch.testing.assert_close(snapshot(optimizer), snapshot(plain.plain), **close)


@pytest.mark.parametrize("budgets", [(BUDGET, 0), (0, BUDGET), (BUDGET, "1MiB"), ("1MiB", BUDGET)])
def test_a_checkpoint_loads_under_any_other_budget_and_is_not_shared(budgets):
    twins = Twins(torch.Tensor.cuda, torch.bfloat16, SHAPES, extras={"gpu_state_bytes": budgets[0]})
    train(twins)
    saved = through_a_file(twins.ours.state_dict())
    pristine = copy.deepcopy(saved)
    twins.ours = hostadam.AdamW(twins.params, gpu_state_bytes=budgets[1])
    twins.ours.load_state_dict(saved)
    assert sum(places(twins.ours)) == {0: 0, BUDGET: 2, "1MiB": 3}[budgets[1]]
    train(twins)
    assert_same_bits(saved["state"], pristine["state"])


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
@pytest.mark.parametrize("budget", ["20KiB", "1MiB"])
def test_a_resumed_or_copied_run_has_the_same_places_and_bits(state_dtype, budget):
    """The optimizer lists the parameters against the order of the forward."""

    def start():
        torch.manual_seed(0)
        model = Awkward().to("cuda", torch.bfloat16)
        settings = {
            "gpu_state_bytes": budget,
            "state_dtype": state_dtype,
            "overlap": True,
            "offload_gradients": True,
        }
        return model, hostadam.AdamW(list(model.parameters())[::-1], lr=0.01, **settings)

    def run(model, optimizer):
        for seeds in batches(3, 3):
            for seed in seeds:
                model(seed).backward()
            optimizer.step()
            optimizer.zero_grad()
        return places(optimizer), snapshot(optimizer)

    def resume():
        pair = start()
        for target, state_dict in zip(pair, saved, strict=True):
            target.load_state_dict(state_dict)
        return pair

    run(*(pair := start()))
    saved = [through_a_file(part.state_dict(), map_location="cpu") for part in pair]
    pickled, expected = pickle.dumps(pair), run(*pair)
    assert ("hostadam_gpu_state" in saved[1]["param_groups"][0]) == (budget == "20KiB")
    del pair
    for revive in (resume, lambda: pickle.loads(pickled)):
        gc.collect()
        assert_same_bits(run(*revive()), expected)


def test_the_optimizers_of_a_process_share_the_budget():
    params = [torch.zeros(75_000, device="cuda") for _ in range(4)]
    optimizers = [hostadam.AdamW([param], gpu_state_bytes="2MiB") for param in params]
    for param, optimizer in zip(params, optimizers, strict=True):
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert [places(optimizer)[0] for optimizer in optimizers] == [True, True, False, False]
    del optimizers
    (optimizer := hostadam.AdamW(params, gpu_state_bytes="2MiB")).step()
    assert places(optimizer) == [True, True, False, False]


def test_a_masked_weight_stays_infinite():
    param = torch.randn(64).to("cuda", torch.bfloat16)
    optimizer = hostadam.AdamW([param], gpu_state_bytes=BUDGET)
    for step in range(3):
        param.grad = torch.randn_like(param)
        if step == 2:
            param.fill_(-torch.inf)
        optimizer.step()
    assert (places(optimizer), bool(param.isneginf().all())) == ([True], True)


def test_a_load_that_fails_leaves_the_places_and_a_bad_record_is_named():
    twins = Twins(torch.Tensor.cuda, shapes=SHAPES, extras={"gpu_state_bytes": BUDGET})
    train(twins)
    saved = twins.ours.state_dict()
    saved["param_groups"][0]["hostadam_gpu_state"] = "all"
    with pytest.raises(ValueError, match="hostadam_gpu_state must be a list of positions"):
        twins.ours.load_state_dict(saved)
    saved["param_groups"][0]["hostadam_gpu_state"] = [1]
    failing = mock.patch.object(Store, "reserve_load", side_effect=MemoryError)
    with failing, pytest.raises(MemoryError):
        twins.ours.load_state_dict(saved)
    train(twins)
    assert places(twins.ours) == [True, True, False]


def test_the_layers_that_the_forward_needs_first_are_kept_with_their_gradients():
    layers = [nn.Linear(64, 64, bias=False) for _ in range(5)]
    model = nn.Sequential(*layers).cuda()
    backwards = [layer.weight for layer in reversed(layers)]
    optimizer = hostadam.AdamW(
        backwards, gpu_state_bytes="120KiB", overlap=True, offload_gradients=True
    )
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(64, device="cuda")).sum().backward()
        optimizer.step()
    assert places(optimizer) == [False, False, False, True, True]
    stats = optimizer.stats()
    assert (stats["gpu_state_bytes"], stats["host_bytes"]["gradients"]) == (
        2 * 8 << 12,
        3 * 4 << 12,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("budget", [300_000, 30_000_000])
def test_the_budget_is_never_exceeded(dtype, budget):
    sizes = [budget // 23, budget // 40, budget // 300, budget // 10, *[budget // 1000] * 20]
    params = [torch.ones(size, dtype=dtype, device="cuda") for size in sizes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = hostadam.AdamW(params, gpu_state_bytes=budget, amsgrad=True, max_grad_norm=1.0)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(2):
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    kept = sum(p.nbytes for p, is_kept in zip(params, places(optimizer), strict=True) if is_kept)
    assert 0.6 * budget < torch.cuda.max_memory_allocated() - before + kept <= budget


def test_a_frozen_layer_gives_its_place_to_another():
    def run(budget):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))).cuda()
        optimizer = hostadam.AdamW(
            model.parameters(), gpu_state_bytes=budget, overlap=True, offload_gradients=True
        )
        for step in range(4):
            model[0].requires_grad_(step < 2)
            model(torch.ones(64, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert places(optimizer) == [False, bool(budget), False, False]
        return snapshot(optimizer)

    torch.testing.assert_close(run("70KiB"), run(0), check_device=False, rtol=1e-4, atol=1e-6)


def test_a_bad_size():
    with pytest.raises(ValueError, match="gpu_state_bytes must be a number of bytes or a size"):
        hostadam.AdamW([torch.ones(1)], gpu_state_bytes="-1GiB")
