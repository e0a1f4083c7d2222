"""An offloaded `.grad` behaves as the tensor that it stands for."""

import copy
import gc
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import hostadam
from hostadam._gradients import offloaded_gradient
from overlapped import GRADIENT_USES, Pair, batches, offloading
from twins import DTYPES, assert_same_bits, snapshot, through_a_file


def both(pair):
    return (pair.model, pair.ours), (pair.plain_model, pair.plain)


def unchanged_loop(model, optimizer, steps=6, foreach=None):
    """Scales the loss, accumulates, clips and skips, as a loop written for torch's AdamW does."""
    scaler, norms = torch.amp.GradScaler(model.gain.device.type, init_scale=4.0), []
    for step in range(steps):
        for part in range(2):
            scaler.scale(model(2 * step + part) * (torch.inf if step == 2 else 1)).backward()
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
    return norms[:2] + norms[3:], scaler.get_scale()


@pytest.mark.parametrize("foreach", [None, False])
def test_an_unchanged_loop_gets_the_plain_results_and_no_gradient_comes_back(
    move, monkeypatch, foreach
):
    monkeypatch.setattr(offloaded_gradient, "_run_on_copies", None)
    pair = Pair(move, eps=1e-4)
    ours, plain = (unchanged_loop(*side, foreach=foreach) for side in both(pair))
    torch.testing.assert_close(ours, plain, rtol=1e-5, atol=0)
    torch.testing.assert_close(snapshot(pair.ours), snapshot(pair.plain), rtol=1e-4, atol=1e-6)
    assert ours[1] == 2.0


def test_the_loop_gets_the_same_bits_from_gradients_that_are_left_in_place(move):
    pair = Pair(move, overlap={"offload_gradients": False})
    assert_same_bits(*(unchanged_loop(*side) for side in both(pair)))
    pair.check()
    assert pair.ours.stats()["host_bytes"]["gradients"] == 0


