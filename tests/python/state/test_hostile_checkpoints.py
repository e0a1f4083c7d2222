"""Any damage to any part of a checkpoint is harmless, or else named and changes nothing."""

import copy
from pathlib import Path

import pytest
import torch

import hostadam
from twins import assert_same_bits, snapshot

MISSING = object()
JUNK = [
    *(MISSING, None, "text", -1, 10**30, float("nan"), [], [[]], {}, {"a": 1}),
    *(torch.ones(0), torch.ones(3, 1, 1), torch.ones((), dtype=torch.complex64)),
]
CHANGES = [
    lambda t: t.flatten()[:-1],
    lambda t: t.bool(),
    lambda t: t.to("meta"),
    lambda t: t.to_sparse(),
    lambda t: t.tolist(),
    lambda t: t.flatten()[:1].expand(t.numel()).view(t.shape),
]


def paths(value, path=()):
    children = value.items() if isinstance(value, dict) else ()
    for key, child in enumerate(value) if isinstance(value, list) else children:
        yield (*path, key), child
        yield from paths(child, (*path, key))


def damaged(state_dict, path, junk):
    result = holder = copy.copy(state_dict)
    for key in path[:-1]:
        holder[key] = holder = copy.copy(holder[key])
    if junk is MISSING:
        del holder[path[-1]]
    else:
        holder[path[-1]] = junk
    return result


@pytest.mark.filterwarnings("ignore:hostadam")
@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_every_part_replaced_by_junk(state_dtype):
    fixture = torch.load(Path(__file__).parents[1] / f"fixtures/format_1_{state_dtype}.pt")
    params, good = fixture["weights"], fixture["state_dict"]
    optimizer = hostadam.AdamW(
        [{"params": params[:2]}, {"params": params[2:]}], state_dtype=state_dtype
    )
    for param, grad in zip(params, fixture["grads"], strict=True):
        param.grad = grad
    refused, before = 0, None
    for path, original in paths(good):
        changed = [change(original) for change in CHANGES] if torch.is_tensor(original) else []
        for junk in [*JUNK, *changed]:
            if before is None:
                optimizer.load_state_dict(good)
                before = snapshot(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
            try:
                optimizer.load_state_dict(damaged(good, path, junk))
            except ValueError:
                refused += 1
                assert optimizer.state_dict()["param_groups"] == before[1], (path, junk)
            else:
                optimizer.step()
                optimizer.state_dict()
                before = None
        if before is not None:
            assert_same_bits(snapshot(optimizer), before[0])
    assert refused > 400


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(state={str(k): v for k, v in d["state"].items()}), "key '0'"),
        (lambda d: d["param_groups"][0].update(params=[0, 0]), "twice"),
        (lambda d: d["param_groups"][0].update(amsgrad=[0]), "amsgrad"),
        (lambda d: d["param_groups"][0].pop("lr"), "lacks lr"),
    ],
)
def test_damage_that_would_silently_change_the_training(damage, message):
    params = [torch.ones(2), torch.ones(2)]
    for param in params:
        param.grad = torch.ones(2)
    optimizer = hostadam.AdamW(params)
    optimizer.step()
    state_dict = copy.deepcopy(optimizer.state_dict())
    damage(state_dict)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state_dict)
