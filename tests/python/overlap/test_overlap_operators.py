"""An offloaded gradient against an ordinary tensor, on torch's own samples of its operators."""

import contextlib
import itertools
import logging
import os
import warnings
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hostadam._config import Config
from hostadam._gradients.host_gradient import HostGradient
from hostadam._gradients.offloaded_gradient import OffloadedGradient
from hostadam._gradients.offloader import Offloader
from hostadam._step.failure import FailureLatch
from hostadam._step.workers import Workers
from hostadam._torch.dispatch import Geometry

# HOSTADAM_TEST_SAMPLES=1000 takes them all.
SAMPLES = int(os.environ.get("HOSTADAM_TEST_SAMPLES", "1"))
GRAD_MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]


class StandIns:
    def __init__(self):
        self.workers = workers = Workers(1, FailureLatch())
        queue = workers.start_the_background()
        self.offloader = Offloader(queue, workers.engine, workers.store, Config())

    def stays(self):
        return True

    def of(self, tensor):
        if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
            return ordinary(tensor)
        values = ordinary(tensor)
        slot = self.offloader.slot_for(lambda: None, weakref.WeakMethod(self.stays))
        geometry = Geometry(values.shape, values.stride(), 0)
        gradient = HostGradient(self.offloader, slot, values, geometry, is_exact=False)
        gradient.add(values)
        return OffloadedGradient(gradient, geometry)


def ordinary(tensor):
    is_dense = tensor.layout == torch.strided
    return tensor.clone(memory_format=torch.contiguous_format) if is_dense else tensor.clone()


def values_of(tree):
    return [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(tree)]


def outcome(function, sample, convert, grad_mode):
    """Writing to the results shows which of them share memory with an argument."""
    arguments = tree_map_only(torch.Tensor, convert, (sample.input, sample.args, sample.kwargs))
    first, args, kwargs = arguments
    torch.manual_seed(0)
    with grad_mode():
        result = function(first, *args, **kwargs)
        found = values_of([result, arguments])
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
                leaf.fill_(1)
        found += values_of(arguments) + list(getattr(first, "shape", ()))
        return [value for value in found if isinstance(value, torch.Tensor | float | int)]


def cases():
    from torch.testing._internal import common_methods_invocations as torchs

    for op in torchs.op_db:
        # The results of these hold whatever was in memory.
        if "empty" in op.name or not op.supports_dtype(torch.float32, "cpu"):
            continue
        for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), SAMPLES):
            for function in filter(None, (op.op, op.inplace_variant)):
                yield op.name, function, sample


@pytest.mark.parametrize("grad_mode", GRAD_MODES)
def test_every_operator_gives_torchs_result(grad_mode, caplog):
    caplog.set_level(logging.ERROR, "hostadam")
    stand_ins, compared, wrong = StandIns(), set(), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, function, sample in cases():
            try:
                expected = outcome(function, sample, ordinary, grad_mode)
            except (RuntimeError, TypeError, ValueError, IndexError):
                continue
            compared.add(name)
            try:
                found = outcome(function, sample, stand_ins.of, grad_mode)
                torch.testing.assert_close(found, expected, equal_nan=True)
            except Exception as error:
                wrong[name] = repr(error)[:200]
    assert len(compared) > 500
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
