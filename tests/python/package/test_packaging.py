"""A wheel built from the sdist passes auditwheel, and works elsewhere with no compiler."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from twins import run_python

ROOT = Path(__file__).parents[3]


@pytest.mark.toolchain
def test_an_isolated_build_runs_with_an_empty_path(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (built,) = tmp_path.glob("*.whl")
    repair = [sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", tmp_path / "out", built]
    tools = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(repair, check=True, env={**os.environ, "PATH": tools})
    (wheel,) = tmp_path.glob("out/*manylinux*.whl")
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert list(site.glob("hostadam/lib/tbb-licence/*"))
    names = {path.name for path in site.rglob("*")}
    assert names >= {"py.typed", "_core.pyi", "LICENSE", "NOTICE", "xsimd.txt", "pybind11.txt"}
    assert (site / "hostadam_run.pth").is_file()
    # The licence of Intel's binary forbids changing it.
    (tbb,) = site.rglob("libtbb*")
    assert tbb.read_bytes() == zipfile.ZipFile(built).read("hostadam/lib/libtbb.so.12")

    needed = subprocess.check_output(["readelf", "-d", *site.glob("hostadam/*.so")], text=True)
    assert "torch" not in needed
    assert "cuda" not in needed
    code = """if True:
        import sys, torch, hostadam
        param = torch.ones(1 << 20, dtype=torch.bfloat16)
        param.grad = torch.ones_like(param)
        optimizer = hostadam.Adam([param], lr=0.5)
        optimizer.step()
        assert (param == 0.5).all()
        ours = [m for m in open("/proc/self/maps") if "libtbb.so" in m or "hostadam/_core" in m]
        assert ours and all(sys.argv[1] in line for line in ours), ours
    """
    # -S keeps the editable install's import hook out.
    environment = {"PATH": "", "PYTHONPATH": f"{site}:{sysconfig.get_path('platlib')}"}
    subprocess.run([sys.executable, "-S", "-c", code, site], env=environment, cwd=site, check=True)


def test_runs_on_the_older_tbb_of_a_process_that_loaded_one_first():
    (older,) = Path("/usr/lib").glob("*/libtbb.so.12")
    code = """
        import torch
        from twins import Twins
        Twins(torch.clone, shapes=[(1 << 20,)]).train()
        assert "hostadam/lib/libtbb" not in open("/proc/self/maps").read()
    """
    run_python(code, LD_PRELOAD=str(older))


def test_another_tbb_loaded_after_ours():
    (other,) = Path("/usr/lib").glob("*/libtbb.so.12")
    code = """
        import ctypes, sys, torch
        from twins import Twins
        twins = Twins(torch.clone, shapes=[(1 << 20,)])
        twins.train()
        assert ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL).TBB_runtime_interface_version() > 0
        twins.train()
    """
    run_python(code, other)
