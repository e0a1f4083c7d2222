"""hostadam.FusedAdam and hostadam.DeepSpeedCPUAdam beside DeepSpeed's own."""

import copy
import inspect
import os

import pytest
import torch

import hostadam
from twins import Twins, assert_same_bits, run_python, snapshot

NAMES = ["FusedAdam", "DeepSpeedCPUAdam"]


def stock(name):
    """DeepSpeed builds both classes for the CPU when told that there is no GPU."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.ops.adam

    return getattr(deepspeed.ops.adam, name)


def beside_stock(name, *args, **kwargs):
    twins = Twins(torch.clone)
    twins.ours = getattr(hostadam, name)(twins.params, *args, **kwargs)
    twins.theirs = stock(name)(twins.copies, *args, **kwargs)
    return twins


def check(twins):
    """FusedAdam advances only its last parameter's counter."""
    steps = twins.theirs.state[twins.copies[-1]]["step"]
    saved = {twin: state["step"] for twin, state in twins.theirs.state.items()}
    for state in twins.theirs.state.values():
        state["step"] = steps
    twins.check()
    for twin, step in saved.items():
        twins.theirs.state[twin]["step"] = step


def train(twins):
    for _ in range(3):
        twins.give_grads()
        twins.step()
    check(twins)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("method", ["__init__", "step"])
def test_signatures(name, method):
    def positional(kind):
        parameters = inspect.signature(getattr(kind, method)).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    # DeepSpeed passes this one only where `copy_supported()` is true.
    theirs = [parameter for parameter in positional(stock(name)) if parameter[0] != "bf16_copy"]
    assert positional(getattr(hostadam, name)) == theirs


# The betas are exact in fp32, in which DeepSpeed's kernels take them.
@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_positional_forms_step_as_stock_does(name, decoupled, corrected):
    rest = (decoupled, 0.25) if name == "FusedAdam" else (0.25, False, decoupled)
    twins = beside_stock(name, 0.01, corrected, (0.5, 0.75), 1e-3, *rest)
    assert twins.ours.adam_w_mode == twins.theirs.adam_w_mode
    assert twins.ours.defaults.items() >= twins.theirs.defaults.items()
    train(twins)
    assert type(twins.ours.state[twins.params[0]]["step"]) is int


@pytest.mark.parametrize("name", NAMES)
def test_checkpoints_pass_both_ways_and_the_decay_mode_stays(name):
    mode = {"adam_w_mode" if name == "FusedAdam" else "adamw_mode": False}
    twins = beside_stock(name, betas=(0.5, 0.75), weight_decay=0.25, **mode)
    train(twins)
    twins.ours = getattr(hostadam, name)(twins.params, **mode)
    twins.ours.load_state_dict(copy.deepcopy(twins.theirs.state_dict()))
    assert [state["step"] for state in twins.ours.state.values()] == [3] * 4
    train(twins)
    twins.theirs = stock(name)(twins.copies, **mode)
    twins.theirs.load_state_dict(copy.deepcopy(twins.ours.state_dict()))
    train(twins)


@pytest.mark.parametrize("name", NAMES)
def test_amsgrad_is_refused_as_in_stock(name):
    for kind in (stock(name), getattr(hostadam, name)):
        with pytest.raises(RuntimeError, match="does not support the AMSGrad variant"):
            kind([torch.ones(1)], amsgrad=True)


@pytest.mark.parametrize("set_grad_none", [True, False])
def test_set_grad_none(set_grad_none):
    param = torch.ones(2)
    optimizer = copy.deepcopy(hostadam.FusedAdam([param], set_grad_none=set_grad_none))
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.ones(2)
    optimizer.zero_grad()
    assert param.grad is None if set_grad_none else param.grad.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(torch.bfloat16, "bfloat16"), (torch.float16, "bfloat16"), (torch.float32, "float32")],
)
def test_without_fp32_states_16_bit_parameters_get_bfloat16_moments(dtype, state_dtype):
    def run(**options):
        param = torch.linspace(-1, 1, 99, dtype=dtype)
        param.grad = param.cos()
        optimizer = hostadam.DeepSpeedCPUAdam([param], **options)
        optimizer.step()
        assert optimizer.state[param]["exp_avg"].dtype == getattr(torch, state_dtype)
        return snapshot(optimizer)

    assert_same_bits(run(fp32_optimizer_states=False), run(state_dtype=state_dtype))


def test_options_that_cannot_be_honoured_are_refused():
    param = torch.ones(2, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="takes a closure and nothing else"):
        hostadam.FusedAdam([param]).step(scale=2.0)


def test_grad_scale():
    twins = Twins(torch.clone)
    twins.ours = hostadam.DeepSpeedCPUAdam(twins.params, weight_decay=0.01)
    assert (twins.ours.grad_scale_supported(), twins.ours.copy_supported()) == (True, False)
    for _ in range(2):
        twins.give_grads()
        twins.ours.step(grad_scale=0.25)
        torch._foreach_mul_([twin.grad for twin in twins.copies], 0.25)
        twins.theirs.step()
        twins.check()


def test_no_framework_is_imported():
    run_python("""
        import sys, torch, hostadam
        param = torch.ones(3)
        param.grad = torch.ones(3)
        hostadam.FusedAdam([param]).step()
        hostadam.DeepSpeedCPUAdam([param]).step()
        assert not {"deepspeed", "accelerate", "transformers", "lightning"} & sys.modules.keys()
    """)