@pytest.mark.parametrize("limit", [None, 0.1])
def test_fp16_weights_under_a_grad_scaler(move, limit):
    pair = Pair(move, torch.float16, max_grad_norm=limit)
    for model, optimizer in both(pair):
        scaler = torch.amp.GradScaler(model.gain.device.type, init_scale=4.0)
        for seed in range(4):
            scaler.scale(model(seed) * (torch.inf if seed == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    pair.check()
    assert pair.ours.skipped_steps == 1


@pytest.mark.gpu
def test_clipping_takes_the_sums_from_the_arrival_and_reads_its_factor_once():
    pair = Pair(nn.Module.cuda)
    pair.backward(1, 2)
    pair.ours.synchronize()
    reads = []

    grads = [p.grad for p in pair.model.parameters() if p.grad is not None]
    expected = torch.cat([g.flatten() for g in grads]).norm()
    # The sums must not come from another pass over these values.
    for grad in grads:
        grad.on_host.buffer.tensor.fill_(torch.nan)
    norm = nn.utils.clip_grad_norm_(pair.model.parameters(), 0.1, foreach=False)
    torch.testing.assert_close(norm, expected)
    factor = torch.tensor(0.5, device="cuda")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "__float__", lambda t: reads.append(t) or t.item())
        torch._foreach_mul_(grads, factor)
        assert len(reads) == 1
    factor.data.add_(1)
    grads[0].mul_(factor)
    assert grads[0].on_host.buffer.scale == pytest.approx(0.75 * 0.1 / norm.item(), rel=1e-4)


def test_the_norm_covers_another_optimizers_part_of_the_model(move):
    def run(overlaps):
        torch.manual_seed(0)
        model = move(nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 3)))
        other = torch.optim.Muon(model[0].parameters())
        ours = hostadam.AdamW(model[1].parameters(), **offloading(overlaps))
        for _ in range(3):
            model(torch.randn(4, 8).to(model[0].weight.device)).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            ours.step()
            other.step()
            model.zero_grad()
        assert (ours.stats()["host_bytes"]["gradients"] > 0) == overlaps
        return snapshot(ours)

    torch.testing.assert_close(run(True), run(False), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("name", GRADIENT_USES)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_any_other_use_gives_torchs_result(move, dtype, name):
    def run(overlaps):
        torch.manual_seed(0)
        model = move(nn.Linear(4, 6, bias=False).to(dtype))
        optimizer, seen = hostadam.AdamW(model.parameters(), **offloading(overlaps)), []
        for _ in range(3):
            x = torch.randint(-4, 5, (4,)).to(model.weight)
            (model(x) * torch.arange(6).to(x)).sum().backward()
            model.weight.grad.mul_(0.5)
            seen.append(GRADIENT_USES[name](model.weight))
            seen.append(model.weight.grad.clone())
            optimizer.step()
            optimizer.zero_grad()
        return seen, snapshot(optimizer)

    assert_same_bits(run(True), run(False))


def test_copies_of_a_gradient_are_ordinary_tensors(move):
    pair = Pair(move)
    pair.backward(1)
    pair.plain_backward(1)
    grad, expected = pair.model.shared.weight.grad, pair.plain_model.shared.weight.grad
    for twin in (copy.deepcopy(grad), pickle.loads(pickle.dumps(grad)), through_a_file(grad)):
        assert type(twin) is torch.Tensor
        assert_same_bits(twin, expected)
    assert repr(grad) == repr(expected)
    assert f"{grad[0, 0]:.3f}" == f"{expected[0, 0]:.3f}"


def test_only_the_first_slow_use_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(offloaded_gradient, "_has_logged", False)
    pair = Pair(lambda m: m)
    pair.backward(1)
    nn.utils.clip_grad_norm_(pair.model.parameters(), 1.0)
    assert not caplog.messages
    pair.model.gain.grad.abs()
    nn.utils.clip_grad_value_(pair.model.parameters(), 1.0)
    assert [message.split()[1] for message in caplog.messages] == ["aten.abs.default"]


@pytest.mark.parametrize("convert", [nn.Module.half, nn.Module.cpu, nn.Module.share_memory])
def test_converting_the_model_converts_its_gradients(move, convert):
    pair = Pair(move)
    pair.train(batches(2))
    pair.train([[2]], lambda *_: None)
    ours, plain = ([p.grad for p in convert(model).parameters()] for model, _ in both(pair))
    assert_same_bits(*([g if g is None else g.clone() for g in grads] for grads in (ours, plain)))


def test_a_loops_own_flat_buffer_stays_its_gradient(move):
    def run(overlaps):
        torch.manual_seed(0)
        model = move(nn.Linear(3, 2))
        optimizer = hostadam.AdamW(model.parameters(), **offloading(overlaps))
        flat, held = model.bias.new_zeros(6), torch.zeros_like(model.bias)
        model.weight.grad, model.bias.grad = flat.view(2, 3), held
        for _ in range(2):
            model(flat.new_ones(3)).sum().backward()
            flat.mul_(3)
            held.mul_(5)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return snapshot(optimizer)

    assert_same_bits(run(True), run(False))


def test_a_gradient_from_before_overlap_still_leaves_the_device(move):
    model = move(nn.Linear(3, 2, bias=False))
    optimizer = hostadam.AdamW(model.parameters())
    for overlapped in (None, model):
        optimizer.overlap(overlapped, offload_gradients=True)
        model(model.weight.new_ones(3)).sum().backward()
    assert optimizer.stats()["host_bytes"]["gradients"] == 24
    assert model.weight.grad.tolist() == [[2.0] * 3] * 2


@pytest.mark.parametrize("kind", [hostadam.AdamW, torch.optim.AdamW])
def test_another_optimizer_can_use_the_gradients_of_a_dropped_one(move, kind):
    pair = Pair(move)
    pair.backward(1)
    del pair.ours
    pair.backward(2)
    pair.plain_backward(1, 2)
    pair.ours, pair.plain = kind(pair.model.parameters()), kind(pair.plain_model.parameters())
    pair.train([[]])
    pair.check()


def test_dropping_the_model_and_the_optimizer_frees_the_host_gradients_too():
    model = nn.Linear(3, 2)
    optimizer = hostadam.AdamW(model.parameters(), **offloading())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    held = [weakref.ref(t) for t in (model.weight, model.weight.grad.on_host.buffer.tensor)]
    del model, optimizer
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_mappings_do_not_grow_with_the_number_of_tensors():
    def mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    model = nn.ParameterList(torch.randn(4) for _ in range(1000))
    optimizer, before = hostadam.AdamW(model.parameters(), **offloading()), mappings()
    for _ in range(2):
        torch.cat(list(model)).sum().backward()
    optimizer.step()
    assert mappings() - before < 50


HOLDS = {
    "the gradient": lambda p: p.grad,
    "its data": lambda p: p.grad.data,
    "a view": lambda p: p.grad.view(-1),
}


@pytest.mark.parametrize("hold", [*HOLDS, None])
@pytest.mark.parametrize("hook_is_older", [False, True])
def test_a_gradient_that_a_hook_holds_stays_where_it_is(move, hold, hook_is_older):
    model, held = move(nn.Linear(3, 2, bias=False)), []

    def hook(param):
        held.append(HOLDS[hold](param) if hold else param.grad.clone())

    optimizer = None if hook_is_older else hostadam.AdamW(model.parameters(), **offloading())
    model.weight.register_post_accumulate_grad_hook(hook)
    optimizer = optimizer or hostadam.AdamW(model.parameters(), **offloading())
    model(model.weight.new_ones(3)).sum().backward()
    held[0].mul_(7)
    assert model.weight.grad.flatten().tolist() == [7.0 if hold else 1.0] * 6
    assert optimizer.stats()["host_bytes"]["gradients"] == (0 if hold else 24)


def test_clearing_a_gradient_that_has_come_back_waits_for_the_update(simulator):
    def run(overlaps):
        weight = torch.zeros(64, device="cuda", requires_grad=True)
        optimizer = hostadam.AdamW([weight], **offloading(overlaps))
        for _ in range(3):
            (weight * 2).sum().backward()
            weight.grad.data_ptr()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            torch.cuda.current_stream().synchronize()
        return snapshot(optimizer)

    simulator.configure(copy_us=10_000)
    assert_same_bits(run(True), run(False))


def test_a_parameter_can_be_swapped_with_another_tensor():
    model = nn.Linear(3, 2)
    optimizer = hostadam.AdamW(model.parameters(), lr=1, weight_decay=0, **offloading())
    other, before = nn.Parameter(torch.zeros(2)), model.bias.detach().clone()
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.utils.swap_tensors(model.bias, other)
    torch.testing.assert_close((other, model.bias), (before - 1, torch.zeros(2)))


def test_a_compiled_function_may_call_backward_and_step():
    def run(overlaps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
        optimizer = hostadam.AdamW(model.parameters(), **offloading(overlaps))

        @torch.compile(backend="eager")
        def train():
            model(torch.ones(3)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(3):
            train()
        return snapshot(optimizer)

    assert_same_bits(run(True), run(False))
