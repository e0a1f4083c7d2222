"""An early start is right, or else it says so."""

import collections

import pytest
import torch
from torch import nn

import hostadam
from overlapped import Pair, batches
from twins import assert_same_bits, snapshot

EARLY = {"micro_batches": 1}


def begun(move=lambda m: m):
    pair = Pair(move, overlap=EARLY)
    pair.train(batches(2))
    pair.backward(1)
    return pair


def early_updates(pair):
    return pair.ours.stats()["overlap"]["early_updates"]


def test_it_begins_in_backward_and_leaves_the_weights_until_the_step(move):
    pair = Pair(move, overlap=EARLY)
    pair.train(batches(2))
    before, count = snapshot(pair.ours), early_updates(pair)
    pair.backward(1)
    assert_same_bits([p.detach().cpu() for p in pair.model.parameters()], before["weights"])
    assert early_updates(pair) - count == sum(p.grad is not None for p in pair.model.parameters())


HOLDERS = {
    "the tensor": lambda optimizer, param: optimizer.state[param]["exp_avg"],
    "a view": lambda optimizer, param: optimizer.state[param]["exp_avg"].data.view(-1),
    "an array": lambda optimizer, param: optimizer.state[param]["exp_avg"].numpy(),
    "a state dict": lambda optimizer, _: optimizer.state_dict()["state"][0]["exp_avg"],
}


@pytest.mark.parametrize("name", HOLDERS)
def test_state_that_the_program_holds_waits_for_the_step(move, caplog, name):
    pair = Pair(move, overlap=EARLY)
    pair.train(batches(2))
    for model, optimizer, backward in (
        (pair.model, pair.ours, pair.backward),
        (pair.plain_model, pair.plain, pair.plain_backward),
    ):
        held = HOLDERS[name](optimizer, model.gain)
        for seed in (1, 2):
            backward(seed)
            torch.as_tensor(held).data.mul_(0.5)
            optimizer.step()
            optimizer.zero_grad()
    pair.check()
    assert caplog.text.count("cannot start early") == 1

    count = early_updates(pair)
    pair.backward(1)
    assert early_updates(pair) - count == sum(p.grad is not None for p in pair.model.parameters())


def test_the_norm_can_still_be_logged(move):
    pair = begun(move)
    pair.plain_backward(1)
    norms = (
        nn.utils.clip_grad_norm_(m.parameters(), torch.inf) for m in (pair.model, pair.plain_model)
    )
    torch.testing.assert_close(*norms)
    pair.train([[]])
    pair.check()


def entry(pair):
    return pair.ours.state[pair.model.gain]


MISUSES = {
    "zero_grad": (lambda pair: pair.ours.zero_grad(), "came before step"),
    "zeroing": (lambda pair: pair.model.zero_grad(False), "uses the gradient up"),
    "backward": (lambda pair: pair.backward(2), "uses the gradient up"),
    "reading": (lambda pair: pair.model.gain.grad.abs(), "uses the gradient up"),
    "scaling": (lambda pair: pair.model.gain.grad.mul_(2), "uses the gradient up"),
    "state_dict": (lambda pair: pair.ours.state_dict(), "state was read"),
    "a moment": (lambda pair: entry(pair)["exp_avg"].data.zero_(), "state was used"),
    "its like": (lambda pair: torch.zeros_like(entry(pair)["exp_avg"]), "state was used"),
    "turning off": (lambda pair: pair.ours.overlap(None), "turned off"),
}


@pytest.mark.parametrize("name", MISUSES)
def test_it_cannot_be_taken_back_but_can_be_finished(name):
    pair = begun()
    misuse, message = MISUSES[name]
    with pytest.raises(RuntimeError, match=message):
        misuse(pair)
    pair.ours.step()
    pair.plain_backward(1)
    pair.plain.step()
    pair.check()


