"""Says what hostadam has saved and what it has cost, after a few steps and at the end."""

import atexit
import os
import time
import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch

from hostadam._advice import effects, voice
from hostadam._advice.sizes import size
from hostadam._host import command
from hostadam._optim import attach
from hostadam._torch import gpu_memory, shards, stalls

# The first two steps allocate memory. The next is measured, and then one in every so many.
_FIRST_MEASURED, _BETWEEN_MEASUREMENTS = 3, 50
_WORTH_A_CHANGE = 0.1
# A forward takes about this share of a micro-batch.
_FORWARD_SHARE = 1 / 4
# Adapters are a smaller share than this of what is on the GPU.
_ADAPTERS_SHARE = 0.1


class Findings(NamedTuple):
    """The figures of the process's optimizers, after some step."""

    saved_bytes: int
    host_bytes: int
    # These are shares of a step's time.
    for_gradients: float
    for_the_update: float
    # The GPU has never needed this many bytes, and the state in RAM would take that many there.
    spare_bytes: int
    state_bytes: int
    has_only_adapters: bool
    overlaps: bool
    micro_batches: int


def _option(name: str, value: Any) -> str:
    if command.with_options({}) is None:
        return f"{name}={value!r}"
    return command.flag_for(name) + ("" if value is True else f" {value}")


def best_change(found: Findings) -> str | None:
    """Names the one change that would save the most time, if that is worth the trouble."""
    waiting = found.for_gradients + found.for_the_update
    fitting = min(found.spare_bytes / max(found.state_bytes, 1), 1)
    forward = _FORWARD_SHARE * (1 - waiting) / found.micro_batches
    without = waiting if fitting == 1 and found.has_only_adapters else 0
    gains = {
        "running without hostadam, as the state is small and fits on the GPU,": without,
        "longer or packed micro-batches": found.for_gradients,
        _option("gpu_state_bytes", "auto"): fitting * found.for_the_update,
        _option("overlap", True): 0 if found.overlaps else min(found.for_the_update, forward),
    }
    change = max(gains, key=gains.__getitem__)
    if gains[change] <= _WORTH_A_CHANGE:
        return None
    return f"{change} could save up to {gains[change]:.0%} of a step"


def describe(found: Findings) -> str:
    text = (
        f"{size(found.saved_bytes)} of GPU memory saved, {size(found.host_bytes)} of "
        f"RAM taken, and {found.for_gradients + found.for_the_update:.0%} of a step spent waiting "
        "for hostadam"
    )
    return f"{text}; {change}" if (change := best_change(found)) else text


def _weights_with_host_state(optimizer: Any) -> list[torch.Tensor]:
    on_gpu = attach.with_state_on_the_gpu(optimizer)
    params = (p for p in list(optimizer.state) if isinstance(p, torch.Tensor) and p.is_cuda)
    return [shards.local(param) for param in params if id(param) not in on_gpu]


def _findings(shares: dict[str, float]) -> Findings:
    """What is saved is measured against the optimizer that the job would have had."""
    saved = host = state = weights = 0
    optimizers = [optimizer for optimizer in attach.live_optimizers() if optimizer.state]
    for optimizer in optimizers:
        has_8_bits = isinstance(optimizer, attach.Inner) and optimizer.has_an_8_bit_owner
        for weight in _weights_with_host_state(optimizer):
            saved += 2 * (weight.numel() if has_8_bits else weight.nbytes)
            state += weight.numel() * (12 - weight.element_size())
            weights += weight.nbytes
        saved += attach.habits_of(optimizer).offloaded_bytes
        host += optimizer.stats()["host_bytes"]["total"]
    now = gpu_memory.read(gpu := torch.cuda.current_device())
    has_offloaded = any(attach.habits_of(optimizer).offloaded_bytes for optimizer in optimizers)
    has_a_budget = any(attach.config_of(optimizer).gpu_state_bytes for optimizer in optimizers)
    spare = 0 if has_offloaded or has_a_budget else gpu_memory.capacity(gpu, now) - now.peak
    return Findings(
        *(saved, host, shares[stalls.GRADIENTS], shares[stalls.UPDATE], spare, state),
        has_only_adapters=weights < _ADAPTERS_SHARE * now.allocated,
        overlaps=any(attach.config_of(optimizer).overlap for optimizer in optimizers),
        micro_batches=max(attach.habits_of(optimizer).micro_batches for optimizer in optimizers),
    )


class _Report:
    """The measurements of a process, whose steps are those of one of its optimizers."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self._level = weakref.ref(optimizer), voice.level_for(optimizer)
        self._steps, self._pid = 0, os.getpid()
        self._began = self._seconds = 0.0
        self._stalled: dict[str, float] = Counter()  # type: ignore[assignment]
        self._latest: Findings | None = None

    def after_a_step(self) -> None:
        self._steps += 1
        turn = (self._steps - _FIRST_MEASURED) % _BETWEEN_MEASUREMENTS
        if turn == _BETWEEN_MEASUREMENTS - 1:
            stalls.start()
            self._began = time.perf_counter()
        elif turn == 0 and (stalled := stalls.stop()) is not None:
            self._seconds += time.perf_counter() - self._began
            self._stalled.update(stalled)
            shares = {cause: self._stalled[cause] / self._seconds for cause in stalls.CAUSES}
            is_first, self._latest = self._latest is None, _findings(shares)
            if is_first:
                self._say("after")

    def _say(self, when: str) -> None:
        if self._latest is not None:
            voice.say(f"{when} {self._steps} steps: {describe(self._latest)}", self._level)

    def end(self) -> None:
        if os.getpid() == self._pid:
            self._say("at the end of")


_has_stepped: "weakref.WeakSet[Any]" = weakref.WeakSet()
_reports: list[_Report] = []


def after_a_step(optimizer: Any) -> None:
    current = _reports[-1] if _reports else None
    if optimizer not in _has_stepped:
        _has_stepped.add(optimizer)
        effects.report(optimizer)
        is_free = current is None or current.optimizer() is None
        is_wanted = is_free and voice.is_heard(voice.level_for(optimizer))
        if is_wanted and _weights_with_host_state(optimizer) and gpu_memory.has_statistics():
            _reports[:] = [current := _Report(optimizer)]
            weakref.finalize(optimizer, stalls.discard).atexit = False
    if current is not None and current.optimizer() is optimizer:
        current.after_a_step()


@atexit.register
def _at_the_end() -> None:
    for report in _reports:
        report.end()
