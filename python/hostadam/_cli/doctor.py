"""Checks this machine and this installation, and gives advice where there is some."""

import argparse
import importlib.metadata
import importlib.util
import math
import re
import statistics
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from hostadam import _core
from hostadam._cli import this_machine
from hostadam._features import Feature
from hostadam._frameworks import table, takeover
from hostadam._frameworks.deepspeed import releases
from hostadam._host import cores, memory, system
from hostadam._optim.adam import AdamW
from hostadam._options import Precision
from hostadam._placement import cost

_TIMED_ELEMENTS = 1 << 25


class Finding(NamedTuple):
    """One line of the report, and any advice that follows from it."""

    topic: str
    found: str
    advice: str = ""
    failed: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help="also lists the patches of frameworks that work"
    )


def _processor() -> Iterator[Finding]:
    isa, widest = _core.Engine(1).isa, _core.available_isas()[0]
    advice = f"Unset HOSTADAM_ISA to use {widest}." if isa != widest else ""
    if widest == "sse2":
        advice = "Expect a slow step. In a virtual machine, pass the host's CPU features through."
    yield Finding("instruction set", isa, advice)

    share, quota = cores.share(), cores.cpu_quota()
    ranks = system.local_ranks(len(cores.gpu_nodes()[0]))[0]
    limit = f"a quota of {quota:g} CPUs" if math.isfinite(quota) else "no CPU quota"
    advice = (
        "More CPUs would speed up the step, until memory bandwidth binds."
        if share.threads < 8
        else ""
    )
    yield Finding("cores", f"{share.threads} for each of {ranks} local ranks; {limit}", advice)

    nodes = len(cores.node_cpus())
    near = f"state goes on node {share.numa_node}" if share.numa_node >= 0 else "no binding"
    unknown = nodes > 1 and share.numa_node < 0
    advice = "No GPU names its node; bind each rank with numactl." if unknown else ""
    yield Finding("NUMA nodes", f"{max(nodes, 1)}; {near}", advice)


def _memory() -> Iterator[Finding]:
    room = this_machine.free_ram()
    found = f"{memory.gib(room.free_bytes)} free under {room.limit}"
    params = room.free_bytes / cost.state_bytes(torch.bfloat16, Precision())
    yield Finding("memory", f"{found}: float32 state for {params / 1e9:.1f}B bf16 parameters")
    setting = "/sys/kernel/mm/transparent_hugepage/enabled"
    mode = "".join(re.findall(r"\[(\w+)\]", system.read(setting))) or "not offered"
    advice = (
        "" if mode in ("always", "madvise") else f"For a faster step, write madvise to {setting}."
    )
    yield Finding("huge pages", mode, advice)


def _software() -> Iterator[Finding]:
    if torch.cuda.is_available():
        driver = re.search(r"\d+\.\d+[.\d]*", system.read("/proc/driver/nvidia/version"))
        version = driver[0] if driver else "of unknown version"
        old = driver is not None and int(version.partition(".")[0]) < 570
        advice = "Driver 570 or later copies many small tensors faster." if old else ""
        yield Finding(
            "driver",
            f"{version}; {torch.cuda.device_count()} x {torch.cuda.get_device_name()}",
            advice,
        )
    else:
        cause = (
            "Install a CUDA build of torch" if torch.version.cuda is None else "Check nvidia-smi"
        )
        yield Finding("driver", "torch sees no GPU", f"{cause} if this machine has one.")

    for name in ("hostadam", "torch", "deepspeed", "transformers", "accelerate", "lightning"):
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
        yield Finding(name, version, releases.advice(version) if name == "deepspeed" else "")


def _patches(lists_all: bool) -> Iterator[Finding]:
    """Imports each framework that is installed, to see whether its patches apply."""
    table.switch(set(Feature))
    for patch in table.PATCHES:
        if importlib.util.find_spec(patch.module.partition(".")[0]) is None:
            continue
        name, advice = f"{patch.module}.{patch.target}", ""
        try:
            importlib.import_module(patch.module)
        except Exception as error:
            yield Finding("patch", f"{name}: cannot be imported", f"Check that package: {error!r}")
            continue
        if patch.status is table.Status.MISSING:
            advice = "Use the release that hostadam is tested with, and report this output."
        if advice or lists_all:
            yield Finding("patch", f"{name}: {patch.status.value}, {patch.reason}", advice)


def _self_test(device: str) -> Finding:
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(4, 300_001, generator=generator).bfloat16()
    param, twin = start.to(device, copy=True), start.float()
    # Under `hostadam run`, the reference would be taken over too.
    with takeover.suspended():
        ours, theirs = AdamW([param], lr=0.1), torch.optim.AdamW([twin], lr=0.1, foreach=False)
    try:
        for grad in grads:
            param.grad, twin.grad = grad.to(device), grad.float()
            ours.step()
            theirs.step()
        torch.testing.assert_close(param.cpu(), twin.bfloat16())
        for key in ("exp_avg", "exp_avg_sq"):
            torch.testing.assert_close(ours.state[param][key], theirs.state[twin][key])
    except (AssertionError, RuntimeError) as error:
        advice = "Do not train with this installation, and report this output."
        return Finding("self-test", f"FAILED on {device}: {error}", advice, failed=True)
    return Finding("self-test", f"matches torch on {device}")


def _speed(device: str) -> Finding:
    param = torch.ones(_TIMED_ELEMENTS, dtype=torch.bfloat16, device=device)
    param.grad = torch.ones_like(param)
    optimizer, seconds = AdamW([param]), []
    for _ in range(9):
        optimizer.step()
        seconds.append(optimizer.stats()["last_step_seconds"]["total"])
    rate = _TIMED_ELEMENTS / statistics.median(seconds)
    found = f"{rate / 1e9:.2f}B bf16 parameters a second from {device}"
    return Finding("speed", f"{found}: {7e9 / rate:.1f} s to update 7B on this rank")


def findings(lists_all: bool) -> Iterator[Finding]:
    devices = ["cpu"]
    if torch.cuda.is_available():
        torch.cuda.init()
        devices.append("cuda")
    yield from (*_processor(), *_memory(), *_software(), *_patches(lists_all))
    for device in devices:
        yield (result := _self_test(device))
        if not result.failed:
            try:
                yield _speed(device)
            except MemoryError as error:
                yield Finding("speed", "not measured", str(error))


def main(args: argparse.Namespace) -> None:
    failed = False
    for finding in findings(args.all):
        print(f"{finding.topic:17}{finding.found}", flush=True)
        if finding.advice:
            print(f"{'':17}-> {finding.advice}")
        failed |= finding.failed
    if failed:
        sys.exit(1)
