"""The classes behave as torch's optimizers do."""

import copy
import inspect
import pickle
import threading

import pytest
import torch

import hostadam
from twins import Twins, assert_same_bits, snapshot


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_arguments_defaults_and_state_keys_are_torchs(name):
    ours = dict(inspect.signature(getattr(hostadam, name)).parameters)
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    formats = "state_dtype", "weight_bits", "accumulation_dtype", "seed", "gpu_state_bytes"
    schedule = "overlap", "offload_gradients", "bytes_in_flight"
    for extra in (*formats, *schedule, "num_threads", "max_grad_norm", "grad_norm_group"):
        assert ours.pop(extra).kind is inspect.Parameter.KEYWORD_ONLY
    assert [(p.name, p.kind, p.default) for p in ours.values()] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
    twins = Twins(torch.clone, name=name)
    assert isinstance(twins.ours, getattr(torch.optim, name))
    assert twins.ours.defaults == {**twins.theirs.defaults, "foreach": None}
    twins.train()
    assert twins.ours.state[twins.params[0]].keys() == twins.theirs.state[twins.copies[0]].keys()


@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)])
def test_one_cycle_rewrites_lr_and_beta1(place, lr):
    twins = Twins(place)
    schedulers = []
    for optimizer in (twins.ours, twins.theirs):
        optimizer.param_groups[0]["lr"] = copy.copy(lr) if isinstance(lr, float) else lr.clone()
        schedulers.append(torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10))
    for _ in range(9):
        twins.train(1)
        for scheduler in schedulers:
            scheduler.step()


def test_a_closure_runs_first_with_gradients_enabled():
    twins = Twins(torch.clone)

    def closure_for(params):
        def closure():
            loss = sum(p.sin().sum() for p in params)
            loss.backward()
            return loss

        return closure

    with torch.no_grad():
        loss = twins.ours.step(closure_for(twins.params))
    assert loss == twins.theirs.step(closure_for(twins.copies))
    twins.check()


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_each_hook_runs_once(name):
    twins = Twins(torch.clone, name=name)
    calls = []
    kinds = [f"{a}_{b}" for a in ("step", "state_dict", "load_state_dict") for b in ("pre", "post")]
    for kind in kinds:
        getattr(twins.ours, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))
    twins.train(1)
    twins.ours.load_state_dict(state_dict=twins.ours.state_dict())
    assert calls == kinds


def test_groups_added_later_empty_groups_and_frozen_tensors(place):
    def groups(params):
        return [{"params": params[:2]}, {"params": []}]

    twins = Twins(place, shapes=[(5,), (0, 3), (9,), (4,)], groups=groups)
    twins.train(skip=[2, 3])
    twins.ours.add_param_group({"params": twins.params[2:], "lr": 0.1, "amsgrad": True})
    twins.theirs.add_param_group({"params": twins.copies[2:], "lr": 0.1, "amsgrad": True})
    twins.train(skip=[3])
    assert len(twins.ours.state) == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_pickled_optimizer_continues_with_the_same_bits(duplicate):
    twins = Twins(torch.clone, torch.bfloat16, extras={"max_grad_norm": 1e6, "num_threads": 1})
    twins.train()
    other = duplicate(twins.ours)
    assert (other.max_grad_norm, other.grad_norm) == (1e6, twins.ours.grad_norm)
    for mine, copied in zip(twins.params, other.param_groups[0]["params"], strict=True):
        copied.grad = mine.grad
    twins.ours.step()
    other.step()
    assert_same_bits(snapshot(other), snapshot(twins.ours))
    assert all(hostadam._core.is_pooled(s["exp_avg"].data_ptr()) for s in other.state.values())


def test_values_as_a_config_file_gives_them():
    group = {"params": [torch.zeros(1, requires_grad=True)], "weight_decay": "1E-2"}
    optimizer = hostadam.AdamW(
        [group], lr="1e-4", betas=[0, "0.95"], amsgrad="False", max_grad_norm="1", num_threads="1"
    )
    assert [group[k] for k in ("lr", "betas", "weight_decay", "amsgrad")] == [
        1e-4,
        (0.0, 0.95),
        0.01,
        False,
    ]
    assert optimizer.max_grad_norm == 1.0


def test_an_unknown_argument_is_a_type_error():
    with pytest.raises(TypeError, match="no option 'state_type'; its options are state_dtype"):
        hostadam.AdamW([torch.ones(1)], state_type="int8")


def test_works_under_another_default_device_and_inference_mode():
    twins = Twins(torch.clone, torch.bfloat16)
    twins.give_grads()
    with torch.device("meta"), torch.inference_mode():
        twins.ours.step()
    twins.theirs.step()
    twins.train()
    twins.ours.state[twins.params[0]]["exp_avg"].zero_()


def test_a_compiled_training_step():
    twins = Twins(torch.clone)
    step = torch.compile(lambda: twins.ours.step(), backend="eager")
    for _ in range(2):
        twins.give_grads()
        step()
        twins.theirs.step()
    twins.check()


def test_two_threads_on_one_optimizer_take_turns(place):
    twins = Twins(place, shapes=[(200_000,)])
    twins.give_grads()
    threads = [threading.Thread(target=twins.ours.step) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
        twins.theirs.step()
    twins.check()
