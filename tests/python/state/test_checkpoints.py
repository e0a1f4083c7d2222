"""Saving, loading and exchanging state."""

import copy
import io
from pathlib import Path

import pytest
import torch

import hostadam
from hostadam import _core
from twins import (
    DTYPES,
    Twins,
    assert_follows,
    assert_same_bits,
    precise,
    run_python,
    snapshot,
    through_a_file,
    with_float_moments,
    with_small_int8_widened,
)


def test_resuming_in_a_new_process_is_bit_exact(tmp_path):
    code = """
        import sys, torch, hostadam
        first, last, path = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
        torch.manual_seed(0)
        dtypes = (torch.bfloat16, torch.float16, torch.float32)
        params = [torch.randn(50, 7).to(dtype) for dtype in dtypes]
        optimizer = hostadam.AdamW(params, amsgrad=True, max_grad_norm=1.0)
        if first:
            weights, state = torch.load(path, weights_only=True)
            optimizer.load_state_dict(state)
            torch._foreach_copy_(params, weights)
        for step in range(first, last):
            torch.manual_seed(step)
            for p in params:
                p.grad = torch.randn_like(p)
            optimizer.step()
        torch.save((params, optimizer.state_dict()), path)
    """
    for first, last, name in ((0, 20, "whole"), (0, 10, "resumed"), (10, 20, "resumed")):
        run_python(code, first, last, tmp_path / name)
    whole, resumed = (torch.load(tmp_path / name) for name in ("whole", "resumed"))
    assert_same_bits(resumed[0], whole[0])
    assert_same_bits(resumed[1]["state"], whole[1]["state"])


@pytest.mark.parametrize("dtype", DTYPES)
def test_loaded_state_keeps_its_dtype_stays_on_the_host_and_spares_the_dictionary(place, dtype):
    twins = Twins(place, dtype, lr=0.01)
    twins.train()
    saved = through_a_file(twins.ours.state_dict())
    pristine, before = copy.deepcopy(saved), snapshot(twins.ours)
    twins.ours = hostadam.AdamW(twins.params, lr=5.0)
    twins.ours.load_state_dict(saved)
    assert_same_bits(snapshot(twins.ours), before)
    twins.train()
    assert_same_bits(saved["state"], pristine["state"])
    assert all(_core.is_pooled(s["exp_avg"].data_ptr()) for s in twins.ours.state.values())


def test_live_state_from_itself_or_another_hostadam_optimizer():
    twins = Twins(torch.clone, torch.bfloat16)
    twins.train()
    twins.ours.load_state_dict(twins.ours.state_dict())
    twins.train()
    other = hostadam.AdamW([p.detach().clone() for p in twins.params])
    other.load_state_dict(twins.ours.state_dict())
    before = snapshot(other)
    twins.train()
    assert_same_bits(snapshot(other), before)


def test_saving_one_state_tensor_does_not_write_its_slab():
    twins = Twins(torch.clone, shapes=[(10,), (100_000,)])
    twins.train(1)
    file = io.BytesIO()
    torch.save(twins.ours.state[twins.params[0]], file)
    assert file.tell() < 5000


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_exchange_with_torch_in_both_directions(place, name):
    twins = Twins(place, name=name, lr=0.01, weight_decay=0.2, amsgrad=True)
    twins.train()
    ours, theirs = (through_a_file(o.state_dict()) for o in (twins.ours, twins.theirs))
    twins.ours = getattr(hostadam, name)(twins.params)
    twins.ours.load_state_dict(theirs)
    twins.train()

    twins.theirs = getattr(torch.optim, name)(twins.copies)
    twins.theirs.load_state_dict(through_a_file(twins.ours.state_dict()))
    twins.train()
    assert ours["param_groups"][0]["hostadam_format"] == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_bf16_state_that_has_been_through_torch():
    twins = Twins(torch.clone, torch.bfloat16)
    twins.train()
    torchs = torch.optim.AdamW(twins.params)
    torchs.load_state_dict(through_a_file(twins.ours.state_dict()))
    torchs.step()
    with pytest.warns(UserWarning, match="came back cast to torch.bfloat16"):
        twins.ours.load_state_dict(torchs.state_dict())
    for param, twin in zip(twins.params, twins.copies, strict=True):
        twin.data = param.detach().float()
        state = torchs.state[param]
        twins.theirs.state[twin] = {k: state[k].float().clone() for k in twins.theirs.state[twin]}
    twins.train()


