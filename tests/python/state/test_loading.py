"""After a load, the optimizer depends on nothing of the caller's, at any size."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

import hostadam
from hostadam import _core
from hostadam._optim import attach
from machines import MIB
from twins import (
    FORMATS,
    INT8_SHAPE,
    Twins,
    assert_same_bits,
    run_python,
    snapshot,
    through_a_file,
    with_small_int8_widened,
)
from users_classes import TunedAdamW


@pytest.mark.parametrize("count", [10, 9 * MIB])
def test_the_file_that_was_mapped_may_be_overwritten(tmp_path, count):
    twins = Twins(torch.clone, shapes=[(count,)])
    twins.train(1)
    torch.save(twins.ours.state_dict(), path := tmp_path / "last.pt")
    twins.ours = hostadam.AdamW(twins.params)
    twins.ours.load_state_dict(torch.load(path, mmap=True))
    torch.save(twins.ours.state_dict(), path)
    twins.ours.load_state_dict(torch.load(path))
    twins.train(1)


@pytest.mark.parametrize("state_dtype", FORMATS)
def test_two_optimizers_and_their_dictionary_share_nothing(state_dtype):
    twins = Twins(
        torch.clone, torch.bfloat16, [INT8_SHAPE, ()], extras={"state_dtype": state_dtype}
    )
    twins.give_grads()
    twins.ours.step()
    saved = through_a_file(twins.ours.state_dict())
    saved["state"][0]["history"] = [1]
    saved["state"]["unclaimed"] = {"count": torch.ones(1)}
    first, second = (hostadam.AdamW(twins.params, state_dtype=state_dtype) for _ in range(2))
    for optimizer in (first, second):
        optimizer.load_state_dict(saved)
    expected = copy.deepcopy(saved["state"])
    for state in first.state.values():
        for value in state.values():
            value.clear() if isinstance(value, list) else value.zero_()
    assert_same_bits(saved["state"], expected)
    assert_same_bits(second.state_dict()["state"], expected)


def test_a_dictionary_that_does_not_fit_beside_its_copy(machine):
    twins = Twins(torch.clone, shapes=[(MIB,)] * 4)
    twins.train(1)
    saved = through_a_file(twins.ours.state_dict())
    twins.ours = hostadam.AdamW(twins.params, lr=5.0)
    machine.write({"proc/meminfo": f"MemAvailable: {10 * 1024} kB"})
    with pytest.raises(MemoryError, match=r"torch.load\(..., mmap=True\)"):
        twins.ours.load_state_dict(saved)
    assert (twins.ours.state, twins.ours.param_groups[0]["lr"]) == ({}, 5.0)
    with attach.private_dicts():
        twins.ours.load_state_dict(saved)
    assert_same_bits(saved["state"], twins.ours.state_dict()["state"])
    twins.train(1)


@pytest.mark.parametrize(("old", "new"), [("float32", "int8"), ("int8", "float32")])
def test_conversions_use_the_pool_and_the_memory_check(machine, old, new):
    twins = Twins(torch.clone, shapes=[(MIB,)], extras={"state_dtype": old})
    twins.give_grads()
    twins.ours.step()
    saved, before = through_a_file(twins.ours.state_dict()), snapshot(twins.ours)
    twins.ours.param_groups[0]["state_dtype"] = new
    other = hostadam.AdamW(twins.params, state_dtype=new)
    conversions = twins.ours.step, lambda: other.load_state_dict(saved)
    machine.write({"proc/meminfo": "MemAvailable: 1024 kB"})
    for convert in conversions:
        with pytest.raises(MemoryError):
            convert()
    assert_same_bits(snapshot(twins.ours), before)

    machine.write({"proc/meminfo": f"MemAvailable: {9 * 1024} kB"})
    for convert, optimizer in zip(conversions, (twins.ours, other), strict=True):
        convert()
        arrays = [v for k, v in optimizer.state[twins.params[0]].items() if k != "step"]
        assert all(_core.is_pooled(array.data_ptr()) for array in arrays)


def test_a_private_dictionary_or_a_mapped_file_is_never_held_beside_its_copy(tmp_path):
    run_python(
        """
        import sys, torch, hostadam
        from pathlib import Path
        from hostadam._optim import attach
        from twins import memory
        params = [torch.ones(1 << 20) for _ in range(32)]
        for p in params:
            p.grad = p.detach()
        optimizer = hostadam.AdamW(params)
        optimizer.step()
        torch.save(optimizer.state_dict(), sys.argv[1])
        torch.ones(7 << 20)  # Once it is freed, glibc takes smaller tensors from its heap.
        state_bytes = 256 << 20

        optimizer = hostadam.AdamW(params)
        start = memory()
        saved = torch.load(sys.argv[1], mmap=True)
        optimizer.load_state_dict(saved)
        assert 0.9 < (memory() - start) / state_bytes < 1.1
        del saved

        optimizer = hostadam.AdamW(params)
        start = memory("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")
        with attach.private_dicts():
            optimizer.load_state_dict(torch.load(sys.argv[1]))
        assert 0.9 < (memory("VmHWM") - start) / state_bytes < 1.1
        """,
        tmp_path / "optimizer.pt",
    )


@pytest.mark.parametrize("name", ["Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"])
def test_a_whole_optimizer_that_the_first_release_pickled(name):
    path = Path(__file__).parents[1] / "fixtures/format_1_pickled_optimizers.pt"
    fixture = torch.load(path, weights_only=False)[name]
    optimizer, saved = fixture["optimizer"], fixture["state_dict"]
    assert type(optimizer) is getattr(hostadam, name)
    assert (optimizer.grad_norm, optimizer.updated_elements) == (fixture["grad_norm"], 360)
    assert optimizer.max_grad_norm == (0.5 if name == "AdamW" else None)
    assert optimizer.state_dict()["param_groups"] == saved["param_groups"]
    assert_same_bits(optimizer.state_dict()["state"], with_small_int8_widened(saved["state"]))

    again = pickle.loads(pickle.dumps(optimizer))
    for stepper in (optimizer, again):
        for param in stepper.param_groups[0]["params"]:
            param.grad = torch.ones_like(param)
        stepper.step()
    assert_same_bits(snapshot(again), snapshot(optimizer))
    steps = optimizer.state_dict()["state"][0]["step"]
    assert (steps, type(steps)) == (4, type(saved["state"][0]["step"]))


@pytest.mark.parametrize(
    ("name", "kind", "overlaps"),
    [
        ("plain", hostadam.AdamW, False),
        ("overlap", hostadam.Adam, True),
        ("overlap by the method", hostadam.AdamW, False),
        ("taken over", torch.optim.AdamW, True),
        ("a subclass taken over", TunedAdamW, False),
        ("DeepSpeedCPUAdam", hostadam.DeepSpeedCPUAdam, True),
    ],
)
def test_a_whole_optimizer_that_the_second_release_pickled(name, kind, overlaps):
    """The fixture also has the weights that that release reached in the next step."""
    path = Path(__file__).parents[1] / "fixtures/format_2_pickled_optimizers.pt"
    fixture = torch.load(path, weights_only=False)[name]
    optimizer, saved = fixture["optimizer"], fixture["state_dict"]
    assert isinstance(optimizer, kind)
    assert (optimizer.stats()["overlap"] is not None) == overlaps
    assert optimizer.max_grad_norm == (0.5 if name == "plain" else None)
    assert optimizer.state_dict()["param_groups"] == saved["param_groups"]
    assert_same_bits(optimizer.state_dict()["state"], with_small_int8_widened(saved["state"]))

    params = optimizer.param_groups[0]["params"]
    for _ in range(2):
        sum(param.float().square().sum() for param in params).backward()
    optimizer.step()
    assert optimizer.updated_elements == 4 * 104
    assert_same_bits(params, fixture["next_weights"])


@pytest.mark.gpu
def test_a_programs_own_tensors_return_to_their_parameters_device():
    twins = Twins(torch.Tensor.cuda, shapes=[(4,)])
    twins.train(1)
    (param,), slow = twins.params, torch.arange(4.0)
    saved = through_a_file(twins.ours.state_dict())
    saved["state"][0].update(slow=slow, history=[{"last": slow + 1}])
    theirs = torch.optim.AdamW([param])
    for optimizer in (twins.ours, theirs):
        optimizer.load_state_dict(saved)
    for key in ("slow", "history"):
        assert_same_bits(twins.ours.state[param][key], theirs.state[param][key])
    assert twins.ours.state[param]["slow"].is_cuda
    assert saved["state"][0]["history"][0]["last"].is_cpu

    # As in torch, a copy of the whole optimizer moves nothing.
    twins.ours.state[param]["slow"] = slow
    assert next(iter(copy.deepcopy(twins.ours).state.values()))["slow"].is_cpu
