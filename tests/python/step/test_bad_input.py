"""Bad input raises an error that names the parameter and the cause, before anything is written."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import hostadam
from twins import Twins, assert_same_bits, run_python


def pair(weight, grad=None):
    weight = weight.detach()
    weight.grad_dtype = None
    weight.grad = torch.ones_like(weight) if grad is None else grad
    return weight


def reshaped_after_backward():
    weight = pair(torch.ones(4))
    weight.data = torch.ones(5)
    return weight


def freed():
    weight = pair(torch.ones(8)[4:])
    weight.untyped_storage().resize_(0)
    return weight


BAD_TENSORS = {
    "it is on the meta device": lambda: pair(torch.ones(4, device="meta")),
    "its gradient is torch.sparse_coo": lambda: pair(torch.ones(4), torch.ones(4).to_sparse()),
    "it has dtype torch.int32": lambda: pair(torch.ones(4, dtype=torch.int32)),
    "its gradient has dtype torch.float32, not": lambda: pair(
        torch.ones(4).double(), torch.ones(4)
    ),
    "its gradient has dtype torch.float64": lambda: pair(torch.ones(4), torch.ones(4).double()),
    r"its gradient has shape \[4\], not \[5\]": reshaped_after_backward,
    "its elements share memory": lambda: pair(torch.ones(1).expand(4)),
    "it has had its storage freed": freed,
    "its gradient is a TwoTensor": lambda: pair(
        torch.ones(4), TwoTensor(torch.ones(4), torch.ones(4))
    ),
}


@pytest.mark.parametrize("cause", BAD_TENSORS)
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_bad_last_tensor(cause, max_grad_norm):
    good = pair(torch.ones(4))
    named = [("good", good), ("head.weight", BAD_TENSORS[cause]())]
    optimizer = hostadam.AdamW(named, max_grad_norm=max_grad_norm)
    with pytest.raises(ValueError, match=f"parameter 'head.weight': {cause}"):
        optimizer.step()
    assert good.tolist() == [1] * 4
    assert not optimizer.state


@pytest.mark.parametrize("which", ["weight", "grad"])
def test_a_view_whose_storage_is_freed_between_steps(which):
    weight = pair(torch.ones(100_000)[50_000:], torch.ones(100_000)[50_000:])
    optimizer = hostadam.AdamW([weight])
    optimizer.step()
    (weight if which == "weight" else weight.grad).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has had its storage freed"):
        optimizer.step()


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("exp_avg", torch.zeros(3), r"its exp_avg has shape \[3\], not \[2, 3, 5\]"),
        ("exp_avg_sq", None, "its exp_avg_sq is a NoneType"),
        ("exp_avg", torch.zeros(2, 3, 5, dtype=torch.uint8), "its exp_avg has dtype torch.uint8"),
        ("step", torch.tensor(-1.0), "its step is -1.0"),
        ("step", torch.tensor(float("nan")), "its step is nan"),
    ],
)
def test_bad_state(key, value, cause):
    twins = Twins(torch.clone)
    twins.train()
    state = twins.ours.state[twins.params[3]]
    state[key], good = value, state[key]
    with pytest.raises(ValueError, match=rf"parameter 3 of group 0 \(shape \[2, 3, 5\]\): {cause}"):
        twins.ours.step()
    state[key] = good
    twins.train()


@pytest.mark.parametrize(
    ("key", "value"), [("lr", float("nan")), ("lr", "fast"), ("betas", (0.9, 1.0)), ("eps", -1.0)]
)
def test_a_hyperparameter_that_goes_bad_between_steps(key, value):
    twins = Twins(torch.clone, groups=lambda params: [{"params": p} for p in params])
    twins.train()
    twins.ours.param_groups[3][key] = value
    with pytest.raises(ValueError, match=f"parameter group 3: {key}"):
        twins.ours.step()
    twins.check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -0.01}, "Invalid learning rate: -0.01"),
        ({"lr": "1,5"}, "lr must be a number, but is '1,5'"),
        ({"lr": torch.ones(2)}, "Tensor lr must be 1-element"),
        ({"eps": float("nan")}, "Invalid epsilon value: nan"),
        ({"betas": (1.0, 0.0)}, "Invalid beta parameter at index 0: 1.0"),
        ({"betas": 0.9}, "betas must be a pair"),
        ({"weight_decay": -1}, "Invalid weight_decay value: -1"),
        ({"amsgrad": "maybe"}, "amsgrad must be true or false"),
        ({"capturable": True}, "does not support capturable=True"),
        ({"differentiable": True}, "does not support differentiable=True"),
        ({"num_threads": 0}, "num_threads"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
    ],
)
def test_bad_arguments_to_the_constructor_or_in_a_group(options, message):
    params = [torch.ones(1, requires_grad=True)]
    with pytest.raises(ValueError, match=message):
        hostadam.AdamW(params, **options)
    with pytest.raises(ValueError, match=message):
        hostadam.AdamW([{"params": params, **options}])


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("HOSTADAM_ISA", "altivec")
    with pytest.raises(ValueError, match="HOSTADAM_ISA is 'altivec', but this CPU runs only: "):
        hostadam.AdamW([torch.ones(1, requires_grad=True)])


@pytest.mark.gpu
def test_a_gradient_on_another_device():
    weight = torch.ones(4)
    weight.grad = torch.ones(4)
    weight.data = weight.cuda()
    with pytest.raises(ValueError, match="parameter 0 of group 0"):
        hostadam.AdamW([weight]).step()
    assert_same_bits(weight.tolist(), [1.0] * 4)


def test_state_that_does_not_fit_leaves_the_optimizer_usable():
    run_python("""
        import resource, pytest, torch
        from twins import Twins, memory
        twins = Twins(torch.clone, shapes=[(5,), (1 << 24,)])
        twins.train(skip=[1])
        twins.give_grads()
        resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + (64 << 20), -1))
        with pytest.raises(MemoryError, match="needs 134217728 more bytes.*RLIMIT_AS"):
            twins.ours.step()
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        twins.train(1)
    """)
