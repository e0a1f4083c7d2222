"""One binary on older x86 CPUs, and the aarch64 build, under qemu and against torch."""

import itertools
import os
import platform
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from twins import DTYPES, assert_follows

ROOT = Path(__file__).parents[3]
NATIVE, AARCH64 = ROOT / "build/native", ROOT / "build/aarch64"
QEMU_AARCH64 = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
COUNT, STEPS = 131, 4

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from x86-64"),
]


@pytest.fixture(scope="module")
def aarch64_build():
    options = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CMAKE_C_COMPILER": "aarch64-linux-gnu-gcc",
        "Python_EXECUTABLE": sys.executable,
        "HOSTADAM_KERNEL_ONLY": "ON",
        "HOSTADAM_DEVELOP": "ON",
        "HOSTADAM_WERROR": "ON",
    }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    subprocess.run(["cmake", "-GNinja", "-S", ROOT, "-B", AARCH64, *defines], check=True)
    subprocess.run(["cmake", "--build", AARCH64], check=True)
    return AARCH64


def raw(tensor):
    return tensor.view(torch.uint8).numpy().tobytes()


def precisions(dtype):
    """Each code of a state format with each width of the weights, the default first."""
    return list(itertools.product(range(3), (32, 24, 16) if dtype == torch.bfloat16 else (32,)))


@pytest.fixture(scope="module")
def cases():
    """The runner's input, and what torch makes of each request in it."""
    torch.manual_seed(0)
    requests, expected = b"", []
    for dtype, grad_dtype, *flags in itertools.product(DTYPES, DTYPES, *[(False, True)] * 3):
        values = torch.randn(1 + STEPS, COUNT)
        # Clear of fp16's subnormals, which qemu's F16C flushes and a real CPU's does not.
        values += values.sign() * 0.1
        weight, grads = values[0].to(dtype), values[1:].to(grad_dtype)
        codes = DTYPES.index(dtype), DTYPES.index(grad_dtype)
        for precision in precisions(dtype):
            requests += struct.pack("9q2d", COUNT, STEPS, *codes, *flags, *precision, 0.01, 0.1)
            requests += raw(weight) + raw(grads)
        twin = weight.float().clone()
        names = dict(zip(("decoupled_weight_decay", "maximize", "amsgrad"), flags, strict=True))
        optimizer = torch.optim.Adam([twin], 0.01, weight_decay=0.1, foreach=False, **names)
        for grad in grads:
            twin.grad = grad.float()
            optimizer.step()
        expected.append((dtype, twin, optimizer.state[twin]))
    return requests, expected


def run(command, requests, **environment):
    return subprocess.run(
        command, input=requests, capture_output=True, env={**os.environ, **environment}
    )


@pytest.mark.parametrize(
    ("cpu", "isa"),
    [
        ("qemu64", "sse2"),
        ("SandyBridge", "sse2"),
        ("Haswell,-f16c", "sse2"),
        ("Haswell,-fma", "sse2"),
        ("Haswell", "avx2"),
        ("cortex-a72", "neon"),
    ],
)
def test_picks_a_legal_kernel_that_matches_torch_and_this_cpu(request, cases, cpu, isa):
    requests, expected = cases
    qemu, build = ["qemu-x86_64"], NATIVE
    if isa == "neon":
        qemu, build = QEMU_AARCH64, request.getfixturevalue("aarch64_build")
    result = run([*qemu, "-cpu", cpu, build / "tests/kernel_runner"], requests)
    assert result.returncode == 0, result.stderr
    assert f"isa={isa}\n" in result.stderr.decode()
    assert result.stdout == run([NATIVE / "tests/kernel_runner"], requests).stdout

    reply = bytearray(result.stdout)

    def take(dtype):
        part = reply[: COUNT * dtype.itemsize]
        del reply[: len(part)]
        return torch.frombuffer(part, dtype=dtype)

    for dtype, twin, twin_state in expected:
        weight = take(dtype)
        state = {key: take(torch.float32) for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")}
        master, remainder = take(torch.float32), take(torch.int16)
        extra = {torch.float16: {"master": master}, torch.bfloat16: {"remainder": remainder}}
        assert_follows(weight, {"step": STEPS, **state, **extra.get(dtype, {})}, twin, twin_state)
        # The reduced formats, for which this CPU's bits are the reference.
        del reply[: (len(precisions(dtype)) - 1) * COUNT * (dtype.itemsize + 18)]


def test_the_kernel_suite_on_aarch64(aarch64_build):
    subprocess.run([*QEMU_AARCH64, aarch64_build / "tests/kernel_tests"], check=True)


def test_asking_for_more_than_the_cpu_has_is_an_error_not_an_illegal_instruction():
    command = ["qemu-x86_64", "-cpu", "Haswell", NATIVE / "tests/kernel_runner"]
    result = run(command, b"", HOSTADAM_ISA="avx512")
    assert b"this CPU runs only: avx2, sse2" in result.stderr


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
def test_no_wide_code_is_visible_to_the_linker(isa):
    (path,) = NATIVE.glob(f"csrc/**/isa_{isa}.cpp.o")
    listing = subprocess.check_output(["nm", "--defined-only", "--extern-only", path], text=True)
    assert {line.split()[1] for line in listing.splitlines()} in ({"D"}, {"D", "V"})  # data only