def test_stats_counts_the_state_and_leaves_it_hidden(move):
    pair = begun(move)
    ours, plain = (optimizer.stats()["host_bytes"] for optimizer in (pair.ours, pair.plain))
    assert ours["moments"] == plain["moments"] > 0
    with pytest.raises(RuntimeError, match="state was used"):
        entry(pair)["exp_avg"].data.zero_()


def test_a_refused_step_leaves_the_state_hidden_and_can_be_tried_again():
    pair = begun()
    pair.ours.param_groups[0]["lr"] *= 2
    with pytest.raises(RuntimeError, match="a hyperparameter was changed"):
        pair.ours.step()
    pair.ours.param_groups[0]["lr"] /= 2
    with pytest.raises(RuntimeError, match="state was used"):
        entry(pair)["exp_avg"].data.zero_()
    pair.ours.step()
    pair.plain_backward(1)
    pair.plain.step()
    pair.check()


@pytest.mark.parametrize(
    "change",
    [
        lambda pair: pair.model.zero_grad(),
        lambda pair: setattr(pair.model.gain.grad, "data", torch.ones(())),
        lambda pair: pair.ours.param_groups[0].update(lr=1.0),
        lambda pair: pair.model.gain.detach().add_(1),
        lambda pair: pair.model.shared.weight.data[3, 5].add_(1e-3),
        lambda pair: setattr(pair.model.gain, "data", torch.tensor(5.0)),
        lambda pair: setattr(pair.ours, "max_grad_norm", 1.0),
        lambda pair: entry(pair).update(exp_avg=torch.zeros(())),
        lambda pair: entry(pair)["step"].data.zero_(),
        lambda pair: pair.ours.state.clear(),
    ],
)
def test_step_refuses_what_has_changed_since(change):
    pair = begun()
    change(pair)
    with pytest.raises(RuntimeError, match="micro_batches"):
        pair.ours.step()
    pair.ours.load_state_dict(pair.plain.state_dict())
    pair.model.load_state_dict(pair.plain_model.state_dict())
    pair.model.zero_grad()
    pair.ours.max_grad_norm = None
    pair.train(batches(3))
    pair.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "write",
    [
        torch.Tensor.neg_,
        lambda w: w.mul_(2),
        lambda w: w.copy_(w.flip(0)),
        lambda w: w[-1, -1].neg_(),
    ],
)
def test_the_checksum_of_a_large_weight_sees_a_write_through_data(move, dtype, write):
    model = move(nn.Linear(512, 512, bias=False).to(dtype))
    optimizer = hostadam.AdamW(model.parameters())
    optimizer.overlap(model, **EARLY)
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad()
        model.weight.sum().backward()
    write(model.weight.data)
    with pytest.raises(RuntimeError, match="a weight was changed"):
        optimizer.step()


def test_a_weight_that_is_changed_and_restored_after_backward_does_no_harm(move):
    pair = begun(move)
    for param in pair.model.parameters():
        param.data.neg_()
    pair.model(0)
    for param in pair.model.parameters():
        param.data.neg_()
    pair.plain_backward(1)
    pair.train([[]])
    pair.check()


def test_it_follows_state_that_was_replaced_between_steps():
    def replace(_, optimizer):
        optimizer.zero_grad()
        halved = {
            p: {k: v * (1 if k == "step" else 0.5) for k, v in s.items()}
            for p, s in optimizer.state.items()
        }
        optimizer.state = collections.defaultdict(dict, halved)

    pair = Pair(lambda m: m, overlap=EARLY)
    pair.train(batches(4), replace)
    pair.check()
    assert early_updates(pair) > 0


def test_a_loop_that_clips_gets_ordinary_overlap():
    pair = Pair(lambda m: m, overlap=EARLY)
    for seed in range(3):
        pair.backward(seed)
        nn.utils.clip_grad_norm_(pair.model.parameters(), 1e-3 if seed else 1e3)
        pair.ours.step()
        pair.ours.zero_grad()
    assert early_updates(pair) == 0
