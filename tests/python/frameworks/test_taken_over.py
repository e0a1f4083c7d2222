"""An optimizer that has been taken over is still the one that the program has built."""

import copy
import gc
import pickle
import types
import weakref
from unittest import mock

import pytest
import torch

import hostadam
from twins import run_python


def build(device="cpu", kind=torch.optim.AdamW, group=(), **settings):
    weight = torch.linspace(-1, 1, 8192, device=device).requires_grad_()
    return kind([{"params": [weight], **dict(group)}], **{"lr": 0.1, **settings})


def train(optimizer, steps=2):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for _ in range(steps):
        optimizer.zero_grad()
        sum(weight.exp().sum() for weight in weights).backward()
        optimizer.step()
    return [weight.detach().cpu() for weight in weights]


def check(program, **options):
    """The program returns the same with the takeover as without it."""
    expected = program()
    hostadam.enable(**options)
    torch.testing.assert_close(program(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["max_grad_norm", "grad_norm", "skipped_steps", "_step", "stats", "seed", "overlap"]
)
def test_its_attributes_are_the_programs(name):
    def program():
        optimizer = build(group={name: 0.5})
        setattr(optimizer, name, 0.5)
        return train(optimizer), getattr(optimizer, name), optimizer.param_groups[0][name]

    check(program)


def test_its_groups_and_defaults_are_as_they_were_built():
    def settings(optimizer):
        train(optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        return optimizer.defaults, {**optimizer.param_groups[0], "params": None}

    expected = settings(build(group={"betas": [0.5, 0.6], "name": "mine"}))
    hostadam.enable(state_dtype="int8", seed=3)
    assert settings(build(group={"betas": [0.5, 0.6], "name": "mine"})) == expected


def test_it_accepts_what_it_did(caplog):
    def program():
        optimizer = build(group={"lr": None, "betas": [0.9, 0.99], "bias_correction": False})
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.param_groups[0]["betas"][0] = 0.5
        optimizer.param_groups[0]["lr"] = -0.1
        optimizer.add_param_group({"params": torch.ones(2, requires_grad=True), "num_threads": 9})
        return train(optimizer)

    check(program, offload_gradients=True)
    assert "gave" not in caplog.text


def test_its_hooks_are_given_itself():
    hostadam.enable()
    optimizer, seen = build(), []
    for name in ("step", "state_dict", "load_state_dict"):
        for side in ("pre", "post"):
            getattr(optimizer, f"register_{name}_{side}_hook")(lambda o, *_: seen.append(o))
    train(optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [optimizer] * 6


def test_dropping_it_frees_its_state_at_once():
    hostadam.enable()
    train(optimizer := build())
    moment = weakref.ref(next(iter(optimizer.state.values()))["exp_avg"])
    gc.disable()
    try:
        del optimizer
        assert moment() is None
    finally:
        gc.enable()


def test_other_libraries_keep_their_classes_and_arguments():
    hostadam.enable()
    for package in ("bitsandbytes.optim", "torchao.optim"):
        kind = pytest.importorskip(package).AdamW8bit
        train(optimizer := build(kind=kind))
        optimizer.add_param_group({"params": torch.ones(2, requires_grad=True), "lr": 0.5})
        more = {"move_to_device": False} if "bits" in package else {}
        optimizer.load_state_dict(optimizer.state_dict(), **more)
        assert (type(optimizer), optimizer.updated_elements) == (kind, 2 * 8192)
    assert isinstance(optimizer.param_groups[1]["lr"], torch.Tensor)


class StepsInItsOwnWay(torch.optim.AdamW):
    def advance(self):
        super().step()


def test_a_call_through_super_is_ours_too():
    hostadam.enable()
    optimizer = build(kind=StepsInItsOwnWay)
    train(optimizer, 1)
    optimizer.advance()
    assert optimizer.updated_elements == 2 * 8192


def _clipping(original):
    def step(self):
        torch.nn.utils.clip_grad_value_(self.param_groups[0]["params"], 0.5)
        original(self)

    return step


def _from_scratch(_):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= self.state[weight]["exp_avg"].lerp_(weight.grad, 0.1)

    return step


@pytest.mark.gpu
@pytest.mark.parametrize("replace", [_clipping, _from_scratch])
@pytest.mark.parametrize("on_the_class", [False, True])
def test_it_goes_back_when_its_step_is_replaced(caplog, replace, on_the_class):
    def program():
        train(optimizer := build("cuda", amsgrad=True))
        optimizer.param_groups[0]["params"][0].exp().sum().backward()
        step = replace(type(optimizer).step)
        bound = type(optimizer), "step", step
        if not on_the_class:
            bound = optimizer, "step", types.MethodType(step, optimizer)
        with mock.patch.object(*bound):
            optimizer.step()
        return train(optimizer), list(optimizer.state.values())

    check(program, overlap=True, offload_gradients=True)
    assert caplog.text.count("gave torch.optim.adamw.AdamW back, because its step() has been") == 1


def test_a_step_that_was_patched_before_is_left_alone(caplog):
    def program():
        with mock.patch.object(torch.optim.AdamW, "step", _clipping(torch.optim.AdamW.step)):
            return train(build())

    check(program)
    assert "alone, because its step() is patched" in caplog.text


def test_it_goes_back_if_hostadam_cannot_step_it(caplog):
    def program():
        weight = torch.ones(4, dtype=torch.float16, requires_grad=True)
        return train(torch.optim.AdamW([weight], lr=0.1))

    check(program, weight_bits=24)
    assert "back, because hostadam cannot update parameter 0" in caplog.text


@pytest.mark.gpu
def test_a_fused_one_unscales_its_gradients(caplog):
    def program():
        optimizer, scaler = build("cuda", fused=True), torch.amp.GradScaler(init_scale=4.0)
        (weight,) = optimizer.param_groups[0]["params"]
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(weight.exp().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight, weight.grad, optimizer.state[weight]["exp_avg"].cpu()

    check(program)
    assert "gave" not in caplog.text


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))]
)
def test_a_copy_goes_on_as_the_original_would(duplicate):
    def program():
        train(optimizer := build())
        twin = duplicate(optimizer)
        return train(twin), train(optimizer), len(vars(twin).keys() & {"state", "param_groups"})

    check(program)


@pytest.mark.gpu
def test_a_pickled_scheduler_resumes_without_hostadam(tmp_path):
    hostadam.enable(state_dtype="int8")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := build("cuda"), 1)
    train(optimizer)
    torch.save(scheduler, tmp_path / "scheduler")
    run_python(f"""
        import sys, torch
        sys.modules["hostadam"] = None
        optimizer = torch.load("{tmp_path}/scheduler", weights_only=False).optimizer
        (weight,) = optimizer.param_groups[0]["params"]
        weight.exp().sum().backward()
        optimizer.step()
        torch.save(weight.detach().cpu(), "{tmp_path}/weight")
    """)
    expected = train(optimizer, 1)[0]
    torch.testing.assert_close(torch.load(tmp_path / "weight"), expected, rtol=0, atol=0.01)


def test_it_can_be_the_argument_of_a_spawned_process():
    hostadam.enable()
    train(optimizer := build())
    context = torch.multiprocessing.get_context("spawn")
    process = context.Process(target=torch.optim.Optimizer.state_dict, args=(optimizer,))
    process.start()
    process.join()
    assert process.exitcode == 0
