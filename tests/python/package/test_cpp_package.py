"""`cmake --install`, a project outside the tree that uses it, and hostadam-bench."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.toolchain


def output(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def test_the_examples_build_against_a_moved_installation_with_no_python(tmp_path):
    output(
        "cmake",
        "--install",
        ROOT / "build/native",
        "--component=library",
        "--prefix",
        tmp_path / "a",
    )
    prefix = (tmp_path / "a").rename(tmp_path / "prefix")
    source, build = shutil.copytree(ROOT / "examples/cpp", tmp_path / "source"), tmp_path / "build"
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"]
    output("cmake", "-GNinja", "-S", source, "-B", build, *settings)
    output("cmake", "--build", build)

    assert output(build / "plain_spans", env={}) == "w = 3.000\n"
    libraries = output("ldd", build / "plain_spans")
    assert str(prefix) in libraries
    assert not any(part in libraries for part in (sys.prefix, "libpython", "libtorch", "libcuda"))
    first, second = map(float, output(build / "train_libtorch", env={}).split()[1::2])
    assert second <= first < 0.001


def test_the_benchmark_checks_and_reports_host_and_device(tmp_path, simulator, monkeypatch):
    program, file = ROOT / "build/native/bench/hostadam-bench", tmp_path / "results.json"
    monkeypatch.setenv("HOSTADAM_CUDA_DRIVER", str(simulator.DRIVER))
    threads = len(os.sched_getaffinity(0))
    chosen = f"--benchmark_filter=weight:bf16/state:int8/.*/threads:{threads}/"
    assert "of_ceiling" in output(program, 1001, chosen, f"--benchmark_out={file}")
    runs = json.loads(file.read_text())["benchmarks"]
    assert [run.get("label") for run in runs[:2]] == [None, "simulated"]
    assert runs[0].keys() >= {"params_per_s", "GB_per_s", "of_ceiling", "fused_time_ratio"}
    refused = subprocess.run([program, "1e9"], capture_output=True, text=True)
    assert (refused.returncode, "'1e9' is not a number" in refused.stderr) == (2, True)