def test_an_fp32_master_serves_a_bf16_weight(place):
    twins = Twins(place, torch.bfloat16)
    twins.train()
    saved = through_a_file(twins.theirs.state_dict())
    for index, (param, twin) in enumerate(zip(twins.params, twins.copies, strict=True)):
        saved["state"][index]["master"] = twin.detach().clone()
        param.detach().copy_(twin)
    twins.ours.load_state_dict(saved)
    twins.train()
    assert "remainder" not in twins.ours.state[twins.params[0]]


def test_a_torch_checkpoint_with_few_group_keys_and_int_steps():
    twins = Twins(torch.clone, name="Adam", weight_decay=0.1)
    twins.train()
    saved = through_a_file(twins.theirs.state_dict())
    kept = ("params", "lr", "betas", "eps", "weight_decay")
    saved["param_groups"] = [{key: group[key] for key in kept} for group in saved["param_groups"]]
    for state in saved["state"].values():
        state["step"] = int(state["step"])
    twins.ours = hostadam.Adam(twins.params, maximize=True)
    twins.ours.load_state_dict(saved)
    twins.train()


def test_l2_decay_loaded_into_adamw_warns():
    twins = Twins(torch.clone, name="Adam", weight_decay=0.1)
    optimizer = hostadam.AdamW(twins.params)
    with pytest.warns(UserWarning, match="load it into hostadam.Adam"):
        optimizer.load_state_dict(twins.theirs.state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


@pytest.mark.parametrize("bias_correction", [True, False])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_continues_as_deepspeed_cpu_adam_would(monkeypatch, name, bias_correction):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    twins = Twins(torch.clone, name=name)
    twins.theirs = DeepSpeedCPUAdam(
        twins.copies,
        0.01,
        bias_correction,
        (0.5, 0.75),
        weight_decay=0.1,
        adamw_mode=name == "AdamW",
    )
    for _ in range(3):
        twins.give_grads()
        twins.theirs.step()
    twins.ours.load_state_dict(through_a_file(twins.theirs.state_dict()))
    torch._foreach_copy_([p.detach() for p in twins.params], [p.detach() for p in twins.copies])
    twins.train()


def test_fused_adams_step_counters_are_repaired():
    twins = Twins(torch.clone)
    twins.train()
    saved = through_a_file(twins.theirs.state_dict())
    kept = ("params", "lr", "betas", "eps", "weight_decay")
    group = {key: saved["param_groups"][0][key] for key in kept}
    saved["param_groups"] = [{**group, "bias_correction": True, "step": 0}]
    for index, state in saved["state"].items():
        state["step"] = 3 if index == group["params"][-1] else 0
    twins.ours.load_state_dict(saved)
    twins.train()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d["state"][3].update(exp_avg=torch.ones(30)), "parameter 3 .* shape .30., not"),
        (lambda d: d["state"][3].pop("exp_avg_sq"), "parameter 3 .* lacks exp_avg_sq"),
        (lambda d: d["state"][3].update(step=1.5), "its step is 1.5"),
        (lambda d: d["state"].update({3: {"momentum_buffer": torch.ones(1)}}), "lacks step"),
        (lambda d: d["state"][3].update(exp_avg=torch.ones(2, 3, 5, device="meta")), "meta"),
        (lambda d: d["param_groups"][0].update(hostadam_format=3), "format 3.*upgrade hostadam"),
        (lambda d: d["param_groups"][0].update(betas=(2, 0)), "Invalid beta"),
        (lambda d: d["param_groups"][0]["params"].pop(), "3 parameters, not 4"),
        (lambda d: d["param_groups"].clear(), "different number of parameter groups"),
        (lambda d: d.pop("state"), "this one has the keys"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(damage, message):
    twins = Twins(torch.clone)
    twins.train()
    saved = through_a_file(twins.ours.state_dict())
    saved["param_groups"][0]["lr"] = 5.0
    twins.train()
    damage(saved)
    with pytest.raises(ValueError, match=message):
        twins.ours.load_state_dict(saved)
    twins.train()


@pytest.mark.parametrize(
    "convert",
    [torch.clone, torch.Tensor.double, lambda t: t.T.contiguous().T, torch.Tensor.bfloat16],
)
def test_state_that_a_framework_swaps_in_is_used(place, convert):
    twins = Twins(place, shapes=[(9, 5)])
    twins.train()
    ours, theirs = twins.ours.state[twins.params[0]], twins.theirs.state[twins.copies[0]]
    replacement = convert(theirs["exp_avg"] * 3)
    theirs["exp_avg"] = replacement.float().clone()
    twins.ours.state[twins.params[0]] = {**ours, "exp_avg": replacement, "step": 3}
    twins.train()

    for state in (twins.ours.state[twins.params[0]], theirs):
        state["exp_avg_sq"].data = torch.ones(9, 5)
    twins.train()


@pytest.mark.parametrize("source", ["unsharded", "gathered_from_fsdp2"])
def test_format_2_opens(source):
    """The fixture has int8 state and 24-bit weights, and is never written again."""
    fixture = torch.load(Path(__file__).parents[1] / "fixtures/format_2.pt")[source]
    params, saved = fixture["weights"], fixture["state_dict"]
    assert saved["param_groups"][0]["hostadam_format"] == 2
    optimizer = hostadam.AdamW(params)
    optimizer.load_state_dict(saved)
    for param, expected in zip(params, fixture["values"], strict=True):
        state = optimizer.state[param]
        assert_same_bits([precise(param, state), state["exp_avg"], state["exp_avg_sq"]], expected)


@pytest.mark.parametrize(
    ("options", "version"),
    [({}, 1), ({"state_dtype": "int8", "weight_bits": 16}, 1), ({"weight_bits": 24}, 2)],
)
def test_only_state_that_an_earlier_release_would_misread_has_format_2(options, version):
    twins = Twins(torch.clone, torch.bfloat16, extras=options)
    assert twins.ours.state_dict()["param_groups"][0]["hostadam_format"] == version


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
def test_format_1_opens(state_dtype):
    """The fixtures are from the first release, and are never written again."""
    fixture = torch.load(Path(__file__).parents[1] / f"fixtures/format_1_{state_dtype}.pt")
    params = fixture["weights"]
    optimizer = hostadam.AdamW(
        [{"params": params[:2]}, {"params": params[2:]}], state_dtype=state_dtype
    )
    optimizer.load_state_dict(fixture["state_dict"])
    expected = with_small_int8_widened(fixture["state_dict"]["state"])
    assert_same_bits(optimizer.state_dict()["state"], expected)
    for param, grad in zip(params, fixture["grads"], strict=True):
        param.grad = grad
    optimizer.step()

    # The first release had no fused multiply-add and other noise, so a result may differ by fp32
    # roundings, and a reduced moment may have been rounded to its other neighbour.
    recorded = fixture["after_the_next_step"]
    unit = {"float32": 0, "bfloat16": 2**-7, "int8": 2**-3}[state_dtype]
    for param, weight, state in zip(params, recorded["weights"], recorded["state"], strict=True):
        ours, state = dict(optimizer.state[param]), with_float_moments(state)
        assert {k: v.dtype for k, v in ours.items()} == {k: v.dtype for k, v in state.items()}
        for key in ("exp_avg", "exp_avg_sq") if unit else ():
            torch.testing.assert_close(ours[key], state.pop(key), rtol=unit, atol=0)
        floats = {k: v for k, v in state.items() if k not in ("remainder", "master")}
        # These roundings are those of one step, however many came before it.
        assert ours["step"] == state["step"]
        assert_follows(param, {**ours, "step": 1}, precise(weight, state), {**floats, "step": 1})
