"""Ctrl-C at any line and a failure of any driver call leave a whole step, none, or a refusal."""

import bisect
import collections
import gc
import itertools
import linecache
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import hostadam
from overlapped import Pair, batches
from twins import Twins, assert_same_bits, snapshot

PACKAGE = str(Path(hostadam.__file__).parent)


def interrupted(action, nth):
    """Raises KeyboardInterrupt before the nth of hostadam's lines. False if there are fewer."""
    lines = itertools.count(1)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # Python itself does not interrupt between a block's last line and its __exit__.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip()
        if event == "line" and not text.startswith("with ") and next(lines) == nth:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return next(lines) > nth


def saved(optimizer):
    """In one form, whatever state a first step or a change of format has prepared."""
    twin = hostadam.AdamW([p.detach().clone() for p in optimizer.param_groups[0]["params"]])
    twin.load_state_dict(optimizer.state_dict())
    result = snapshot(twin)
    result["state"] = [s if s and s["step"] > 0 else {} for s in result["state"]]
    return result


def outcome(optimizer, before, after):
    try:
        now = saved(optimizer)
    except RuntimeError as error:
        with pytest.raises(RuntimeError, match="load a checkpoint of both"):
            optimizer.step()
        assert "load a checkpoint of both" in str(error)  # noqa: PT017
        return "refusal"
    is_whole = not torch.equal(now["weights"][0], before["weights"][0])
    assert_same_bits(now, after if is_whole else before)
    return "whole" if is_whole else "none"


def prepared(kind, place=torch.clone):
    torch.manual_seed(0)
    weights = [place(torch.randn(n).bfloat16()) for n in (40, 6)]
    if kind == "non-contiguous":
        weights[1] = weights[1][::2]
    model = torch.nn.ParameterList(weights) if place is torch.clone else None
    params = list(model or weights)
    options = {kind: True} if kind in ("overlap", "offload_gradients") else {}
    optimizer = hostadam.AdamW(params, lr=0.1, max_grad_norm=1.0, **options)

    def backward():
        optimizer.zero_grad()
        if model:
            sum((p * p).sum() for p in params).backward()
        for param in () if model else params:
            param.grad = place(param.clone())

    if kind != "first":
        backward()
        optimizer.step()
    before = saved(optimizer)
    if kind == "recoding":
        optimizer.param_groups[0]["state_dtype"] = "bfloat16"
        for state in optimizer.state.values():
            for key in ("exp_avg", "exp_avg_sq"):
                state[key].copy_(state[key].bfloat16())
        before = saved(optimizer)
    backward()
    return optimizer, before


@pytest.mark.parametrize(
    "kind", ["plain", "first", "non-contiguous", "recoding", "overlap", "offload_gradients"]
)
def test_ctrl_c_in_a_step(monkeypatch, kind):
    monkeypatch.setattr(
        hostadam._host.cores, "share", lambda: hostadam._host.cores.Share(1, [], -1)
    )
    optimizer, before = prepared(kind)
    optimizer.step()
    after, seen = saved(optimizer), collections.Counter()
    # The long paths repeat their lines for each array, so a sample of those is enough.
    for nth in itertools.count(1, 1 if kind in ("plain", "overlap") else 3):
        optimizer, _ = prepared(kind)
        if not interrupted(optimizer.step, nth):
            break
        seen[outcome(optimizer, before, after)] += 1
    assert seen["whole"] > 0
    assert kind != "plain" or seen.keys() == {"whole", "none"}


def test_ctrl_c_in_a_load():
    source, _ = prepared("plain")
    source.step()
    checkpoint, seen = source.state_dict(), set()

    def is_past_the_end(nth):
        return not interrupted(partial(prepared("plain")[0].load_state_dict, checkpoint), nth)

    # The load is whole only in its last few lines, so the sample begins there.
    for nth in range(bisect.bisect(range(1, 10_000), False, key=is_past_the_end), 0, -7):
        optimizer, before = prepared("plain")
        assert interrupted(partial(optimizer.load_state_dict, checkpoint), nth)
        if optimizer._runner.latch.reason is None:
            state = saved(optimizer)["state"]
            seen.add(steps := int(state[0]["step"]))
            assert_same_bits(state, (before if steps == 1 else saved(source))["state"])
    assert seen == {1, 2}


def test_each_driver_call_fails_in_turn(simulator):
    def start():
        return prepared("first", torch.Tensor.cuda)

    optimizer, before = start()
    simulator.configure()
    optimizer.step()
    calls, after, seen = simulator.counts().calls, saved(optimizer), set()
    for nth in range(1, calls + 1, 2):
        # The last optimizer would keep the streams and the ring, whose creation must fail too.
        del optimizer
        gc.collect()
        optimizer, _ = start()
        simulator.fail("", nth, simulator.ILLEGAL_ADDRESS)
        try:
            optimizer.step()
        except (RuntimeError, RuntimeWarning) as error:
            assert "CUDA_ERROR_ILLEGAL_ADDRESS" in str(error)  # noqa: PT017
        simulator.configure()
        seen.add(outcome(optimizer, before, after))
    assert seen == {"none", "refusal", "whole"}


def test_two_optimizers_on_two_threads(place):
    both = [Twins(place, torch.bfloat16, [(200_000,), (7,)]) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda twins: twins.train(15), both))


def test_two_overlapping_optimizers_on_two_threads(move):
    def train(pair):
        pair.train(batches(15))
        pair.check()
        pair.ours.synchronize()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(train, [Pair(move, max_grad_norm=0.1) for _ in range(2)]))
