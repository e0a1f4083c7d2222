"""The optimizer inputs and error inputs that torch ships for its own Adam and AdamW."""

import copy
import warnings

import pytest
import torch
from hypothesis import settings
from torch.testing._internal import common_optimizers

import hostadam
from twins import DTYPES, Twins

# That import loads a profile of its own.
settings.load_profile("seeded")

NAMES = ["Adam", "AdamW"]
# torch refuses these for the sake of its foreach kernels. Here they simply work.
ACCEPTED = ("foreach=True", "both floats or both Tensors")


def generators(name):
    (info,) = (i for i in common_optimizers.optim_db if i.optim_cls is getattr(torch.optim, name))
    return info.optim_inputs_func, info.optim_error_inputs_func


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_inputs(place, name, dtype):
    cases = generators(name)[0]("cuda", dtype)
    assert len(cases) >= 10
    for case in cases:
        # L2 decay can cancel a gradient, and beside the default eps its rounding then decides.
        options = {"eps": 1e-4, **copy.deepcopy(case.kwargs)}
        if options.pop("capturable", False):
            with pytest.raises(ValueError, match="capturable"):
                getattr(hostadam, name)([torch.ones(1)], **case.kwargs)
        twins = Twins(place, dtype, name=name, **options)
        # torch would take a tensor's powers in fp32.
        group = twins.theirs.param_groups[0]
        group.update(lr=float(group["lr"]), betas=tuple(map(float, group["betas"])))
        twins.train(5)


@pytest.mark.parametrize("name", NAMES)
def test_error_inputs(name):
    cases = generators(name)[1]("cpu", torch.float32)
    assert len(cases) >= 10
    for case in cases:
        given = case.optimizer_error_input
        if any(part in case.error_regex for part in ACCEPTED):
            param = torch.ones(2)
            param.grad = torch.ones(2)
            getattr(hostadam, name)([param], weight_decay=0, **given.kwargs).step()
            torch.testing.assert_close(param, torch.ones(2) - given.kwargs["lr"])
            continue
        params = [torch.ones(1, requires_grad=True)] if given.params is None else given.params
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(case.error_type, match=case.error_regex):
                getattr(hostadam, name)(params, **given.kwargs)
