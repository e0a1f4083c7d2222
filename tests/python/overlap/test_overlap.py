"""Overlap gives the plain step's bits, and skips nothing silently."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import hostadam
from hostadam._optim import attach
from overlapped import Awkward, Pair, batches
from twins import DTYPES, assert_same_bits, snapshot


@pytest.mark.parametrize(("limit", "fires"), [(0.05, True), (1e4, False)])
def test_200_steps_with_clipping(move, limit, fires):
    pair = Pair(move, torch.bfloat16, max_grad_norm=limit)
    pair.train(batches(200))
    pair.check()
    assert (pair.ours.grad_norm > limit) == fires
    assert pair.ours.grad_norm == pytest.approx(pair.plain.grad_norm, rel=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("waits", [False, True])
def test_formats_and_accumulation(move, dtype, micro_batches, waits):
    state_dtype = {torch.float32: "int8", torch.bfloat16: "bfloat16"}.get(dtype, "float32")
    settings = {"bytes_in_flight": 2000}
    pair = Pair(move, dtype, overlap=settings, state_dtype=state_dtype, amsgrad=True, eps=1e-4)
    attach.configure(pair.ours, {"overlap": not waits, "offload_gradients": True})
    pair.train([*batches(7, micro_batches), [0]])
    pair.check()
    count = sum(p.numel() for p in pair.model.parameters())
    stats = pair.ours.stats()
    assert stats["host_bytes"]["gradients"] <= count * (4 if micro_batches > 1 else dtype.itemsize)
    assert 0 < stats["overlap"]["peak_bytes_in_flight"] <= 2000 + pair.model.embed.weight.nbytes


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(move, reentrant):
    pair = Pair(move, torch.bfloat16, Awkward(reentrant))
    pair.train(batches(5))
    pair.check()


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("through_model", [True, False])
def test_each_way_of_clearing(move, to_none, through_model):
    pair = Pair(move, foreach=True)
    pair.train(batches(6), lambda model, opt: (model if through_model else opt).zero_grad(to_none))
    pair.check()


def test_gradients_that_are_never_cleared_keep_adding_up(move):
    pair = Pair(move, torch.bfloat16, max_grad_norm=1.0)
    pair.train([[0], [], [1, 2]], lambda *_: None)
    pair.check()


@pytest.mark.parametrize("to_none", [True, False])
def test_a_dropped_batch_leaves_no_trace(move, to_none):
    pair = Pair(move, max_grad_norm=1.0)
    pair.train(batches(2), lambda model, _: model.zero_grad(to_none))
    (pair.model(0) * float("nan")).backward()
    pair.model.zero_grad(to_none)
    pair.train([[1], [2]])
    pair.check()


def test_a_non_finite_norm_skips_the_step(move):
    pair = Pair(move, max_grad_norm=1.0)
    (pair.model(0) * float("inf")).backward()
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        pair.ours.step()
    pair.ours.zero_grad()
    pair.train(batches(2))
    pair.check()


def test_hyperparameters_are_those_at_step(move):
    def change(model, optimizer):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.5

    pair = Pair(move)
    pair.train(batches(4), change)
    pair.check()


def test_gradient_memory_is_freed_during_backward():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
    storages, alive = [], []

    def note(param):
        storages.append(weakref.ref(param.grad.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(note)
    optimizer = hostadam.AdamW(model.parameters())
    optimizer.overlap(model, offload_gradients=True, bytes_in_flight=2 * 64 * 64 * 4)
    model(torch.ones(64)).sum().backward()
    assert len(alive) == 12
    assert max(alive) <= 3


def test_new_unfrozen_strided_shared_and_hand_fed_parameters():
    def run(overlaps):
        torch.manual_seed(0)
        base = torch.randn(40, 40)
        views = [base[:10, ::2], base[20:].t(), base[20:30], torch.randn(5), torch.randn(0)]
        model = nn.ParameterList(views)
        model[3].requires_grad_(False)
        optimizer = hostadam.AdamW(model[:4].parameters(), lr=0.1)
        optimizer.overlap(model if overlaps else None, offload_gradients=True)
        for step in range(6):
            if step == 2:
                model[3].requires_grad_()
                optimizer.add_param_group({"params": [model[4]]})
            sum((p * p).sum() for p in model).backward()
            if step == 1:
                model[1].grad = torch.ones_like(model[1])
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(optimizer)

    assert_same_bits(run(True), run(False))


def test_turning_it_off_gives_the_gradients_back(move):
    pair = Pair(move)
    pair.train(batches(2))
    pair.backward(3, 4)
    pair.plain_backward(3, 4)
    pair.ours.overlap(None)
    assert_same_bits(*([p.grad for p in m.parameters()] for m in (pair.model, pair.plain_model)))
    pair.train([[], [5]])
    pair.check()
    assert pair.ours.stats()["overlap"] is None
    assert torch._C._len_torch_function_stack() == 0


def test_a_dropped_or_replaced_optimizer_lets_go_of_the_model():
    model = Awkward()
    first, second = hostadam.AdamW(model.parameters()), hostadam.AdamW(model.parameters())
    first.overlap(model, offload_gradients=True)
    second.overlap(model, offload_gradients=True)
    model(0).backward()
    second.step()
    second.zero_grad()
    assert first.stats()["host_bytes"]["gradients"] == 0
    del first, second
    gc.collect()
    model(0).backward()
    assert type(model.gain.grad) is torch.Tensor


def test_the_constructor_turns_it_on_for_a_model_that_is_moved_later_and_for_a_copy(move):
    pair = Pair(lambda m: m)
    pair.ours = hostadam.AdamW(
        pair.model.parameters(), lr=0.01, overlap="true", offload_gradients="TRUE"
    )
    move(pair.model)
    move(pair.plain_model)
    pair.train(batches(2))
    pair.model, pair.ours = copy.deepcopy((pair.model, pair.ours))
    pair.train(batches(2))
    pair.check()
    assert pair.ours.stats()["host_bytes"]["gradients"] > 0


def test_a_copy_keeps_the_overlap_that_the_method_turned_on():
    pair = Pair(lambda m: m, overlap={"bytes_in_flight": "1KiB"})
    pair.model, pair.ours = copy.deepcopy((pair.model, pair.ours))
    pair.train(batches(2))
    pair.check()
    assert 0 < pair.ours.stats()["overlap"]["peak_bytes_in_flight"] <= 1024 + 50 * 16 * 4


def test_offloading_alone_needs_no_mode_and_leaves_the_new_weights_in_place(move):
    pair = Pair(move)
    pair.ours = hostadam.AdamW(pair.model.parameters(), lr=0.01, offload_gradients="true")
    pair.train(batches(3, 2))
    assert torch._C._len_torch_function_stack() == 0
    assert not nn.modules.module._global_forward_pre_hooks
    assert not hostadam._core.is_any_updating()
    pair.check()
    assert pair.ours.stats()["host_bytes"]["gradients"] > 0


def test_many_optimizers_share_one_guard():
    for _ in range(400):
        weight = torch.zeros(3, requires_grad=True)
        optimizer = hostadam.AdamW([weight], overlap=True)
        weight.sum().backward()
        optimizer.step()
    assert torch._C._len_torch_function_stack() == 1


def test_two_optimizers_step_one_weight_in_their_order(place):
    ballast, weight = (place(torch.zeros(n)).requires_grad_() for n in (2_000_000, 64))
    # This update leaves -1, whatever the weight was.
    last = hostadam.AdamW([weight], lr=1, weight_decay=1)
    first = hostadam.AdamW([ballast, weight], lr=3, overlap=True, offload_gradients=False)
    for _ in range(3):
        ballast.grad, weight.grad = torch.ones_like(ballast), torch.ones_like(weight)
        first.step()
        last.step()
        torch.testing.assert_close(weight.cpu(), -torch.ones(64))


@pytest.mark.parametrize(("cores", "asked", "expected"), [(3, None, 0), (8, None, 7), (8, 4, 0)])
def test_background_work_leaves_a_core_for_launching(monkeypatch, cores, asked, expected):
    engines, engine = [], hostadam._core.Engine
    share = hostadam._host.cores.Share(cores, [], -1)
    monkeypatch.setattr(hostadam._host.cores, "share", lambda: share)
    monkeypatch.setattr(hostadam._core, "Engine", lambda *a: engines.append(a) or engine(*a))
    hostadam.AdamW(Awkward().parameters(), num_threads=asked, overlap=True)
    assert engines[-1][3] == expected


def test_bad_arguments():
    model = Awkward()
    optimizer = hostadam.AdamW(model.parameters(), max_grad_norm=1.0)
    for arguments, options, message in [
        ((model.parameters(),), {}, "takes the model"),
        ((Awkward(),), {}, "none of this optimizer's"),
        ((model,), {"bytes_in_flight": 0}, "at least one byte"),
        ((model,), {"micro_batches": 2}, "but not micro_batches"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.overlap(*arguments, **options)
    with pytest.raises(TypeError, match="in your own loop"):
        hostadam.overlap(model, offload_gradients=True)
