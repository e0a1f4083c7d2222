"""hostadam beside torch's unfused optimizer on fp32 copies, compared element by element."""

import copy
import io
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import hostadam

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FORMATS = ["float32", "bfloat16", "int8"]
SHAPES = [(33, 7), (130,), (), (2, 3, 5)]
# From 4,096 elements on, a weight has int8 moments. This one also ends within a block.
INT8_SHAPE = (1367, 3)
# One step is at most this many fp32 roundings from torch's, whose order of operations differs.
ROUNDINGS_PER_STEP = 8


def precise(weight, state):
    """The fp32 value that a weight and its state hold together."""
    weight = weight.detach().cpu()
    if "master" in state:
        return state["master"]
    if "remainder" in state:
        bits = weight.float().view(torch.int32) + state["remainder"].int()
        return bits.view(torch.float32)
    if "remainder_int8" in state:
        bits = weight.float().view(torch.int32) + 256 * state["remainder_int8"].int()
        return bits.view(torch.float32)
    return weight.float()


def assert_follows(weight, state, reference, reference_state, more_error=()):
    """Rounding errors follow the terms of a sum, so a signed tensor's largest sets the floor.

    `more_error` has a further relative error for some of the state's keys.
    """
    assert float(state["step"]) == float(reference_state["step"])
    error = ROUNDINGS_PER_STEP * 2**-24 * float(state["step"])
    pairs = {"weight": (precise(weight, state), reference.detach())}
    for key in reference_state.keys() - {"step"}:
        assert state[key].is_cpu
        pairs[key] = state[key], reference_state[key]
    for key, (ours, theirs) in pairs.items():
        signed = key in ("weight", "exp_avg") and theirs.numel() > 0
        floor = max(theirs.nan_to_num(0, 0, 0).abs().max().item(), 1.0) if signed else 0.01
        rtol = error + dict(more_error).get(key, 0)
        torch.testing.assert_close(
            ours, theirs, rtol=rtol, atol=error * floor, equal_nan=True, msg=f"{key}: {{}}".format
        )
    half_unit = torch.finfo(weight.dtype).eps / 2
    torch.testing.assert_close(
        weight.detach().cpu().float(),
        pairs["weight"][0],
        rtol=half_unit,
        atol=2**-25,
        equal_nan=True,
    )


class Twins:
    """`groups` turns a list of parameters into what the constructor takes."""

    def __init__(
        self,
        place,
        dtype=torch.float32,
        shapes=SHAPES,
        name="AdamW",
        groups=list,
        extras=(),
        **options,
    ):
        self.place = place
        starts = [s if isinstance(s, torch.Tensor) else torch.randn(s).to(dtype) for s in shapes]
        self.params = [place(start).requires_grad_() for start in starts]
        self.copies = [start.float().clone().requires_grad_() for start in starts]
        self.ours = getattr(hostadam, name)(groups(self.params), **options, **dict(extras))
        self.theirs = getattr(torch.optim, name)(groups(self.copies), foreach=False, **options)

    def give_grads(self, dtype=None, scale=1.0, skip=()):
        for i, (param, twin) in enumerate(zip(self.params, self.copies, strict=True)):
            grad = (torch.randn_like(twin) * scale).to(dtype or param.dtype)
            param.grad_dtype = None
            param.grad = None if i in skip else self.place(grad)
            twin.grad = None if i in skip else grad.float().clone()

    def step(self):
        self.ours.step()
        self.theirs.step()

    def train(self, steps=3, **grads):
        for _ in range(steps):
            self.give_grads(**grads)
            self.step()
        self.check()

    def check(self):
        for param, twin in zip(self.params, self.copies, strict=True):
            if twin in self.theirs.state:
                assert_follows(param, self.ours.state[param], twin, self.theirs.state[twin])
            else:
                assert param not in self.ours.state
                assert torch.equal(param.detach().cpu().float(), twin)


def snapshot(optimizer):
    """Copies of the weights and the state, for assert_same_bits."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    return {
        "weights": [p.detach().to("cpu", copy=True) for p in params],
        "state": [copy.deepcopy(optimizer.state.get(p, {})) for p in params],
    }


def with_float_moments(state):
    """A copy of one parameter's state in which int8 moments are decoded, by the documented rule."""
    state = dict(state)
    if "moment_scales" not in state:
        return state
    scales = state.pop("moment_scales").int()
    for column, key in enumerate(("exp_avg", "exp_avg_sq")):
        codes = state.pop(f"{key}_int8")
        flat = codes.as_strided((codes.numel(),), (1,)).view(torch.uint8).int()
        size = flat if column else flat & 127
        scale = scales[:, column].repeat_interleave(32)[: codes.numel()]
        values = ((size + scale) << 20).view(torch.float32)
        if not column:
            values = values * (size != 0) * (1 - 2 * (flat >> 7))
        state[key] = values.as_strided(codes.shape, codes.stride())
    return state


def with_small_int8_widened(states):
    """What a load makes of a fixture's entries, all of whose weights are too small for int8."""
    return {key: with_float_moments(state) for key, state in states.items()}


def through_a_file(state_dict, **options):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def run_python(code, *args, **environment):
    """Runs `code` in a new process that can import these helpers, and returns what it printed."""
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def memory(field="RssAnon"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))
